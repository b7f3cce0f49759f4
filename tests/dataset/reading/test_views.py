import dataclasses
import pickle
import shutil

import numpy as np
import pytest
import synthetic
from helpers import assert_same

import rollpack
from rollpack.dataset.reading import statistics
from rollpack.dataset.storage.shard import Shard

LAYOUT = synthetic.layout_of({"x": (synthetic.VECTOR, synthetic.SCALAR)})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    synthetic.write(folder := tmp_path_factory.mktemp("data"), LAYOUT, list(range(1, 11)))
    return rollpack.load(folder)


def ids(view):
    return [episode.id for episode in view]


def test_indexing(data):
    assert data[-1].id == 9 and ids(data[2:8:3]) == [2, 5] and ids(data[[7, 1]][::-1]) == [1, 7] and ids(data[[]]) == []
    assert data[2:4].total_steps == 7 and data[:].digest == data.digest != data[1:].digest
    with pytest.raises(IndexError):
        data[10]


def test_chosen_columns(data):
    episode = data.select(["actions", "infos/lives"])[3]
    assert episode.observations is None and episode.rewards is None
    assert_same((episode.actions, episode.infos), (data[3].actions, data[3].infos))


def test_filters(data):
    scores = [float(episode.rewards.sum()) for episode in data]
    assert ids(data.filter(min_length=3, max_length=5)) == [2, 3, 4]
    assert ids(data.filter(min_return=0)) == [index for index in range(10) if scores[index] >= 0]
    assert ids(data.best(25)) == sorted(sorted(range(10), key=scores.__getitem__)[-3:])
    with pytest.raises(rollpack.InputError, match="Did you mean default"):
        data.filter(source="defualt")


def test_split(data):
    first, rest = data.split(0.7, seed=1)
    assert len(first) == 7 and sorted(ids(first) + ids(rest)) == list(range(10))
    assert ids(first) == ids(data.split(0.7, seed=1)[0]) != ids(data.split(0.7, seed=2)[0])


def test_join(data, tmp_path, hopper):
    synthetic.write(tmp_path, LAYOUT, [4, 6], source="another")
    other = rollpack.load(tmp_path)
    joined = data[8:].join(other)
    assert joined.sources == ["another", "default"] and ids(joined.filter(source="another")) == [0, 1]
    for found, expected in zip(joined, [*data[8:], *other], strict=True):
        assert_same(vars(found), vars(expected))
    batch = next(joined.sampler(64, columns=["source", "episode_index", "timestep", "rewards"]))
    assert batch["source"].tolist() == (batch["episode_index"] < 2).tolist()
    assert batch["rewards"].tolist() == [
        joined[i].rewards[t] for i, t in zip(batch["episode_index"], batch["timestep"], strict=True)
    ]
    with pytest.raises(rollpack.InputError, match="cannot be joined"):
        data.join(hopper)


def test_statistics(data, breakout, monkeypatch):
    found, stacks = breakout[:1].observation_statistics(), breakout[0].observations[:-1]
    np.testing.assert_allclose(found.std, stacks.std(axis=0), atol=1e-9)
    monkeypatch.setattr(statistics, "_BLOCK_NUMBERS", 20)
    found = data[3:].observation_statistics()
    seen = np.concatenate([episode.observations["x"][0][:-1] for episode in data[3:]]).astype(float)
    for name in found._fields:
        np.testing.assert_allclose(getattr(found, name)["x"][0], getattr(seen, name)(axis=0))


def test_specs_and_checks(hopper, breakout):
    assert breakout.specs["observations"].shape == (4, 84, 84) and breakout.specs["actions"].high == 3
    specs = hopper.specs
    assert specs["actions"].low.tolist() == [-1] * 3 and specs["infos"]["raw_actions"].dtype == np.float32
    batch = next(hopper.sampler(8, columns=["observations", "next_observations", "actions", "infos", "rewards"]))
    hopper.check(batch)
    for change, message in [
        ({"actions": batch["actions"] + np.float32(2)}, "outside its bounds"),
        ({"next_observations": batch["observations"][:, 1:]}, "shape"),
        ({"rewards": batch["rewards"].astype(float)}, "dtype"),
        ({"infos": {}}, "raw_actions"),
    ]:
        with pytest.raises(ValueError, match=message):
            hopper.check(change)


def test_make_env_is_the_very_environment(hopper):
    env, episode = rollpack.make_env(hopper.path), hopper[2]
    assert_same(env.reset(seed=episode.seed)[0], episode.observations[0])
    steps = [env.step(action) for action in episode.actions]
    assert_same(np.stack([step[0] for step in steps]), episode.observations[1:])
    assert [step[3] for step in steps] == episode.truncations.tolist()


def test_joined_datasets_keep_their_sources_apart(tmp_path):
    for name in ("expert/hopper", "random/hopper", "other"):
        synthetic.write(tmp_path / name, LAYOUT, [4, 6])
    expert, random, other = (rollpack.load(tmp_path / name) for name in ("expert/hopper", "random/hopper", "other"))
    joined = random.join(expert, allow_repeats=True).join(other, expert[:1], allow_repeats=True)
    assert joined.sources == ["expert/hopper/default", "other/default", "random/hopper/default"]
    assert [joined.sources.index(episode.source) for episode in joined] == [2, 2, 0, 0, 1, 1, 0]
    assert expert[:1].join(expert[1:]).digest == expert.digest


def test_neither_half_of_a_split_is_empty(data):
    assert [list(map(len, data[:3].split(fraction))) for fraction in (0.1, 0.9)] == [[1, 2], [2, 1]]


def test_batches_follow_a_selection_and_pass_the_check(data):
    position = {"episode_index", "timestep"}
    assert next(data.select(["actions"]).sampler(4)).keys() == {"actions", *position}
    assert next(data.select(["observations"]).sampler(4)).keys() == {"observations", "next_observations", *position}
    assert next(data.select(["rewards"]).windows(4, length=2)).keys() == {"rewards", "mask", *position}
    assert next(data.windows(4, length=2, columns=["rewards", "mask"])).keys() == {"rewards", "mask"}
    data.check(batch := next(data.sampler(4, priorities=True, n_step=2)))
    with pytest.raises(ValueError, match="rewards has dtype float64"):
        data.check({**batch, "rewards": np.zeros(4)})
    assert isinstance(data, rollpack.Dataset) and isinstance(data[0], rollpack.Episode)


def test_another_loop_brings_new_batches_or_another_pass(data):
    sampler = data.sampler(4, batches=3)
    first = tuple(sampler)
    assert sampler.position == 3
    assert_same(first + tuple(sampler), tuple(data.sampler(4, batches=6)))
    resumed = data.windows(11, length=1, stride=1, start=3)
    assert [len(list(resumed)), resumed.position, len(list(resumed)), len(resumed)] == [2, 5, 5, 5]


def test_an_episode_reads_only_the_column_that_is_asked_for(breakout, monkeypatch):
    paths, read_rows = [], Shard.read_rows
    monkeypatch.setattr(
        Shard, "read_rows", lambda self, path, *rest: paths.append(path) or read_rows(self, path, *rest)
    )
    episode = rollpack.load(breakout.path)[0]
    assert "rewards" in dir(episode) and len(episode) == breakout.lengths[0] and paths == []
    assert episode.rewards is episode.rewards and episode.pixels is None and paths == ["rewards"]


def test_an_episode_is_still_a_plain_record(hopper, tmp_path):
    expected = {field.name: getattr(hopper[1], field.name) for field in dataclasses.fields(rollpack.Episode)}
    data = rollpack.load(shutil.copytree(hopper.path, tmp_path / "copy"))
    pickled, replaced, as_dict = pickle.dumps(data[1]), dataclasses.replace(data[1], id=1), dataclasses.asdict(data[1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        data[1].rewards = None
    shutil.rmtree(data.path)
    for fields in (vars(pickle.loads(pickled)), vars(replaced), as_dict):
        assert_same(fields, expected)


def test_a_mask_of_integers(hopper):
    mask = np.arange(hopper.total_steps) % 7 == 3
    assert_same(next(hopper.sampler(99, where=mask.astype(int))), next(hopper.sampler(99, where=mask)))
    with pytest.raises(rollpack.InputError, match="only zeros and ones"):
        hopper.sampler(1, where=mask.astype(int)[1:])
    assert set(next(hopper.sampler(99, where=[0, 1]))["timestep"]) == {0, 1}
    zeros_and_ones = np.arange(8) % 2
    with pytest.raises(rollpack.InputError, match=r"astype\(bool\).*subtracting 8"):
        hopper[zeros_and_ones]
    assert ids(hopper[zeros_and_ones - 8]) == zeros_and_ones.tolist()
