"""Times whole commands with one network in several forms: an MLP on HalfCheetah, and a CNN on Pong."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import torch
from commands import timed_collect
from torch import nn

import rollpack

OBSERVATIONS, ACTIONS, WIDTH = 17, 6, 256
MLP_FORMS = {
    "Sample Factory experiment": ["."],
    "ONNX model": ["agent.onnx", "--set", "outputs=gaussian"],
    "rollpack.Network": [f"py:{__file__}:network"],
}
GAME = "atari_pong"
CNN_FORMS = {"Sample Factory's CNN": ["."], "Stable-Baselines3's CNN": ["agent.zip"]}
# No game of Pong ends this soon, so every form takes the same number of steps.
CNN_FLAGS = ["--env", GAME, "--episodes", 128, "--set", "env.max_episode_steps=700"]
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


def save_mlps(folder):
    module = new_module()
    # As most exports do, this one has a fixed batch of one.
    torch.onnx.export(module, (torch.zeros(1, OBSERVATIONS),), folder / "agent.onnx", verbose=False)
    layers = {name: module[place] for place, name in LAYER_NAMES.items()} | {"critic_linear": nn.Linear(WIDTH, 1)}
    weights = {f"{name}.{key}": value for name, layer in layers.items() for key, value in layer.state_dict().items()}
    torch.save({"model": weights}, folder / "checkpoint_000000001_1.pth")
    config = {"encoder_mlp_layers": [WIDTH, WIDTH], "nonlinearity": "tanh", "use_rnn": False, "normalize_input": False}
    (folder / "config.json").write_text(json.dumps(config))


def save_cnns(folder):
    """Both are the Nature CNN with random weights."""
    from stable_baselines3 import PPO
    from untrained import nature_cnn

    nature_cnn(folder, GAME)
    env = rollpack.collect("random", folder / "one-game", env=GAME, episodes=1).make_env()
    PPO("CnnPolicy", env, n_steps=64, seed=0).save(folder / "agent.zip")


def compare(forms, save, flags, repeats):
    with tempfile.TemporaryDirectory() as scratch:
        save(Path(scratch))
        rounds = [[timed_collect(*job, *flags, cwd=scratch).seconds for job in forms.values()] for _ in range(repeats)]
    for position, form in enumerate(forms):
        seconds = [times[position] for times in rounds]
        ratio = statistics.median(times[position] / times[0] for times in rounds)
        each_run = ", ".join(f"{each:.1f}" for each in seconds)
        print(f"{form}: {statistics.median(seconds):.1f} s, {ratio:.2f}x ({each_run})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=["mlp", "cnn"], help="mlp, cnn")
    parser.add_argument("--steps", default="1M", help="for the MLP")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    if "mlp" in arguments.networks:
        compare(MLP_FORMS, save_mlps, ["--env", "HalfCheetah-v4", "--steps", arguments.steps], arguments.repeats)
    if "cnn" in arguments.networks:
        compare(CNN_FORMS, save_cnns, CNN_FLAGS, arguments.repeats)


if __name__ == "__main__":
    main()
