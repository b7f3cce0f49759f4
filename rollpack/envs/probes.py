"""Columns that are read off a simulator without touching it: its state, and pictures."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.layout import Column
from rollpack.dataset.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator


class Probe(NamedTuple):
    column: Column
    read: Callable[[Any], np.ndarray]  # takes what `Simulator.subject` gives


def picture_probe(take: Callable[[Any], np.ndarray], native_size: Sequence[int], size: Sequence[int] | None) -> Probe:
    height, width = size or native_size
    read = take if (height, width) == tuple(native_size) else functools.partial(_resized, take, height, width)
    return Probe(Column(np.dtype(np.uint8), (height, width, 3), extra_row=True, image_chunk=1), read)


def _resized(take: Callable[[Any], np.ndarray], height: int, width: int, subject: Any) -> np.ndarray:
    import cv2

    return cv2.resize(take(subject), (width, height), interpolation=cv2.INTER_AREA)


class Probed:
    """A simulator whose every state comes with the probes' columns."""

    def __init__(self, simulator: Simulator, probes: dict[str, Probe]) -> None:
        self._simulator, self._probes = simulator, probes
        self.observe, self.subject, self.close = simulator.observe, simulator.subject, simulator.close

    @property
    def cursor(self) -> np.ndarray:
        return self._simulator.cursor

    @cursor.setter
    def cursor(self, cursor: np.ndarray) -> None:
        self._simulator.cursor = cursor

    def reset(self, lane: int, seed: int) -> Arrays:
        return self._simulator.reset(lane, seed) | self._read(lane)

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        outcome = self._simulator.step(lanes, actions)
        rows = [self._read(lane) for lane in lanes.tolist()]
        outcome.columns.update({path: np.stack([row[path] for row in rows]) for path in self._probes})
        return outcome

    def _read(self, lane: int) -> Arrays:
        self.cursor[0] = lane
        subject = self.subject(lane)
        return {path: np.array(probe.read(subject), probe.column.dtype) for path, probe in self._probes.items()}
