"""The simulator for any Gymnasium environment. Each lane has an environment object of its own."""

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
from rollpack.envs.observations import LaneObservations, copy_of_info
from rollpack.envs.success import success_after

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
        self._action_space = action_space
        self._observations = LaneObservations(observation_space, lanes, watch_rounding)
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
        first_rows = self._observations.begin(lane, observation)
        self._success[lane] = UNREPORTED
        data = mujoco_data(env)
        if data is not None:
            from rollpack.envs.mujoco.stability import StabilityCheck

            self._stability_checks[lane] = StabilityCheck(data)
        return first_rows

    def observe(self, lanes: np.ndarray) -> Arrays:
        return self._observations.of(lanes)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        rewards = np.empty(len(lanes))
        terminated = np.empty(len(lanes), bool)
        truncated = np.empty(len(lanes), bool)
        infos = []
        env_actions = self._action_for_each_env(actions, len(lanes))
        # This loop runs once for each lane and step, so it uses local names, and a memoryview of the array.
        envs, current_lane = self._envs.by_lane, self.current_lane.data
        swaps_generators = global_generators.count_in_use()
        dtype, shape = self._observations.usual_forms.get("observations", (None, None))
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
                self._observations.arrays["observations"][lane] = observation
            else:
                self._observations.keep(lane, observation)
            if info:
                self._success[lane] = success_after(info, self._success[lane])
            if self._with_infos:
                infos.append(copy_of_info(info))
        self._observations.end(lanes, terminated, truncated)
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


class _QuickDiscrete(gymnasium.spaces.Discrete):
    """Gives the same answers as Discrete, whose `contains` takes a third of CartPole's step."""

    def contains(self, x: Any) -> bool:
        return bool(0 <= x < self.n) if type(x) is int else super().contains(x)


def with_quick_action_check(env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
    space = env.unwrapped.action_space
    if isinstance(space, gymnasium.spaces.Discrete) and space.start == 0:
        env.unwrapped.action_space = _QuickDiscrete(space.n)
    return env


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
