"""Translates an agent with the library's Nature CNN into a graph, whose convolutions can then run incrementally."""

from typing import Any

import gymnasium
import numpy as np
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.runtime.graph import ELEMENT_TYPES, Graph

_ACTIVATIONS = {nn.ReLU: "Relu", nn.Tanh: "Tanh"}
_LIBRARIES = ("stable_baselines3.", "sb3_contrib.")
_BRIGHTEST = 255.0


class _UntranslatableError(Exception):
    """The policy has a part for which no operator is known."""


def graph_of(policy: Any, image: Spec, with_values: bool) -> Graph | None:
    """The graph of a policy without memory that takes the image as it is, or None if it has an unknown part."""
    is_discrete = isinstance(policy.action_space, gymnasium.spaces.Discrete)
    if not is_discrete or not type(policy).__module__.startswith(_LIBRARIES) or image.dtype != np.uint8:
        return None
    graph = Graph({"observations": image})
    pixels = graph.add("Cast", "observations", to=ELEMENT_TYPES["float32"])
    if policy.normalize_images and is_image_space(policy.observation_space):
        pixels = graph.add("Div", pixels, _BRIGHTEST)
    try:
        add_outputs = _add_actor_critic if hasattr(policy, "mlp_extractor") else _add_q_network
        add_outputs(graph, pixels, policy)
    except _UntranslatableError:
        return None
    if not with_values:
        del graph.outputs["values"]
    return graph


def _add_actor_critic(graph: Graph, pixels: str, policy: Any) -> None:
    features = _add_features(graph, pixels, policy.pi_features_extractor)
    graph.outputs["parameters"] = _add_layers(graph, features, *policy.mlp_extractor.policy_net, policy.action_net)
    if policy.vf_features_extractor is not policy.pi_features_extractor:
        features = _add_features(graph, pixels, policy.vf_features_extractor)
    values = _add_layers(graph, features, *policy.mlp_extractor.value_net, policy.value_net)
    graph.outputs["values"] = graph.add("Squeeze", values, np.array([1], np.int64))


def _add_q_network(graph: Graph, pixels: str, policy: Any) -> None:
    name = next((name for name in ("q_net", "quantile_net") if hasattr(policy, name)), None)
    if name is None:
        raise _UntranslatableError
    network = getattr(policy, name)
    *hidden_layers, last = getattr(network, name)
    hidden = _add_layers(graph, _add_features(graph, pixels, network.features_extractor), *hidden_layers)
    # QR-DQN averages over its quantiles. The last layer is linear, so its weights can be averaged instead.
    weight, bias = (
        part.reshape(-1, policy.action_space.n, *part.shape[1:]).mean(axis=0, dtype=np.float64).astype(np.float32)
        for part in _weight_and_bias(last)
    )
    graph.outputs["parameters"] = q_values = graph.add("Gemm", hidden, weight, bias, transB=1)
    graph.outputs["values"] = graph.add("ReduceMax", q_values, axes=[1], keepdims=0)


def _add_features(graph: Graph, pixels: str, extractor: nn.Module) -> str:
    if type(extractor) is not NatureCNN:
        raise _UntranslatableError
    return _add_layers(graph, pixels, *extractor.cnn, *extractor.linear)


def _add_layers(graph: Graph, value: str, *layers: nn.Module) -> str:
    """Adds layers by their exact types, since a subclass may compute anything. The Nature CNN has no padding."""
    for layer in layers:
        if type(layer) is nn.Conv2d:
            value = graph.add("Conv", value, *_weight_and_bias(layer), strides=list(layer.stride), pads=[0] * 4)
        elif type(layer) is nn.Linear:
            value = graph.add("Gemm", value, *_weight_and_bias(layer), transB=1)
        elif type(layer) is nn.Flatten:
            value = graph.add("Flatten", value)
        elif type(layer) in _ACTIVATIONS:
            value = graph.add(_ACTIVATIONS[type(layer)], value)
        else:
            raise _UntranslatableError
    return value


def _weight_and_bias(layer: Any) -> tuple[np.ndarray, np.ndarray]:
    return layer.weight.detach().numpy(), layer.bias.detach().numpy()
