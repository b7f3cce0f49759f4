"""Runs someone's ONNX model with torch, for a GPU. It knows the operators that policies are usually made of.

A function's parameters have the names of the operator's inputs and attributes. So one function serves both the older
versions of an operator, where `axes` is an attribute, and the newer ones, where it is an input.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn import functional

from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import InputError, abridged, one_line


class TorchSession:
    def __init__(self, content: bytes, device: str) -> None:
        graph = onnx.load_model_from_string(content).graph
        unknown = sorted({node.op_type for node in graph.node} - OPERATORS.keys())
        if unknown:
            raise InputError(f"rollpack cannot run the operator {abridged(unknown)} on a GPU. Use --device cpu.")
        self._device = device
        self._weights = {tensor.name: self._value(tensor) for tensor in graph.initializer}
        self._nodes = []
        for node in graph.node:
            attributes = {each.name: self._value(onnx.helper.get_attribute_value(each)) for each in node.attribute}
            if node.op_type == "Split":
                attributes["num_outputs"] = len(node.output)
            self._nodes.append((node, attributes))

    def run(self, outputs: list[str], inputs: Arrays) -> list[np.ndarray]:
        values: dict[str, Any] = {"": None, **self._weights}  # An input that is left out has an empty name.
        with torch.no_grad(), torch.device(self._device):
            values |= {name: torch.tensor(array) for name, array in inputs.items()}
            for node, attributes in self._nodes:
                try:
                    result = OPERATORS[node.op_type](*(values[name] for name in node.input), **attributes)
                except (TypeError, NotImplementedError) as error:
                    raise InputError(
                        f"rollpack cannot run this {node.op_type} on a GPU ({one_line(error)}). Use --device cpu."
                    ) from error
                results = result if isinstance(result, tuple) else (result,)
                values |= {name: value for name, value in zip(node.output, results, strict=False) if name}
        return [values[name].cpu().numpy() for name in outputs]

    def _value(self, value: Any) -> Any:
        if isinstance(value, onnx.TensorProto):
            return torch.tensor(onnx.numpy_helper.to_array(value), device=self._device)
        return value


def _numbers(values: Any) -> list[int]:
    return values.tolist() if isinstance(values, Tensor) else list(values)


def _constant(**attributes: Any) -> Tensor:
    [value] = attributes.values()
    return torch.as_tensor(value)


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    return x.to(getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(to).name))


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    return x if min is None and max is None else torch.clamp(x, min, max)


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _padded(x: Tensor, pads: Any, auto_pad: bytes, value: float) -> Tensor:
    """ONNX lists all beginnings and then all ends, while torch lists each axis in turn, from the last."""
    if auto_pad not in (b"NOTSET", b"VALID"):
        raise NotImplementedError(f"auto_pad is {auto_pad.decode()}")
    if not pads or not any(pads):
        return x
    axes = len(pads) // 2
    return functional.pad(x, [pads[axis + end] for axis in reversed(range(axes)) for end in (0, axes)], value=value)


def _conv(
    x: Tensor,
    weight: Tensor,
    bias: Any = None,
    *,
    strides: Any = 1,
    dilations: Any = 1,
    group: int = 1,
    pads: Any = None,
    auto_pad: bytes = b"NOTSET",
    kernel_shape: Any = None,
) -> Tensor:
    convolve = getattr(functional, f"conv{x.ndim - 2}d")
    return convolve(_padded(x, pads, auto_pad, 0), weight, bias, strides, 0, dilations, group)


def _max_pool(
    x: Tensor,
    *,
    kernel_shape: Any,
    strides: Any = 1,
    dilations: Any = 1,
    ceil_mode: int = 0,
    pads: Any = None,
    auto_pad: bytes = b"NOTSET",
    storage_order: int = 0,
) -> Tensor:
    pool = getattr(functional, f"max_pool{x.ndim - 2}d")
    return pool(_padded(x, pads, auto_pad, -math.inf), kernel_shape, strides, 0, dilations, bool(ceil_mode))


def _batch_norm(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float = 1e-5, **_training: Any
) -> Tensor:
    return functional.batch_norm(x, mean, variance, scale, bias, eps=epsilon)


def _layer_norm(x: Tensor, scale: Tensor, bias: Any = None, axis: int = -1, epsilon: float = 1e-5, **_: Any) -> Tensor:
    return functional.layer_norm(x, x.shape[axis:], scale, bias, epsilon)


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        chosen = [] if axes is None else _numbers(axes)
        if not chosen and noop_with_empty_axes:
            return x
        return function(x, dim=chosen or list(range(x.ndim)), keepdim=bool(keepdims))

    return reduce


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Tensor:
    return x.reshape([size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(_numbers(shape))])


def _unsqueeze(x: Tensor, axes: Any) -> Tensor:
    new_axes = np.atleast_1d(_numbers(axes)).tolist()
    rank = x.ndim + len(new_axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % rank for axis in new_axes), x)


def _slice(x: Tensor, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Tensor:
    count = len(starts)
    axes, steps = range(count) if axes is None else axes, [1] * count if steps is None else steps
    index = [slice(None)] * x.ndim
    for start, end, axis, step in zip(*map(_numbers, (starts, ends, axes, steps)), strict=True):
        if step < 0:
            raise NotImplementedError("it steps backwards")
        index[axis] = slice(start, end, step)
    return x[tuple(index)]


def _split(x: Tensor, split: Any = None, *, num_outputs: int, axis: int = 0) -> tuple[Tensor, ...]:
    return tuple(x.chunk(num_outputs, axis) if split is None else x.split(_numbers(split), axis))


def _one_hot(indices: Tensor, depth: Tensor, values: Tensor, axis: int = -1) -> Tensor:
    is_hot = indices[..., None] == torch.arange(int(depth))
    return torch.where(is_hot, values[1], values[0]).movedim(-1, axis)


def _filled(shape: Tensor, value: Any = None) -> Tensor:
    return (torch.zeros(()) if value is None else value.reshape(())).expand(_numbers(shape))


def _biases_of_plain_layer(weight: Tensor, bias: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The biases of the input and of the hidden state. It refuses all but a plain, forward layer."""
    plain = {"direction": b"forward", "layout": 0, "input_forget": 0}
    if any(key not in plain or value != plain[key] for key, value in options.items()) or len(weight) != 1:
        raise NotImplementedError(f"it has the options {options}")
    biases = weight.new_zeros(2, weight.shape[1]) if bias is None else bias.reshape(2, -1)
    return biases[0], biases[1]


def _gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Any = None,
    _lengths: Any = None,
    initial: Any = None,
    *,
    hidden_size: int,
    linear_before_reset: int = 0,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    if not linear_before_reset:
        raise NotImplementedError("it resets before its linear layer")
    input_bias, hidden_bias = _biases_of_plain_layer(weight, bias, options)
    hidden = x.new_zeros(x.shape[1], hidden_size) if initial is None else initial[0]
    sequence = []
    for step in x:
        update, reset, candidate = functional.linear(step, weight[0], input_bias).chunk(3, dim=1)
        from_hidden = functional.linear(hidden, recurrence[0], hidden_bias).chunk(3, dim=1)
        candidate = torch.tanh(candidate + torch.sigmoid(reset + from_hidden[1]) * from_hidden[2])
        hidden = candidate + torch.sigmoid(update + from_hidden[0]) * (hidden - candidate)
        sequence.append(hidden[None])
    return torch.stack(sequence), hidden[None]


def _lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Any = None,
    _lengths: Any = None,
    initial_hidden: Any = None,
    initial_cell: Any = None,
    *,
    hidden_size: int,
    **options: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    input_bias, hidden_bias = _biases_of_plain_layer(weight, bias, options)
    zeros = x.new_zeros(x.shape[1], hidden_size)
    hidden, cell = (zeros if initial is None else initial[0] for initial in (initial_hidden, initial_cell))
    sequence = []
    for step in x:
        gates = functional.linear(step, weight[0], input_bias) + functional.linear(hidden, recurrence[0], hidden_bias)
        input_gate, output_gate, forget_gate, candidate = gates.chunk(4, dim=1)
        cell = torch.sigmoid(forget_gate) * cell + torch.sigmoid(input_gate) * torch.tanh(candidate)
        hidden = torch.sigmoid(output_gate) * torch.tanh(cell)
        sequence.append(hidden[None])
    return torch.stack(sequence), hidden[None], cell[None]


_AS_IN_TORCH = "Abs Add Cos Erf Exp Floor Log MatMul Mul Neg Pow Reciprocal Relu Sigmoid Sign Sin Sqrt Sub Tanh Where"

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    "And": torch.logical_and,
    "ArgMax": lambda x, axis=0, keepdims=1, select_last_index=0: x.argmax(axis, bool(keepdims)),
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "CastLike": lambda x, like, saturate=1: x.to(like.dtype),
    "Clip": _clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": _filled,
    "Conv": _conv,
    "Div": _divide,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "Equal": torch.eq,
    "Expand": lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(_numbers(shape)))),
    "Flatten": lambda x, axis=1: x.reshape(math.prod(x.shape[:axis]), -1),
    "GRU": _gru,
    "Gather": lambda x, indices, axis=0: x[(slice(None),) * (axis % x.ndim) + (indices.long(),)],
    "GatherElements": lambda x, indices, axis=0: x.gather(axis, indices.long() % x.shape[axis]),
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "Greater": torch.gt,
    "GreaterOrEqual": torch.ge,
    "Identity": lambda x: x,
    "LSTM": _lstm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "Less": torch.lt,
    "LessOrEqual": torch.le,
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "Max": lambda *parts: functools.reduce(torch.maximum, parts),
    "MaxPool": _max_pool,
    "Min": lambda *parts: functools.reduce(torch.minimum, parts),
    "Not": torch.logical_not,
    "OneHot": _one_hot,
    "Or": torch.logical_or,
    "ReduceLogSumExp": _reduction(torch.logsumexp),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMean": _reduction(torch.mean),
    "ReduceMin": _reduction(torch.amin),
    "ReduceSum": _reduction(torch.sum),
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Slice": _slice,
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
    "Split": _split,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(_numbers(axes)),
    "Transpose": lambda x, perm=None: x.permute(perm or list(reversed(range(x.ndim)))),
    "Unsqueeze": _unsqueeze,
}
