"""A dataset may have no rewards. All that does not need them works, and all that does says so."""

import json
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_same, cli

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.replay.verifying import compare_with_replay

LENGTHS = [3, 5, 5, 2]


def demonstration(number, length=5, **more):
    random = np.random.default_rng(number)
    return {
        "observations": random.normal(size=(length + 1, 3)).astype("f4"),
        "actions": random.uniform(-1, 1, size=(length, 1)).astype("f4"),
        "truncations": np.arange(length) == length - 1,
        **more,
    }


def demonstrations(with_rewards=False):
    return [
        demonstration(
            number,
            length,
            rewards=np.ones(length) if with_rewards else None,
            source=["ann", "bob"][number % 2],
            infos={"success": np.full(length, number < 3)},
        )
        for number, length in enumerate(LENGTHS)
    ]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return tmp_path_factory.mktemp("suite")


@pytest.fixture(scope="module")
def data(suite):
    return rollpack.write(demonstrations(), suite / "robot")


@pytest.fixture(scope="module")
def rewarded(suite):
    return rollpack.write([demonstration(number, rewards=np.ones(5)) for number in (7, 8)], suite / "rewarded")


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def assert_sound_without_rewards(data):
    assert not verify(data.path).problems
    assert np.isnan(open_dataset(data.path).episodes["return"]).all()
    assert {(each.rewards, each.score) for each in data} == {(None, None)}


class TestWriting:
    def test_the_steps_are_stored_and_no_rewards_are(self, data):
        assert_sound_without_rewards(data)
        assert "rewards" not in data.specs
        for episode, given in zip(data, demonstrations(), strict=True):
            assert_same((episode.observations, episode.actions), (given["observations"], given["actions"]))
        assert repr(pickle.loads(pickle.dumps(data[0]))) == "Episode(source='ann', id=0, length=3, score=None)"

    def test_leaving_the_column_out_of_a_copy_drops_the_rewards(self, data, tmp_path):
        with_rewards = rollpack.write(demonstrations(with_rewards=True), tmp_path / "with")
        others = with_rewards.select([name for name in with_rewards.specs if name != "rewards"])
        assert rollpack.write(others, tmp_path / "without").digest == data.digest

    def test_columns_may_be_tuples_of_steps(self, tmp_path):
        steps = [([0.0, 1.0], 1, False), ([2.0, 3.0], 0, True)]
        given = dict(zip(("observations", "actions", "terminations"), zip(*steps, strict=True), strict=True))
        assert rollpack.write([given], tmp_path)[0].actions.tolist() == [1, 0]

    @pytest.mark.parametrize(
        ("episodes", "message"),
        [
            ([demonstration(0, reward=np.ones(5))], "unknown key reward. Did you mean rewards"),
            ([SimpleNamespace(**demonstration(0, reward=np.ones(5)))], "lacks rewards. If it has none, set"),
            ([demonstration(0, rewards=np.ones(5)), demonstration(1)], "episode 1 lacks rewards, unlike the first"),
            ([demonstration(0), demonstration(1, rewards=np.ones(5))], "episode 1 has rewards, unlike the first"),
            ([demonstration(0, observations=np.ones(9))], "9 rows of observations, where its 5 actions call for 6"),
            ([demonstration(0, truncations=[0, 1])], "2 rows of truncations, where its 5 actions call for 5"),
            ([demonstration(0, infos={"a": [0, 1]})], "2 rows of infos/a, where its 5 actions call for 5"),
            ([demonstration(0, actions=[])], "has no steps"),
        ],
    )
    def test_mistakes_are_refused(self, tmp_path, episodes, message):
        with pytest.raises(rollpack.InputError, match=message):
            rollpack.write(episodes, tmp_path / "data")
        assert not list(tmp_path.iterdir())


class TestSummaries:
    def test_the_card_and_the_manifest(self, data):
        card = (data.path / "README.md").read_text()
        assert "| 4 | 15 | no rewards |" in card and "rewards[t]" not in card
        totals = strict_json((data.path / "manifest.json").read_text())["totals"]
        assert (totals["episodes"], totals["return_mean"], totals["return_std"]) == (4, None, None)

    def test_info(self, data):
        text = cli("info", data.path).stdout
        assert "none, since it has no rewards" in text and "ann: 2 episodes, success 100.0%, from" in text
        facts = strict_json(cli("info", data.path, "--json").stdout)
        assert (facts["return_mean"], facts["sources"]["bob"]["return_mean"]) == (None, None)

    def test_the_table_of_a_suite(self, suite, data, rewarded):
        rows = {line.split()[0]: line for line in cli("info", suite).stdout.splitlines()}
        assert "no rewards" in rows["robot"] and "5.0 ± 0.0" in rows["rewarded"]

    @pytest.mark.slow
    @pytest.mark.current
    def test_it_goes_to_the_hub_and_comes_back(self, data, hub, tmp_path):
        cli("push", data.path, "lab/robot", env=hub.environment)
        summary = cli("select", "hf:lab/robot", "-o", tmp_path / "copy", env=hub.environment).stdout
        assert data.digest in summary and "no rewards" in summary


class TestViews:
    @pytest.mark.parametrize(
        "use",
        [
            lambda data: data.returns,
            lambda data: data.best(50),
            lambda data: data.filter(min_return=0),
            lambda data: data.filter(max_return=0),
        ],
    )
    def test_what_needs_returns_names_the_dataset_that_has_none(self, data, rewarded, use):
        for view in (data, data[:2], rewarded.join(data)):
            with pytest.raises(rollpack.InputError, match="robot has no rewards"):
                use(view)

    def test_other_filters_work(self, data):
        assert data.filter(min_length=3, source="bob").lengths.tolist() == [5]
        assert data.filter(successful=False).lengths.tolist() == [2]

    def test_scores_from_elsewhere_can_be_normalised(self, hopper, tmp_path):
        data = rollpack.write(hopper[:1].select(["observations", "actions", "truncations"]), tmp_path, env="Hopper-v4")
        assert data.normalized_score(1000) == hopper.normalized_score(1000)
        with pytest.raises(rollpack.InputError, match="no rewards"):
            data.normalized_score([each.score for each in data])

    def test_a_view_is_saved(self, data, tmp_path):
        view = data.split(0.5)[0]
        saved = view.save(tmp_path / "half")
        assert_sound_without_rewards(saved)
        assert saved.digest == view.digest
        narrow = data.select(["observations", "actions"]).save(tmp_path / "narrow")
        assert_sound_without_rewards(narrow)
        assert narrow.specs.keys() - {"infos"} == {"observations", "actions", "terminations", "truncations"}

    def test_the_select_command(self, suite, data, rewarded, tmp_path):
        assert "no rewards" in cli("select", data.path, "--successful", "-o", tmp_path / "good").stdout
        assert rollpack.load(tmp_path / "good").lengths.tolist() == [3, 5, 5]
        joined = cli("select", rewarded.path, data.path, "-o", tmp_path / "joined").stdout
        assert "have them alike: infos/_success, infos/success, rewards." in joined
        error = cli("select", suite, "--best", 50, "-o", tmp_path / "best", status=2).stderr
        assert "robot has no rewards" in error and not (tmp_path / "best").exists()

    @pytest.mark.slow
    def test_selecting_nothing_is_refused(self, tmp_path):
        failure = rollpack.write(demonstrations()[3:] * 2, tmp_path / "data")
        error = cli("select", failure.path, "--successful", "-o", tmp_path / "none", status=2).stderr
        assert "would have none of the 2 episodes." in error


class TestJoins:
    @pytest.mark.parametrize("order", [1, -1])
    def test_a_join_with_a_dataset_that_has_rewards_has_none(self, rewarded, tmp_path, order):
        bare = rollpack.write([demonstration(0, source="bare")], tmp_path / "bare")
        first, second = [rewarded, bare][::order]
        joined = first.join(second)
        assert {(each.rewards, each.score) for each in joined} == {(None, None)}
        saved = joined.save(tmp_path / "saved")
        assert_sound_without_rewards(saved)
        given = [[demonstration(7), demonstration(8)], [demonstration(0, source="bare")]][::order]
        assert saved.digest == rollpack.write(given[0] + given[1], tmp_path / "expected").digest

    @pytest.mark.parametrize("with_rewards", [False, True])
    def test_repeats_are_found(self, data, tmp_path, with_rewards):
        other = rollpack.write(demonstrations(with_rewards), tmp_path)
        assert data[:2].join(other[2:]).lengths.tolist() == LENGTHS
        with pytest.raises(rollpack.InputError, match=r"repeats episodes .* the ids 0\."):
            data[:2].join(other[1:])

    def test_the_same_actions_alone_make_no_repeat(self, rewarded, tmp_path):
        other = rollpack.write([demonstration(0, actions=rewarded[0].actions)], tmp_path)
        assert len(rewarded.join(other)) == 3

    def test_an_episode_is_known_by_its_actions(self, tmp_path):
        settings = {"env.kwargs.g": 1.6, "env.max_episode_steps": 5}
        moon = rollpack.collect(
            "random", tmp_path / "moon", env="Pendulum-v1", episodes=1, workers=1, settings=settings
        )
        earth = rollpack.write([demonstration(0, seed=moon[0].seed)], tmp_path / "earth", env="Pendulum-v1")
        joined = moon.join(earth)
        for episode, gravity in [(joined[0], 1.6), (moon[0], 1.6), (joined[1], 10), (earth[0], 10)]:
            assert joined.make_env(episode=episode).unwrapped.g == gravity
        with pytest.raises(rollpack.InputError, match="not an episode of this dataset"):
            earth.make_env(episode=moon[0])

    @pytest.mark.slow
    def test_collected_episodes_whose_rewards_were_left_out(self, hopper, tmp_path):
        bare = rollpack.write(hopper[1:2].select(["observations", "actions", "truncations"]), tmp_path / "bare")
        saved = hopper[:1].join(bare)[:1].save(tmp_path / "saved")
        comparison = compare_with_replay(open_dataset(saved.path), None, workers=1)
        assert (comparison.episodes, comparison.differences) == (1, [])
        with pytest.raises(rollpack.InputError, match="needs rewards, which a join has left out"):
            rollpack.export(saved, tmp_path / "saved.thin", "thin")


class TestExports:
    @pytest.mark.parametrize("to", ["minari", "d4rl", pytest.param("jat", marks=pytest.mark.current)])
    def test_a_format_that_needs_rewards_refuses(self, suite, data, rewarded, tmp_path, to):
        for source, subject in [(data, "this dataset"), (rewarded.join(data), "this dataset"), (suite, "task robot")]:
            with pytest.raises(rollpack.InputError, match=f"{to} needs rewards, and .*{subject} has no rewards"):
                rollpack.export(source, tmp_path / "robot-v0", to)
        assert not list(tmp_path.iterdir())

    def test_a_thin_file_is_refused_as_for_any_import(self, data, tmp_path):
        with pytest.raises(rollpack.InputError, match="needs a recipe"):
            rollpack.export(data, tmp_path / "robot.thin", "thin")
