"""Sample Factory's part in the benchmark. Runs in the environment that has it; collect.py calls it."""

import json
import logging

import numpy as np
import torch
from sample_factory.algo.sampling.batched_sampling import preprocess_actions
from sample_factory.algo.utils.env_info import extract_env_info
from sample_factory.algo.utils.make_env import BatchedVecEnv
from sample_factory.algo.utils.rl_utils import make_dones, prepare_and_normalize_obs
from sample_factory.envs.create_env import create_env
from sample_factory.model.actor_critic import create_actor_critic
from sample_factory.model.model_utils import get_rnn_size
from sample_factory.utils.attr_dict import AttrDict
from timing import main, rate

from rollpack.policies.safe_loading import TorchFile


def register(workload):
    """Atari through EnvPool and MuJoCo through Gymnasium, as in JAT's scripts. Returns the family's flag parser."""
    if workload.atari:
        from sf_examples.envpool.atari import train_envpool_atari as module

        module.register_atari_components()
        return module.parse_atari_args
    from sf_examples.mujoco import train_mujoco

    train_mujoco.register_mujoco_components()
    return train_mujoco.parse_mujoco_cfg


def single_env(config):
    config.env_agents = config.num_envs_per_worker = 1
    env = create_env(config.env, config, AttrDict(worker_index=0, vector_index=0, env_id=0))
    env.is_multiagent = config.env.startswith("atari")  # a pool of one is batched already
    return BatchedVecEnv(env)


def write_untrained(workload, experiment):
    """With normaliser statistics from 300 steps of its own play."""
    config = register(workload)([f"--env={workload.task}", "--device=cpu", "--normalize_input=True"])
    env = single_env(config)
    torch.manual_seed(0)
    model = create_actor_critic(config, env.observation_space, env.action_space)
    seen = [env.reset()[0]["obs"].clone()]
    seen += [
        env.step(np.array([env.action_space.sample()], np.int32 if workload.atari else np.float32))[0]["obs"].clone()
        for _ in range(300)
    ]
    model.normalize_obs({"obs": torch.cat(seen).float()})
    (experiment / "checkpoint_p0").mkdir(parents=True)
    (experiment / "config.json").write_text(json.dumps(vars(config)))
    torch.save({"model": model.state_dict()}, experiment / "checkpoint_p0" / "checkpoint_000000000_0.pth")


def load(workload, experiment):
    register(workload)
    config = AttrDict(json.loads((experiment / "config.json").read_text()))
    env = single_env(config)
    model = create_actor_critic(config, env.observation_space, env.action_space).eval().requires_grad_(False)
    path = max((experiment / "checkpoint_p0").glob("*.pth"))
    file = TorchFile(path.read_bytes(), path)
    model.load_state_dict({key: torch.tensor(array) for key, array in file.arrays(file.root["model"]).items()})
    return config, env, model


def one_env(workload, experiment, arguments):
    """Sample Factory's enjoy loop, with steps appended to lists and nothing written."""
    config, env, model = load(workload, experiment)
    env_info = extract_env_info(env, config)
    observations, state, stored = env.reset()[0], torch.zeros(1, get_rnn_size(config)), []

    def step():
        nonlocal observations, state
        outputs = model(prepare_and_normalize_obs(model, observations), state)
        actions = outputs["actions"]
        actions = preprocess_actions(env_info, actions.unsqueeze(-1) if actions.ndim == 1 else actions)
        seen = observations["obs"].numpy()[0].copy()
        observations, rewards, terminated, truncated, _ = env.step(actions)
        stored.append((seen, actions[0], rewards.item()))
        state = torch.zeros_like(state) if make_dones(terminated, truncated).item() else outputs["new_rnn_states"]

    return rate(step, 1, arguments)


class LeanPolicy(torch.nn.Module):
    """The same network without the critic or distribution objects, ready to be traced."""

    def __init__(self, model, atari):
        super().__init__()
        self.model, self.atari = model.to(memory_format=torch.channels_last) if atari else model, atari
        statistics = model.obs_normalizer.running_mean_std.running_mean_std["obs"]
        scale = model.obs_normalizer.scale
        self.mean = statistics.running_mean.float() * scale
        self.inverse = (statistics.running_var.float() + 1e-5).rsqrt() / scale

    def forward(self, observations, state):
        x = observations.float().sub(self.mean).mul_(self.inverse).clamp_(-5, 5)
        x = x.contiguous(memory_format=torch.channels_last) if self.atari else x
        x, state = self.model.forward_core(self.model.forward_head({"obs": x}), state)
        head = self.model.action_parameterization
        x = head.distribution_linear(self.model.decoder(x))
        if self.atari:
            return (x - torch.rand_like(x).log_().neg_().log_()).argmax(1), state
        return (x + head.learned_stddev.exp() * torch.randn_like(x)).clamp_(-1, 1), state


def prepare(workload, experiment, arguments):
    """Saves the policy, traced and frozen, for the other peers."""
    if not workload.bundled:
        write_untrained(workload, experiment)
    config, env, model = load(workload, experiment)
    example = env.reset()[0]["obs"], torch.zeros(1, get_rnn_size(config))
    traced = torch.jit.trace(LeanPolicy(model, workload.atari).eval(), example, check_trace=False)
    state_size = str(get_rnn_size(config))
    torch.jit.save(traced, arguments.scratch / f"{workload.task}.pt", _extra_files={"state_size": state_size})


if __name__ == "__main__":
    logging.getLogger("rl").setLevel(logging.ERROR)
    main({"prepare": prepare, "one-env": one_env})
