"""Chooses the runtime for a graph: ONNX Runtime on a CPU, and torch on a GPU. Only the chosen one is imported."""

from rollpack.policies.base import Network
from rollpack.policies.runtime.graph import Graph


def network_for(graph: Graph, device: str, tf32: bool) -> Network:
    if device == "cpu":
        from rollpack.policies.runtime.incremental import cpu_network

        return cpu_network(graph)
    from rollpack.policies.runtime import torch_network

    torch_network.make_reproducible(tf32)
    return torch_network.from_graph(graph, device)


def library_for(device: str) -> str:
    return "onnxruntime" if device == "cpu" else "torch"
