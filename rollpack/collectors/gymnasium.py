"""Any Gymnasium environment, or a custom one of Sample Factory's."""

import functools
import os
import sys
from collections.abc import Callable
from contextlib import closing
from operator import methodcaller
from typing import Any

import gymnasium
import numpy as np

from rollpack.collectors.base import RecordSettings, refuse_other_keys
from rollpack.dataset import spaces
from rollpack.dataset.gym_spaces import from_gymnasium
from rollpack.dataset.layout import Column, Layout, observation_columns, step_columns
from rollpack.dataset.spaces import Arrays, Space
from rollpack.envs import factories
from rollpack.envs.as_stored import AsStored
from rollpack.envs.base import Simulator
from rollpack.envs.general import GymnasiumSimulator, mujoco_data
from rollpack.envs.probes import Probe, picture_probe
from rollpack.envs.settings import EnvSettings
from rollpack.errors import InputError, one_line, require
from rollpack.policies.base import Actor, PolicyActor


def collector(env: EnvSettings, record: RecordSettings, trained_on: dict[str, Any]) -> "GymnasiumCollector":
    name = env.id or ""
    if factories.is_custom_sample_factory_env(name):
        refuse_other_keys(env, ["sample_factory_config"])
        config = env.sample_factory_config or trained_on.get("sample_factory_config", "{}")
        env = env.model_copy(update={"sample_factory_config": config})
        return GymnasiumCollector(factories.SampleFactoryFactory(name, config), env, record)
    spec = factories.find_spec(name)
    refuse_other_keys(env, ["kwargs"])
    return GymnasiumCollector(*registered(spec, env), record)


def registered(spec: Any, env: EnvSettings) -> tuple[factories.GymnasiumFactory, EnvSettings]:
    limit = env.max_episode_steps or spec.max_episode_steps
    env = env.model_copy(update={"id": spec.id, "max_episode_steps": limit, "kwargs": env.kwargs or None})
    return factories.GymnasiumFactory(spec, limit, env.kwargs or {}), env


class GymnasiumCollector:
    def __init__(
        self, factory: Callable[..., gymnasium.Env[Any, Any]], env: EnvSettings, record: RecordSettings
    ) -> None:
        self.factory, self.record = factory, record
        self.assets: dict[str, str] = {}
        try:
            with closing(factory()) as example:
                observations = from_gymnasium(example.observation_space)
                # Always float32, so that no choice of what to record changes what the environment is given.
                actions = spaces.as_float32(from_gymnasium(example.action_space), inward=True)
                physics = mujoco_data(example)
                self.steps_per_second = float(example.metadata.get("render_fps") or 30)
                self.probes = self._own_probes() if physics is None else self._mujoco_probes(example, physics)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot make {env.id}: {one_line(error)}") from error
        if not record.float64:
            observations = spaces.as_float32(observations)

        continuous = any(spec.continuous for spec in spaces.leaves(actions, "").values())
        self.env = env.model_copy(update={"clip_actions": env.clip_actions is not False if continuous else None})
        columns = observation_columns(observations) | step_columns(actions, record.float_dtype)
        if self.env.clip_actions:
            columns |= {raw: Column(spec.dtype, spec.shape) for raw, spec in _clipped(actions).values()}
        columns |= {path: probe.column for path, probe in self.probes.items()}
        self.layout = Layout(observations, actions, columns)
        self.lanes = 8 if any(column.image_chunk for column in columns.values()) else 32
        self.libraries = ["gymnasium"] if physics is None else ["gymnasium", "mujoco"]

    def _mujoco_probes(self, example: gymnasium.Env[Any, Any], physics: Any) -> dict[str, Probe]:
        from rollpack.envs.mujoco_camera import Camera, joint_state

        probes = {}
        if self.record.sim_state:
            column = Column(np.dtype(np.float64), joint_state(physics).shape, extra_row=True)
            probes["sim_state"] = Probe(column, joint_state)
        if pixels := self.record.pixels:
            camera = Camera(example.unwrapped, pixels.size, pixels.camera)
            probes["pixels"], self.assets["renderer"] = picture_probe(camera, camera.size, None), camera.backend
        return probes

    def _own_probes(self) -> dict[str, Probe]:
        require(not self.record.sim_state, "record.sim_state is for Atari and MuJoCo alone")
        if not (pixels := self.record.pixels):
            return {}
        require(not pixels.camera, "record.pixels.camera is for MuJoCo alone")
        for driver in () if _has_display() else ("SDL_VIDEODRIVER", "SDL_AUDIODRIVER"):
            os.environ.setdefault(driver, "dummy")  # or pygame complains of the missing desktop
        with closing(self.factory(render_mode="rgb_array")) as example:
            example.reset(seed=0)
            picture: Any = example.render()
        require(np.ndim(picture) == 3 and picture.shape[2] == 3, "This environment does not render RGB pictures")
        return {"pixels": picture_probe(methodcaller("render"), picture.shape[:2], pixels.size)}

    def simulator(self, lanes: int) -> Simulator:
        draws_itself = self.record.pixels and "renderer" not in self.assets
        factory = functools.partial(self.factory, render_mode="rgb_array") if draws_itself else self.factory
        layout, infos = self.layout, bool(self.record.infos)
        return GymnasiumSimulator(factory, layout.observation_space, layout.action_space, lanes, infos=infos)

    def actor(self, policy: PolicyActor, simulator: Simulator) -> Actor:
        return ClippingActor(policy, self.layout.action_space) if self.env.clip_actions else policy

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        if "mujoco" in self.libraries and kwargs.get("render_mode") not in (None, "human") and not _has_display():
            from rollpack.envs.mujoco_camera import find_backend

            os.environ["MUJOCO_GL"] = find_backend()
        env = self.factory(**kwargs)
        if self.env.sample_factory_config is not None and self.env.max_episode_steps:
            env = gymnasium.wrappers.TimeLimit(env, self.env.max_episode_steps)
        return AsStored(env, self.layout.observation_space)


def _has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _clipped(action_space: Space) -> dict[str, tuple[str, spaces.Spec]]:
    """For each continuous action column: where its unclipped values go, and its spec."""
    specs = spaces.leaves(action_space, "actions")
    return {path: (f"infos/raw_{path}", spec) for path, spec in specs.items() if spec.continuous}


class ClippingActor:
    def __init__(self, policy: Actor, action_space: Space) -> None:
        self._policy = policy
        self._clipped = {path: (raw, *spec.bounds()) for path, (raw, spec) in _clipped(action_space).items()}

    def begin(self, lane: int, seed: int) -> None:
        self._policy.begin(lane, seed)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        decision = self._policy.act(lanes, observations)
        for path, (raw, low, high) in self._clipped.items():
            decision[raw] = decision[path]
            decision[path] = np.minimum(np.maximum(decision[raw], low), high)
        return decision
