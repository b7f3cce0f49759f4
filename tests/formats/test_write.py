"""`rollpack.write`, and with it the rules that every import shares."""

import json
import os

import gymnasium
import h5py
import numpy as np
import pytest
from gymnasium import spaces
from helpers import assert_same, cli, info, shards, snapshot

import rollpack
from rollpack.dataset.schema.compatibility import FORMAT_VERSION
from rollpack.dataset.storage import ordered_writer
from rollpack.dataset.storage.verify import verify
from rollpack.formats.foreign import conversion, rows

SPACES = {"observation_space": spaces.Box(0, 100, (3,)), "action_space": spaces.Discrete(100)}


def episode(length, terminated=True, **changes):
    random, is_last = np.random.default_rng(length), np.arange(length) == length - 1
    columns = {
        "observations": random.uniform(0, 100, (length + 1, 3)).astype("f4"),
        "actions": random.integers(100, size=length),
        "rewards": random.normal(size=length).astype("f4"),
        "terminations": is_last & terminated,
        "truncations": is_last & (not terminated),
    }
    return {key: value for key, value in (columns | changes).items() if value is not None}


def assert_holds(found, given):
    for name in ("observations", "actions", "rewards", "terminations", "truncations"):
        assert_same(getattr(found, name), given[name])


GIVEN = [
    episode(5, source="robot"),
    episode(9, False, source="human", seed=2**64 - 2, metadata={"operator": 7}),
    episode(1, source="robot"),
    episode(40, source="robot", seed=0),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("written") / "data"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ordered_writer, "SHARD_BYTES", 2000)
        rollpack.write(iter(GIVEN), folder, **SPACES, authors=["A lab ```"], license="CC-BY-4.0")
    return folder


def test_what_is_written_is_read_in_the_same_order(folder):
    data = rollpack.load(folder)
    assert data.complete and data.recipe is None and len(shards(folder)) > 1
    assert [(each.source, each.id, each.seed, each.metadata) for each in data] == [
        ("robot", 0, None, {}),
        ("human", 0, 2**64 - 2, {"operator": 7}),
        ("robot", 1, None, {}),
        ("robot", 2, 0, {}),
    ]
    for found, given in zip(data, GIVEN, strict=True):
        assert_holds(found, given)
        assert found.log_probs is None and found.infos == {}


def test_it_claims_no_recipe(folder):
    assert sorted(os.listdir(folder)) == ["README.md", "index.h5", "manifest.json", "shards"]
    manifest = json.loads((folder / "manifest.json").read_text())
    assert manifest["format_version"] == FORMAT_VERSION and "recipe" not in manifest
    assert manifest["origin"]["episodes"] == {"human": 1, "robot": 3}
    for shard in shards(folder):
        with h5py.File(shard) as file:
            assert file.attrs["format_version"] == FORMAT_VERSION and "recipe" not in file.attrs
            assert json.loads(file.attrs["origin"]) == manifest["origin"]
    card = (folder / "README.md").read_text()
    assert "It has no recipe" in card and '\nlicense: ["cc-by-4.0"]\n' in card.partition("\n---\n")[0]
    assert (
        "````text\norigin: Written from arrays, with rollpack.write.\nauthors: A lab ```\nlicense: CC-BY-4.0\n" in card
    )


def test_its_shards_alone_rebuild_it(folder, tmp_path):
    os.mkdir(tmp_path / "shards")
    for shard in shards(folder):
        (tmp_path / "shards" / shard.name).write_bytes(shard.read_bytes())
    assert not verify(tmp_path).problems
    assert (tmp_path / "README.md").read_text() == (folder / "README.md").read_text()
    for name in ("manifest.json", "index.h5", f"shards/{shards(folder)[-1].name}"):
        (tmp_path / name).unlink()
    assert not rollpack.load(tmp_path).complete


def test_the_commands_that_only_read_work(folder, tmp_path):
    facts = info(folder)
    assert (facts["env"], facts["steps"], facts["reproducible"]) == (None, 55, False)
    assert "an unnamed environment" in cli("info", folder).stdout
    assert "no clips" in cli("report", folder, "-o", tmp_path / "page.html").stderr
    assert "A lab ```" in (tmp_path / "page.html").read_text()
    for name in ("minari", "d4rl"):
        rollpack.export(folder, tmp_path / f"{name}-v0", name)
        again = rollpack.import_dataset(tmp_path / f"{name}-v0", tmp_path / name)
        for found, given in zip(again, GIVEN, strict=True):
            assert_holds(found, given)
        assert "authors: A lab ```\nlicense: CC-BY-4.0" in (again.path / "README.md").read_text()
    assert rollpack.load(tmp_path / "minari")[1].metadata == {"operator": 7}


@pytest.mark.slow
def test_whatever_needs_a_recipe_says_so_and_changes_nothing(folder, tmp_path):
    before = snapshot(folder)
    assert "cannot grow" in cli("collect", "random", "--env", "CartPole-v1", "-o", folder, status=2).stderr
    for command in (
        ["verify", folder, "--replay", "all"],
        ["replay", folder, "-o", tmp_path / "copy"],
        ["export", folder, "--to", "thin", "-o", tmp_path / "thin"],
    ):
        assert "This needs a recipe" in cli(*command, status=2).stderr
    with pytest.raises(rollpack.InputError, match="names no environment"):
        rollpack.make_env(folder)
    with pytest.raises(rollpack.InputError, match="exists"):
        rollpack.write(GIVEN, folder)
    assert snapshot(folder) == before and not os.listdir(tmp_path)


def test_a_loop_over_an_environment_needs_no_arrays(tmp_path):
    env = gymnasium.make("CartPole-v1")
    given = {"observations": [env.reset(seed=3)[0]], "actions": [], "rewards": [], "terminations": [], "infos": []}
    while not any(given["terminations"]):
        observation, reward, terminated, *_ = env.step(1)
        step = (observation, 1, reward, terminated, {"is_success": True} if terminated else {"hint": "gö on"})
        for values, value in zip(given.values(), step, strict=True):
            values.append(value)
    data = rollpack.write([given], tmp_path / "data", env="CartPole-v1")
    assert data.specs["actions"].high == 1 and data.returns.tolist() == [len(given["actions"])]
    assert_same(data.make_env().reset(seed=3)[0], data[0].observations[0])
    assert data[0].infos["hint"].tolist() == ["gö on"] * (len(data[0]) - 1) + [""]
    assert data[0].infos["_is_success"].tolist() == given["terminations"] and len(data.filter(successful=True)) == 1
    with pytest.raises(
        rollpack.InputError, match=r"Acrobot-v1 does not fit .* float32\[4\], where the space is float32\[6\]"
    ):
        rollpack.write([given], tmp_path / "other", env="Acrobot-v1")


@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1"])
@pytest.mark.parametrize("sequence", [tuple, list])
def test_columns_that_were_zipped_from_transitions(tmp_path, env_id, sequence):
    env = gymnasium.wrappers.RecordEpisodeStatistics(gymnasium.make(env_id))
    states, steps = [env.reset(seed=1)[0]], []
    while not steps or not steps[-1][4]:
        steps.append((states[-1], 1, *env.step(1)))
        states.append(steps[-1][2])
    keys = ("observations", "actions", "next_observations", "rewards", "terminations", "truncations", "infos")
    given = dict(zip(keys, map(sequence, zip(*steps, strict=True)), strict=True))
    [found] = rollpack.write([given], tmp_path, observation_space=env.observation_space, action_space=env.action_space)
    observations = np.stack(found.observations, axis=1) if env_id == "Blackjack-v1" else found.observations
    assert_same(observations, np.array(states))
    assert found.infos["episode"]["_l"].tolist() == found.terminations.tolist()
    assert found.infos["episode"]["l"][-1] == len(steps)


def test_a_success_on_a_last_step_without_a_final_observation_counts(tmp_path):
    given = [
        episode(3, False, observations=np.zeros((3, 3)), infos={"success": [False, False, succeeded]})
        for succeeded in (False, True)
    ]
    [found] = rollpack.write(given, tmp_path).filter(successful=True)
    assert found.id == 1 and found.infos["success"].tolist() == [False, False, True]


@pytest.mark.current
def test_the_replay_buffer_of_stable_baselines3(tmp_path):
    from stable_baselines3 import DQN

    buffer = DQN("MlpPolicy", "CartPole-v1", buffer_size=200, learning_starts=200, seed=0).learn(100).replay_buffer
    ends = np.flatnonzero(buffer.dones[: buffer.pos]) + 1
    episodes = (
        {
            "observations": np.concatenate([buffer.observations[start:end, 0], buffer.next_observations[end - 1]]),
            "actions": buffer.actions[start:end, 0],
            "rewards": buffer.rewards[start:end],
            "terminations": buffer.dones[start:end],
        }
        for start, end in zip([0, *ends], ends, strict=False)
    )
    data = rollpack.write(
        episodes, tmp_path, observation_space=buffer.observation_space, action_space=buffer.action_space
    )
    [batch] = data.windows(ends[-1], length=1, stride=1, columns=["next_observations", "actions"])
    assert_same(batch["next_observations"], buffer.next_observations[: ends[-1]])
    assert_same(batch["actions"], buffer.actions[: ends[-1], 0])


def test_values_that_are_wider_than_their_space_stay_as_they_are(tmp_path):
    given = episode(4, observations=np.full((5, 3), 0.1), rewards=np.full(4, 0.1))
    assert_holds(rollpack.write([given], tmp_path, **SPACES)[0], given)


@pytest.mark.parametrize("small_blocks", [False, True])
def test_nested_spaces_pictures_and_a_caller_that_reuses_its_arrays(tmp_path, monkeypatch, small_blocks):
    if small_blocks:
        monkeypatch.setattr(rows, "_BLOCK_BYTES", 100)
        monkeypatch.setattr(conversion, "_LARGEST_HELD_COLUMN_BYTES", 10)
    random = np.random.default_rng(0)
    observations = {"eye/left": np.zeros((21, 40, 40), "u1"), "pair": (np.zeros((21, 2)), np.array(["go"] * 21))}
    expected = []

    def episodes():
        for _ in range(2):
            observations["eye/left"][:] = random.integers(256, size=(21, 40, 40))
            observations["pair"][0][:] = random.normal(size=(21, 2))
            expected.append(
                {"eye/left": observations["eye/left"].copy(), "pair": tuple(map(np.copy, observations["pair"]))}
            )
            yield episode(20, observations=observations, pixels=observations["eye/left"][..., None].repeat(3, -1))

    data = rollpack.write(episodes(), tmp_path)
    assert_same(tuple(each.observations for each in data), tuple(expected))
    assert_same(data[1].pixels[..., 2], expected[1]["eye/left"])
    assert data.specs["actions"].high == episode(20)["actions"].max() and not verify(tmp_path).problems


def test_without_a_final_observation_none_is_borrowed_and_every_step_stays(tmp_path, caplog):
    given = [episode(4), episode(6, False), episode(1, False), episode(1)]
    data = rollpack.write([each | {"observations": each["observations"][:-1]} for each in given], tmp_path)
    for found, true in zip(data, given, strict=True):
        assert_holds(found, true | {"observations": true["observations"][[*range(len(found)), -2]]})
        assert not found.has_final_observation and found.metadata == {}
    for text in (caplog.text, (tmp_path / "README.md").read_text(), cli("info", tmp_path).stdout):
        assert "no final observation for 4 episodes" in text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": None}, "lacks actions"),
        ({"terminations": None, "truncations": None}, "lacks terminations and truncations"),
        ({"terminals": np.zeros(3)}, "has the unknown key terminals. Did you mean terminations"),
        ({"observations": np.zeros((6, 3), "f4")}, "has 6 rows of observations, where its 3 rewards call for 4"),
        ({"observations": np.zeros((4, 2), "f4")}, r"has observations as float32\[2\], where the first step had"),
        ({"observations": [[0.0] * 3] * 3 + [[0.0]]}, "has observations whose shape changes"),
        ({"observations": {"x": np.zeros((4, 3), "f4")}}, "lacks observations, unlike the first"),
        ({"rewards": np.float32([0, np.inf, 0])}, "has rewards that are NaN or infinite, first at step 1"),
        ({"rewards": np.zeros(0, "f4")}, "has no steps"),
        ({"rewards": np.zeros((3, 2))}, "has rewards as float64.*one number for each step"),
        ({"terminations": np.ones(3, bool)}, "has terminations set at step 0, but goes on"),
        ({"truncations": [0, 0, 2]}, "has truncations that are neither true nor false"),
        ({"actions": np.array([0, 100, 0])}, "has actions outside the bounds"),
        ({"actions": np.array([0, 0.5, 0])}, "has actions with values that int64 cannot hold"),
        ({"log_probs": np.zeros(3)}, "has log_probs, unlike the first"),
        ({"infos": {"cost": np.zeros(9)}}, "has 9 rows of infos/cost"),
        ({"infos": {"cost": [None] * 3}}, "has infos/cost that holds neither numbers alone nor text alone"),
        ({"observations": [{"x": 0}] * 3 + [{"y": 0}]}, "has observations whose keys change"),
        ({"next_observations": np.zeros((3, 3), "f4")}, "has next_observations that are not the observations"),
        ({"metadata": {"robots": {1, 2}}}, r"has metadata that JSON cannot hold \(it has a set\)"),
        ({"seed": -5}, "has the seed -5"),
        ({"seed": 2**64 - 1}, "has the seed 18446744073709551615"),
        ({"source": "a\nb"}, "has the source"),
    ],
)
@pytest.mark.parametrize("iterable", [list, iter])
def test_a_bad_episode_is_named_and_nothing_is_left_behind(tmp_path, monkeypatch, iterable, changes, message):
    monkeypatch.setattr(ordered_writer, "SHARD_BYTES", 1)
    with pytest.raises(rollpack.InputError, match=f"episode 1 {message}"):
        rollpack.write(iterable([episode(2), episode(3, **changes)]), tmp_path / "data", **SPACES)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("iterable", [list, iter])
def test_a_later_episode_may_need_a_wider_dtype(tmp_path, monkeypatch, iterable):
    monkeypatch.setattr(ordered_writer, "SHARD_BYTES", 1)
    first = episode(2, terminations=(False, True), infos={"cost": (4, 5)}, metadata={"operator": np.int64(7)})
    data = rollpack.write(iterable([first, episode(3, observations=np.full((4, 3), 0.1))]), tmp_path / "data", **SPACES)
    assert (data[0].infos["cost"].tolist(), data[0].metadata) == ([4, 5], {"operator": 7})
    assert os.listdir(tmp_path) == ["data"]
    assert_same(data[0].observations, episode(2)["observations"].astype("f8"))
    assert_same(data[1].observations, np.full((4, 3), 0.1))


@pytest.mark.parametrize(
    ("given", "message"), [([], "no episodes"), (GIVEN[0], "iterable of episodes"), ([3], "lacks")]
)
def test_what_is_no_list_of_episodes(tmp_path, given, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.write(given, tmp_path / "data")


def test_stacks_from_a_generator_are_stored_as_from_a_list_and_join_collected_ones(breakout, tmp_path):
    listed, generated = (rollpack.write(kind(breakout), tmp_path / kind.__name__) for kind in (list, iter))
    assert [shard.name for shard in shards(generated.path)] == [shard.name for shard in shards(listed.path)]
    joined = generated.join(breakout, allow_repeats=True)
    assert_same(joined[0].observations, joined[len(breakout)].observations)


def test_a_generator_whose_later_stacks_do_not_overlap_loses_nothing(tmp_path):
    stacks = np.zeros((3, 3, 4, 32, 32), "u1")
    stacks[1, 1, 0] = 9
    data = rollpack.write((episode(2, observations=each) for each in stacks), tmp_path)
    assert_same(np.stack([each.observations for each in data]), stacks)
