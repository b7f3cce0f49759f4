"""Sample Factory experiments with random weights, which the tests' helper writes without that library."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2] / "tests" / "support"))

from helpers import untrained_experiment

_ATARI = {"nonlinearity": "relu", "obs_scale": 255.0, "encoder_conv_mlp_layers": [512], "env_agents": 1}


def nature_cnn(folder, game):
    return untrained_experiment(folder, game, encoder_conv_architecture="convnet_atari", **_ATARI)


def resnet(folder, game):
    return untrained_experiment(folder, game, encoder_conv_architecture="resnet_impala", **_ATARI)
