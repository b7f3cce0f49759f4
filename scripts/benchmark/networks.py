"""Times whole `rollpack collect` commands with one MLP in each form that a policy can have, on HalfCheetah."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

import rollpack

OBSERVATIONS, ACTIONS, WIDTH = 17, 6, 256
FORMS = {
    "Sample Factory experiment": ["."],
    "ONNX model": ["agent.onnx", "--set", "outputs=gaussian"],
    "rollpack.Network": [f"py:{__file__}:network"],
}
# These are Sample Factory's names for the layers, by their places in `new_module`.
LAYER_NAMES = {
    0: "encoder.encoders.obs.mlp_head.0",
    2: "encoder.encoders.obs.mlp_head.2",
    4: "action_parameterization.distribution_linear",
}


def new_module():
    torch.manual_seed(0)
    hidden = [nn.Linear(OBSERVATIONS, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), nn.Tanh()]
    return nn.Sequential(*hidden, nn.Linear(WIDTH, 2 * ACTIONS)).eval()


def network(_observation_space, _action_space):
    return rollpack.Network(new_module(), "gaussian")


def save_files(folder):
    module = new_module()
    # As most exports do, this one has a fixed batch of one.
    torch.onnx.export(module, (torch.zeros(1, OBSERVATIONS),), folder / "agent.onnx", verbose=False)
    layers = {name: module[place] for place, name in LAYER_NAMES.items()} | {"critic_linear": nn.Linear(WIDTH, 1)}
    weights = {f"{name}.{key}": value for name, layer in layers.items() for key, value in layer.state_dict().items()}
    torch.save({"model": weights}, folder / "checkpoint_000000001_1.pth")
    config = {"encoder_mlp_layers": [WIDTH, WIDTH], "nonlinearity": "tanh", "use_rnn": False, "normalize_input": False}
    (folder / "config.json").write_text(json.dumps(config))


def seconds_for(form, folder, steps):
    with tempfile.TemporaryDirectory() as output:
        job = [*FORMS[form], "--env", "HalfCheetah-v4", "--steps", steps, "-o", output]
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "rollpack", "collect", *job], cwd=folder, check=True, capture_output=True)
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", default="1M")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        save_files(Path(scratch))
        rounds = [[seconds_for(form, scratch, arguments.steps) for form in FORMS] for _ in range(arguments.repeats)]
    for position, form in enumerate(FORMS):
        seconds = [times[position] for times in rounds]
        ratio = statistics.median(times[position] / times[0] for times in rounds)
        each_run = ", ".join(f"{each:.1f}" for each in seconds)
        print(f"{form}: {statistics.median(seconds):.1f} s, {ratio:.2f}x ({each_run})")


if __name__ == "__main__":
    main()
