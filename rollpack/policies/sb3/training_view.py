"""Works out how an agent saw its environment in training, so that it can be shown today's in the same way."""

import math
import re
from dataclasses import replace
from typing import Any

import gymnasium
import numpy as np

from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import abridged, require
from rollpack.policies.base import ActorRequest
from rollpack.policies.sb3.agent_zip import AgentZip
from rollpack.policies.sb3.preprocessing import Preprocessor, View
from rollpack.policies.sb3.zoo import WHOLE_OBSERVATION, Wrappers

# TimeFeatureWrapper assumes this where the environment has no time limit.
_DEFAULT_HORIZON = 1000

# Under mujoco-py 2, the contact forces that end these tasks' observations were always zero.
_TASK_WITH_FORCES = re.compile(r"(Ant|Humanoid|HumanoidStandup)-v[23]")
_FORCE_COUNT = 84
_ANT_WITHOUT_FORCES = 27
_ANT_SHAPES_TODAY = ((27,), (105,))  # These are those of v4 and of v5.
_SHAPES_WITH_FORCES = ((111,), (376,))  # These are those of Ant-v4 when it is asked for them, and of Humanoid-v4.


def preprocessors_for(
    agent: AgentZip, wrappers: Wrappers, env_id: str | None, request: ActorRequest
) -> dict[str | None, Preprocessor]:
    """By key of the observation. `env_id` is the environment that the agent was trained in."""
    space = request.observation_space
    specs: dict[Any, Any] = dict(space) if isinstance(space, dict) else {WHOLE_OBSERVATION: space}
    is_flat = all(isinstance(spec, Spec) for spec in (*specs.values(), request.action_space))
    require(is_flat, "Stable-Baselines3 takes neither Tuple spaces nor nested Dicts. Check --env")
    has_text = any(spec.kind == "Text" for spec in specs.values())
    require(not has_text, "Stable-Baselines3 takes no text. Set env.wrappers to what the agent was trained with")
    if agent.shapes_by_key and isinstance(space, dict):
        require(
            agent.shapes_by_key.keys() == specs.keys(),
            f"The agent takes the keys {abridged(agent.shapes_by_key, 12)}, and this environment gives "
            f"{abridged(specs, 12)}. Set env.wrappers to what it was trained with, such as FilterObservation",
        )
        # The library joins the arrays in the order of its own space.
        specs = {key: specs[key] for key in agent.shapes_by_key}
    horizon = _horizon(wrappers, env_id) if wrappers.time_feature else None
    preprocessors = {}
    for key, spec in specs.items():
        has_time_feature = key in (WHOLE_OBSERVATION, "observation")
        view = View(horizon=horizon if has_time_feature else None, normaliser=wrappers.normalisers.get(key))
        taken_shape = agent.observation_shape if key is WHOLE_OBSERVATION else agent.shapes_by_key.get(key)
        view = _with_stack(view, spec, taken_shape, wrappers.frame_stack, request.frame_stack)
        if key is WHOLE_OBSERVATION:
            view = _with_forces_as_trained(view, spec, agent, env_id)
        preprocessors[key] = Preprocessor(spec, view, request.device)
    return preprocessors


def _horizon(wrappers: Wrappers, env_id: str | None) -> int:
    """A retired version of a task is taken to have had the time limit of the oldest one that is left."""
    limit = (wrappers.env_kwargs or {}).get("max_episode_steps")
    if limit:
        return int(limit)
    require(env_id, "The time feature needs the id of the agent's task. Restore args.yml, or end the zip's name in it")
    task = (env_id or "").rpartition("-v")[0]
    versions = [spec for spec in gymnasium.registry.values() if task and spec.id.rpartition("-v")[0] == task]
    registered = gymnasium.registry.get(env_id or "") or min(versions, key=lambda spec: spec.version or 0, default=None)
    return (registered.max_episode_steps if registered else None) or _DEFAULT_HORIZON


def _with_stack(view: View, spec: Spec, taken_shape: tuple[int, ...] | None, zoo_stack: int, env_stack: int) -> View:
    """VecFrameStack joins frames along an axis that they have, and starts with zeros. `env.frame_stack` does neither.

    So unless the agent takes the environment's stacks as they are, it is given the newest frame to stack for itself.
    """
    if spec.shape == taken_shape and (env_stack or zoo_stack > 1):
        return view
    if not env_stack:
        return replace(view, stack=zoo_stack)
    takes_all_frames = math.prod(taken_shape or ()) >= math.prod(spec.shape)
    stack = zoo_stack if zoo_stack > 1 or not takes_all_frames else env_stack
    return replace(view, newest_frame_only=True, stack=stack)


def _with_forces_as_trained(view: View, spec: Spec, agent: AgentZip, env_id: str | None) -> View:
    if not _TASK_WITH_FORCES.fullmatch(env_id or "") or _has_felt_forces(view, agent):
        return view
    shape = spec.shape[1:] if view.newest_frame_only else spec.shape
    takes_forces = math.prod(agent.observation_shape or ()) >= _ANT_WITHOUT_FORCES + _FORCE_COUNT
    if takes_forces and shape in _ANT_SHAPES_TODAY:
        return replace(view, kept_entries=_ANT_WITHOUT_FORCES, zero_entries=_FORCE_COUNT)
    if takes_forces and shape in _SHAPES_WITH_FORCES:
        return replace(view, kept_entries=shape[0] - _FORCE_COUNT, zero_entries=_FORCE_COUNT)
    return view


def _has_felt_forces(view: View, agent: AgentZip) -> bool:
    """The normaliser's means show that for the whole of training. Failing that, the last observation may show it."""
    sample = view.normaliser.mean if view.normaliser else agent.last_observation
    if not isinstance(sample, np.ndarray):
        return False
    stop = sample.shape[-1] - 1 if view.horizon else sample.shape[-1]
    return bool(sample[..., stop - _FORCE_COUNT : stop].any())
