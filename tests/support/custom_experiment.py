"""A custom Sample Factory environment and encoder. Run as a script, it trains them for a moment."""

import gymnasium
import numpy as np
import torch
from sample_factory.algo.utils.context import global_model_factory
from sample_factory.envs.env_utils import register_env
from sample_factory.model.encoder import Encoder


class Corridor(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(-10, 10, (3,), np.float32)
    action_space = gymnasium.spaces.Discrete(4)

    def __init__(self, _name, config, _position, render_mode=None):
        self.length = config.corridor_length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.np_random.uniform(-3, 3, 3).astype(np.float32), {}

    def step(self, action):
        self.steps += 1
        return self.np_random.uniform(-3, 3, 3).astype(np.float32), float(action), self.steps == self.length, False, {}


class SineEncoder(Encoder):
    def __init__(self, config, _space):
        super().__init__(config)
        self.waves = torch.nn.Linear(3, 16)

    def forward(self, observations):
        return self.waves(observations["obs"]).sin()

    def get_out_size(self):
        return 16


def register_custom_components():
    register_env("corridor", Corridor)
    global_model_factory().register_encoder_factory(SineEncoder)


if __name__ == "__main__":
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.train import run_rl

    register_custom_components()
    parser, _ = parse_sf_args()
    parser.add_argument("--corridor_length", type=int, default=9)
    raise SystemExit(run_rl(parse_full_cfg(parser)))
