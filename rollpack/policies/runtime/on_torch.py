"""Runs networks with torch: graphs on a GPU, and a library's own models anywhere."""

import gc
import math
import os
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.spaces import Arrays
from rollpack.policies.runtime.graph import Graph, Interpreter, Operators, Refusal
from rollpack.policies.runtime.operators import (
    DTYPE_BY_NUMBER,
    SHARED_OPERATORS,
    RecurrentLayers,
    explicit_pads,
    reduction,
)

Tensors: TypeAlias = dict[str, Tensor]

_REFUSAL = Refusal("on a GPU", "Use --device cpu.")

# In the buffer that is sent to the device, each input begins at a multiple of this many bytes.
_ALIGNMENT = 16
_WARM_UP_CALLS = 3

# A model may cast to these dtypes too, which the portable engine does not cover.
_DTYPE_BY_NUMBER = DTYPE_BY_NUMBER | {4: "uint16", 10: "float16", 12: "uint32", 13: "uint64", 16: "bfloat16"}


def make_reproducible(tf32: bool) -> None:
    """Holds torch to deterministic kernels. This must precede the process's first use of CUDA."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    # From torch 2.9, these inherit a `fp32_precision` that a user's code has set, whatever `allow_tf32` says.
    if hasattr(torch.backends, "fp32_precision"):
        cudnn: Any = torch.backends.cudnn
        for operator in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            operator.fp32_precision = "tf32" if tf32 else "ieee"


class HostBatch(dict[str, np.ndarray]):
    """A batch's arrays in one block of memory. For a GPU that is pinned, so that it is sent without a further copy."""

    def __init__(self, inputs: Arrays, device: str) -> None:
        """Starts as a copy of the inputs."""
        self._places = {}
        total_bytes = 0
        for name in sorted(inputs):
            self._places[name] = slice(total_bytes, total_bytes + inputs[name].nbytes)
            total_bytes += divide_rounding_up(inputs[name].nbytes, _ALIGNMENT) * _ALIGNMENT
        self.block = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=torch.device(device).type == "cuda")
        for name, array in inputs.items():
            self[name] = self.block.numpy()[self._places[name]].view(array.dtype).reshape(array.shape)
            self[name][...] = array

    def tensors_in(self, block: Tensor) -> Tensors:
        """Its arrays as views of a copy of its block."""
        return {
            name: block[self._places[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
            for name, array in self.items()
        }


class _PackedOutputs(NamedTuple):
    """A network's outputs side by side, so that one transfer fetches them all."""

    columns: Tensor
    shapes: dict[str, torch.Size]

    @classmethod
    def of(cls, outputs: Tensors) -> "_PackedOutputs":
        flat = [tensor.float().reshape(len(tensor), -1) for tensor in outputs.values()]
        return cls(torch.cat(flat, dim=1), {name: tensor.shape for name, tensor in outputs.items()})

    def fetch(self) -> Arrays:
        if self.columns.is_cuda:
            # A transfer would spin until the GPU is done, on a core that a simulator can use. This event sleeps.
            done = torch.cuda.Event(blocking=True)
            done.record()
            done.synchronize()
        boundaries = np.cumsum([math.prod(shape[1:]) for shape in self.shapes.values()])[:-1]
        parts = np.split(self.columns.cpu().numpy(), boundaries, axis=1)
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}


class TorchNetwork:
    """Calls a function of tensors on a device, with one transfer each way for a tile.

    Inputs keep their dtypes on the way, so frames travel as uint8. A `HostBatch` is sent from where it lies.
    """

    def __init__(self, forward: Callable[[Tensors], Tensors], state_size: int, device: str) -> None:
        self._forward = forward
        self._device = device
        self._staged: dict[Hashable, HostBatch] = {}
        self.state_size = state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        with torch.no_grad():
            # Fetching waits for the upload too, so the batch may be overwritten as soon as this returns.
            return self._start(inputs if isinstance(inputs, HostBatch) else self._stage(inputs)).fetch()

    def _stage(self, inputs: Arrays) -> HostBatch:
        form = _form_of(inputs)
        if form in self._staged:
            for name, array in inputs.items():
                self._staged[form][name][...] = array
        else:
            self._staged[form] = HostBatch(inputs, self._device)
        return self._staged[form]

    def _start(self, batch: HostBatch) -> _PackedOutputs:
        return self._run(batch.tensors_in(batch.block.to(self._device, non_blocking=True)))

    def _run(self, inputs: Tensors) -> _PackedOutputs:
        return _PackedOutputs.of(self._forward(inputs))


class _Capture(NamedTuple):
    """A CUDA graph, with the memory that each replay reads and writes."""

    graph: torch.cuda.CUDAGraph
    block: Tensor
    outputs: _PackedOutputs


class CapturedNetwork(TorchNetwork):
    """Launches all of a function's kernels at once, as a CUDA graph.

    A replay runs no Python. So the function must launch the same kernels for any input, and do nothing else.
    """

    def __init__(self, forward: Callable[[Tensors], Tensors], state_size: int, device: str) -> None:
        super().__init__(forward, state_size, device)
        self._captures: dict[Hashable, _Capture] = {}

    def _start(self, batch: HostBatch) -> _PackedOutputs:
        form = _form_of(batch)
        if form not in self._captures:
            self._captures[form] = self._capture(batch)
        graph, block, outputs = self._captures[form]
        block.copy_(batch.block, non_blocking=True)
        graph.replay()
        return outputs

    def _capture(self, batch: HostBatch) -> _Capture:
        block = batch.block.to(self._device, copy=True)
        inputs = batch.tensors_in(block)
        # Libraries set themselves up in their first calls, which torch asks to have made on a side stream.
        side_stream = torch.cuda.Stream()
        side_stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side_stream):
            for _ in range(_WARM_UP_CALLS):
                self._run(inputs)
        torch.cuda.current_stream().wait_stream(side_stream)
        gc.collect()  # CUDA refuses to destroy a discarded graph in the middle of a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            outputs = self._run(inputs)
        return _Capture(graph, block, outputs)


def _form_of(arrays: Arrays) -> Hashable:
    return frozenset((name, array.shape, array.dtype) for name, array in arrays.items())


def _cast(x: Tensor, to: int, saturate: int = 1) -> Tensor:
    if to not in _DTYPE_BY_NUMBER:
        raise NotImplementedError(f"it casts to ONNX's type {to}")
    return x.type(getattr(torch, _DTYPE_BY_NUMBER[to]))


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Tensor:
    a, b = a.T if transA else a, b.T if transB else b
    return alpha * (a @ b) if c is None else torch.addmm(c, a, b, beta=beta, alpha=alpha)


def _padded(x: Tensor, pads: Any, auto_pad: bytes, value: float) -> Tensor:
    """Pads an image for a convolution or a pooling.

    ONNX lists all beginnings and then all ends, while torch lists each axis in turn, from the last.
    """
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


def from_graph(graph: Graph, device: str) -> TorchNetwork:
    """Runs a graph that rollpack has built. Its outputs are floats with a row for each input, so they can be packed."""

    def as_constant(array: np.ndarray) -> Any:
        # Integer constants are axes and offsets. Reading them back from a GPU would make each call wait.
        return array.tolist() if array.dtype == np.int64 else torch.tensor(array, device=device)

    # Such a graph pads both sides alike, so torch's kernels can do the padding without a copy.
    operators: Operators = {
        **OPERATORS,
        "Conv": lambda x, weight, bias, strides, pads: functional.conv2d(x, weight, bias, strides, pads[:2]),
        "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
    }
    # It also has no branches and reads no value on the host, so a replay of its kernels is always right.
    network = CapturedNetwork if torch.device(device).type == "cuda" else TorchNetwork
    return network(Interpreter(graph, operators, as_constant, _REFUSAL), graph.state_size, device)


class TorchInterpreter(Interpreter):
    """Runs any graph on a device, from NumPy arrays to NumPy arrays of whatever shapes and dtypes it gives."""

    def __init__(
        self, graph: Graph, device: str, operators: Operators = OPERATORS, refusal: Refusal = _REFUSAL
    ) -> None:
        self._device = torch.device(device)
        with self._device:  # Operators then make their new tensors on the device.
            super().__init__(graph, operators, torch.tensor, refusal)

    def __call__(self, inputs: Arrays) -> Arrays:
        with torch.no_grad(), self._device:
            results = super().__call__({name: torch.tensor(array) for name, array in inputs.items()})
        return {name: tensor.cpu().numpy() for name, tensor in results.items()}
