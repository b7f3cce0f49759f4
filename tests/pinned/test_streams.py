"""A sampler's stream for a seed, and a split for a seed, never change."""

import hashlib

import numpy as np
import pytest

import rollpack

DERIVED = ["source", "returns_to_go", "tail_discounts", "discounts", "final_observations", "log_probs", "infos"]


def every_third_step(episode):
    return np.arange(len(episode)) % 3 == 1


def after_an_update(data):
    sampler = data.sampler(16, seed=5, priorities=True, alpha=1, beta=1, batches=4)
    first = next(sampler)
    sampler.update_priorities(first["index"], first["index"] % 4)
    return sampler


# Powers of 0.5, and exponents of 1, are exact on every processor.
STREAMS = {
    "transitions": lambda data: data.sampler(16, seed=1, batches=4),
    "default seed": lambda data: data.sampler(16, batches=4),
    "by episode": lambda data: data.sampler(16, seed=2, by="episode", batches=4),
    "where": lambda data: data.sampler(16, where=every_third_step, batches=4),
    "last steps": lambda data: data.sampler(16, where="last", batches=4),
    "n-step": lambda data: data.sampler(16, n_step=3, gamma=0.5, clip_rewards=True, batches=4),
    "derived columns": lambda data: data.sampler(16, gamma=0.5, columns=DERIVED, batches=4),
    "resumed rank": lambda data: data.sampler(16, seed=3, start=1000, rank=1, world_size=3, batches=4),
    "priorities": after_an_update,
    "view": lambda data: data[::-1].select(["actions"]).sampler(16, batches=4),
    "split": lambda data: data.split(0.6, seed=4)[0].sampler(16, batches=4),
    "random windows": lambda data: data.windows(8, length=4, seed=6, batches=4),
    "padded pass": lambda data: data.windows(8, length=6, stride=4, end="pad"),
    "tiled pass": lambda data: data.windows(8, length=6, stride=4, end="tile"),
    "episodes": lambda data: data.episode_sampler(3, seed=7, batches=4),
    "episodes by step": lambda data: data.episode_sampler(3, by="step", seed=8, batches=4),
}
LATER_STREAMS = {
    "shuffled steps": lambda data: data.sampler(16, seed=9, shuffled_pass=True, start=1000, batches=4),
    "shuffled windows": lambda data: data.windows(4, length=3, stride=3, end="pad", shuffled_pass=True, batches=2),
    "shuffled episodes": lambda data: data.episode_sampler(2, shuffled_pass=True, batches=2),
    "frame stride": lambda data: data.windows(4, length=3, frame_stride=2, history=1, end="pad", batches=2),
    "across episodes": lambda data: data.windows(2, length=20, across_episodes=True, seed=10, batches=4),
    "final rows": lambda data: data.windows(2, length=20, stride=15, end="pad", across_episodes=True, final_rows=True),
}


def fingerprint(value):
    """Covers the nesting, the order of keys, and each array's dtype, shape and values."""
    if isinstance(value, dict):
        text = str([(key, fingerprint(child)) for key, child in value.items()])
    elif isinstance(value, tuple):
        text = str([fingerprint(child) for child in value])
    else:
        text = f"{value.dtype} {value.shape} {value.tobytes().hex()}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@pytest.mark.parametrize("memory", [0, None], ids=["streamed", "in memory"])
@pytest.mark.parametrize("dataset", ["nested", "pong"])
def test_streams(golden, nested, frozen, dataset, memory):
    data = rollpack.load(nested.path if dataset == "nested" else frozen / dataset, memory=memory)
    found = {name: fingerprint(tuple(make(data))) for name, make in STREAMS.items()}
    assert found == golden["streams"][dataset]
    found = {name: fingerprint(tuple(make(data))) for name, make in LATER_STREAMS.items()}
    assert found == golden["later streams"][dataset]


def test_a_long_shuffled_pass(golden, tmp_path):
    """Beyond 65,536 steps, the order is computed in another way."""
    steps = np.arange(70_000)
    episode = {"observations": np.zeros(70_001, "f4"), "actions": steps.astype("f4"), "truncations": steps == 69_999}
    sampler = rollpack.write([episode], tmp_path / "data").sampler(8, shuffled_pass=True, seed=11, start=10_000)
    assert next(sampler)["timestep"].tolist() == golden["later streams"]["long pass"]
