"""Keeps an episode that is being made again on the path of the stored one."""

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.replay.episode_maker import StoredSteps


class WithStoredActions(SimulatorWrapper):
    """Steps a simulator with an episode's stored actions, while the rollout records those that the policy chooses.

    So the policy and the environment are each compared at every step, whatever the other has done before.
    """

    def __init__(self, simulator: Simulator, stored: ColumnReader) -> None:
        super().__init__(simulator)
        self._row_by_seed = {int(seed): row for row, seed in enumerate(stored.table["seed"])}
        self._actions = StoredSteps(stored, stored.layout.action_specs)

    def reset(self, lane: int, seed: int) -> Arrays:
        self._actions.begin(lane, self._row_by_seed[seed])
        return self._simulator.reset(lane, seed)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        return self._simulator.step(lanes, actions | self._actions.advance(lanes))
