"""Chooses the runtime for a graph: ONNX Runtime, torch or the portable one. The first two are imported only if used."""

from rollpack.policies.base import ActorRequest, Network
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.incremental import with_incremental_encoders
from rollpack.policies.runtime.portable.network import PortableNetwork, PortableTorchNetwork
from rollpack.policies.runtime.precision import precise_where_needed


def network_for(graph: Graph, request: ActorRequest) -> Network:
    if request.device == "cpu":
        return cpu_network(graph, request.portable)
    if request.portable:
        return PortableTorchNetwork(graph, request.device)
    from rollpack.policies.runtime import torch_network

    torch_network.make_reproducible(request.tf32)
    return torch_network.from_graph(graph, request.device)


def cpu_network(graph: Graph, portable: bool = False) -> Network:
    return with_incremental_encoders(graph, PortableNetwork if portable else _on_onnx_runtime)


def _on_onnx_runtime(graph: Graph) -> Network:
    from rollpack.policies.runtime.onnx_network import OnnxNetwork

    return OnnxNetwork(precise_where_needed(graph))


def library_for(device: str) -> str:
    return "onnxruntime" if device == "cpu" else "torch"
