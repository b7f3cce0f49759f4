"""CUDA graphs. A replay repeats the kernels of one call, so it is right only for a function that has no other ones."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import GPU, random_weights
from torch.utils._python_dispatch import TorchDispatchMode

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.runtime import on_torch
from rollpack.policies.runtime.on_torch import CapturedNetwork, HostBatch, TorchNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

SPACE = {"obs": Spec((3, 40, 40), np.dtype("u1")), "extra": Spec((5,), np.dtype("f4"))}
ACTIONS = Spec((2,), np.dtype("f4"))
SMALL = {"rnn_size": 16, "encoder_mlp_layers": [8], "encoder_conv_mlp_layers": [8], "obs_scale": 255.0}
CONFIGS = {
    "resnet": {"encoder_conv_architecture": "resnet_impala", "nonlinearity": "relu", "rnn_type": "gru"},
    "convnet": {"rnn_type": "lstm", "adaptive_stddev": False, "continuous_tanh_scale": 2.0, "obs_subtract_mean": 9.0},
}


@pytest.fixture(params=CONFIGS)
def graph(request):
    config = SMALL | CONFIGS[request.param]
    return build_graph(
        Architecture(**config), random_weights(config, SPACE, ACTIONS), SPACE, ACTIONS, frozenset(["values"])
    )


class RecordedGraph(TorchDispatchMode):
    """Stands in for a CUDA graph. It repeats the recorded operations on the same memory, and runs no other code."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self.calls.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self.calls:
            if not operation.is_view:
                # Pooling gives its indices too.
                pairs = [
                    each if isinstance(each, tuple) else (each,) for each in (result, operation(*arguments, **options))
                ]
                for kept, new in zip(*pairs, strict=True):
                    kept.copy_(new)


@pytest.fixture
def graphs_on_the_cpu(monkeypatch):
    @contextmanager
    def capture(recorded):
        with recorded:
            yield

    stream = SimpleNamespace(wait_stream=lambda _other: None)
    stand_ins = {"CUDAGraph": RecordedGraph, "graph": capture, "stream": nullcontext}
    for name, stand_in in (stand_ins | dict.fromkeys(["Stream", "current_stream"], lambda: stream)).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)


def assert_replays_give_the_bits_of_plain_calls(captured, device):
    plain = TorchNetwork(captured._forward, captured.state_size, device)
    rows = random_inputs(SPACE, captured.state_size, 24)
    batches = [{name: array[part] for name, array in rows.items()} for part in np.split(np.arange(24), [8, 12, 20])]
    batches += [HostBatch(dict(reversed(batches[2].items())), device)]
    # All are run before any is compared, since a later replay must not overwrite an earlier result.
    results = [
        {name: array.copy() if device == "cpu" else array for name, array in captured(each).items()} for each in batches
    ]
    for batch, found in zip(batches, results, strict=True):
        np.testing.assert_equal(found, plain(batch))
    assert len(captured._captures) == 2


def test_replays_take_new_inputs(graph, graphs_on_the_cpu):
    forward = on_torch.from_graph(graph, "cpu")._forward
    assert_replays_give_the_bits_of_plain_calls(CapturedNetwork(forward, graph.state_size, "cpu"), "cpu")


@pytest.mark.parametrize("device", [GPU])
def test_a_cuda_graph_gives_the_bits_of_plain_calls(graph, device):
    on_torch.make_reproducible(tf32=False)
    captured = on_torch.from_graph(graph, device)
    assert isinstance(captured, CapturedNetwork)
    assert_replays_give_the_bits_of_plain_calls(captured, device)


@pytest.mark.parametrize("device", [GPU])
def test_a_batch_for_a_gpu_is_pinned(device):
    assert HostBatch(random_inputs(SPACE, 0, 4), device).block.is_pinned()


def test_a_built_in_network_reads_no_value_on_the_host(graph):
    # Tensors on this device have shapes but no values, so any attempt to read one fails.
    batch = HostBatch(random_inputs(SPACE, graph.state_size, 4), "cpu")
    assert on_torch.from_graph(graph, "meta")._start(batch).shapes["parameters"] == (4, 4)
