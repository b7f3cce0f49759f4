"""Keeps an episode that is being made again on the path of the stored one."""

from typing import Any

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator


class WithStoredActions:
    """Steps a simulator with an episode's stored actions, while the rollout records those that the policy chooses.

    So the policy and the environment are each compared at every step, whatever the other has done before.
    """

    def __init__(self, simulator: Simulator, stored: ColumnReader) -> None:
        self._simulator = simulator
        self._stored = stored
        self._row_by_seed = {int(seed): row for row, seed in enumerate(stored.table["seed"])}
        self._actions: dict[int, Arrays] = {}
        self._next_steps: dict[int, int] = {}

    @property
    def current_lane(self) -> np.ndarray:
        return self._simulator.current_lane

    @current_lane.setter
    def current_lane(self, array: np.ndarray) -> None:
        self._simulator.current_lane = array

    def reset(self, lane: int, seed: int) -> Arrays:
        row = self._row_by_seed[seed]
        self._actions[lane] = {path: self._stored.as_stored(path, row) for path in self._stored.layout.action_specs}
        self._next_steps[lane] = 0
        return self._simulator.reset(lane, seed)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        places = [(self._actions[lane], self._next_steps[lane]) for lane in lanes.tolist()]
        for lane in lanes.tolist():
            self._next_steps[lane] += 1
        stored_actions = {
            path: np.array([columns[path].take(step, axis=0, mode="clip") for columns, step in places])
            for path in self._stored.layout.action_specs
        }
        return self._simulator.step(lanes, actions | stored_actions)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._simulator, name)
