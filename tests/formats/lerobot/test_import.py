"""Imports of datasets that LeRobot has written, and of copies that are changed as published ones differ."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from robot_demos import FPS, LENGTHS, TASKS, frame, picture

import rollpack
from rollpack.dataset.storage.episode_table import FAILED, SUCCEEDED

try:
    import av
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError:  # Only the main environment runs these tests.
    pass

pytestmark = pytest.mark.current

FROZEN = Path(__file__).parent / "frozen"
TOP, WRIST = "observation.images.top", "observation.images.wrist"
DATA, EPISODES = "data/chunk-000/file-000.parquet", "meta/episodes/chunk-000/file-000.parquet"
VIDEO_OF_ALL = f"videos/{TOP}/chunk-000/file-000.mp4"
VIDEO_OF_SECOND = f"videos/chunk-000/{TOP}/episode_000001.mp4"
STEPS = np.concatenate([np.arange(length) for length in LENGTHS])
TO_GO = np.repeat(LENGTHS, LENGTHS) - STEPS


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(FROZEN / "v2.1", tmp_path / "v2")


@pytest.fixture
def v3(tmp_path):
    return shutil.copytree(FROZEN / "v3.0", tmp_path / "v3")


def imported(folder, **options):
    return rollpack.import_dataset(folder, folder.with_name("imported"), **options)


def assert_refused(folder, message):
    with pytest.raises(rollpack.InputError, match=message):
        imported(folder)
    assert not folder.with_name("imported").exists()


def assert_has_episodes(data, indices=(0, 1, 2)):
    assert [episode.metadata["episode_index"] for episode in data] == list(indices)
    for index, episode in zip(indices, data, strict=True):
        frames = [frame(index, step) for step in range(LENGTHS[index])]
        wanted = {key: np.array([each[key] for each in frames]) for key in frames[0]}
        assert episode.instruction == TASKS[index] and not episode.has_final_observation
        np.testing.assert_array_equal(episode.actions, wanted["action"], strict=True)
        np.testing.assert_array_equal(episode.observations[:-1], wanted["observation.state"], strict=True)
        np.testing.assert_array_equal(episode.pixels["wrist"][:-1], wanted[WRIST], strict=True)
        np.testing.assert_allclose(episode.pixels["top"][:-1].astype(int), wanted[TOP], atol=8)


def info_of(folder):
    return json.loads((folder / "meta/info.json").read_text())


def set_info(folder, **fields):
    (folder / "meta/info.json").write_text(json.dumps(info_of(folder) | fields))


def set_columns(path, columns, **options):
    """Adds or replaces columns of a table. None removes one."""
    table = pq.read_table(path)
    merged = dict(zip(table.column_names, table.columns, strict=True)) | columns
    pq.write_table(pa.table({name: values for name, values in merged.items() if values is not None}), path, **options)


def rename(folder, names):
    """Renames features that are in the table. None removes one."""
    table, features = pq.read_table(folder / DATA), info_of(folder)["features"]
    added = {new: table[old] for old, new in names.items() if new}
    set_columns(folder / DATA, dict.fromkeys(names) | added)
    set_info(folder, features={names.get(key, key): value for key, value in features.items() if names.get(key, key)})


def write_video(path, pictures, rate=FPS, **options):
    """Writes H.264 that has B-frames, with its index first."""
    with av.open(str(path), "w", options={"movflags": "faststart"}) as file:
        stream = file.add_stream("libx264", rate, options={"crf": "10", "g": "6", "sc_threshold": "0", **options})
        stream.height, stream.width = pictures[0].shape[:2]
        for each in pictures:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(each)))
        file.mux(stream.encode())


def pictures_of(*indices, shape=(64, 96, 3)):
    return [picture(index, step, shape) for index in indices for step in range(LENGTHS[index])]


def delete_episode(folder, index):
    """Takes it out of the tables, and leaves its frames in the video."""
    for name in (DATA, EPISODES):
        table = pq.read_table(folder / name)
        pq.write_table(table.filter(table["episode_index"].to_numpy() != index), folder / name)
    set_info(folder, total_episodes=2)


@pytest.mark.parametrize("version", ["v2.0", "v2.1", "v3.0"])
def test_every_frame_keeps_its_action_and_no_reward_is_made_up(v2, v3, version):
    folder = v3 if version == "v3.0" else v2
    set_info(folder, codebase_version=version)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n```bibtex\n@misc{arm}\n```\n")
    data = imported(folder)
    assert_has_episodes(data)
    assert data[0].rewards is None and data[0].infos == {} and data[0].truncations[-1]
    assert data[0].metadata == {"episode_index": 0, "instruction": TASKS[0]}
    origin = data._as_stored().provenance.origins[0]
    assert (origin.frame_rate, origin.license, origin.citation) == (FPS, "mit", "@misc{arm}")


def test_rewards_endings_and_success(v3):
    # The first episode is done twice, as in PushT. The second is cut off, and the third has no flag.
    episode = np.repeat([0, 1, 2], LENGTHS)
    done, truncated = (TO_GO + episode <= 2), (TO_GO == 1) & (episode == 1)
    flags = {"next.done": done, "next.truncated": truncated, "next.success": STEPS == 5}
    set_columns(v3 / DATA, {"next.reward": np.float32(STEPS / 4), **flags})
    data = imported(v3)
    assert_has_episodes(data)
    np.testing.assert_array_equal(data[1].rewards, np.arange(7, dtype=np.float32) / 4, strict=True)
    assert [(each.terminations.sum(), each.truncations.sum()) for each in data] == [(1, 0), (0, 1), (0, 1)]
    assert data[0].metadata["next.done"] == [3, 4]
    assert data._as_stored().episodes["success"].tolist() == [FAILED, SUCCEEDED, FAILED]


def test_an_episode_that_is_done_at_the_time_limit_is_truncated(v3):
    set_columns(v3 / DATA, {"next.done": TO_GO == 1})
    assert [each.terminations[-1] for each in imported(v3, max_episode_steps=7)] == [True, False, True]


def test_the_names_of_libero_and_channels_first(v3):
    rename(v3, {"observation.state": "state", "action": "actions", WRIST: "wrist"})
    features = info_of(v3)["features"]
    features[TOP]["shape"] = [3, 64, 96]
    set_info(v3, features=features, fps=30.0)
    assert_has_episodes(imported(v3))


def test_no_feature_is_lost(v3):
    depth = io.BytesIO()
    Image.fromarray(np.full((4, 5), 40_000, np.uint16)).save(depth, "PNG")
    columns = {
        "observation.state.gripper": np.float32(STEPS),
        "action.velocity": [[1.5, step] for step in STEPS],
        "extrinsics": [[[step, 0], [0, 1]] for step in STEPS],
        "building": ["Süd"] * len(STEPS),
        "observation.depth": [{"bytes": depth.getvalue(), "path": None}] * len(STEPS),
        "language_events": [[{"content": "stop"}] if step == 2 else [] for step in STEPS],
        "task_index": (STEPS > 2).astype(int),
        "timestamp": STEPS / FPS + 0.002,
    }
    set_columns(v3 / DATA, columns, row_group_size=3)
    set_columns(v3 / EPISODES, {"operator": ["a", "b", "c"]})
    features = info_of(v3)["features"] | {"observation.state.gripper": {"dtype": "float32", "shape": [1]}}
    set_info(v3, features=features, splits={"train": "0:2", "test": "2:3"})
    data = imported(v3)
    episode = next(each for each in data if each.metadata["episode_index"] == 2)
    assert (episode.source, episode.metadata["operator"]) == ("test", "c")
    assert episode.observations.keys() == {"state", "state.gripper"} and episode.actions.shape == (4, 3)
    assert episode.observations["state.gripper"][:-1].tolist() == [[0], [1], [2], [3]]
    assert {key: np.asarray(values)[3].tolist() for key, values in episode.infos.items()} == {
        "action.velocity": [1.5, 3],
        "extrinsics": [[3, 0], [0, 1]],
        "building": "Süd",
        "observation.depth": [[40_000] * 5] * 4,
    }
    assert episode.metadata["task_changes"] == [{"step": 0, "value": TASKS[0]}, {"step": 3, "value": TASKS[1]}]
    assert [each["value"] for each in episode.metadata["language_events"]] == [[], [{"content": "stop"}], []]
    assert episode.metadata["timestamps"] == (np.arange(4) / FPS + 0.002).tolist()


def test_several_actions_and_only_cameras(v3):
    rename(v3, {"action": "action.left", "observation.state": "action.right"})
    episode = imported(v3)[1]
    assert episode.observations.keys() == {"top", "wrist"} and episode.pixels is None
    assert episode.actions["right"][:, 1].tolist() == (-episode.actions["left"][:, 1]).tolist() == list(range(7))


def test_tasks_in_an_unnamed_index(v3):
    set_columns(v3 / "meta/tasks.parquet", {"task": None, "__index_level_0__": TASKS[:2]})
    assert_has_episodes(imported(v3))


def test_an_episode_that_points_to_the_wrong_table_is_found(v3):
    table = pq.read_table(v3 / DATA)
    pq.write_table(table[:5], v3 / DATA)
    pq.write_table(table[5:], v3 / "data/chunk-000/file-001.parquet")
    assert_has_episodes(imported(v3))


@pytest.mark.parametrize("deleted", [0, 1])
@pytest.mark.parametrize("options", [{}, {"x264-params": "open-gop=1:b-adapt=0:bframes=2"}])
def test_a_deleted_episode_leaves_a_gap_in_the_video(v3, deleted, options):
    write_video(v3 / VIDEO_OF_ALL, pictures_of(0, 1, 2), **options)
    delete_episode(v3, deleted)
    assert_has_episodes(imported(v3), [index for index in range(3) if index != deleted])


def test_a_shared_video_is_decoded_once(v3, monkeypatch):
    write_video(v3 / VIDEO_OF_ALL, pictures_of(0, 1, 2), g="1000")
    decoded, open_video = [], av.open

    class Counting:
        def __init__(self, *arguments, **options):
            self.container = open_video(*arguments, **options)

        def __getattr__(self, name):
            return getattr(self.container, name)

        def decode(self, stream):
            return (decoded.append(each.pts) or each for each in self.container.decode(stream))

    monkeypatch.setattr(av, "open", Counting)
    assert_has_episodes(imported(v3))
    assert len(decoded) == sum(LENGTHS)


def cut_off(path, count):
    path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: write_video(path, pictures_of(1)[:-1]), "has 7 rows in its table, but 6 frames"),
        (lambda path: write_video(path, pictures_of(1, 2)[:8]), "has 7 rows in its table, but 8 frames"),
        (
            lambda path: write_video(path, pictures_of(1), rate=25),
            r"has step 2 at 0\.0667 s in its table, but at 0\.08",
        ),
        (lambda path: write_video(path, pictures_of(1, shape=(32, 48, 3))), "has frames 32 high and 48 wide"),
        (lambda path: write_video(path, pictures_of(1, shape=(96, 64, 3))), r"has pixels/top as uint8\[96, 64, 3\]"),
        (lambda path: write_video(path, pictures_of(1)) or cut_off(path, 3), "has 7 rows in its table, but 6 frames"),
        (lambda path: cut_off(path, 600), "needs .*, which cannot be read as a video"),
        (lambda path: path.unlink(), "needs .*, which is missing"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "cannot .* Git LFS pointer"),
    ],
)
def test_a_video_that_does_not_match_its_table_is_refused(v2, spoil, message):
    spoil(v2 / VIDEO_OF_SECOND)
    assert_refused(v2, f"episode 1 {message}")


def test_a_frame_that_cannot_be_decoded_is_refused(v2):
    path = v2 / VIDEO_OF_SECOND
    with av.open(str(path)) as file:
        packet = list(file.demux())[4]
    content = bytearray(path.read_bytes())
    content[packet.pos : packet.pos + packet.size] = bytes(packet.size)
    path.write_bytes(content)
    assert_refused(v2, "episode 1 has pixels/top that cannot be read")


@pytest.mark.parametrize("count", [15, 17])
def test_a_shared_video_with_a_frame_too_few_or_too_many_is_refused(v3, count):
    write_video(v3 / VIDEO_OF_ALL, pictures_of(0, 1, 2, 0)[:count])
    assert_refused(v3, f"episode 2 has 4 rows in its table, but {count - 12} frames")


def test_a_clip_that_begins_between_frames_is_refused(v3):
    set_columns(v3 / EPISODES, {f"videos/{TOP}/from_timestamp": np.array([0, 5.4, 12]) / FPS})
    assert_refused(v3, r"episode 1 has step 0 at 0\.0000 s in its table, but at -0\.0133 s")


@pytest.mark.parametrize(
    ("name", "columns", "message"),
    [
        (EPISODES, {"length": [5, 8, 4]}, "episode 1 has 7 rows in .*, where meta/ gives its length as 8"),
        (EPISODES, {"episode_index": [0, 1, 1]}, "lists episode 1 twice"),
        (EPISODES, {"episode_index": [0, 1, 3]}, "episode 3 has 0 rows"),
        (DATA, {"frame_index": TO_GO}, "episode 0 has rows that are not in the order"),
        (DATA, {"episode_index": STEPS}, "the rows of episode 0 in more than one place"),
        (DATA, {"task_index": STEPS}, "episode 0 has the task_index 2, which is not among"),
        (DATA, {"action": None}, "episode 0 lacks action"),
        (DATA, {"action": [[1.0]] * 15 + [None]}, "episode 2 has action.* with missing values"),
        (DATA, {WRIST: [{"bytes": None, "path": "a.png"}] * 16}, "a picture that is not in its table"),
    ],
)
def test_a_faulty_table_is_refused(v3, name, columns, message):
    set_columns(v3 / name, columns)
    assert_refused(v3, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"codebase_version": "v1.6"}, r"has LeRobot's format v1\.6, and rollpack reads v3\.0, v2\.1, v2\.0"),
        ({"storage_format": "lance"}, "is stored as Lance"),
        ({"fps": 0}, "has 0 as fps"),
        ({"total_episodes": 4}, "lists only 3 episodes"),
        ({"data_path": "../v2/data/chunk-000/episode_000000.parquet"}, "outside the dataset"),
        ({"video_path": str(FROZEN / "v3.0" / VIDEO_OF_ALL)}, "outside the dataset"),
        ({"data_path": "{file_index.__class__}"}, r"\{file_index\.__class__\}, which is missing"),
    ],
)
def test_a_faulty_info_is_refused(v3, fields, message):
    set_info(v3, **fields)
    assert_refused(v3, message)


def test_a_link_or_a_playlist_cannot_lead_to_other_files(v2, v3):
    (v3 / VIDEO_OF_ALL).unlink()
    (v3 / VIDEO_OF_ALL).symlink_to(v2 / VIDEO_OF_SECOND)
    assert_refused(v3, "a link that leads out of the dataset")
    (v2 / VIDEO_OF_SECOND).rename((v2 / VIDEO_OF_SECOND).with_name("other.mp4"))
    (v2 / VIDEO_OF_SECOND).write_text("ffconcat version 1.0\nfile other.mp4\n")
    assert_refused(v2, "episode 1 needs .*, which cannot be read as a video")


def test_a_dataset_without_actions_and_a_bare_table_are_refused(v3):
    assert_refused(v3 / DATA, "neither a thin file nor a dataset")
    rename(v3, {"action": None})
    assert_refused(v3, "has no feature called action")
