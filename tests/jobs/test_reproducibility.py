import itertools

import pytest
from helpers import first_episodes, resolved_for
from toy_envs import length_for

import rollpack
from rollpack.collectors.seeds import Seeds


@pytest.mark.parametrize(("policy", "episodes", "limit"), [("demo:hopper", 20, 150), ("demo:pong", 5, 60)])
def test_one_digest_whatever_the_logistics(tmp_path, policy, episodes, limit):
    def digest(name, workers, lanes, **options):
        settings = {"env.max_episode_steps": limit, "run.lanes": lanes}
        return rollpack.collect(
            policy, tmp_path / name, episodes=episodes, workers=workers, settings=settings, **options
        ).digest

    first = digest("a", 1, 1)
    assert digest("b", 2, 3, compression="zstd") == first
    assert digest("c", 1, 200) == first
    assert digest("d", 2, 2, seed=1) != first


def test_more_lanes_than_a_tile_holds():
    resolved = resolved_for("demo:hopper", env__max_episode_steps=30, tile=4)
    assert [each.digest for each in first_episodes(resolved, 11, lanes=11)] == [
        each.digest for each in first_episodes(resolved, 11, 1)
    ]


@pytest.mark.parametrize("steps", [1, 301, 2500])
def test_steps_keeps_the_shortest_run_of_ids(tmp_path, steps):
    lengths = (length_for(Seeds(0, "default").start_of(episode_id).env_seed) for episode_id in itertools.count())
    expected = []
    while sum(expected) < steps:
        expected.append(next(lengths))
    data = rollpack.collect("random", tmp_path, env="Counter-v0", steps=steps, workers=2)
    assert data.lengths.tolist() == expected
    assert [episode.id for episode in data] == list(range(len(expected)))


def test_seeds_are_fixed_for_good():
    """Were they to change, a dataset that is resumed after an upgrade would mix two families of episodes."""
    assert Seeds(0, "default").start_of(7)[:3] == (7, 1870609249, 75397236422536579993791346951888730104)


def test_no_environment_seed_repeats():
    seeds = Seeds(5, "expert")
    assert len({seeds.start_of(episode_id).env_seed for episode_id in range(200_000)}) == 200_000
