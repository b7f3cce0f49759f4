"""The bundled policies score what Sample Factory's own model scored with them."""

import math

import pytest
from helpers import DEMOS

import rollpack
from rollpack.policies.safe_loading import TorchFile

EARLY, MIDDLE = "checkpoint_000001020_208896.pth", "checkpoint_000002180_446464.pth"


def scored(folder, policy, episodes, **options):
    return rollpack.collect(policy, folder, episodes=episodes, **options).returns


def assert_near(returns, mean, deviation, their_episodes):
    """Within three standard errors of the difference between two means."""
    assert abs(returns.mean() - mean) < 3 * deviation * math.sqrt(1 / len(returns) + 1 / their_episodes)


@pytest.mark.slow
@pytest.mark.parametrize(("deterministic", "mean", "deviation"), [(False, 18.5, 4.3), (True, 20.2, 0.4)])
def test_pong(tmp_path, deterministic, mean, deviation):
    assert_near(scored(tmp_path, "demo:pong", 6, deterministic=deterministic), mean, deviation, their_episodes=24)


@pytest.mark.current  # The second environment would only repeat it.
@pytest.mark.parametrize("checkpoint", [EARLY, MIDDLE, "latest"])
@pytest.mark.parametrize(
    ("deterministic", "episodes", "references"),
    [
        (True, 64, {EARLY: (1389, 217), MIDDLE: (2607, 802), "latest": (3487, 142)}),
        # When they sample, the two milestones score so alike that it takes this many episodes to tell them apart.
        pytest.param(
            False, 256, {EARLY: (1175, 317), MIDDLE: (1411, 548), "latest": (2634, 778)}, marks=pytest.mark.slow
        ),
    ],
    ids=["deterministic", "sampled"],
)
@pytest.mark.slow
def test_each_hopper_checkpoint_gets_its_own_score(tmp_path, checkpoint, deterministic, episodes, references):
    returns = scored(tmp_path, "demo:hopper", episodes, checkpoint=checkpoint, deterministic=deterministic)
    assert_near(returns, *references[checkpoint], their_episodes=32)
    nearest = min(references, key=lambda name: abs(references[name][0] - returns.mean()))
    assert nearest == checkpoint


def test_optimiser_state_is_stripped():
    files = list(DEMOS.rglob("*.pth"))
    assert len(files) == 5
    assert all(
        TorchFile(path.read_bytes(), path).root.keys() == {"model", "train_step", "env_steps", "best_performance"}
        for path in files
    )
