"""Ties an ONNX model's inputs to the observation and to a recurrent state, and runs it on any number of rows."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.policies.acting.model_outputs import ModelResult
from rollpack.policies.acting.output_roles import ModelMismatchError

# Protobuf cannot hold more than this.
MOST_BYTES = 2**31 - 2**24
# Without these words, a state's input and its output have the same name, as "h_in" and "h_out" do.
_DIRECTION_WORDS = {"in", "out", "ins", "outs", "input", "output", "next", "new", "prev", "previous"}
_MEMORY_WORDS = {"hidden", "cell", "rnn", "lstm", "gru", "recurrent", "memory"}
# Recurrent policies often have such inputs too. Feeding one from an output would look right, and be wrong.
_NOT_A_STATE = re.compile(r"action|mask|reward|time|done|first|start|reset", re.IGNORECASE)
# These take a batch of images from channels last to channels first, and back.
_CHANNEL_ORDERS = ((0, 3, 1, 2), (0, 2, 3, 1))


class Port(NamedTuple):
    """An input or an output, as the model declares it."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str, ...]  # An axis of any size has a name in the place of a number.

    def __str__(self) -> str:
        return f"{self.name:.60} {self.dtype}[{', '.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Feed:
    """How to fill one input from an array that has a row for each lane."""

    port: Port
    batch_axis: int | None  # It is None for an input that takes a single row, without an axis for the batch.
    row_shape: tuple[int, ...]
    path: str = "state"  # This is the column that it takes.
    channel_order: tuple[int, ...] | None = None
    one_hot: range | None = None

    @property
    def fixed_rows(self) -> int | None:
        size = 1 if self.batch_axis is None else self.port.shape[self.batch_axis]
        return size if isinstance(size, int) else None

    def filled(self, values: np.ndarray) -> np.ndarray:
        if self.channel_order:
            values = values.transpose(self.channel_order)
        if self.one_hot:
            values = values[:, None] == np.array(self.one_hot)
        values = values.reshape(len(values), *self.row_shape)
        values = values[0] if self.batch_axis is None else np.moveaxis(values, 0, self.batch_axis)
        return np.asarray(values, self.port.dtype, order="C")

    def rows_of(self, values: np.ndarray) -> np.ndarray:
        """Undoes `filled`, for the output that is this input's next value."""
        values = values[None] if self.batch_axis is None else np.moveaxis(values, self.batch_axis, 0)
        return values.reshape(len(values), -1)


def bind_inputs(inputs: list[Port], outputs: list[Port], space: Space) -> tuple[list[Feed], list[Feed]]:
    """The feeds of the observation, and those of the state."""
    specs = {path: spec for path, spec in spaces.specs_by_path(space, "observations").items() if spec.kind != "Text"}
    keys = spaces.keys_by_path(space, "observations")
    feeds: dict[str, Feed] = {}
    for port in inputs:
        named = [path for path in specs if _is_named_after(port.name, keys[path])]
        if named:
            path = max(named, key=len)
            feed = _observation_feed(port, path, specs[path])
            if feed is None:
                raise ModelMismatchError(f"its input {port} cannot take {path}")
            feeds[port.name] = feed

    # Inputs that are named like an output are probably states, so they get the last pick.
    output_stems = {_stem(port.name) for port in outputs} - {()}
    unnamed = [port for port in inputs if port.name not in feeds]
    likely = [port for port in unnamed if _stem(port.name) not in output_stems]
    for port in sorted(likely or ([] if feeds else unnamed), key=lambda port: "obs" not in port.name.lower()):
        free = [path for path in specs if path not in {feed.path for feed in feeds.values()}]
        fitting = list(filter(None, (_observation_feed(port, path, specs[path]) for path in free)))
        if len(fitting) > 1 and isinstance(space, dict):
            candidates = " or ".join(feed.path for feed in fitting)
            raise ModelMismatchError(
                f"its input {port.name} could be {candidates}. Export it with inputs named after the keys"
            )
        if fitting:
            feeds[port.name] = fitting[0]
    if not feeds:
        remedy = "" if isinstance(space, Spec) else '. If it takes one vector, set env.wrappers=["FlattenObservation"]'
        raise ModelMismatchError(f"none of its inputs can take the observation{remedy}")
    rows = next(iter(feeds.values())).fixed_rows or 1
    return list(feeds.values()), [_state_feed(port, rows) for port in inputs if port.name not in feeds]


def pair_states(states: list[Feed], rows: int, output_shapes: dict[str, tuple[int, ...]]) -> list[str]:
    """For each state, the output that is its next value. It goes by name, and else takes the last of the same shape."""
    free = dict(output_shapes)
    paired: dict[str, str] = {}
    for by_name in (True, False):
        for feed in reversed(states):
            shape = feed.filled(np.zeros((rows, math.prod(feed.row_shape)))).shape
            fitting = [name for name in free if free[name] == shape]
            if by_name:
                fitting = [name for name in fitting if _stem(name) and _stem(name) == _stem(feed.port.name)]
            elif math.prod(feed.row_shape) == 1:  # Too many outputs are a single number for that to tell.
                continue
            if fitting and feed.port.name not in paired:
                paired[feed.port.name] = fitting[-1]
                del free[fitting[-1]]
    for feed in states:
        if feed.port.name not in paired or feed.port.dtype.kind != "f" or _NOT_A_STATE.search(feed.port.name):
            raise ModelMismatchError(
                f"its input {feed.port} is neither in the observation nor a state that it gives back"
            )
    return [paired[feed.port.name] for feed in states]


def _words(name: str) -> list[str]:
    return re.findall(r"[a-z]+|\d+", name.lower())


def _stem(name: str) -> tuple[str, ...]:
    """The words of a name that a state's input and its output share.

    torch adds ".1" to an input that has the name of an output, and TensorFlow adds ":0" to every name.
    """
    return tuple(word for word in _words(re.sub(r"[.:]\d+$", "", name)) if word not in _DIRECTION_WORDS)


def _is_named_after(name: str, keys: tuple[str | int, ...]) -> bool:
    """Whether an input is named after a key of the observation.

    An exporter may put the argument's name in front of a key, as in "obs_camera".
    """
    if not keys or not isinstance(keys[-1], str):
        return False
    wanted = [word for key in keys for word in _words(str(key))]
    words = _words(name.removesuffix(":0"))
    in_front = words[: len(words) - len(wanted)]
    ends_in_key = bool(wanted) and words[len(in_front) :] == wanted
    return name == keys[-1] or (
        ends_in_key and not set(in_front) & (_MEMORY_WORDS | _DIRECTION_WORDS - {"in", "input"})
    )


def _open_axis(port: Port) -> int | None:
    """The axis of any size that is likeliest to be the batch."""
    open_axes = [axis for axis, size in enumerate(port.shape) if isinstance(size, str)]
    return min(open_axes, key=lambda axis: "batch" not in str(port.shape[axis]).lower(), default=None)


def _row_shape(port: Port, batch_axis: int | None, like: tuple[int, ...] = ()) -> tuple[int, ...]:
    """The shape of an input without its batch axis.

    Other axes of any size get the size that they have in `like`, or else 1.
    """
    sizes = [size for axis, size in enumerate(port.shape) if axis != batch_axis]
    defaults = like if len(like) == len(sizes) else (1,) * len(sizes)
    return tuple(size if isinstance(size, int) else default for size, default in zip(sizes, defaults, strict=True))


def _observation_feed(port: Port, path: str, spec: Spec) -> Feed | None:
    batch_axes: list[int | None] = [_open_axis(port)]
    if batch_axes == [None] and port.shape:
        batch_axes = [0] if port.shape[0] == 1 else [None, 0] if len(port.shape) > 1 else [None]
    for batch_axis in batch_axes:
        shape = _row_shape(port, batch_axis, spec.shape)
        wanted = _squeezed(shape)
        if wanted == _squeezed(spec.shape) or wanted == (math.prod(spec.shape),):
            return Feed(port, batch_axis, shape, path)
        for order in _CHANNEL_ORDERS if len(spec.shape) == 3 else ():
            if wanted == _squeezed(tuple(spec.shape[axis - 1] for axis in order[1:])):
                return Feed(port, batch_axis, shape, path, channel_order=order)
        if spec.kind == "Discrete":
            low, high = spec.bounds()
            if wanted == (high - low + 1,):
                return Feed(port, batch_axis, shape, path, one_hot=range(int(low), int(high) + 1))
    return None


def _state_feed(port: Port, rows: int) -> Feed:
    batch_axis = _open_axis(port)
    if batch_axis is None:
        # torch's recurrent layers have the layer first, and then the batch.
        likeliest_first = (1, 0) if len(port.shape) == 3 else (0,) if len(port.shape) > 1 else ()
        batch_axis = next((axis for axis in likeliest_first if port.shape[axis] == rows), None)
    return Feed(port, batch_axis, _row_shape(port, batch_axis))


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)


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
    """Runs an ONNX model on any number of rows of observations and states."""

    def __init__(self, binding: Binding, run: Callable[[Arrays], Arrays], description: str) -> None:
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
        if binding.states:
            parts = np.split(inputs["state"], self._state_ends[:-1], axis=1)
            feed |= {state.port.name: state.filled(part) for state, part in zip(binding.states, parts, strict=True)}
        results = self._run(feed)
        outputs = {name: results[name] for name in binding.outputs}
        if not binding.states:
            return ModelResult(outputs, None)
        pairs = zip(binding.states, binding.next_states, strict=True)
        next_parts = [state.rows_of(results[name]) for state, name in pairs]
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
    if batches[0].ndim > 2 and len(batches[0]) == size:  # Its second axis may count the steps of a chunk.
        return np.concatenate(batches)[:rows]
    return np.stack(batches).reshape(len(batches) * size, -1)[:rows]
