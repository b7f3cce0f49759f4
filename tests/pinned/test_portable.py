"""Portable recipes have one digest on every machine. Users' recipes hold such digests, so these never change."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import GPU, ROOT, needs, needs_x86_with_fma, save_experiment
from onnx import TensorProto, helper, numpy_helper, save_model

import rollpack

DIGESTS = {
    "pong": "5982ec12633bd5298378d1dafc70154a3c388085a9b4e28c7cee39407a96b948",
    "seaquest": "e542233f17248f7dcd7885eb72ee81a16ca22eb7a5c7ad52ce13eb06867351a5",
    "recurrent": "70a11602446f0490e04ef5ed79d33495b6415ead47eb5aa80f1c3b9927960ff3",
    "squashed": "0489f67252af4f60f9dfd446c7b7dc82e39c926c428e1975f336e7d66beebacf",
    "random": "9bb08973beea929b58a7c983f428abff5600df290484b655ada3b0870c3bf6c5",
}
EVERYTHING = {"record.values": True, "record.distribution": True}
DRIFT = {"env.id": "Drift-v0", "imports": [str(Path(__file__).with_name("drift_env.py"))], "record.float64": True}

COLLECT = """
import json, sys, rollpack
jobs, output, sys.executable = json.loads(sys.argv[1]), *sys.argv[2:]  # Workers are started with that executable.
digests = {name: rollpack.collect(policy, f"{output}/{name}", settings=keys).digest for name, (policy, keys) in jobs}
print(json.dumps(digests))
"""
# This shows whether the libraries really did run other code.
ORDINARY_BITS = """
import hashlib, numpy as np
x = np.random.default_rng(0).random((200, 200))
for result in (x @ x, np.exp(x.astype("f4"))):
    print(hashlib.sha256(result.tobytes()).hexdigest())
"""


def uniform(*shape):
    """Normal numbers would depend on the C library."""
    return ((2 * np.random.default_rng(shape).random(shape) - 1) * np.sqrt(3 / shape[-1])).astype(np.float32)


def recurrent_experiment(folder):
    """A Sample Factory experiment with a normaliser, an ELU layer, two LSTM layers and a critic."""
    weights = {}
    for layer, shape in {
        "encoder.encoders.obs.mlp_head.0.{}": (70, 6),
        "core.core.{}_ih_l0": (96, 70),
        "core.core.{}_hh_l0": (96, 24),
        "core.core.{}_ih_l1": (96, 24),
        "core.core.{}_hh_l1": (96, 24),
        "action_parameterization.distribution_linear.{}": (9, 24),
        "critic_linear.{}": (1, 24),
    }.items():
        weights |= {layer.format("weight"): uniform(*shape), layer.format("bias"): uniform(shape[0])}
    normaliser = "obs_normalizer.running_mean_std.running_mean_std.obs"
    statistics = {"running_mean": uniform(6), "running_var": 2 + uniform(6), "count": np.ones(1)}
    weights |= {f"{normaliser}.{name}": array for name, array in statistics.items()}
    config = {"encoder_mlp_layers": [70], "rnn_type": "lstm", "rnn_size": 24, "rnn_num_layers": 2}
    return save_experiment(folder, config, weights)


def onnx_model(path):
    nodes = [
        helper.make_node("MatMul", ["obs", "first"], ["product"]),
        helper.make_node("LayerNormalization", ["product", "scale"], ["normalised"]),
        helper.make_node("Gelu", ["normalised"], ["hidden"]),
        helper.make_node("Gemm", ["hidden", "second"], ["both"], transB=1),
        helper.make_node("Split", ["both"], ["mean", "spread"], axis=1, num_outputs=2),
        helper.make_node("Softplus", ["spread"], ["std"]),
    ]
    weights = {"first": uniform(6, 33), "scale": 1 + uniform(33), "second": uniform(4, 33)}
    ports = [("obs", 6), ("mean", 2), ("std", 2)]
    given, *results = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size]) for name, size in ports)
    tensors = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "agent", [given], results, tensors)
    save_model(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 20)]), path)
    return path


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    exploring = {"epsilon": 0.1, "temperature": 1.3}
    jobs = {
        "pong": ("demo:pong", {**exploring, **EVERYTHING, "env.max_episode_steps": 70, "record.float64": True}),
        "seaquest": (
            "random",
            {"env.id": "atari_seaquest", "env.pipeline": "sb3", "env.max_episode_steps": 30, "record.pixels.size": 84},
        ),
        "recurrent": (
            recurrent_experiment(folder / "recurrent"),
            {**DRIFT, **exploring, **EVERYTHING, "noise": 0.2, "record.rnn_state": True},
        ),
        "squashed": (
            onnx_model(folder / "agent.onnx"),
            {**DRIFT, **exploring, "env.kwargs.actions": "bounded", "outputs": "squashed_gaussian", "noise": 0.2},
        ),
        "random": ("random", {**DRIFT, "env.kwargs.actions": "unbounded"}),
    }
    common = {"portable": True, "episodes": 3, "run.workers": 1}
    return {name: (str(policy), common | keys) for name, (policy, keys) in jobs.items()}


def digests_with(python, jobs, output, **variables):
    command = [python, "-c", COLLECT, json.dumps(list(jobs.items())), output, python]
    return json.loads(subprocess.check_output(command, env=os.environ | variables))


def ordinary_bits(python, **variables):
    return subprocess.check_output([python, "-c", ORDINARY_BITS], env=os.environ | variables, text=True).split()


@pytest.mark.parametrize("name", DIGESTS)
def test_the_digest(jobs, name, tmp_path):
    policy, keys = jobs[name]
    assert rollpack.collect(policy, tmp_path, settings=keys).digest == DIGESTS[name]


@pytest.mark.parametrize("name", ["pong", "recurrent"])
@pytest.mark.slow
def test_neither_the_tile_nor_the_lanes_change_it(jobs, name, tmp_path):
    policy, keys = jobs[name]
    assert rollpack.collect(policy, tmp_path, settings=keys | {"tile": 1, "run.lanes": 2}).digest == DIGESTS[name]


@pytest.mark.parametrize("device", [GPU])
@pytest.mark.parametrize("name", ["pong", "recurrent", "squashed"])
def test_a_gpu_gives_the_same(jobs, name, device, tmp_path):
    policy, keys = jobs[name]
    assert rollpack.collect(policy, tmp_path, device=device, settings=keys).digest == DIGESTS[name]
    assert torch.cuda.get_device_name(0) in (tmp_path / "manifest.json").read_text()


@pytest.mark.current
@pytest.mark.slow
def test_the_recipe_that_comes_with_rollpack_confirms_its_digest(tmp_path):
    recipe = ROOT / "configs/pong-portable.toml"
    assert f'expected_digest = "{rollpack.collect(recipe, tmp_path).digest}"' in recipe.read_text()


@pytest.mark.parametrize("blas", ["Nehalem", "Sandybridge"])
@pytest.mark.slow
def test_the_libraries_other_kernels_give_the_same(jobs, blas, tmp_path):
    needs_x86_with_fma()
    variables = {
        "NPY_DISABLE_CPU_FEATURES": " ".join(np.show_config(mode="dicts")["SIMD Extensions"]["found"]),
        "OPENBLAS_CORETYPE": blas,
        "GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2,-FMA4",
    }
    assert not set(ordinary_bits(sys.executable)) & set(ordinary_bits(sys.executable, **variables))
    assert digests_with(sys.executable, jobs, tmp_path, **variables) == DIGESTS


@pytest.mark.slow
@pytest.mark.parametrize("name", ["pong", "recurrent"])
def test_an_emulated_processor_without_avx2_and_fma_gives_the_same(jobs, name, tmp_path):
    needs_x86_with_fma()
    needs(shutil.which("qemu-x86_64"), "qemu-user")
    # A program that an emulated process starts would run natively. So workers go through this script too.
    python, log = tmp_path / "python", tmp_path / "started"
    # A kernel that the machine's settings force on OpenBLAS may not exist on the older processor.
    emulated = f"env -u OPENBLAS_CORETYPE qemu-x86_64 -cpu IvyBridge {shlex.quote(sys.executable)}"
    python.write_text(f'#!/bin/sh\necho "$@" >> {shlex.quote(str(log))}\nexec {emulated} "$@"\n')
    python.chmod(0o755)
    assert not set(ordinary_bits(sys.executable)) & set(ordinary_bits(python))
    assert digests_with(python, {name: jobs[name]}, tmp_path) == {name: DIGESTS[name]}
    assert "rollpack.run.worker" in log.read_text()
