"""Any Gymnasium environment: the family of the ids that no other claims, and the collector that most families use."""

import functools
import os
from collections.abc import Callable
from contextlib import closing
from operator import methodcaller
from typing import Any, TypeVar

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollpack.collectors.base import (
    Collector,
    GymnasiumSpec,
    Instruction,
    TaskFamily,
    VectorFacts,
    in_agent_steps,
    registered_spec,
)
from rollpack.collectors.settings import EnvKeys, GymnasiumKeys, RecordSettings, WrappingKeys, variation_of, wrapping_of
from rollpack.common import trees
from rollpack.common.settings import changed
from rollpack.common.versions import packages_behind
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import from_gymnasium
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.envs import carried_state, rounding
from rollpack.envs.as_stored import AsStored, PixelsAsStored
from rollpack.envs.base import Simulator
from rollpack.envs.factories import GymnasiumFactory, choose_mujoco_backend, find_spec, has_display, renders_off_screen
from rollpack.envs.gymnasium_simulator import GymnasiumSimulator, with_quick_action_check
from rollpack.envs.inspection import layers_of, mujoco_data, mujoco_model
from rollpack.envs.probes import Probe, picture_probe
from rollpack.envs.stacking import StackedSimulator
from rollpack.envs.true_endings import keep_true_endings
from rollpack.envs.variation import Draws, VariationColumns
from rollpack.envs.variation_trials import try_variation
from rollpack.envs.varied_env import VariedEnv, with_drawn
from rollpack.errors import InputError, one_line, require
from rollpack.policies.base import Actor, PolicyActor, TrainingEnv

AnyKeys = TypeVar("AnyKeys", bound=GymnasiumKeys)

_LANES = 32
_LANES_WITH_IMAGES = 8
# The array maths of a step costs much the same for any number of lanes, so many lanes pay off where steps are cheap.
LANES_FOR_CHEAP_STEPS = 256
# A test shows of each of these that `reset` forgets the last episode. None of them resets itself.
CLASSIC_TASKS = (
    "Acrobot",
    "Blackjack",
    "CartPole",
    "CliffWalking",
    "CliffWalkingSlippery",
    "FrozenLake",
    "FrozenLake8x8",
    "MountainCar",
    "MountainCarContinuous",
    "Pendulum",
    "Taxi",
)
_CLASSIC_PACKAGES = ("gymnasium.envs.classic_control.", "gymnasium.envs.toy_text.")


class GymnasiumFamily(TaskFamily[GymnasiumKeys]):
    """Every environment in Gymnasium's registry that no other family claims."""

    keys: type[GymnasiumKeys] = GymnasiumKeys

    def claims(self, env: GymnasiumKeys) -> bool:
        return True

    def require_known(self, env: GymnasiumKeys) -> None:
        find_spec(str(env.id))

    def collector(self, env: GymnasiumKeys, record: RecordSettings, training: TrainingEnv) -> Collector:
        factory = factory_for(find_spec(str(env.id)), env)
        is_classic = factory.spec.name in CLASSIC_TASKS and str(factory.spec.entry_point).startswith(_CLASSIC_PACKAGES)
        # An argument may have an object draw something once, as FrozenLake's `map_name` can.
        is_changed = env.kwargs or env.wrappers or env.vary or record.pixels
        collector = ClassicCollector if is_classic and not is_changed else GymnasiumCollector
        return collector(factory, settled_by(factory, env), record)

    def known_names(self) -> list[str]:
        return list(gymnasium.registry)

    def gymnasium_spec(self, env: GymnasiumKeys) -> GymnasiumSpec | None:
        return registered_spec(env.id, env.kwargs or {})


def factory_for(spec: EnvSpec, env: GymnasiumKeys) -> GymnasiumFactory:
    """A factory with the recipe's arguments and time limit. Its limit counts frames, and the recipe's counts steps."""
    frame_limit = spec.max_episode_steps
    if env.max_episode_steps and env.max_episode_steps != in_agent_steps(frame_limit, env):
        frame_limit = env.max_episode_steps * (env.frame_skip or 1)
    return GymnasiumFactory(spec, frame_limit, env.kwargs or {})


def settled_by(factory: GymnasiumFactory, env: AnyKeys) -> AnyKeys:
    """The [env] table, with the exact id and the time limit that the factory will use."""
    limit = in_agent_steps(factory.max_episode_steps, env)
    return changed(env, id=factory.spec.id, max_episode_steps=limit, kwargs=factory.kwargs or None)


class GymnasiumCollector:
    """Runs any Gymnasium environment. A family may use it as it is, or extend it.

    Each episode gets a new environment object, unless `env.reuse` or a subclass vouches for the environment.
    """

    known_to_repeat = False
    is_reusable = False  # If true, its objects are reused although its episodes are checked.
    may_report_success = True
    mends_endings = True  # An environment that resets itself gives its true final observation.
    indifferent_to: frozenset[str] = frozenset()
    expert: Callable[..., Any] | None = None
    instruction: Instruction = None
    vector: VectorFacts | None = None
    upside_down_cameras: frozenset[str] = frozenset()
    updates_its_poses = False  # If true, a step on MuJoCo leaves no poses of an earlier instant. See poses.py.

    def __init__(self, factory: Callable[..., gymnasium.Env[Any, Any]], env: EnvKeys, record: RecordSettings) -> None:
        """Makes one environment to learn its spaces. `factory` takes `render_mode`, and is pickled for the workers."""
        self.factory = factory
        self.record = record
        self.assets: dict[str, str] = {}
        self._wrapping = wrapping_of(env)
        self._variation = variation_of(env)
        if self._wrapping.wrappers:  # Wrappers are the user's code, which nobody has vouched for.
            self.known_to_repeat = False
            self.may_report_success = True
        reuse = env.reuse if isinstance(env, WrappingKeys) else None
        self._reuse = (self.known_to_repeat or self.is_reusable) if reuse is None else reuse

        try:
            with closing(self._make()) as example:
                observation_space = from_gymnasium(example.observation_space)
                # Actions are float32 whatever `record.float64` says, so that recording never changes an episode.
                action_space = spaces.as_float32(from_gymnasium(example.action_space), inward=True)
                self.frame_rate = self._frames_per_second(example) / self._wrapping.frame_skip
                self.has_action_masks = any("action_masks" in dir(layer) for layer in layers_of(example))
                self._on_mujoco = mujoco_data(example) is not None
                self.libraries = self._libraries_of(example)
                self.probes = self._probes_for(example)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"Cannot make {env.id}: {one_line(error)}") from error
        if any(spec.kind == "Text" for spec in trees.leaves(action_space)):
            raise InputError(f"{env.id} takes text as its action, and rollpack stores text in observations only.")

        has_float64 = any(spec.dtype == np.float64 for spec in trees.leaves(observation_space))
        self._narrows_observations = has_float64 and not record.float64
        self._watches_rounding = False
        self._frame_space = spaces.as_float32(observation_space) if self._narrows_observations else observation_space

        has_continuous_actions = any(spec.continuous for spec in trees.leaves(action_space))
        self.env = changed(env, clip_actions=env.clip_actions is not False if has_continuous_actions else None)
        self.layout = self._layout_for(action_space)
        has_images = any(column.image_chunk for column in self.layout.columns.values())
        self.lanes = _LANES_WITH_IMAGES if has_images else _LANES

    def vet(self) -> None:
        """Refuses an environment whose episodes would not be what its author means. A replay does without this."""
        if self._variation:
            try_variation(functools.partial(self._make_varied, held=True), self._variation, self.record.sim_state)
        if self.known_to_repeat:
            return
        self._vet_what_is_carried_over()
        if self._narrows_observations:
            is_blurred = self._finding_of(rounding.is_blurred_from_the_start)
            require(not is_blurred, f"An observation of {self.env.id} {rounding.BLURRED}")
            self._watches_rounding = True  # Values may also grow large later.

    def simulator(self, lanes: int) -> Simulator:
        simulator = self._unstacked_simulator(lanes)
        if self._needs_current_poses:
            from rollpack.envs.mujoco.poses import WithCurrentPoses

            simulator = WithCurrentPoses(simulator)
        if self._variation:
            simulator = VariationColumns(simulator, self._variation, lanes)
        return StackedSimulator(simulator, self.layout, lanes) if self.env.frame_stack else simulator

    def actor(self, policy: PolicyActor, simulator: Simulator) -> Actor:
        return ClippingActor(policy, self.layout) if self.env.clip_actions else policy

    def make_env(self, pixels: bool = False, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        if pixels:
            env = self.make_env(**kwargs | self._arguments_for_pixels())
            if not self._needs_current_poses:
                return PixelsAsStored(env, self.probes, lambda env: mujoco_data(env) or env)
            from rollpack.envs.mujoco.poses import CurrentPoses

            current = CurrentPoses()
            return PixelsAsStored(env, self.probes, lambda env: current(mujoco_data(env)))
        if self._on_mujoco and renders_off_screen(kwargs):
            choose_mujoco_backend()
        return AsStored(self._with_time_limit(self._make(**kwargs)), self.layout)

    @property
    def _has_camera_list(self) -> bool:
        """A list's views are upright and current. One name shows what the environment's own `render` would."""
        return self.record.pixels is not None and isinstance(self.record.pixels.camera, list)

    @property
    def _needs_current_poses(self) -> bool:
        return self._has_camera_list and self._on_mujoco and not self.updates_its_poses

    def _layout_for(self, action_space: Space) -> Layout:
        layout = Layout.of_spaces(self._frame_space, action_space, self.record.float_dtype)
        if self.env.frame_stack:
            layout = layout.with_stacked_observations(self.env.frame_stack)
        if self.env.clip_actions:
            clipped = _continuous_actions(layout)
            raw = {_raw_path(path): Column(spec.dtype, spec.shape) for path, spec in clipped.items()}
            layout = layout.with_columns(raw)
        layout = layout.with_columns(self._variation.columns)
        return layout.with_columns({path: probe.column for path, probe in self.probes.items()})

    def _vet_what_is_carried_over(self) -> None:
        carried_state.refuse_learning(self._finding_of(carried_state.learning_wrapper))
        unseeded = self._finding_of(carried_state.what_ignores_the_seed)
        require(
            unseeded is None,
            f"{self.env.id} seeds itself: {unseeded} ignores the seed that reset is given, so it would be the same in "
            "every episode. In its reset, call super().reset(seed=seed) and draw from self.np_random, or pass the seed "
            "on with a wrapper in env.wrappers",
        )

    def _finding_of(self, test: Callable[[Callable[[], gymnasium.Env[Any, Any]]], Any]) -> Any:
        draws = self._variation.draws(0)  # They are held, since draws that follow the seed would hide what ignores it.
        try:
            return test(lambda: self._make_varied(draws, held=True) if draws else self._make())
        except Exception:
            # Either the environment forbids random actions, or the workers will meet this fault and name its episode.
            return None

    def _make(self, seed: int = 0, /, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """The recipe's environment. Under `env.vary` it begins with the draws of `seed`, and each reset draws anew."""
        if self._variation:
            return self._make_varied(self._variation.draws(seed), held=False, kwargs=kwargs)
        return self._make_inner(kwargs, drawn={})

    def _make_varied(self, draws: Draws, held: bool, kwargs: dict[str, Any] | None = None) -> VariedEnv:
        make_inner = functools.partial(self._make_inner, kwargs or {})
        return VariedEnv(make_inner, self._variation, self._wrapping.reset_options or {}, draws, held)

    def _make_inner(self, kwargs: dict[str, Any], drawn: dict[str, Any]) -> gymnasium.Env[Any, Any]:
        """The environment with its wrappers, for one set of drawn arguments. The caller's `kwargs` override those."""
        if drawn:
            # A drawn name with dots changes one entry of a table, which keeps its other entries.
            fixed = getattr(self.factory, "arguments", {})
            tables = {name.partition(".")[0] for name in drawn if "." in name}
            kwargs = with_drawn({name: fixed.get(name) or {} for name in tables}, drawn) | kwargs
        env = self._wrapping.apply(self.factory(**kwargs))
        if self.mends_endings and not self.known_to_repeat:
            keep_true_endings(env, state_is_recorded=bool(self.record.pixels or self.record.sim_state))
        return env

    def _make_for_a_lane(self, seed: int = 0) -> gymnasium.Env[Any, Any]:
        return self._make(seed, **self._arguments_for_pixels())

    def _unstacked_simulator(self, lanes: int) -> Simulator:
        return GymnasiumSimulator(
            self._make_for_a_lane,
            self._frame_space,
            self.layout.action_space,
            lanes,
            with_infos=bool(self.record.infos),
            reuse=self._reuse,
            factory_takes_seed=bool(self._variation.names_in("kwargs")),
            watch_rounding=self._watches_rounding,
        )

    def _arguments_for_pixels(self) -> dict[str, Any]:
        return {"render_mode": "rgb_array"} if self.record.pixels and not self._on_mujoco else {}

    def _frames_per_second(self, example: gymnasium.Env[Any, Any]) -> float:
        # `render_fps` is rounded in MuJoCo's tasks, and is only a pleasant speed in some others, such as Pendulum.
        seconds = getattr(example.unwrapped, "dt", None)
        if isinstance(seconds, float) and seconds > 0:
            return 1 / seconds
        return float(example.metadata.get("render_fps") or 0)

    def _libraries_of(self, example: gymnasium.Env[Any, Any]) -> list[str]:
        return packages_behind(layers_of(example))

    def _probes_for(self, example: gymnasium.Env[Any, Any]) -> dict[str, Probe]:
        if self._on_mujoco:
            return self._mujoco_probes(example)
        require(not self.record.sim_state, "record.sim_state is for Atari and MuJoCo alone")
        return self._rendering_probes()

    def _with_time_limit(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        """Adds a wrapper for the time limit that the rollout loop would apply, unless the factory has added one."""
        limit = self.env.max_episode_steps
        counts_our_steps = not self._wrapping.wrappers and self._wrapping.frame_skip == 1
        if limit is None or (counts_our_steps and getattr(self.factory, "max_episode_steps", None) == limit):
            return env
        return gymnasium.wrappers.TimeLimit(env, limit)

    def _mujoco_probes(self, example: gymnasium.Env[Any, Any]) -> dict[str, Probe]:
        from rollpack.envs.mujoco.camera import Camera, CameraForEachModel, View, joint_state
        from rollpack.envs.mujoco.model_factors import visible_targets

        probes = {}
        if self.record.sim_state:
            column = Column(np.dtype(np.float64), joint_state(mujoco_data(example)).shape, extra_row=True)
            probes["sim_state"] = Probe(column, joint_state)
        if pixels := self.record.pixels:
            varied = visible_targets(mujoco_model(example), self._variation.names_in("model"))
            camera = Camera(example.unwrapped, pixels.size, varied, fast=pixels.detail == "fast")
            take = CameraForEachModel(camera) if self._variation.names_in("kwargs") else camera
            for path, wanted in pixels.camera_by_path.items():
                number = camera.number_of(wanted)
                is_upside_down = number is not None and camera.names[number] in self.upside_down_cameras
                view = View(take, wanted, is_turned=is_upside_down and self._has_camera_list)
                probes[path] = picture_probe(view, camera.size, None)
            self.assets["renderer"] = camera.driver.description
        return probes

    def _rendering_probes(self) -> dict[str, Probe]:
        """The probe for `record.pixels`, where the environment draws its own pictures."""
        pixels = self.record.pixels
        if not pixels:
            return {}
        require(pixels.camera is None, "record.pixels.camera is for MuJoCo alone")
        if not has_display():  # Without these, pygame complains of the missing desktop.
            os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
            os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
        with closing(self._make(render_mode="rgb_array")) as example:
            example.reset(seed=0)
            picture: Any = example.render()
        require(np.ndim(picture) == 3 and picture.shape[2] == 3, "This environment does not render RGB pictures")
        return {"pixels": picture_probe(methodcaller("render"), picture.shape[:2], pixels.size)}


class ClassicCollector(GymnasiumCollector):
    """Runs one of Gymnasium's classic-control and toy-text tasks, as it comes."""

    is_reusable = True
    mends_endings = False

    def __init__(self, factory: GymnasiumFactory, env: EnvKeys, record: RecordSettings) -> None:
        super().__init__(factory, env, record)
        self.lanes = LANES_FOR_CHEAP_STEPS

    def _make_for_a_lane(self, seed: int = 0) -> gymnasium.Env[Any, Any]:
        return with_quick_action_check(super()._make_for_a_lane(seed))


class ClippingActor:
    """Clips continuous actions to their space, and records the unclipped ones too."""

    def __init__(self, policy: Actor, layout: Layout) -> None:
        self._policy = policy
        self._bounds = {path: spec.bounds() for path, spec in _continuous_actions(layout).items()}

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._policy.begin(lane, episode_id, noise_seed)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        decision = self._policy.act(lanes, observations)
        for path, (low, high) in self._bounds.items():
            decision[_raw_path(path)] = decision[path]
            decision[path] = np.minimum(np.maximum(decision[path], low), high)  # On small arrays np.clip is slower.
        return decision


def _continuous_actions(layout: Layout) -> dict[str, Spec]:
    return {path: spec for path, spec in layout.action_specs.items() if spec.continuous}


def _raw_path(action_path: str) -> str:
    return f"infos/raw_{action_path}"
