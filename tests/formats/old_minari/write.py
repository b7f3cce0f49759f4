"""Run under an old version of Minari, this wrote the dataset of that version in this folder."""

import os
from pathlib import Path

os.environ["MINARI_DATASETS_PATH"] = str(Path(__file__).parent)

import gymnasium
import minari

collector = getattr(minari, "DataCollector", None) or minari.DataCollectorV0
env = collector(gymnasium.make("CartPole-v1", max_episode_steps=12), record_infos=True)
for seed, actions in [(1, [0] * 12), (2, [0, 1] * 6)]:
    env.reset(seed=seed)
    for action in actions:
        if any(env.step(action)[2:4]):
            break
name = f"minari-{minari.__version__.replace('.', '_')}-v0"
facts = {"algorithm_name": "two fixed plans", "author": "The rollpack tests"}
if hasattr(env, "create_dataset"):
    env.create_dataset(name, **facts)
else:
    minari.create_dataset_from_collector_env(name, env, **facts)
