"""Observations that are the latest few in a row, for `env.frame_stack`. Each is still recorded once."""

import numpy as np

from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper


class FrameStacks:
    """Each lane's stacks, oldest frame first. At the start of an episode they are full of its first frame."""

    def __init__(self, layout: Layout, lanes: int) -> None:
        self._stacks = {
            path: np.zeros((lanes, *column.stacked_shape), column.dtype)
            for path, column in layout.columns.items()
            if column.stack
        }

    def begin(self, lane: int, frames: Arrays) -> None:
        for path, stacks in self._stacks.items():
            stacks[lane] = frames[path]

    def push(self, lanes: np.ndarray, frames: Arrays) -> None:
        """Adds the newest frame to these lanes' stacks. `frames` has a row for each lane."""
        for path, stacks in self._stacks.items():
            stacks[lanes, :-1] = stacks[lanes, 1:]
            stacks[lanes, -1] = frames[path]

    def of(self, lanes: np.ndarray) -> Arrays:
        return {path: stacks[lanes] for path, stacks in self._stacks.items()}


class StackedSimulator(SimulatorWrapper):
    """Shows the policy stacks of another simulator's observations, while its steps still give single ones."""

    def __init__(self, simulator: Simulator, layout: Layout, lanes: int) -> None:
        super().__init__(simulator)
        self._stacks = FrameStacks(layout, lanes)

    def reset(self, lane: int, seed: int) -> Arrays:
        first_rows = self._simulator.reset(lane, seed)
        self._stacks.begin(lane, first_rows)
        return first_rows

    def observe(self, lanes: np.ndarray) -> Arrays:
        return self._simulator.observe(lanes) | self._stacks.of(lanes)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        outcome = self._simulator.step(lanes, actions)
        self._stacks.push(lanes, outcome.columns)
        return outcome
