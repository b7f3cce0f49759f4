import subprocess
import sys

import numpy as np
import pytest
import torch
from helpers import GPU, TORCH_DEVICES, cli, info, random_weights

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.runtime import on_torch
from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

VECTOR = Spec((5,), np.dtype("f4"))
SPACE = {"obs": Spec((3, 40, 40), np.dtype("u1")), "extra": VECTOR}
ACTIONS = Spec((2,), np.dtype("f4"))
CONFIG = {"rnn_type": "lstm", "rnn_size": 13, "encoder_mlp_layers": [7], "encoder_conv_mlp_layers": [9]}
CONFIG |= {"obs_scale": 255.0, "actor_critic_share_weights": False, "adaptive_stddev": False}


def graph(extras=("values",)):
    return build_graph(
        Architecture(**CONFIG), random_weights(CONFIG, SPACE, ACTIONS), SPACE, ACTIONS, frozenset(extras)
    )


def inputs(rows, state_size):
    random = np.random.default_rng(rows)
    return {
        "observations/obs": random.integers(256, size=(rows, 3, 40, 40), dtype=np.uint8),
        "observations/extra": random.standard_normal((rows, 5), np.float32),
        "state": random.standard_normal((rows, state_size), np.float32),
    }


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_torch_agrees_with_onnx_runtime(device):
    if device == "cuda":
        on_torch.make_reproducible(tf32=False)
    batch = inputs(3, 52)
    expected, found = OnnxNetwork(graph())(batch), on_torch.from_graph(graph(), device)(batch)
    assert expected.keys() == found.keys() == {"parameters", "values", "state"}
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


@pytest.mark.parametrize("device", [GPU])
def test_collecting_on_a_gpu_is_reproducible(device, tmp_path):
    for workers in (1, 2):
        flags = ["--episodes", 2, "--device", device, "--workers", workers]
        cli("collect", "demo:pong", "-o", tmp_path / str(workers), *flags)
    assert info(tmp_path / "1")["digest"] == info(tmp_path / "2")["digest"]
    assert info(tmp_path / "1")["return_mean"] > 5


def test_torch_makes_one_transfer_each_way_and_sends_frames_as_bytes(monkeypatch):
    network, transfers = on_torch.from_graph(graph(), "cpu"), []
    for method in ("to", "cpu"):
        original = getattr(torch.Tensor, method)

        def spy(tensor, *arguments, method=method, original=original, **options):
            transfers.append((method, tensor.nbytes))
            return original(tensor, *arguments, **options)

        monkeypatch.setattr(torch.Tensor, method, spy)
    network(inputs(4, 52))
    assert transfers == [("to", 4 * (3 * 40 * 40 + 4 * 5 + 4 * 52)), ("cpu", 4 * 4 * (4 + 1 + 52))]


def test_tf32_is_off_unless_asked(monkeypatch):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    try:
        for asked in (True, False):
            on_torch.make_reproducible(asked)
            assert torch.backends.cudnn.allow_tf32 == torch.backends.cuda.matmul.allow_tf32 == asked
            assert torch.are_deterministic_algorithms_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.slow
def test_tf32_is_off_even_after_a_users_code_has_set_a_precision():
    script = """
import torch
from rollpack.policies.runtime.on_torch import make_reproducible

torch.backends.fp32_precision = "tf32"
for asked in (False, True):
    make_reproducible(asked)
    for operator in (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.cudnn.rnn):
        print(operator.fp32_precision)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert printed.split() == ["ieee"] * 3 + ["tf32"] * 3


def test_critic_is_skipped_unless_recorded_and_changes_nothing():
    full, lean = graph(), graph(extras=())
    assert len(lean.needed_nodes()) < 0.7 * len(full.needed_nodes())
    batch = inputs(3, 52)
    halved = {**batch, "state": batch["state"][:, :26]}
    assert np.array_equal(OnnxNetwork(full)(batch)["parameters"], OnnxNetwork(lean)(halved)["parameters"])
