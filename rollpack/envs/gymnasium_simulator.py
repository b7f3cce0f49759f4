"""The simulator for any Gymnasium environment. Each lane has an environment object of its own."""

import copy
import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollpack.common import global_generators, trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.dataset.storage.episode_table import UNREPORTED
from rollpack.envs import true_endings
from rollpack.envs.base import Outcome
from rollpack.envs.inspection import mujoco_data
from rollpack.envs.rounding import RoundingWatch
from rollpack.envs.success import success_after
from rollpack.errors import LaneError

# The pause after collecting garbage is this many times as long as the collecting took.
_GARBAGE_PAUSE_FACTOR = 20


class GymnasiumSimulator:
    """Steps Gymnasium environments one after another, and checks what they give against their spaces."""

    def __init__(
        self,
        factory: Callable[..., gymnasium.Env[Any, Any]],
        observation_space: Space,
        action_space: Space,
        lanes: int,
        *,
        with_infos: bool = False,
        reuse: bool = False,
        factory_takes_seed: bool = False,
        watch_rounding: bool = False,
    ) -> None:
        self._envs = LaneEnvs(factory, reuse, factory_takes_seed)
        self._generator_states = global_generators.LaneStates()
        self._with_infos = with_infos
        self._rounding = RoundingWatch() if watch_rounding else None
        self._action_space = action_space
        self._observation_keys = spaces.keys_by_path(observation_space, "observations")
        self._observations = {
            path: np.zeros((lanes, *spec.shape), spec.dtype)
            for path, spec in spaces.specs_by_path(observation_space, "observations").items()
        }
        # An array of this dtype and shape needs no further check.
        self._usual_forms = {
            path: (kept.dtype, kept.shape[1:]) for path, kept in self._observations.items() if kept.dtype.kind != "S"
        }
        self._stability_checks: dict[int, Any] = {}  # This stays empty unless the environment runs on MuJoCo.
        self._success = np.zeros(lanes, np.int8)
        self.reset_info: Any = None
        self.current_lane = np.zeros(1, np.int64)

    @property
    def env_making_seconds(self) -> float:
        return self._envs.env_making_seconds

    def reset(self, lane: int, seed: int) -> Arrays:
        env = self._envs.prepare(lane, seed)
        self._generator_states.begin(lane, seed, "an environment")
        observation, self.reset_info = env.reset(seed=seed)
        self._generator_states.save(lane)
        if self._rounding:
            self._rounding.begin(lane)
        self._keep_observation(lane, observation)
        self._success[lane] = UNREPORTED
        data = mujoco_data(env)
        if data is not None:
            from rollpack.envs.mujoco.stability import StabilityCheck

            self._stability_checks[lane] = StabilityCheck(data)
        return {path: np.array(values[lane]) for path, values in self._observations.items()}

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {path: values.take(lanes, axis=0) for path, values in self._observations.items()}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        rewards = np.empty(len(lanes))
        terminated = np.empty(len(lanes), bool)
        truncated = np.empty(len(lanes), bool)
        infos = []
        env_actions = self._action_for_each_env(actions, len(lanes))
        # This loop runs once for each lane and step, so it uses local names, and a memoryview of the array.
        envs, current_lane = self._envs.by_lane, self.current_lane.data
        swaps_generators = global_generators.count_in_use()
        dtype, shape = self._usual_forms.get("observations", (None, None))
        for row, lane in enumerate(lanes.tolist()):
            current_lane[0] = lane
            if swaps_generators:
                self._generator_states.load(lane)
            observation, reward, terminated[row], truncated[row], info = envs[lane].step(env_actions[row])
            if swaps_generators:
                self._generator_states.save(lane)
            rewards[row] = reward.item() if isinstance(reward, np.ndarray) else reward
            if self._stability_checks:
                self._stability_checks[lane].raise_if_unstable(lane)
            if type(observation) is np.ndarray and observation.shape == shape and observation.dtype == dtype:
                self._observations["observations"][lane] = observation
            else:
                self._keep_observation(lane, observation)
            if info:
                self._success[lane] = success_after(info, self._success[lane])
            if self._with_infos:
                infos.append(trees.map_leaves(_copy_if_mutable, info, branches=(dict,)))
        if self._rounding:
            for lane in lanes[terminated | truncated].tolist():
                self._rounding.check(lane)
        columns = {**self.observe(lanes), "rewards": rewards}
        return Outcome(columns, terminated, truncated, infos if self._with_infos else None, self._success[lanes])

    def backend(self, lane: int) -> Any:
        # Rendering may draw random numbers too. That state is not saved, so that pictures cannot change an episode.
        self._generator_states.load(lane)
        return self._stability_checks[lane].data if lane in self._stability_checks else self._envs.by_lane[lane]

    def environment(self, lane: int) -> gymnasium.Env[Any, Any]:
        return self._envs.by_lane[lane]

    def close(self) -> None:
        self._envs.close()

    def _action_for_each_env(self, actions: Arrays, count: int) -> list[Any]:
        def rows_of(path: str, spec: Spec) -> list[Any]:
            if spec.kind == "Discrete":
                return actions[path].tolist()
            # Each environment gets a copy, because it may change the array that it is given.
            return [np.array(row) for row in actions[path]]

        return trees.unzip(spaces.map_columns(self._action_space, "actions", rows_of), count)

    def _keep_observation(self, lane: int, observation: Any) -> None:
        """Copies the observation at once, since an environment may reuse its buffers."""
        for path, keys in self._observation_keys.items():
            value, kept = trees.value_at(observation, keys) if keys else observation, self._observations[path]
            if type(value) is np.ndarray and (value.dtype, value.shape) == self._usual_forms.get(path):
                kept[lane] = value
                continue
            if kept.dtype.kind == "S":
                kept[lane] = _encoded(value, kept.itemsize, lane, path)
                continue
            given = np.asarray(value)
            if given.shape != kept.shape[1:]:
                raise LaneError(lane, f"{path} has shape {given.shape}, but its space says {kept.shape[1:]}")
            try:
                with np.errstate(over="raise"):
                    kept[lane] = given
            except FloatingPointError:
                raise LaneError(lane, f"{path} has values too large for {kept.dtype}. Set record.float64") from None
            if self._rounding and given.dtype == np.float64 and kept.dtype == np.float32:
                self._rounding.note(lane, path, given)
            if kept.dtype.kind != "f" and given.dtype != kept.dtype and (kept[lane] != given).any():
                raise LaneError(lane, f"{path} has values that its space's dtype, {kept.dtype}, cannot hold")


class LaneEnvs:
    """Holds each lane's environment object.

    Each episode gets a new one, since `reset` often leaves something of the last episode behind. With `reuse`, a lane
    keeps one for all of its episodes. With `factory_takes_seed`, each is made for one episode, so none can be kept.
    """

    def __init__(
        self, factory: Callable[..., gymnasium.Env[Any, Any]], reuse: bool, factory_takes_seed: bool = False
    ) -> None:
        self._factory = factory
        self._reuse = reuse and not factory_takes_seed
        self._factory_takes_seed = factory_takes_seed
        self._generator_states = global_generators.LaneStates()
        self._generators_when_made: dict[int, int] = {}
        self._next_garbage_at = 0.0
        self.by_lane: dict[int, gymnasium.Env[Any, Any]] = {}
        self.env_making_seconds = 0.0  # This is the time that `reuse` would have saved.

    def prepare(self, lane: int, seed: int) -> gymnasium.Env[Any, Any]:
        """The lane's object for the episode of this seed. It has not been reset yet."""
        # An object is not kept if it may have been made with numbers from a global generator that nobody had seeded.
        if self._reuse and self._generators_when_made.get(lane) == global_generators.count_in_use():
            return self.by_lane[lane]
        started, is_replacement = time.perf_counter(), lane in self.by_lane
        if is_replacement:
            self._discard(lane)
        # An object that serves several episodes must be the same whichever of them comes first.
        self._generator_states.begin(lane, 0 if self._reuse else seed, "making an environment")
        self.by_lane[lane] = self._factory(seed) if self._factory_takes_seed else self._factory()
        self._generators_when_made[lane] = global_generators.count_in_use()
        if is_replacement and not self._reuse and not self._factory_takes_seed:
            self.env_making_seconds += time.perf_counter() - started
        return self.by_lane[lane]

    def close(self) -> None:
        while self.by_lane:
            self.by_lane.popitem()[1].close()

    def _discard(self, lane: int) -> None:
        innermost = weakref.ref(self.by_lane[lane].unwrapped)
        self.by_lane[lane].close()
        true_endings.release(self.by_lane.pop(lane))
        # An object that refers to itself waits for Python's collector, which counts objects and not their bytes. Left
        # to that, thousands of large environments could pile up.
        started = time.perf_counter()
        if innermost() is not None and started >= self._next_garbage_at:
            gc.collect()
            self._next_garbage_at = started + _GARBAGE_PAUSE_FACTOR * (time.perf_counter() - started)


def _encoded(text: Any, most_bytes: int, lane: int, path: str) -> bytes:
    if not isinstance(text, str):
        raise LaneError(lane, f"{path} is {text!r:.80}, but its space says text")
    content = text.encode()
    if len(content) > most_bytes:
        raise LaneError(lane, f"{path} has a text of {len(content):,} bytes, and there is room for {most_bytes:,}")
    if content.endswith(b"\0"):
        raise LaneError(lane, f"{path} has a text that ends in a zero byte, which cannot be stored")
    return content


def _copy_if_mutable(value: Any) -> Any:
    """Copies an info value that the environment could change at its next step."""
    return copy.deepcopy(value) if isinstance(value, np.ndarray | list | tuple) else value
