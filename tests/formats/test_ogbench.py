"""OGBench's .npz files, as NumPy writes and reads them. test_ogbench_recipe.py has the tests against OGBench itself."""

import zipfile

import numpy as np
import pytest
from helpers import assert_same

import rollpack
from rollpack.formats import blocks
from rollpack.formats.foreign import rows

ROWS = [4, 2, 5]
STOPS = np.cumsum(ROWS)
TOTAL = sum(ROWS)


@pytest.fixture(autouse=True)
def blocks_of_a_few_rows(monkeypatch):
    monkeypatch.setattr(blocks, "_BLOCK_BYTES", 700)
    monkeypatch.setattr(rows, "_BLOCK_BYTES", 3)


def arrays_like(kind):
    random = np.random.default_rng(0)
    terminals = np.isin(np.arange(TOTAL) + 1, STOPS)
    if kind == "powderworld":
        observations = random.integers(256, size=(TOTAL, 32, 32, 6), dtype="u1")
        return {"observations": observations, "actions": np.arange(TOTAL, dtype="i4") % 8, "terminals": terminals}
    widths = {"observations": 3, "actions": 2, "qpos": 4, "qvel": 3}
    arrays = {name: random.normal(size=(TOTAL, width)).astype("f4") for name, width in widths.items()}
    return arrays | {"terminals": terminals, "button_states": random.integers(2, size=(TOTAL, 9))}


def exported(data, path):
    rollpack.export(data, path, "ogbench")
    with np.load(path) as file:
        return {name: file[name] for name in file if not name.startswith("rollpack/")}


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("kind", ["puzzle", "powderworld"])
def test_a_file_is_imported_and_exported_again(tmp_path, kind, save):
    given = arrays_like(kind)
    save(tmp_path / "given.npz", **given)
    data = rollpack.import_dataset(tmp_path / "given.npz", tmp_path / "data")
    assert data.lengths.tolist() == [3, 1, 4]
    for episode, start, stop in zip(data, STOPS - ROWS, STOPS, strict=True):
        assert_same(episode.observations, given["observations"][start:stop])
        np.testing.assert_array_equal(episode.actions, given["actions"][start : stop - 1])
        assert episode.has_final_observation and episode.truncations[-1] and not episode.terminations.any()
        for key in given.keys() & {"qpos", "qvel", "button_states"}:
            assert_same(episode.infos[key], given[key][start + 1 : stop])
    assert data.specs["actions"].kind == ("Discrete" if kind == "powderworld" else "Box")

    given["actions"][STOPS - 1] = 0
    if kind == "powderworld":
        given["actions"] = given["actions"].astype("i8")
    assert_same(exported(data, tmp_path / "again.npz"), given)


def test_an_import_has_no_rewards_and_gains_none_by_an_export(tmp_path):
    np.savez(tmp_path / "given.npz", **arrays_like("puzzle"))
    data = rollpack.import_dataset(tmp_path / "given.npz", tmp_path / "data")
    rollpack.export(data, tmp_path / "export.npz", "ogbench")
    again = rollpack.import_dataset(tmp_path / "export.npz", tmp_path / "again")
    assert [each.rewards for each in (*data, *again)] == [None] * 6
    assert again.digest == data.digest


def test_other_arrays_become_infos_or_are_named_as_left_out(tmp_path, caplog):
    np.savez(tmp_path / "given.npz", **arrays_like("puzzle"), wind=np.arange(TOTAL), version=3)
    data = rollpack.import_dataset(tmp_path / "given.npz", tmp_path / "data")
    assert data[2].infos["wind"].tolist() == [7, 8, 9, 10]
    assert "The array version is left out" in caplog.text


def test_a_file_and_its_validation_file_are_a_suite(tmp_path):
    (tmp_path / "given").mkdir()
    np.savez(tmp_path / "given/maze-v0.npz", **arrays_like("puzzle"))
    np.savez(tmp_path / "given/maze-v0-val.npz", **{key: each[:4] for key, each in arrays_like("puzzle").items()})
    np.savez(tmp_path / "given/scores.npz", scores=[1, 2])
    suite = rollpack.import_dataset(tmp_path / "given", tmp_path / "suite")
    assert {task: len(data) for task, data in suite.items()} == {"maze-v0": 3, "maze-v0-val": 1}
    with pytest.raises(rollpack.InputError, match="must name a folder"):
        rollpack.export(tmp_path / "suite", tmp_path / "maze.npz", "ogbench")
    rollpack.export(tmp_path / "suite", tmp_path / "export", "ogbench")
    assert {path.name for path in tmp_path.iterdir()} == {"given", "suite", "export"}
    assert {path.name for path in (tmp_path / "export").iterdir()} == {"maze-v0.npz", "maze-v0-val.npz"}


@pytest.mark.parametrize("has_final", [True, False])
def test_every_kind_of_column_and_of_ending_comes_back(tmp_path, has_final):
    def episode(length):
        random, is_last = np.random.default_rng(length), np.arange(length) == length - 1
        states = length + (has_final or length == 3)
        return {
            "observations": random.normal(size=(states, 2)),
            "actions": random.normal(size=(length, 2)).astype("f4"),
            "rewards": random.normal(size=length),
            "terminations": is_last & (length > 2),
            "truncations": is_last & (length < 4),
            "log_probs": random.normal(size=length).astype("f4"),
            "pixels": random.integers(256, size=(states, 40, 40, 3), dtype="u1"),
            "sim_state": random.normal(size=(states, 5)),
            "infos": [{"hint": "gö", "arm/5%": np.float32([1, 2])}] * (length - 1) + [{"episode": {"l": length}}],
            "source": "robot" if length % 2 else "human",
            "seed": 2**63 + length if length > 2 else None,
            "metadata": {"operator": length},
        }

    given = [episode(length) for length in (3, 1, 2, 5)]
    data = rollpack.write(given, tmp_path / "data")
    arrays = exported(data, tmp_path / "export.npz")
    # A row that only fills the place of a final observation must not reach OGBench.
    assert_same(arrays["observations"], np.concatenate([each["observations"] for each in given]))
    assert (np.flatnonzero(arrays["terminals"]) + 1).tolist() == ([4, 6, 9, 15] if has_final else [4, 5, 7, 12])
    again = rollpack.import_dataset(tmp_path / "export.npz", tmp_path / "again")
    for found, expected in zip(again, data, strict=True):
        for name in ("source", "seed", "metadata", "has_final_observation"):
            assert getattr(found, name) == getattr(expected, name)
        for name in ("terminations", "truncations", "log_probs", "pixels", "sim_state", "infos"):
            assert_same(getattr(found, name), getattr(expected, name))
    assert again.digest == data.digest


def test_stacked_frames_are_exported_as_the_policy_saw_them(tmp_path):
    settings = {"env.max_episode_steps": 6}
    data = rollpack.collect("random", tmp_path / "data", env="atari_pong", episodes=2, workers=1, settings=settings)
    arrays = exported(data, tmp_path / "export.npz")
    assert_same(arrays["observations"], np.concatenate([each.observations for each in data]))
    assert rollpack.import_dataset(tmp_path / "export.npz", tmp_path / "again").digest == data.digest


def test_the_state_of_mujoco_is_split_into_qpos_and_qvel(tmp_path):
    settings = {"env.max_episode_steps": 5, "record.sim_state": True, "record.float64": True}
    data = rollpack.collect("random", tmp_path / "data", env="Ant-v4", episodes=3, workers=1, settings=settings)
    arrays = exported(data[:2], tmp_path / "export.npz")
    assert (arrays["qpos"].shape, arrays["qvel"].shape) == ((12, 15), (12, 14))
    assert_same(np.hstack([arrays["qpos"][:, 2:], arrays["qvel"]]), arrays["observations"])
    assert rollpack.import_dataset(tmp_path / "export.npz", tmp_path / "again").digest == data[:2].digest


def test_a_state_that_is_unknown_at_the_reset_is_not_passed_off_as_ogbenchs(tmp_path):
    episode = {"observations": np.ones((3, 2)), "actions": [0, 1], "rewards": [0, 0], "truncations": [0, 1]}
    data = rollpack.write([episode | {"infos": {"qpos": np.ones((2, 2))}}], tmp_path / "data")
    assert exported(data, tmp_path / "export.npz").keys() == {"observations", "actions", "terminals"}


@pytest.mark.parametrize(
    "change",
    [{"observations": {"arm": np.ones(3)}}, {"observations": ["a", "b", "c"]}, {"actions": {"arm": np.ones(2)}}],
)
def test_what_is_not_one_array_of_numbers_is_refused(tmp_path, change):
    episode = {"observations": np.ones((3, 2)), "actions": [0, 1], "rewards": [0, 0], "truncations": [0, 1]}
    data = rollpack.write([episode | change], tmp_path / "data")
    with pytest.raises(rollpack.InputError, match=f"OGBench holds {next(iter(change))} as one array of numbers"):
        rollpack.export(data, tmp_path / "export.npz", "ogbench")


def assert_refused(path, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.import_dataset(path, path.with_name("data"))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observations": None}, "neither a thin file nor"),
        ({"terminals": None}, "lacks terminals. The only .npz files"),
        ({"rewards": np.ones(TOTAL)}, "has rewards, which OGBench's files do not"),
        ({"next_observations": np.ones((TOTAL, 3))}, "has next_observations, which"),
        ({"truncations": np.ones(TOTAL)}, "has truncations, which"),
        ({"actions": np.ones((8, 2))}, r"has actions of shape \(8, 2\), where there are 11 observations"),
        ({"qpos": 1.0}, r"has qpos of shape \(\)"),
        ({"observations": 1.0}, "has observations as a single value"),
        ({"terminals": np.arange(TOTAL)}, "terminals that are not one flag"),
        ({"terminals": np.arange(TOTAL) == 3}, "ends within an episode"),
        ({"terminals": np.arange(TOTAL) > 8}, r"episode 1 \(rows 10 to 10\) has no steps"),
        ({"actions": np.full((TOTAL, 2), np.nan)}, "episode 0 .* has actions that are NaN"),
        ({"observations": np.array([{}] * TOTAL)}, "has observations as pickled objects"),
        ({"observations": np.ones((3, TOTAL)).T}, "has observations in Fortran order"),
        ({key: each[:0] for key, each in arrays_like("puzzle").items()}, "There are no episodes"),
    ],
)
def test_a_file_that_is_not_ogbenchs_is_refused(tmp_path, change, message):
    arrays = {name: values for name, values in (arrays_like("puzzle") | change).items() if values is not None}
    np.savez(tmp_path / "given.npz", **arrays)
    assert_refused(tmp_path / "given.npz", message)


def test_a_file_that_is_cut_short_is_refused(tmp_path):
    path = tmp_path / "given.npz"
    np.savez_compressed(path, **arrays_like("puzzle"))
    path.write_bytes(path.read_bytes()[:-100])
    assert_refused(path, "is cut short or damaged")


def test_an_array_that_is_cut_short_is_refused(tmp_path):
    path, arrays = tmp_path / "given.npz", arrays_like("puzzle")
    qpos = arrays.pop("qpos")
    np.savez(path, **arrays)
    with zipfile.ZipFile(path, "a") as archive, archive.open("qpos.npy", "w") as stream:
        np.lib.format.write_array_header_1_0(stream, np.lib.format.header_data_from_array_1_0(qpos))
        stream.write(qpos[:-1].tobytes())
    assert_refused(path, "has qpos with more or fewer bytes")


@pytest.mark.parametrize("name", ["observations", "actions"])
def test_a_changed_bit_is_noticed(tmp_path, name):
    """The rows are wide, so that no read ahead reaches the last action, which the import has no use for."""
    path, arrays = tmp_path / "given.npz", arrays_like("puzzle")
    arrays[name] = np.random.default_rng(1).normal(size=(TOTAL, 2000))
    np.savez(path, **arrays)
    content = bytearray(path.read_bytes())
    content[content.index(arrays[name][1].tobytes())] ^= 1
    path.write_bytes(content)
    assert_refused(path, f"has {name} that cannot be read .*CRC")


@pytest.mark.slow
@pytest.mark.current
def test_deepmind_controls_sim_state_gives_qpos_and_qvel(tmp_path):
    settings = {"env.wrappers": ["FlattenObservation"], "record.sim_state": True, "env.max_episode_steps": 3}
    env = "dm_control/cartpole-swingup-v0"
    data = rollpack.collect("random", tmp_path / "data", env=env, episodes=1, workers=1, settings=settings)
    arrays = exported(data, tmp_path / "cartpole.npz")
    assert_same(arrays["qpos"], data[0].sim_state[:, :2])
    assert_same(arrays["qvel"], data[0].sim_state[:, 2:])
