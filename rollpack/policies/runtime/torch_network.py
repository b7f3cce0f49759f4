"""Runs a network with torch: graphs on a GPU, and custom models anywhere."""

import os
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.nn import functional

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.spaces import Arrays
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.interpreter import Interpreter, Operators, Refusal

Tensors: TypeAlias = dict[str, torch.Tensor]

REFUSAL_ON_A_GPU = Refusal("on a GPU", "Use --device cpu.")

# In the buffer that is sent to the device, each input begins at a multiple of this many bytes.
_ALIGNMENT = 16

_OPERATORS: Operators = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Relu": torch.relu,
    "Elu": functional.elu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Clip": torch.clamp,
    "Cast": lambda x, to: x.float(),
    "Flatten": lambda x: x.flatten(1),
    "Squeeze": lambda x, axes: x.squeeze(axes[0]),
    "ReduceMax": lambda x, axes, keepdims: x.amax(axes, bool(keepdims)),
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Slice": lambda x, start, stop, axes: x.narrow(axes[0], start[0], stop[0] - start[0]),
    "Gemm": lambda x, weight, bias, transB: functional.linear(x, weight, bias),
    "Conv": lambda x, weight, bias, strides, pads: functional.conv2d(x, weight, bias, strides, pads[:2]),
    "MaxPool": lambda x, kernel_shape, strides, pads: functional.max_pool2d(x, kernel_shape, strides, pads[:2]),
}


def make_reproducible(tf32: bool) -> None:
    """Must precede the process's first use of CUDA."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = tf32
    # From torch 2.9, these inherit a `fp32_precision` that a user's code has set, whatever `allow_tf32` says.
    if hasattr(torch.backends, "fp32_precision"):
        cudnn: Any = torch.backends.cudnn
        for operator in (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn):
            operator.fp32_precision = "tf32" if tf32 else "ieee"


class TorchNetwork:
    """Makes one transfer each way for a tile. Inputs keep their dtypes on the way, so frames travel as uint8."""

    def __init__(self, forward: Callable[[Tensors], Tensors], state_size: int, device: str) -> None:
        self._forward = forward
        self._device = torch.device(device)
        self._staging = torch.empty(0, dtype=torch.uint8)
        self.state_size = state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        with torch.no_grad():
            outputs = self._forward(self._upload(inputs))
            flat = [tensor.float().reshape(len(tensor), -1) for tensor in outputs.values()]
            packed = torch.cat(flat, dim=1).cpu().numpy()
        boundaries = np.cumsum([tensor.shape[1] for tensor in flat[:-1]], dtype=int)
        parts = np.split(packed, boundaries, axis=1)
        return {name: part.reshape(tensor.shape) for (name, tensor), part in zip(outputs.items(), parts, strict=True)}

    def _upload(self, inputs: Arrays) -> Tensors:
        places = {}
        total_bytes = 0
        for name, array in inputs.items():
            places[name] = slice(total_bytes, total_bytes + array.nbytes)
            total_bytes += divide_rounding_up(array.nbytes, _ALIGNMENT) * _ALIGNMENT
        if len(self._staging) < total_bytes:
            self._staging = torch.empty(total_bytes, dtype=torch.uint8, pin_memory=self._device.type == "cuda")
        on_host = self._staging.numpy()
        for name, array in inputs.items():
            on_host[places[name]].view(array.dtype).reshape(array.shape)[...] = array
        # The download that ends each call waits for this copy, so the buffer is free again by the next call.
        on_device = self._staging[:total_bytes].to(self._device, non_blocking=True)
        return {
            name: on_device[places[name]].view(getattr(torch, array.dtype.name)).view(array.shape)
            for name, array in inputs.items()
        }


def from_graph(graph: Graph, device: str) -> TorchNetwork:
    def as_constant(array: np.ndarray) -> Any:
        # Integer constants are axes and offsets, which must stay on the host.
        return array.tolist() if array.dtype == np.int64 else torch.tensor(array, device=device)

    return TorchNetwork(Interpreter(graph, _OPERATORS, as_constant, REFUSAL_ON_A_GPU), graph.state_size, device)


class TorchInterpreter(Interpreter):
    """For a graph whose results keep their own shapes and dtypes. Operators make their tensors on the device."""

    def __init__(self, graph: Graph, operators: Operators, device: str, refusal: Refusal) -> None:
        self._device = torch.device(device)
        with self._device:
            super().__init__(graph, operators, torch.tensor, refusal)

    def run(self, outputs: list[str], inputs: Arrays) -> list[np.ndarray]:
        with torch.no_grad(), self._device:
            results = self({name: torch.tensor(array) for name, array in inputs.items()})
        return [results[name].cpu().numpy() for name in outputs]
