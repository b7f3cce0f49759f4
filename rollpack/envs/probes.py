"""Columns that are read off a simulator without changing it: its state, and pictures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator, SimulatorWrapper
from rollpack.envs.resizing import resize


class Probe(NamedTuple):
    """A column, and how to read one row of it from what `Simulator.backend` gives."""

    column: Column
    read: Callable[[Any], np.ndarray]


def picture_probe(take: Callable[[Any], np.ndarray], native_size: Sequence[int], size: Sequence[int] | None) -> Probe:
    """A probe for the RGB pictures that `take` gives, resized if a `size` is asked for."""
    height, width = size or native_size
    column = Column(np.dtype(np.uint8), (height, width, 3), extra_row=True, image_chunk=1)
    if (height, width) == tuple(native_size):
        return Probe(column, take)
    return Probe(column, functools.partial(_resized, take, height, width))


def _resized(
    take: Callable[[Any], np.ndarray], height: int, width: int, backend: Any, resize: Any = resize
) -> np.ndarray:
    return resize(take(backend), height, width)


class ProbedSimulator(SimulatorWrapper):
    """Adds the probes' columns to every reset and step of another simulator."""

    def __init__(self, simulator: Simulator, probes: dict[str, Probe]) -> None:
        super().__init__(simulator)
        self._probes = probes

    def reset(self, lane: int, seed: int) -> Arrays:
        return self._simulator.reset(lane, seed) | self._read(lane)

    def observe(self, lanes: np.ndarray) -> Arrays:
        return self._simulator.observe(lanes)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        outcome = self._simulator.step(lanes, actions)
        rows = [self._read(lane) for lane in lanes.tolist()]
        for path in self._probes:
            outcome.columns[path] = np.stack([row[path] for row in rows])
        return outcome

    def _read(self, lane: int) -> Arrays:
        self.current_lane[0] = lane
        backend = self.backend(lane)
        return {path: np.array(probe.read(backend), probe.column.dtype) for path, probe in self._probes.items()}
