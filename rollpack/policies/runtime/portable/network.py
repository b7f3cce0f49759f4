"""Runs a graph with portable arithmetic: with NumPy on a CPU, and with torch on a GPU.

The operators here are those whose last bits a library would choose. They are built from exact products and portable
functions. Each computes in float64, and rounds once to the dtype of its input.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import abridged, require
from rollpack.policies.runtime.graph import ELEMENT_TYPES, Array, Graph, Interpreter, Operators, Refusal
from rollpack.policies.runtime.operators import (
    SHARED_OPERATORS,
    RecurrentLayers,
    cast,
    dtype_name,
    explicit_pads,
    is_float,
    largest,
    library_of,
    reduction,
    without_minus_zero,
)
from rollpack.policies.runtime.portable import functions
from rollpack.policies.runtime.portable.products import Products

_REFUSAL = Refusal("with portable arithmetic", "Set portable = false, or export the model without it.")
# A device is compared with NumPy on this many calls. They include the trials at start-up, which fill whole tiles.
_COMPARED_CALLS = 8

_GELU_CUBIC = 0.044715
_CACHED_ENTRIES = 2**17


class PortableNetwork:
    """Runs a graph with portable arithmetic on NumPy."""

    def __init__(self, graph: Graph) -> None:
        # Some libraries that were compiled for speed switch the processor to this mode when they are imported.
        flushes_to_zero = sys.float_info.min / 2 == 0
        require(not flushes_to_zero, "`portable` needs IEEE arithmetic, but a library has turned on flush-to-zero")
        self.state_size = graph.state_size
        products = Products()
        with np.errstate(all="ignore"):
            self._interpreter = Interpreter(graph, portable_operators(products), np.asarray, _REFUSAL)
        products.declare_weights(self._interpreter.constants.values())

    def __call__(self, inputs: Arrays) -> Arrays:
        with np.errstate(all="ignore"):  # The actor reports results that are not finite.
            return _without_minus_zeros(self._interpreter(inputs))


class PortableTorchNetwork:
    """Runs a graph with portable arithmetic on torch.

    It compares its first results with NumPy's, since a device or its driver may be set up to depart from IEEE.
    """

    def __init__(self, graph: Graph, device: str) -> None:
        from rollpack.policies.runtime.on_torch import TorchInterpreter

        self.state_size = graph.state_size
        self._device = device
        self._reference = PortableNetwork(graph)
        self._calls = 0
        products = Products()
        self._interpreter = TorchInterpreter(graph, device, portable_operators(products), _REFUSAL)
        products.declare_weights(self._interpreter.constants.values())

    def __call__(self, inputs: Arrays) -> Arrays:
        outputs = _without_minus_zeros(self._interpreter(inputs))
        self._calls += 1
        if self._calls <= _COMPARED_CALLS:
            expected = self._reference(inputs)
            is_same = all(np.array_equal(outputs[name], expected[name], equal_nan=True) for name in expected)
            require(is_same, f"On {self._device}, portable arithmetic gives other bits than on a CPU. Use --device cpu")
        return outputs


def require_portable_dtypes(graph: Graph, input_dtypes: Iterable[np.dtype]) -> None:
    """Refuses a graph with a dtype that portable arithmetic does not cover.

    NumPy and torch round to 16-bit floats in different ways, and torch can do little with wide unsigned integers.
    """
    attributes = [value for node in graph.nodes for value in node.attributes.values() if isinstance(value, np.ndarray)]
    dtypes = [*input_dtypes, *(array.dtype for array in [*graph.constants.values(), *attributes])]
    unknown = sorted({dtype.name for dtype in dtypes} - ELEMENT_TYPES.keys())
    require(not unknown, f"`portable` does not cover a model with {abridged(unknown)} in it. Export it as float32")


def _without_minus_zeros(outputs: Arrays) -> Arrays:
    return {name: np.asarray(without_minus_zero(array)) for name, array in outputs.items()}


def _in_float64(function: Callable[..., Array]) -> Callable[..., Array]:
    def operator(x: Array, *others: Any, **attributes: Any) -> Array:
        if not is_float(x):
            raise NotImplementedError("it takes integers")
        wide = [None if other is None else cast(other, "float64") for other in others]
        return cast(function(cast(x, "float64"), *wide, **attributes), dtype_name(x))

    return operator


def _sqrt(x: Array) -> Array:
    """The square root, rounded to a float32.

    torch's own can be off in the last bit of a float64. From a float32 to a float32, that never shows.
    """
    return cast(cast(library_of(x).sqrt(cast(cast(x, "float32"), "float64")), "float32"), "float64")


def _power(base: Array, exponent: Array) -> Array:
    where, floor = library_of(base).where, library_of(base).floor
    magnitude = functions.exp(where(exponent == 0, 0, exponent * functions.log(abs(base))))
    is_even = floor(exponent * 0.5) * 2 == exponent
    of_negative_base = where(floor(exponent) == exponent, where(is_even, magnitude, -magnitude), math.nan)
    return where(base < 0, of_negative_base, magnitude)


def _gelu(x: Array, approximate: bytes = b"none") -> Array:
    if approximate == b"tanh":
        return 0.5 * x * (1 + functions.tanh(math.sqrt(2 / math.pi) * (x + _GELU_CUBIC * x * x * x)))
    return 0.5 * x * (1 + functions.erf(x * math.sqrt(0.5)))


def _sum(x: Array, axes: tuple[int, ...]) -> Array:
    return functools.reduce(functions.total, axes, x)


def _sum_of_any_dtype(x: Array, axes: tuple[int, ...]) -> Array:
    return cast(_sum(cast(x, "float64" if is_float(x) else "int64"), axes), dtype_name(x))


def _mean(x: Array, axes: tuple[int, ...]) -> Array:
    return _sum(x, axes) * (1 / math.prod(x.shape[axis] for axis in axes))


def _log_sum_exp(x: Array, axes: tuple[int, ...]) -> Array:
    peak = largest(x, axes)
    return peak + functions.log(_sum(functions.exp(x - peak), axes))


def _reduction_in_float64(function: Callable[[Array, tuple[int, ...]], Array]) -> Callable[..., Array]:
    return reduction(lambda x, axes: _in_float64(function)(x, axes=axes))


def _log_softmax(x: Array, axis: int = -1) -> Array:
    shifted = x - largest(x, axis)
    return shifted - _log_sum_exp(shifted, (axis,))


def _layer_norm(x: Array, scale: Array, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Array:
    axes = tuple(range(axis % x.ndim, x.ndim))
    centred = x - _mean(x, axes)
    scaled = centred / _sqrt(_mean(centred * centred, axes) + epsilon) * scale
    return scaled if bias is None else scaled + bias


def _batch_norm(x: Array, *by_channel: Array, epsilon: float = 1e-5, training_mode: int = 0, **_: Any) -> Array:
    if training_mode:
        raise NotImplementedError("it is in training mode")
    scale, bias, mean, variance = (array.reshape([-1] + [1] * (x.ndim - 2)) for array in by_channel)
    return (x - mean) / _sqrt(variance + epsilon) * scale + bias


def _windows(
    x: Array,
    fill: float,
    kernel_shape: list[int],
    strides: list[int] | None = None,
    dilations: list[int] | None = None,
    pads: list[int] | None = None,
    auto_pad: bytes = b"NOTSET",
) -> list[Array]:
    """For each entry of a kernel, what it lies on at every place of the output, with the channels last."""
    library, axes = library_of(x), x.ndim - 2
    x = library.moveaxis(x, 1, -1)
    pads = explicit_pads(pads, auto_pad, axes)
    if any(pads):
        sides = list(zip(x.shape[1:-1], pads[:axes], pads[axes:], strict=True))
        padded = library.full((len(x), *map(sum, sides), x.shape[-1]), fill, dtype=x.dtype)
        padded[:, *(slice(before, before + size) for size, before, _ in sides)] = x
        x = padded
    layout = zip(x.shape[1:-1], kernel_shape, strides or [1] * axes, dilations or [1] * axes, strict=True)
    slices_by_axis = [
        [slice(entry * gap, size - (kernel - 1 - entry) * gap, stride) for entry in range(kernel)]
        for size, kernel, stride, gap in layout
    ]
    return [x[:, *slices] for slices in itertools.product(*slices_by_axis)]


def _max_pool(x: Array, ceil_mode: int = 0, storage_order: int = 0, **window: Any) -> Array:
    if ceil_mode or not is_float(x):
        raise NotImplementedError("it has ceil_mode, or takes integers")
    library = library_of(x)
    return library.moveaxis(functools.reduce(library.maximum, _windows(x, -math.inf, **window)), -1, 1)


def _unchanged(matrix: Array) -> Array:
    return matrix


def _transposed(matrix: Array) -> Array:
    """Transposes a matrix, and drops the axis for the direction that a recurrent layer's weights have in front."""
    return matrix.reshape(matrix.shape[-2:]).swapaxes(0, 1)


def _as_column(vector: Array) -> Array:
    return vector[:, None]


def _kernels_as_columns(weight: Array) -> Array:
    return _transposed(library_of(weight).moveaxis(weight, 1, -1).reshape(len(weight), -1))


def _gemm(
    products: Products,
    a: Array,
    b: Array,
    c: Any = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    result = products.multiply(_transposed(a) if transA else a, b, _transposed if transB else _unchanged)
    if alpha != 1:
        result *= alpha
    if c is not None:
        result += c if beta == 1 else beta * cast(c, "float64")
    return cast(result, dtype_name(a))


def _matmul(products: Products, a: Array, b: Array) -> Array:
    result = products.multiply(a[None] if a.ndim == 1 else a, b, _as_column if b.ndim == 1 else _unchanged)
    result = result[..., 0, :] if a.ndim == 1 else result
    return cast(result[..., 0] if b.ndim == 1 else result, dtype_name(a))


def _conv(
    products: Products,
    x: Array,
    weight: Array,
    bias: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    **window: Any,
) -> Array:
    """Convolves with each place's patch as one row of a product. So incremental convolutions give the same bits."""
    if group != 1:
        raise NotImplementedError("it has groups")
    library = library_of(x)
    windows = _windows(x, 0, list(weight.shape[2:]), **window)
    # Patches are many times larger than their images, so a CPU takes only as many at once as stay in its cache.
    images_at_once = max(1, _CACHED_ENTRIES // (windows[0][0].size * len(windows))) if library is np else len(x)
    results = []
    for start in range(0, len(x), images_at_once):
        patches = library.concatenate([each[start : start + images_at_once] for each in windows], -1)
        result = products.multiply(patches.reshape(-1, patches.shape[-1]), weight, _kernels_as_columns)
        if bias is not None:
            result += bias
        results.append(cast(result, dtype_name(x)).reshape(*patches.shape[:-1], -1))
    return library.moveaxis(library.concatenate(results), -1, 1)


_ON_FLOATS: Operators = {
    "BatchNormalization": _batch_norm,
    "Elu": functions.elu,
    "Erf": functions.erf,
    "Exp": functions.exp,
    "Gelu": _gelu,
    "GlobalAveragePool": lambda x: _mean(x, tuple(range(2, x.ndim))),
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: library_of(x).where(x < 0, alpha * x, x),
    "Log": functions.log,
    "LogSoftmax": _log_softmax,
    "Pow": _power,
    "Sigmoid": functions.sigmoid,
    "Softmax": lambda x, axis=-1: functions.exp(_log_softmax(x, axis)),
    "Softplus": lambda x: functions.logaddexp(library_of(x).zeros_like(x), x),
    "Sqrt": _sqrt,
    "Tanh": functions.tanh,
}


def portable_operators(products: Products) -> Operators:
    on_floats = {name: _in_float64(function) for name, function in _ON_FLOATS.items()}
    recurrent = RecurrentLayers(functools.partial(_gemm, products, transB=1), on_floats["Sigmoid"], on_floats["Tanh"])
    return {
        **SHARED_OPERATORS,
        **on_floats,
        "Conv": functools.partial(_conv, products),
        "GRU": recurrent.gru,
        "Gemm": functools.partial(_gemm, products),
        "LSTM": recurrent.lstm,
        "MatMul": functools.partial(_matmul, products),
        "MaxPool": _max_pool,
        "ReduceLogSumExp": _reduction_in_float64(_log_sum_exp),
        "ReduceMean": _reduction_in_float64(_mean),
        "ReduceSum": reduction(_sum_of_any_dtype),
    }
