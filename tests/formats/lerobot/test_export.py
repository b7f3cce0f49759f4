"""LeRobot's format, read back with pyarrow and PyAV alone. test_export_to_lerobot.py has LeRobot itself read it."""

import json

import numpy as np
import pytest
from helpers import cli, collect_darts, resolved_for
from hub_server import files_of
from numbered_frames import episode, number_in, numbered, use_small_files

import rollpack
from rollpack.formats.lerobot import statistics
from rollpack.replay.environment import frame_rate_of

pytestmark = pytest.mark.current


def table(folder, part="data"):
    import pyarrow.parquet

    return pyarrow.concat_tables(map(pyarrow.parquet.read_table, sorted(folder.glob(f"{part}/*/*.parquet"))))


def column(folder, key):
    return np.array(table(folder)[key].to_pylist())


def document(folder, name="info"):
    return json.loads((folder / f"meta/{name}.json").read_text())


def frames_of(folder, key, listed):
    """The times within the episode, and the pictures, that a row of meta/episodes points to."""
    import av

    own = {name.rpartition("/")[2]: value for name, value in listed.items() if name.startswith(f"videos/{key}/")}
    with av.open(str(folder / document(folder)["video_path"].format(video_key=key, **own))) as file:
        frames = [each for each in file.decode() if own["from_timestamp"] <= each.time + 1e-6 < own["to_timestamp"]]
        assert frames[0].key_frame
        return [each.time - own["from_timestamp"] for each in frames], [e.to_ndarray(format="rgb24") for e in frames]


def exported(data, folder, **options):
    rollpack.export(data, folder / "export", "lerobot", **options)
    return folder / "export"


def test_a_frame_has_the_state_the_action_and_what_came_of_it(hopper, tmp_path):
    view = hopper[5:].join(hopper[:2])
    folder = exported(view, tmp_path)
    expected = {
        "observation.state": [each.observations[:-1] for each in view],
        "observation.environment_state": [each.observations[:-1] for each in view],
        "action": [each.actions for each in view],
        "next.reward": [each.rewards for each in view],
        "next.done": [each.terminations | each.truncations for each in view],
        "log_probs": [each.log_probs for each in view],
        "timestamp": [(np.arange(each.length) / 125).astype(np.float32) for each in view],
        "episode_index": [np.full(each.length, number) for number, each in enumerate(view)],
        "index": [np.arange(view.total_steps)],
    }
    for key, parts in expected.items():
        np.testing.assert_array_equal(column(folder, key), np.concatenate(parts), key)
    info = document(folder)
    assert (info["fps"], info["total_frames"], info["video_path"]) == (125, view.total_steps, None)
    assert list(info["features"]) == table(folder).column_names and "next.success" not in info["features"]
    listed = table(folder, "meta/episodes").to_pylist()
    assert [each["tasks"] for each in listed] == [[hopper._as_stored().provenance.env_id]] * 5
    facts = [json.loads(each["rollpack"]) for each in listed]
    assert [(each["seed"], each["truncated"]) for each in facts] == [(e.seed, e.truncations[-1]) for e in view]


@pytest.mark.parametrize("codec", ["av1", "h264", "lossless"])
def test_each_episode_points_to_its_own_frames_after_rollovers(codec, tmp_path, monkeypatch):
    import pyarrow.parquet

    use_small_files(monkeypatch)
    data = numbered(tmp_path / "data", [7, 1, 261, 2, 9, 30, 3, 25], with_noise=True)
    folder = exported(data, tmp_path, codec=codec, fps=200 / 3)
    for part in ("data", "meta/episodes", "videos/observation.images.noise"):
        assert (folder / part / "chunk-001").is_dir()
    for listed, original in zip(table(folder, "meta/episodes").to_pylist(), data, strict=True):
        numbers = list(range(listed["dataset_from_index"], listed["dataset_to_index"]))
        times, pictures = frames_of(folder, "observation.images.count", listed)
        assert list(map(number_in, pictures)) == numbers
        np.testing.assert_allclose(times, np.arange(original.length) * 0.015, atol=1e-9)
        if codec == "lossless":
            pictures = frames_of(folder, "observation.images.noise", listed)[1]
            np.testing.assert_array_equal(pictures, original.pixels["noise"][:-1])
        for part, key, wanted in [("data", "index", numbers), ("meta/episodes", "length", [original.length])]:
            name = f"{part}/chunk-{listed[f'{part}/chunk_index']:03d}/file-{listed[f'{part}/file_index']:03d}.parquet"
            rows = pyarrow.parquet.read_table(folder / name).to_pylist()
            assert [row[key] for row in rows if row["episode_index"] == listed["episode_index"]] == wanted


def test_a_lower_crf_gives_a_larger_video(tmp_path):
    data = numbered(tmp_path / "data", [6], with_noise=True)
    folders = [exported(data, tmp_path / str(crf), crf=crf, fps=10) for crf in (10, None, 50)]
    best, default, worst = (sum(map(len, files_of(folder / "videos").values())) for folder in folders)
    assert best > default > worst


def test_a_stack_of_grey_frames_becomes_a_video_of_the_newest(breakout, tmp_path):
    folder = exported(breakout[:1], tmp_path, codec="lossless")
    [listed] = table(folder, "meta/episodes").to_pylist()
    pictures = np.array(frames_of(folder, "observation.images.observation", listed)[1])
    np.testing.assert_array_equal(pictures, breakout[0].observations[:-1, -1, ..., None].repeat(3, -1))
    assert document(folder)["fps"] == 15


def test_further_columns_are_kept_under_keys_that_no_policy_takes(tmp_path):
    flags = np.array([0.0, 1.0, 1.0, 0.0])
    more = {"infos": {"success": flags, "action_noise": flags + 2, "word": ["a", "b", "c", "é"]}}
    observations = {"state": np.zeros((5, 3), np.float32), "arm/left": np.ones((5, 2, 2), np.float32)}
    original = episode(4, observations=observations, sim_state=np.eye(5), **more)
    folder = exported(rollpack.write([original], tmp_path / "data"), tmp_path, fps=5)
    inputs = {key for key in document(folder)["features"] if key.startswith(("observation", "action"))}
    assert inputs == {"action", "observation.state", "observation.arm.left", "observation.environment_state"}
    assert column(folder, "next.success").tolist() == [False, True, True, False]
    assert column(folder, "infos.action_noise").tolist() == [2, 3, 3, 2]
    assert column(folder, "infos.word").tolist() == more["infos"]["word"]
    np.testing.assert_array_equal(column(folder, "sim_state"), np.eye(5)[:4])
    assert "log_probs" not in document(folder)["features"]


def test_the_vectors_of_a_dict_are_also_joined_as_the_state(tmp_path):
    observations = {"hand": np.arange(10.0).reshape(5, 2), "holds": np.arange(5), "pose": np.ones((5, 2, 2))}
    folder = exported(rollpack.write([episode(4, observations=observations)], tmp_path / "data"), tmp_path, fps=5)
    for key in ("observation.state", "observation.environment_state"):
        assert column(folder, key).tolist() == [[0, 1, 0], [2, 3, 1], [4, 5, 2], [6, 7, 3]]
    back = rollpack.import_dataset(folder, tmp_path / "back")[0]
    assert back.observations.keys() == observations.keys() and not back.infos


def test_a_task_may_change_during_an_episode(tmp_path):
    changes = [{"step": step, "value": text} for step, text in [(0, "Lift."), (1, "Drop."), (3, "Lift.")]]
    episodes = [episode(2, instruction="Drop."), episode(4, metadata={"task_changes": changes}), episode(1)]
    folder = exported(rollpack.write(episodes, tmp_path / "data"), tmp_path, fps=5)
    assert column(folder, "task_index").tolist() == [0, 0, 1, 0, 0, 1, 2]
    assert table(folder, "meta/episodes")["tasks"].to_pylist()[:2] == [["Drop."], ["Lift.", "Drop."]]
    assert rollpack.import_dataset(folder, tmp_path / "back")[1].metadata["task_changes"] == changes


def test_further_columns_in_which_tasks_differ_are_left_out(tmp_path, caplog):
    for width in (2, 3):
        rollpack.write([episode(2, sim_state=np.ones((3, width)))], tmp_path / f"suite/scene{width}")
    features = document(exported(tmp_path / "suite", tmp_path, fps=5))["features"]
    assert "action" in features and "sim_state" not in features and "left out: sim_state" in caplog.text


@pytest.fixture(scope="module")
def darts(tmp_path_factory):
    return collect_darts(tmp_path_factory.mktemp("darts") / "data", episodes=12)


def test_success_without_a_column_is_the_outcome_on_the_last_frame(darts, tmp_path):
    seeds = {each.seed for each in darts.filter(successful=True)}
    outcomes = [each.seed in seeds for each in darts]
    assert any(outcomes) and not all(outcomes)
    folder = exported(darts, tmp_path, fps=10)
    success, done = column(folder, "next.success"), column(folder, "next.done")
    assert success[done].tolist() == outcomes and not success[~done].any()


def test_statistics_of_a_long_episode_come_from_blocks_and_a_sample(monkeypatch):
    monkeypatch.setattr(statistics, "_MOST_SORTED_VALUES", 2000)
    values = np.random.default_rng(0).normal(1e6, size=(7000, 2)) + np.linspace(0, 9, 7000)[:, None]
    seen = statistics.EpisodeValues(len(values), (2,))
    for block in np.array_split(values, 9):
        seen.add(block)
    found = seen.statistics()
    for name in ("min", "max", "mean", "std"):
        np.testing.assert_allclose(found[name], getattr(values, name)(0), rtol=1e-9)
    np.testing.assert_array_equal(found["q90"], np.quantile(values[::7], 0.9, axis=0, method="inverted_cdf"))


def collect_suite(folder, **tables):
    tasks = "".join(f"[tasks.{name}]\n{keys}\n" for name, keys in tables.items())
    (folder / "suite.toml").write_text(f'policy = "random"\nepisodes = 2\nenv.max_episode_steps = 5\n{tasks}')
    rollpack.collect(folder / "suite.toml", folder / "suite", workers=1)
    return folder / "suite"


def test_a_suite_becomes_one_dataset_unless_its_tasks_disagree(tmp_path):
    pendulum = 'env.id = "Pendulum-v1"'
    tables = {"lift": f'{pendulum}\nenv.instruction = "Swing it up."', "plain": pendulum}
    suite = collect_suite(tmp_path, **tables, slow=f"{pendulum}\nenv.frame_skip = 2", cart='env.id = "CartPole-v1"')
    for task, message in [("cart", r"actions is int64\[\] in cart and float32\[1\] in lift"), ("slow", "slow has 10")]:
        with pytest.raises(rollpack.InputError, match=message):
            rollpack.export(suite, tmp_path / "new/export", "lerobot")
        assert not (tmp_path / "new").exists()
        (suite / task).rename(tmp_path / task)
    folder = exported(suite, tmp_path)
    listed = table(folder, "meta/episodes")["tasks"].to_pylist()
    assert listed == [["Swing it up."]] * 2 + [["plain"]] * 2 and document(folder)["total_tasks"] == 2
    assert column(folder, "task_index").tolist() == [0] * 10 + [1] * 10


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ({"env__id": "Humanoid-v5"}, 200 / 3),
        ({"env__id": "Hopper-v5", "env__frame_skip": 2}, 62.5),
        ({"env__id": "Pendulum-v1"}, 20),
        ({"env__id": "CartPole-v1"}, 50),
        ({"env__id": "atari_pong", "env__frame_skip": 3}, 20),
        pytest.param({"env__id": "dm_control/cartpole-balance-v0"}, 100, marks=pytest.mark.slow),
        ({"env__id": "Hopper-v5", "env__wrappers": [{"name": "MaxAndSkipObservation", "kwargs": {"skip": 3}}]}, 0),
    ],
)
def test_the_frame_rate_is_that_of_the_tasks_own_time(keys, rate):
    assert frame_rate_of(resolved_for("random", **keys).header.provenance, [], False) == pytest.approx(rate)


def test_a_task_that_states_no_rate_needs_fps(darts, tmp_path):
    with pytest.raises(rollpack.InputError, match="Darts-v0, which is not known"):
        exported(darts, tmp_path)
    assert document(exported(darts, tmp_path, fps=29.97))["fps"] == 29.97


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ({}, {"to": "d4rl", "codec": "av1"}, "--codec does not apply to --to d4rl"),
        ({}, {"codec": "gif"}, "--codec takes one of av1, h264, lossless"),
        ({}, {"codec": "lossless", "crf": 3}, "--crf does not apply"),
        ({}, {"crf": 0}, "from 1 to 63"),
        ({}, {"fps": float("nan")}, "--fps takes a number"),
        ({}, {}, "Give it with --fps"),
        ({"pixels": np.zeros((3, 33, 35, 3), np.uint8)}, {"codec": "h264", "fps": 5}, "33 by 35 pixels"),
        (
            {"observations": np.arange(9 * 32 * 33).astype(np.uint8).reshape(3, 3, 32, 33)},
            {"fps": 5},
            "with the channels last",
        ),
        ({"observations": {"a.b": np.zeros(3), "a": {"b": np.zeros(3)}}}, {"fps": 5}, "would both be"),
    ],
)
def test_refusals(more, options, message, tmp_path):
    data = rollpack.write([episode(2, **more)], tmp_path / "data")
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.export(data, tmp_path / "new/export", **{"to": "lerobot"} | options)
    assert not (tmp_path / "new").exists()


def test_the_command_needs_neither_torch_nor_pandas_and_prints_only_the_path(tmp_path):
    data = numbered(tmp_path / "data", [3])
    for name in ("torch", "pandas", "lerobot"):
        (tmp_path / f"{name}.py").write_text("raise ImportError")
    flags = ["--to", "lerobot", "-o", tmp_path / "export", "--fps", "12.5", "--crf", "20", "--codec", "av1"]
    done = cli("export", data.path, *flags, cwd=tmp_path)  # Python looks there first for a module.
    assert (done.stdout, done.stderr) == (f"{tmp_path / 'export'}\n", "")
    video = document(tmp_path / "export")["features"]["observation.images.count"]["info"]
    assert (video["video.fps"], video["video.crf"]) == (12.5, 20)


@pytest.mark.slow
def test_a_push_has_lerobots_card_and_moves_its_tag(hub, tmp_path):
    data = numbered(tmp_path / "data", [3, 4])
    for count in (1, 2):
        folder = exported(data[:count], tmp_path / str(count), fps=10)
        cli("push", folder, "lab/robot", "--replace", env=hub.environment)
        repository = hub.repositories["lab/robot"]
        assert repository.commits[repository.tags["v3.0"]] == files_of(folder)
    card = repository.files["README.md"].decode()
    other = exported(data[1:], tmp_path / "other", fps=10)
    assert "Pass --replace" in cli("push", other, "lab/robot", status=2, env=hub.environment).stderr
    assert 'tags: ["LeRobot"' in card and '"data_files": "data/*/*.parquet"' in card
