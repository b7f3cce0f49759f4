"""An episode does not enter a join twice unnoticed."""

import os

import pytest
from helpers import cli

import rollpack


def written(folder, *episodes):
    """Each episode is a number that decides its content, and a seed."""
    steps = {"actions": [0.5], "rewards": [1.0], "terminations": [True]}
    return rollpack.write(
        [steps | {"observations": [[0.0], [float(number)]], "seed": seed} for number, seed in episodes], folder
    )


@pytest.mark.parametrize("settings", [{}, {"record.infos": True}], ids=["same columns", "more columns"])
def test_collections_with_one_seed(hopper, tmp_path, settings):
    settings = settings | {"env.max_episode_steps": 120}
    fewer = rollpack.collect("demo:hopper", tmp_path / "fewer", episodes=3, workers=1, settings=settings)
    with pytest.raises(rollpack.InputError, match=r"fewer repeats episodes of .*data: .* ids 1, 2\. .*--seed"):
        hopper[1:].join(fewer)
    assert len(hopper[3:].join(fewer)) == 8 and len(hopper.join(fewer, allow_repeats=True)) == 11


@pytest.mark.parametrize("seeds", [(7, 7), (None, None), (7, None), (None, 7)])
def test_episodes_are_known_by_their_content(tmp_path, seeds):
    first, between = written(tmp_path / "first", (1, seeds[0])), written(tmp_path / "between", (2, 7))
    with pytest.raises(rollpack.InputError, match=r"last repeats episodes of .*first: those with the ids 1\."):
        first.join(between, written(tmp_path / "last", (3, None), (1, seeds[1])))


def test_chance_and_the_users_own_choice_are_no_repeats(tmp_path):
    first, second = written(tmp_path / "first", (1, 0), (1, 1)), written(tmp_path / "second", (1, 2), (2, 0))
    assert len(first[[0, 0, 1]].join(second, second[:0])) == 5


def test_the_command(tmp_path):
    folders = [written(tmp_path / name, (1, 0)).path for name in ("a", "b")]
    assert "--seed" in cli("select", *folders, "-o", tmp_path / "both", status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]
    cli("select", *folders, "-o", tmp_path / "both", "--allow-repeats")
    assert len(rollpack.load(tmp_path / "both")) == 2
