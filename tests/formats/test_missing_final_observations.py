"""Where a source lacks a final observation, every step is kept, and nothing offers the row that fills its place."""

import h5py
import numpy as np
import pytest
from helpers import assert_same, cli

import rollpack

# Each is a length, whether the episode terminates, and whether it has its final observation.
EPISODES = [(4, False, False), (3, True, False), (1, False, False), (3, False, True), (2, True, True)]
ALL_STEPS = {(number, step) for number, (length, *_) in enumerate(EPISODES) for step in range(length)}
WITHOUT_A_NEXT_OBSERVATION = {(0, 3), (2, 0)}
TERMINAL_WITHOUT_ONE = {(1, 2)}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """An observation is its own timestep, so a repeated one shows."""
    episodes = [
        {
            "observations": np.arange(length + has_final, dtype="f4")[:, None],
            "actions": np.zeros((length, 1), "f4"),
            "rewards": np.ones(length, "f4"),
            "terminations" if terminated else "truncations": np.arange(length) == length - 1,
        }
        for length, terminated, has_final in EPISODES
    ]
    return rollpack.write(episodes, tmp_path_factory.mktemp("data"))


def steps_in(batch):
    mask = batch.get("mask", slice(None))
    return set(zip(batch["episode_index"][mask].tolist(), batch["timestep"][mask].tolist(), strict=True))


@pytest.mark.parametrize(
    "options", [{}, {"n_step": 3}, {"by": "episode"}, {"priorities": True}, {"where": np.ones(13, bool)}], ids=str
)
def test_transitions_bootstrap_only_from_true_observations(data, options):
    batch = next(data.sampler(1000, gamma=1, **options))
    assert steps_in(batch) == ALL_STEPS - WITHOUT_A_NEXT_OBSERVATION
    goes_on = ~batch["terminations"]
    # Each step has a reward of 1, so the rewards count the steps taken.
    assert_same(batch["next_observations"][goes_on, 0], (batch["observations"][:, 0] + batch["rewards"])[goes_on])


@pytest.mark.parametrize("goals", ["uniform", "geometric"])
def test_goals_are_true_observations(data, goals):
    batch = next(data.sampler(1000, goals=goals, random_goals=0.5))
    assert steps_in(batch) == ALL_STEPS - WITHOUT_A_NEXT_OBSERVATION - TERMINAL_WITHOUT_ONE
    assert batch["goal_observations"][:, 0].tolist() == batch["goal_timestep"].tolist()
    assert_same(batch["next_observations"], batch["observations"] + 1)


@pytest.mark.parametrize(
    ("column", "left_out"), [("actions", set()), ("next_observations", WITHOUT_A_NEXT_OBSERVATION)]
)
def test_a_last_step_stays_out_only_of_batches_that_need_what_follows_it(data, column, left_out):
    columns = [column, "episode_index", "timestep"]
    for sampler in (
        data.sampler(1000, columns=columns),
        data.windows(1000, length=2, end="pad", columns=columns),
        data.windows(1000, length=2, stride=2, end="tile", columns=columns),
        data.episode_sampler(1000, columns=columns),
    ):
        assert steps_in(next(sampler)) == ALL_STEPS - left_out


def test_what_cannot_be_sampled_is_refused(data):
    with pytest.raises(rollpack.InputError, match="truncated and have no final observation"):
        data.sampler(8, columns=["final_observations"])
    whole = data[[episode.has_final_observation for episode in data]]
    assert set(next(whole.sampler(100, columns=["final_observations"]))["final_observations"].ravel()) == {2, 3}
    with pytest.raises(rollpack.InputError, match="no steps that have a next observation"):
        data[:1].sampler(8, where="last")
    with pytest.raises(rollpack.InputError, match="No step of these episodes has a next observation"):
        data[[2]].sampler(8)


def assert_same_episodes(found, expected):
    assert found.digest == expected.digest
    assert [each.has_final_observation for each in found] == [each.has_final_observation for each in expected]


def test_copies_know_which_episodes_lack_one(data, tmp_path):
    assert [each.has_final_observation for each in data] == [has_final for *_, has_final in EPISODES]
    for copy in (data.save(tmp_path / "saved"), rollpack.write(data, tmp_path / "written")):
        assert_same_episodes(copy, data)
        assert '"format_version": 3' in (copy.path / "manifest.json").read_text()


@pytest.mark.parametrize("to", ["d4rl", pytest.param("rlds", marks=pytest.mark.peers)])
def test_an_export_keeps_every_step(data, tmp_path, to):
    cli("export", data.path, "--to", to, "-o", tmp_path / "export")
    cli("import", tmp_path / "export", "-o", tmp_path / "again")
    assert_same_episodes(rollpack.load(tmp_path / "again"), data)
    if to == "d4rl":
        with h5py.File(tmp_path / "export") as file:
            assert "next_observations" not in file and file["rewards"][:].sum() == 13


def test_minari_takes_only_those_that_terminated(data, tmp_path):
    with pytest.raises(rollpack.InputError, match=r"Minari needs the final observation.*--to d4rl"):
        rollpack.export(data, tmp_path / "all-v0")
    assert not list(tmp_path.iterdir())
    rollpack.export(data[[1, 3]], tmp_path / "some-v0")
    again = rollpack.import_dataset(tmp_path / "some-v0", tmp_path / "again")
    assert [(len(each), each.has_final_observation) for each in again] == [(3, False), (3, True)]
