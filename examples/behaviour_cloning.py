"""Clones demo:hopper from its own episodes, and compares the two in the dataset's environment.

python examples/behaviour_cloning.py datasets/hopper-expert
"""

import sys

import numpy as np
import torch

import rollpack

torch.manual_seed(0)
torch.set_num_threads(1)
data = rollpack.collect("demo:hopper", sys.argv[1], steps="100k")
mean, std, _, _ = (torch.tensor(each, dtype=torch.float32) for each in data.observation_statistics())

layers = torch.nn.Sequential(
    torch.nn.Linear(11, 256), torch.nn.ReLU(), torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 3)
)
optimiser = torch.optim.Adam(layers.parameters())
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, updates := 5000)


def policy(observations):
    return layers((observations - mean) / std)


for batch in data.sampler(256, batches=updates, columns=["observations", "actions"], device="cpu"):
    loss = (policy(batch["observations"]) - batch["actions"]).square().mean()
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    schedule.step()

env, scores = data.make_env(), np.zeros(20)
for episode in range(len(scores)):
    observation, ended = env.reset(seed=episode)[0], False
    while not ended:
        action = policy(torch.from_numpy(observation)).detach().clamp(-1, 1).numpy()
        observation, reward, terminated, truncated, _ = env.step(action)
        scores[episode] += reward
        ended = terminated or truncated
print(f"The clone scores {scores.mean():.0f}: {scores.mean() / data.returns.mean():.0%} of the data's mean return")
