"""An ONNX model whose inputs are tied to an observation space, and which runs on any number of rows."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rollpack.dataset.schema.spaces import Arrays
from rollpack.policies.acting.model_outputs import ModelResult
from rollpack.policies.onnx.binding import Feed

# It takes the names of the outputs that are wanted, and the inputs by name.
Run: TypeAlias = Callable[[list[str], Arrays], list[np.ndarray]]


@dataclass(frozen=True)
class Binding:
    """All that a worker needs to run the model."""

    content: bytes
    observations: list[Feed]
    states: list[Feed]
    next_states: list[str]  # These outputs are the next values of `states`.
    outputs: list[str]  # These are the other outputs.
    fixed_rows: int | None  # It is None if the model takes any number of rows at once.


class BoundModel:
    def __init__(self, binding: Binding, run: Run, description: str) -> None:
        self.description = description
        self._binding = binding
        self._run = run
        sizes = [math.prod(feed.row_shape) for feed in binding.states]
        self._state_ends = np.cumsum(sizes, dtype=int)
        self.state_size = sum(sizes)

    def __call__(self, inputs: Arrays) -> ModelResult:
        size = self._binding.fixed_rows
        rows = len(next(iter(inputs.values())))
        if size is None or rows == size:
            return self._at_once(inputs)
        results = []
        for start in range(0, rows, size):
            positions = np.arange(start, start + size)
            # Positions past the end repeat the last row.
            results.append(
                self._at_once({path: array.take(positions, 0, mode="clip") for path, array in inputs.items()})
            )
        outputs = {
            name: _joined([result.outputs[name] for result in results], size, rows) for name in results[0].outputs
        }
        states = [result.state for result in results if result.state is not None]
        return ModelResult(outputs, _joined(states, size, rows) if states else None)

    def _at_once(self, inputs: Arrays) -> ModelResult:
        binding = self._binding
        feed = {feed.port.name: feed.filled(inputs[feed.path]) for feed in binding.observations}
        if not binding.states:
            return ModelResult(dict(zip(binding.outputs, self._run(binding.outputs, feed), strict=True)), None)
        parts = np.split(inputs["state"], self._state_ends[:-1], axis=1)
        feed |= {state.port.name: state.filled(part) for state, part in zip(binding.states, parts, strict=True)}
        arrays = self._run([*binding.outputs, *binding.next_states], feed)
        count = len(binding.outputs)
        next_parts = [state.rows_of(array) for state, array in zip(binding.states, arrays[count:], strict=True)]
        outputs = dict(zip(binding.outputs, arrays[:count], strict=True))
        return ModelResult(outputs, np.concatenate(next_parts, axis=1, dtype=np.float32))


def agree(first: ModelResult, second: ModelResult, rows: int, tolerance: float) -> bool:
    """Whether they differ by rounding at most. An output that all rows share may be given once, or for each."""
    pairs = [(first.outputs[name], second.outputs[name]) for name in first.outputs]
    if first.state is not None and second.state is not None:
        pairs.append((first.state, second.state))
    for ours, theirs in pairs:
        ours, theirs = sorted([ours.ravel(), theirs.ravel()], key=len)
        if len(theirs) == rows * len(ours):
            ours = np.tile(ours, rows)
        if len(ours) != len(theirs) or not np.allclose(ours, theirs, tolerance, tolerance, equal_nan=True):
            return False
    return True


def _joined(batches: list[np.ndarray], size: int, rows: int) -> np.ndarray:
    return np.stack(batches).reshape(len(batches) * size, -1)[:rows]
