"""The bundled policies score what Sample Factory's own model scored with them."""

import math

import pytest
from helpers import DEMOS

import rollpack
from rollpack.policies.torch_file import TorchFile

EARLY, MIDDLE = "checkpoint_000001020_208896.pth", "checkpoint_000002180_446464.pth"


@pytest.mark.current  # the second environment would only repeat it
@pytest.mark.parametrize(
    ("policy", "checkpoint", "deterministic", "mean", "deviation"),
    [
        ("pong", None, False, 18.5, 4.3),
        ("pong", None, True, 20.2, 0.4),
        ("hopper", None, False, 2634, 778),
        ("hopper", None, True, 3487, 142),
        ("hopper", MIDDLE, False, 1411, 548),
        ("hopper", MIDDLE, True, 2607, 802),
        ("hopper", EARLY, False, 1175, 317),
        ("hopper", EARLY, True, 1389, 217),
    ],
)
def test_score(tmp_path, policy, checkpoint, deterministic, mean, deviation):
    ours, theirs = (6, 24) if policy == "pong" else (32, 32)
    data = rollpack.collect(
        f"demo:{policy}", tmp_path, episodes=ours, checkpoint=checkpoint, deterministic=deterministic
    )
    assert abs(data.returns.mean() - mean) < 3 * deviation * math.sqrt(1 / ours + 1 / theirs)


def test_optimiser_state_is_stripped():
    files = list(DEMOS.rglob("*.pth"))
    assert len(files) == 4
    assert all(
        TorchFile(path.read_bytes(), path).root.keys() == {"model", "train_step", "env_steps", "best_performance"}
        for path in files
    )
