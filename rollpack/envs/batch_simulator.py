"""The simulator for a vector environment. Each lane is one row of its batch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rollpack.common import global_generators, trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space
from rollpack.dataset.storage.episode_table import UNREPORTED
from rollpack.envs.base import Outcome
from rollpack.envs.batches import Batch, random_seed, row_of
from rollpack.envs.observations import LaneObservations, copy_of_info
from rollpack.envs.success import AT_END_KEY, EVER_KEY, success_after
from rollpack.envs.true_endings import FINAL_INFO_KEY

_KEYS_THAT_MAY_TELL_SUCCESS = {EVER_KEY, AT_END_KEY, FINAL_INFO_KEY}


class BatchSimulator:
    """Steps all rows at once. One that has no episode repeats its last action, and nobody looks at the result.

    Unless the batch `seeds_each_episode`, it can only be reset as a whole. Its episodes must then go in rounds, as
    collectors/rounds.py has them, and their seeds play no part.
    """

    def __init__(
        self,
        make: Callable[[int | None], Batch],
        seeds_each_episode: bool,
        observation_space: Space,
        action_space: Space,
        *,
        with_infos: bool = False,
        watch_rounding: bool = False,
    ) -> None:
        self._batch = batch = make(0 if seeds_each_episode else None)
        self._seeds_each_episode = seeds_each_episode
        self._with_infos = with_infos
        self._action_space = action_space
        self._observations = LaneObservations(observation_space, batch.size, watch_rounding)
        batch.action_space.seed(0)
        self._actions = spaces.flatten(action_space, "actions", batch.for_all(batch.action_space.sample()))
        self._success = np.zeros(batch.size, np.int8)
        self._generator_states = global_generators.LaneStates()  # The whole batch counts as its lane 0.
        self._start_of_round: Any = None  # These are the observations and infos of a reset that no step has followed.
        self.reset_info: Any = None
        self.current_lane = np.zeros(1, np.int64)
        if seeds_each_episode:
            batch.reset_all(0)

    def reset(self, lane: int, seed: int) -> Arrays:
        if self._seeds_each_episode:
            observations, infos = self._seeded(seed, lambda: self._batch.reset_one(lane, seed))
        else:
            if self._start_of_round is None:
                # A seed that followed from an id could come up again in a resumed run, and repeat a whole round.
                fresh = random_seed()
                self._start_of_round = self._seeded(fresh, lambda: self._batch.reset_all(fresh))
            observations, infos = self._start_of_round
        self.reset_info = self._batch.info_of(infos, lane)
        self._success[lane] = UNREPORTED
        return self._observations.begin(lane, row_of(observations, lane))

    def observe(self, lanes: np.ndarray) -> Arrays:
        return self._observations.of(lanes)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        self._start_of_round = None
        for path, kept in self._actions.items():
            kept[lanes] = actions[path]
        # The environment gets copies, because it may change the arrays that it is given.
        copies = trees.map_leaves(np.copy, spaces.nest(self._action_space, "actions", self._actions))
        self._generator_states.load(0)
        step = self._batch.step(copies)
        self._generator_states.save(0)

        self._observations.keep_rows(lanes, step.observations, step.final_observations)
        terminated, truncated = step.terminated[lanes], step.truncated[lanes]
        self._observations.end(lanes, terminated, truncated)
        infos = []
        if self._with_infos or not isinstance(step.infos, dict) or _KEYS_THAT_MAY_TELL_SUCCESS & step.infos.keys():
            for lane, has_ended in zip(lanes.tolist(), (terminated | truncated).tolist(), strict=True):
                infos.append(self._batch.info_of(step.infos, lane, has_ended))
                self._success[lane] = success_after(infos[-1], self._success[lane])
        columns = {**self.observe(lanes), "rewards": step.rewards[lanes]}
        recorded = list(map(copy_of_info, infos)) if self._with_infos else None
        return Outcome(columns, terminated, truncated, recorded, self._success[lanes])

    def backend(self, lane: int) -> Any:
        return self._batch.env

    def environment(self, lane: int) -> Any:
        return self._batch.env

    def close(self) -> None:
        self._batch.close()

    def _seeded(self, seed: int, reset: Callable[[], tuple[Any, Any]]) -> tuple[Any, Any]:
        self._generator_states.begin(0, seed, "an environment")
        result = reset()
        self._generator_states.save(0)
        return result
