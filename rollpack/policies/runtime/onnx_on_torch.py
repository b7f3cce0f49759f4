"""Runs someone's ONNX model with torch, for a GPU. It knows the operators that policies are usually made of."""

import math
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn import functional

from rollpack.policies.runtime.interpreter import Operators
from rollpack.policies.runtime.onnx_graph import graph_of
from rollpack.policies.runtime.operators import SHARED_OPERATORS, explicit_pads, reduction
from rollpack.policies.runtime.recurrent import RecurrentLayers
from rollpack.policies.runtime.torch_network import REFUSAL_ON_A_GPU, TorchInterpreter


class TorchSession(TorchInterpreter):
    def __init__(self, content: bytes, device: str) -> None:
        super().__init__(graph_of(content), OPERATORS, device, REFUSAL_ON_A_GPU)


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    """It knows more dtypes than the shared operator does."""
    return x.to(getattr(torch, onnx.helper.tensor_dtype_to_np_dtype(to).name))


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _padded(x: Tensor, pads: Any, auto_pad: bytes, value: float) -> Tensor:
    """ONNX lists all beginnings and then all ends, while torch lists each axis in turn, from the last."""
    axes = x.ndim - 2
    pads = explicit_pads(pads, auto_pad, axes)
    if not any(pads):
        return x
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


_RECURRENT = RecurrentLayers(lambda x, weight, bias: functional.linear(x, weight[0], bias), torch.sigmoid, torch.tanh)
_AS_IN_TORCH = "Cos Erf Exp Log MatMul Pow Sigmoid Sin Sqrt Tanh"

OPERATORS: Operators = {
    **SHARED_OPERATORS,
    **{name: getattr(torch, name.lower()) for name in _AS_IN_TORCH.split()},
    "BatchNormalization": _batch_norm,
    "Cast": _cast,
    "Conv": _conv,
    "Elu": lambda x, alpha=1.0: functional.elu(x, alpha),
    "GRU": _RECURRENT.gru,
    "Gelu": lambda x, approximate=b"none": functional.gelu(x, approximate=approximate.decode()),
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), keepdim=True),
    "LSTM": _RECURRENT.lstm,
    "LayerNormalization": _layer_norm,
    "LeakyRelu": lambda x, alpha=0.01: functional.leaky_relu(x, alpha),
    "LogSoftmax": lambda x, axis=-1: x.log_softmax(axis),
    "MaxPool": _max_pool,
    "ReduceLogSumExp": reduction(lambda x, axes: x.logsumexp(axes, keepdim=True)),
    "ReduceMean": reduction(lambda x, axes: x.mean(axes, keepdim=True)),
    "ReduceSum": reduction(lambda x, axes: x.sum(axes, keepdim=True)),
    "Softmax": lambda x, axis=-1: x.softmax(axis),
    "Softplus": functional.softplus,
}
