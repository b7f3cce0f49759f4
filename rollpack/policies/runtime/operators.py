"""The ONNX operators that are written once for NumPy and torch: they move or compare numbers, or do basic arithmetic.

A function's parameters have the names of the operator's inputs and attributes. So one function serves both the older
versions of an operator, where `axes` is an attribute, and the newer ones, where it is an input.

None of these can give other bits on another processor, apart from the sign of a zero and the bits of a NaN. The torch
engine and the portable one each add their own version of the operators that can.
"""

import functools
import math
import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollpack.common.counting import divide_rounding_up
from rollpack.policies.runtime.graph import ELEMENT_TYPES, PICK, Array, Operators

DTYPE_BY_NUMBER = {number: name for name, number in ELEMENT_TYPES.items()}
# This is the largest float64 that an int64 can hold.
_LARGEST_WHOLE_FLOAT = 2.0**63 - 1024
# A recurrent layer may have these options, with these values only.
_PLAIN_OPTIONS = {"direction": b"forward", "layout": 0, "input_forget": 0}


def library_of(array: Array) -> Any:
    """The module `numpy` or `torch`. It never imports torch, since whoever made a tensor has done that."""
    return np if isinstance(array, np.ndarray | np.generic) else sys.modules["torch"]


def dtype_name(array: Array) -> str:
    return _name_of(array.dtype)


@functools.cache
def _name_of(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def is_float(array: Array) -> bool:
    return array.dtype.kind == "f" if library_of(array) is np else array.is_floating_point()


def cast(array: Array, dtype: str) -> Array:
    """The array with this dtype. It is not copied if it has that already."""
    return array.astype(dtype, copy=False) if library_of(array) is np else array.to(getattr(library_of(array), dtype))


def numbers(values: Any) -> list[int]:
    """Axes or sizes as a list, whether they were an operator's input or its attribute."""
    return list(values) if isinstance(values, list | range) else values.reshape(-1).tolist()


def _in_either_library(name: str) -> Callable[..., Array]:
    return lambda first, *others: getattr(library_of(first), name)(first, *others)


def _pick(results: Any, position: int, of: str) -> Array:
    if not isinstance(results, tuple):
        results = (results,)
    if position >= len(results):
        raise NotImplementedError(f"the model uses result {position} of {of}")
    return results[position]


def _cast(x: Array, to: int, saturate: int = 1) -> Array:
    if to not in DTYPE_BY_NUMBER:
        raise NotImplementedError(f"it casts to ONNX's type {to}")
    return _converted(x, DTYPE_BY_NUMBER[to])


def _converted(x: Array, dtype: str) -> Array:
    if "int" in dtype and is_float(x):
        # Processors disagree on what becomes of a number that the integer cannot hold, and of NaN.
        limits = np.iinfo(dtype)
        x = cast(library_of(x).where(x == x, x, 0), "float64")
        x = x.clip(float(limits.min), min(float(limits.max), _LARGEST_WHOLE_FLOAT))
    return cast(x, dtype)


def _divide(x: Array, y: Array) -> Array:
    if is_float(x):
        return x / without_minus_zero(y)  # The sign of a zero would decide that of an infinity.
    return _sign(x) * _sign(y) * (abs(x) // abs(y))


def without_minus_zero(x: Array) -> Array:
    """Turns -0 into 0, by adding 0. Processors disagree on which of the two is the larger."""
    return x + library_of(x).zeros((), dtype=x.dtype) if is_float(x) else x


def _sign(x: Array) -> Array:
    return cast(x > 0, dtype_name(x)) - cast(x < 0, dtype_name(x))


def _clip(x: Array, min: Any = None, max: Any = None) -> Array:
    return x if min is None and max is None else x.clip(min, max)


def _arg_max(x: Array, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
    library, last = library_of(x), x.shape[axis] - 1
    if select_last_index:
        return last - _arg_max(along(x, axis, last - library.arange(last + 1)), axis, keepdims)
    return library.argmax(x, axis=axis, keepdims=bool(keepdims))


def reduction(function: Callable[[Array, tuple[int, ...]], Array]) -> Callable[..., Array]:
    """Makes one of ONNX's Reduce operators.

    `function` takes an array and its axes, in ascending order, and leaves those with a size of 1.
    """

    def reduce(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        chosen = [] if axes is None else sorted(axis % x.ndim for axis in numbers(axes))
        if not chosen and noop_with_empty_axes:
            return x
        every_axis = tuple(chosen or range(x.ndim))
        result = function(x, every_axis)
        return result if keepdims else result.squeeze(every_axis)

    return reduce


def largest(x: Array, axes: int | tuple[int, ...]) -> Array:
    return library_of(x).amax(x, axis=axes, keepdims=True)


def _reshape(x: Array, shape: Array, allowzero: int = 0) -> Array:
    return x.reshape([size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(numbers(shape))])


def _unsqueeze(x: Array, axes: Any) -> Array:
    new_axes = numbers(axes)
    rank = x.ndim + len(new_axes)
    shape = list(x.shape)
    for axis in sorted(axis % rank for axis in new_axes):
        shape.insert(axis, 1)
    return x.reshape(shape)


def _transpose(x: Array, perm: list[int] | None = None) -> Array:
    return library_of(x).moveaxis(x, perm or list(reversed(range(x.ndim))), list(range(x.ndim)))


def _expand(x: Array, shape: Array) -> Array:
    return library_of(x).broadcast_to(x, np.broadcast_shapes(tuple(x.shape), tuple(numbers(shape))))


def _slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    count = len(starts)
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(*map(numbers, (starts, ends, axes, steps)), strict=True):
        if step < 0:
            raise NotImplementedError("it steps backwards")
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def along(x: Array, axis: int, index: Any) -> Array:
    return x[(slice(None),) * (axis % x.ndim) + (index,)]


def split(x: Array, split: Any = None, *, num_outputs: int, axis: int = 0) -> tuple[Array, ...]:
    sizes = [divide_rounding_up(x.shape[axis], num_outputs)] * num_outputs if split is None else numbers(split)
    ends = np.cumsum(sizes).tolist()
    return tuple(along(x, axis, slice(end - size, end)) for size, end in zip(sizes, ends, strict=True))


def _gather_elements(x: Array, indices: Array, axis: int = 0) -> Array:
    library = library_of(x)
    index = [
        library.arange(size).reshape([-1 if other == own else 1 for other in range(x.ndim)])
        for own, size in enumerate(indices.shape)
    ]
    index[axis] = cast(indices, "int64")
    return x[tuple(index)]


def _one_hot(indices: Array, depth: Array, values: Array, axis: int = -1) -> Array:
    library, [count] = library_of(indices), numbers(cast(depth, "int64"))
    positions = _converted(indices, "int64")[..., None]
    is_hot = library.where(positions < 0, positions + count, positions) == library.arange(count)
    return library.moveaxis(library.where(is_hot, values[1], values[0]), -1, axis)


def _filled(shape: Array, value: Any = None) -> Array:
    library = library_of(shape)
    value = library.zeros((), dtype=library.float32) if value is None else value.reshape(())
    return library.broadcast_to(value, numbers(shape))


def _shape(x: Array, start: int = 0, end: int | None = None) -> Array:
    return library_of(x).asarray(list(x.shape[start:end]), dtype=library_of(x).int64)


def explicit_pads(pads: list[int] | None, auto_pad: bytes, axis_count: int) -> list[int]:
    """The padding of a convolution or a pooling before each axis, and then that after each."""
    if auto_pad not in (b"NOTSET", b"VALID"):
        raise NotImplementedError(f"auto_pad is {auto_pad.decode()}")
    return pads or [0] * 2 * axis_count


SHARED_OPERATORS: Operators = {
    PICK: _pick,
    "Abs": abs,
    "Add": operator.add,
    "And": operator.and_,
    "ArgMax": _arg_max,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: _converted(x, dtype_name(like)),
    "Clip": _clip,
    "Concat": lambda *parts, axis: library_of(parts[0]).concatenate(parts, axis),
    "ConstantOfShape": _filled,
    "Div": _divide,
    "Equal": operator.eq,
    "Expand": _expand,
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "Floor": _in_either_library("floor"),
    "Gather": lambda x, indices, axis=0: along(x, axis, cast(indices, "int64")),
    "GatherElements": _gather_elements,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "Identity": lambda x: x,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Max": lambda *parts: functools.reduce(_in_either_library("maximum"), parts),
    "Min": lambda *parts: functools.reduce(_in_either_library("minimum"), parts),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "OneHot": _one_hot,
    "Or": operator.or_,
    "Reciprocal": lambda x: _divide(library_of(x).ones_like(x), x),
    "ReduceMax": reduction(largest),
    "ReduceMin": reduction(lambda x, axes: library_of(x).amin(x, axis=axes, keepdims=True)),
    "Relu": lambda x: x.clip(0, None),
    "Reshape": _reshape,
    "Shape": _shape,
    "Sign": _sign,
    "Slice": _slice,
    "Split": split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(tuple(numbers(axes))),
    "Sub": operator.sub,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
    "Where": _in_either_library("where"),
}


@dataclass(frozen=True)
class RecurrentLayers:
    """ONNX's GRU and LSTM, for any engine that supplies a linear layer and the two activations."""

    # It takes rows, weights and a bias. The weights are as ONNX has them, with a first axis for the one direction.
    linear: Callable[[Array, Array, Array], Array]
    sigmoid: Callable[[Array], Array]
    tanh: Callable[[Array], Array]

    def gru(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Any = None,
        _lengths: Any = None,
        initial: Any = None,
        *,
        hidden_size: int,
        linear_before_reset: int = 0,
        **options: Any,
    ) -> tuple[Array, Array]:
        if not linear_before_reset:
            raise NotImplementedError("it resets before its linear layer")
        input_bias, hidden_bias = _biases_of_plain_layer(weight, bias, options)
        hidden = _first_state(initial, x, hidden_size)
        sequence = []
        for step in x:
            update, reset, candidate = split(self.linear(step, weight, input_bias), num_outputs=3, axis=1)
            from_hidden = split(self.linear(hidden, recurrence, hidden_bias), num_outputs=3, axis=1)
            candidate = self.tanh(candidate + self.sigmoid(reset + from_hidden[1]) * from_hidden[2])
            hidden = candidate + self.sigmoid(update + from_hidden[0]) * (hidden - candidate)
            sequence.append(hidden[None])
        return library_of(x).stack(sequence), hidden[None]

    def lstm(
        self,
        x: Array,
        weight: Array,
        recurrence: Array,
        bias: Any = None,
        _lengths: Any = None,
        initial_hidden: Any = None,
        initial_cell: Any = None,
        *,
        hidden_size: int,
        **options: Any,
    ) -> tuple[Array, Array, Array]:
        input_bias, hidden_bias = _biases_of_plain_layer(weight, bias, options)
        hidden, cell = (_first_state(initial, x, hidden_size) for initial in (initial_hidden, initial_cell))
        sequence = []
        for step in x:
            gates = self.linear(step, weight, input_bias) + self.linear(hidden, recurrence, hidden_bias)
            input_gate, output_gate, forget_gate, candidate = split(gates, num_outputs=4, axis=1)
            cell = self.sigmoid(forget_gate) * cell + self.sigmoid(input_gate) * self.tanh(candidate)
            hidden = self.sigmoid(output_gate) * self.tanh(cell)
            sequence.append(hidden[None])
        return library_of(x).stack(sequence), hidden[None], cell[None]


def _biases_of_plain_layer(weight: Array, bias: Any, options: dict[str, Any]) -> tuple[Array, Array]:
    """The biases of the input and of the hidden state. It refuses all but a plain, forward layer."""
    if any(_PLAIN_OPTIONS.get(key) != value for key, value in options.items()) or len(weight) != 1:
        raise NotImplementedError(f"it has the options {options}")
    biases = library_of(weight).zeros((2, weight.shape[1]), dtype=weight.dtype) if bias is None else bias.reshape(2, -1)
    return biases[0], biases[1]


def _first_state(initial: Any, x: Array, hidden_size: int) -> Array:
    return library_of(x).zeros((x.shape[1], hidden_size), dtype=x.dtype) if initial is None else initial[0]
