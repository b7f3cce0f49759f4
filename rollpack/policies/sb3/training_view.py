"""Shows an agent its environment as it saw it in training, or refuses an environment whose spaces differ.

A `Preprocessor` does to an observation what the wrappers did in training. What they remember becomes part of the
network's state.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.spaces import Spec, describe
from rollpack.errors import InputError, abridged, require
from rollpack.policies.base import ActorRequest
from rollpack.policies.sb3.agent_zip import AgentZip
from rollpack.policies.sb3.zoo import WHOLE_OBSERVATION, Normaliser, Wrappers

# TimeFeatureWrapper assumes this where the environment has no time limit.
_DEFAULT_HORIZON = 1000

# Under mujoco-py 2, the contact forces that end these tasks' observations were always zero.
_TASK_WITH_FORCES = re.compile(r"(Ant|Humanoid|HumanoidStandup)-v[23]")
_FORCE_COUNT = 84
_ANT_WITHOUT_FORCES = 27
_ANT_SHAPES_TODAY = ((27,), (105,))  # These are those of v4 and of v5.
_SHAPES_WITH_FORCES = ((111,), (376,))  # These are those of Ant-v4 when it is asked for them, and of Humanoid-v4.

# Some environments give the largest float32 where they have no bound.
_NO_BOUND = 1e30
_RANGES_OF_WRAPPERS = ((-1, 1), (0, 1), (-_NO_BOUND, _NO_BOUND))


@dataclass(frozen=True)
class View:
    """What stands between one array of the observation and the agent, in order."""

    newest_frame_only: bool = False  # The array is a stack, of which only the last frame is wanted.
    kept_entries: int | None = None  # A vector is cut to this length, and then gets `zero_entries` zeros.
    zero_entries: int = 0
    horizon: int | None = None  # The time feature counts down from this episode length. None means no time feature.
    normaliser: Normaliser | None = None
    stack: int = 1


class Preprocessor:
    """Applies a `View`, and then puts an image's channels first.

    Its state is the step count if there is a time feature, followed by the earlier frames of the stack.
    """

    def __init__(self, spec: Spec, view: View, device: str) -> None:
        horizon, normaliser, stack = view.horizon, view.normaliser, view.stack
        if view.newest_frame_only:
            spec = _single_frame(spec)
        self.space = cast(Any, to_gymnasium(spec))  # This is the space that the agent sees.
        self.state_size = 0
        self._view = view
        self._normalises_stacks = False
        self._normaliser: list[torch.Tensor] | None = None
        self._history_shape: list[int] | None = None
        self._channels_last = False
        if spec.kind != "Box":
            return

        shape = [*spec.shape[:-1], spec.shape[-1]]
        if view.kept_entries:
            shape = [view.kept_entries + view.zero_entries]
        if horizon:
            shape[-1] += 1
            self.state_size += 1
        if normaliser:
            # VecNormalize may have been put around VecFrameStack, rather than inside it.
            self._normalises_stacks = stack > 1 and normaliser.mean.size == stack * math.prod(shape)
            if list(normaliser.mean.shape) != shape and not self._normalises_stacks:
                frames, remainder = divmod(normaliser.mean.size, math.prod(shape))
                may_be_stacked = frames > 1 and not remainder
                hint = f" If the agent stacked frames, set env.frame_stack={frames}." if may_be_stacked else ""
                raise InputError(
                    f"The normaliser is for observations of shape {list(normaliser.mean.shape)}, not {shape}. "
                    f"Check --env.{hint}"
                )
            self._normaliser = [torch.tensor(part, dtype=torch.float64, device=device) for part in normaliser]
        is_image = is_image_space(self.space)
        channels_first = is_image and is_image_space_channels_first(self.space)
        self._channels_last = is_image and not channels_first
        stack_axis = 0 if channels_first else len(shape) - 1
        self._stack_axis_in_batch = stack_axis + 1
        if stack > 1:
            self._history_shape = list(shape)
            self._history_shape[stack_axis] *= stack - 1
            self.state_size += math.prod(self._history_shape)
            shape[stack_axis] *= stack
        if self._channels_last:
            shape = [shape[-1], *shape[:-1]]
        if is_image and not normaliser:
            self.space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        else:
            self.space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float32)

    @property
    def changes_nothing(self) -> bool:
        return not self._channels_last and self._view.normaliser is None and self._view == View()

    def __call__(self, value: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns what the agent sees, and the pieces of the next state."""
        next_state = []
        if self._view.newest_frame_only:
            value = value[:, -1]
        if self._view.kept_entries:
            value = torch.nn.functional.pad(value[:, : self._view.kept_entries], (0, self._view.zero_entries))
        if self._view.horizon:
            steps, state = state[:, :1], state[:, 1:]
            value = torch.cat([value.double(), 1 - steps.double() / self._view.horizon], dim=1)
            next_state.append(steps + 1)
        if not self._normalises_stacks:
            value = self._normalised(value)
        if self._history_shape:
            axis = self._stack_axis_in_batch
            frame_width = value.shape[axis]
            value = torch.cat([state.reshape(-1, *self._history_shape), value.float()], dim=axis)
            without_oldest_frame = value.narrow(axis, frame_width, value.shape[axis] - frame_width)
            next_state.append(without_oldest_frame.flatten(1))
        if self._normalises_stacks:
            value = self._normalised(value)
        if self._channels_last:
            value = value.permute(0, 3, 1, 2)
        return value, next_state

    def _normalised(self, value: torch.Tensor) -> torch.Tensor:
        if self._normaliser is None:
            return value
        mean, deviation, clip = self._normaliser
        return ((value - mean) / deviation).clamp(-clip, clip)


def _single_frame(stack: Spec) -> Spec:
    low, high = (bound[0] for bound in stack.bounds())
    is_one_choice = stack.kind == "MultiDiscrete" and len(stack.shape) == 1
    return Spec(stack.shape[1:], stack.dtype, low, high, "Discrete" if is_one_choice else stack.kind)


def preprocessors_for(
    agent: AgentZip, wrappers: Wrappers, env_id: str | None, request: ActorRequest
) -> dict[str | None, Preprocessor]:
    """A preprocessor for each key of the observation. `env_id` is the environment that the agent was trained in."""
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
    """The time limit that the time feature counts down from.

    A retired version of a task is taken to have had the time limit of the oldest one that is left.
    """
    limit = (wrappers.env_kwargs or {}).get("max_episode_steps")
    if limit:
        return int(limit)
    require(env_id, "The time feature needs the id of the agent's task. Restore args.yml, or end the zip's name in it")
    task = (env_id or "").rpartition("-v")[0]
    versions = [spec for spec in gymnasium.registry.values() if task and spec.id.rpartition("-v")[0] == task]
    registered = gymnasium.registry.get(env_id or "") or min(versions, key=lambda spec: spec.version or 0, default=None)
    return (registered.max_episode_steps if registered else None) or _DEFAULT_HORIZON


def _with_stack(view: View, spec: Spec, taken_shape: tuple[int, ...] | None, zoo_stack: int, env_stack: int) -> View:
    """The view with the stacking of frames that the agent needs.

    VecFrameStack joins frames along an axis that they have, and starts with zeros. `env.frame_stack` does neither.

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
    """Whether the agent saw contact forces other than zero.

    The normaliser's means show that for the whole of training. Failing that, the last observation may show it.
    """
    sample = view.normaliser.mean if view.normaliser else agent.last_observation
    if not isinstance(sample, np.ndarray):
        return False
    stop = sample.shape[-1] - 1 if view.horizon else sample.shape[-1]
    return bool(sample[..., stop - _FORCE_COUNT : stop].any())


def require_spaces_of_training(agent: AgentZip, wrappers: Wrappers, request: ActorRequest) -> None:
    assert isinstance(request.action_space, Spec), "the library takes no other action space"
    _require_same_actions(agent.action_space, request.action_space)
    if agent.is_of_version_1:  # Gym gave many tasks no bounds that have them in Gymnasium.
        return
    space = request.observation_space
    given: dict[Any, Any] = space if isinstance(space, dict) else {WHOLE_OBSERVATION: space}
    for key, trained in agent.observation_boxes.items():
        # VecNormalize gives an image other bounds.
        if key in given and not (key in wrappers.normalisers and not given[key].continuous):
            _require_same_scale(trained, given[key])


def _require_same_actions(trained: Spec | None, given: Spec) -> None:
    if trained is None or _are_alike(trained, given):
        return
    remedy = "Check --env, and set env.wrappers to what it was trained with."
    if trained.continuous and given.continuous and trained.shape == given.shape:
        low, high = map(_as_text, trained.bounds())
        wrapper = f'{{ name = "RescaleAction", kwargs = {{ min_action = {low}, max_action = {high} }} }}'
        remedy = f"If it was trained under RescaleAction, set env.wrappers = [{wrapper}]. If not, check --env."
    raise InputError(
        f"The agent's actions are {_with_bounds(trained)}, and this environment takes {_with_bounds(given)}. {remedy}"
    )


def _require_same_scale(trained: Spec, given: Spec) -> None:
    """Refuses observations that a wrapper rescaled in training.

    Versions of a task often differ in their bounds. But these ranges for all entries are the mark of a wrapper.
    """
    low, high = _bounds(trained)
    is_of_a_wrapper = any((low == lowest).all() and (high == highest).all() for lowest, highest in _RANGES_OF_WRAPPERS)
    if is_of_a_wrapper and trained.shape == given.shape and not _are_alike(trained, given):
        raise InputError(
            f"The agent's observations are {_with_bounds(trained)}, and this environment gives {_with_bounds(given)}. "
            "Set env.wrappers to what it was trained with, such as RescaleObservation. In the place of "
            "NormalizeObservation, write a wrapper that applies the statistics of training."
        )


def _are_alike(first: Spec, second: Spec) -> bool:
    if (first.kind, first.shape) != (second.kind, second.shape):
        return False
    return all(np.allclose(ours, theirs) for ours, theirs in zip(_bounds(first), _bounds(second), strict=True))


def _bounds(spec: Spec) -> list[np.ndarray]:
    return [bound.astype(np.float64).clip(-_NO_BOUND, _NO_BOUND) for bound in spec.bounds()]


def _with_bounds(spec: Spec) -> str:
    low, high = map(_as_text, spec.bounds())
    return f"{describe(spec)} from {low:.100} to {high:.100}"


def _as_text(bound: np.ndarray) -> str:
    """A bound as text, which is one number if all entries have the same."""
    values = [str(value) for value in bound.ravel()]
    return values[0] if len(set(values)) == 1 else f"[{', '.join(values)}]"
