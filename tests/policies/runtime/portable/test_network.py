import numpy as np
import pytest
import torch
from helpers import TORCH_DEVICES, random_weights
from hypothesis import given, settings
from hypothesis import strategies as st

from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import InputError
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.runtime.engines import cpu_network
from rollpack.policies.runtime.incremental import IncrementalNetwork
from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork
from rollpack.policies.runtime.portable.network import PortableNetwork, PortableTorchNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

VECTOR, IMAGE, ACTIONS = Spec((19,), np.dtype("f8")), Spec((3, 44, 48), np.dtype("u1")), Spec((2,), np.dtype("f4"))
SMALL = {"rnn_size": 13, "encoder_mlp_layers": [70, 9], "encoder_conv_mlp_layers": [11], "obs_scale": 255.0}
ARCHITECTURES = {
    "GRU": (VECTOR, {"normalize_input": False, "obs_scale": 1.0, "nonlinearity": "relu"}),
    "LSTM": (VECTOR, {"rnn_type": "lstm", "rnn_num_layers": 2, "adaptive_stddev": False, "continuous_tanh_scale": 3.0}),
    "convnet": (IMAGE, {"encoder_conv_architecture": "convnet_atari", "use_rnn": False}),
    "ResNet": ({"obs": IMAGE, "extra": VECTOR}, {"encoder_conv_architecture": "resnet_impala", "nonlinearity": "tanh"}),
}


def graph_and_inputs(name, rows):
    space, choices = ARCHITECTURES[name]
    config = SMALL | choices
    weights = random_weights(config, space, ACTIONS)
    graph = build_graph(Architecture(**config), weights, space, ACTIONS, frozenset({"values"}))
    return graph, random_inputs(space, graph.state_size, rows)


def bits(outputs, rows=slice(None)):
    return {name: (array.dtype, array[rows].tobytes()) for name, array in outputs.items()}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_it_computes_what_onnx_runtime_does(name):
    graph, inputs = graph_and_inputs(name, 3)
    found = cpu_network(graph, portable=True)(inputs)
    for key, expected in OnnxNetwork(graph)(inputs).items():
        assert found[key].dtype == np.float32
        np.testing.assert_allclose(found[key], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_torch_gives_the_same_bits(name, device):
    graph, inputs = graph_and_inputs(name, 33)
    assert bits(PortableTorchNetwork(graph, device)(inputs)) == bits(cpu_network(graph, portable=True)(inputs))


@pytest.mark.parametrize("name", ["GRU", "LSTM"])
@settings(max_examples=30)
@given(st.lists(st.integers(0, 39), min_size=1, max_size=150), st.integers(0, 30))
def test_a_row_does_not_depend_on_its_batch(name, rows, spread):
    graph, inputs = graph_and_inputs(name, 40)
    inputs["observations"] *= 2.0 ** np.random.default_rng(spread).integers(-spread, spread + 1, (40, 19))
    network = PortableNetwork(graph)
    assert bits(network({key: array[rows] for key, array in inputs.items()})) == bits(network(inputs), rows)


def test_incremental_convolutions_give_the_bits_of_whole_ones():
    graph, inputs = graph_and_inputs("convnet", 5)
    incremental, whole = cpu_network(graph, portable=True), PortableNetwork(graph)
    assert isinstance(incremental, IncrementalNetwork)
    images, random = inputs["observations"], np.random.default_rng(0)
    for step, rows in enumerate([5, 5, 2, 5, 1, 5]):
        images.reshape(-1)[random.integers(images.size, size=3 * step)] += 77
        assert bits(incremental({"observations": images[:rows]})) == bits(whole(inputs), slice(rows))


def test_a_device_that_rounds_otherwise_is_refused(monkeypatch):
    graph, inputs = graph_and_inputs("GRU", 16)
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda left, right: torch.mm(left.float(), right.float()).double())
    with pytest.raises(InputError, match="other bits than on a CPU"):
        PortableTorchNetwork(graph, "cpu")(inputs)


def test_a_processor_that_flushes_tiny_numbers_to_zero_is_refused():
    graph, _ = graph_and_inputs("GRU", 1)
    assert torch.set_flush_denormal(True)
    try:
        with pytest.raises(InputError, match="flush-to-zero"):
            PortableNetwork(graph)
    finally:
        torch.set_flush_denormal(False)
