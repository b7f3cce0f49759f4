"""Chooses the engine that runs a graph. ONNX Runtime and torch are imported only if they are used."""

from collections.abc import Callable

from rollpack.dataset.schema.spaces import Arrays
from rollpack.policies.base import ActorRequest, BatchFunction
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.incremental import with_incremental_encoders
from rollpack.policies.runtime.portable.network import PortableNetwork, PortableTorchNetwork


def network_for(graph: Graph, request: ActorRequest) -> BatchFunction:
    """Runs a graph that rollpack has built from a checkpoint."""
    if request.device == "cpu":
        return cpu_network(graph, request.portable)
    if request.portable:
        return PortableTorchNetwork(graph, request.device)
    from rollpack.policies.runtime import on_torch

    on_torch.make_reproducible(request.tf32)
    return on_torch.from_graph(graph, request.device)


def interpreter_for(graph: Graph, request: ActorRequest) -> Callable[[Arrays], Arrays]:
    """Runs the graph of an ONNX file where ONNX Runtime does not: with portable arithmetic, or on a GPU."""
    if request.portable:
        return PortableNetwork(graph) if request.device == "cpu" else PortableTorchNetwork(graph, request.device)
    from rollpack.policies.runtime import on_torch

    on_torch.make_reproducible(request.tf32)
    return on_torch.TorchInterpreter(graph, request.device)


def cpu_network(graph: Graph, portable: bool = False) -> BatchFunction:
    return with_incremental_encoders(graph, PortableNetwork if portable else _on_onnx_runtime)


def _on_onnx_runtime(graph: Graph) -> BatchFunction:
    from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork, precise_where_needed

    return OnnxNetwork(precise_where_needed(graph))


def library_for(device: str) -> str:
    return "onnxruntime" if device == "cpu" else "torch"
