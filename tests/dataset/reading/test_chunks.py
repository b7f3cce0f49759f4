"""Chunks of actions, histories of observations, several cameras, and datasets without rewards."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
import synthetic
import torch
from helpers import assert_same
from hypothesis import given, settings
from hypothesis import strategies as st

import rollpack
from rollpack.common.trees import map_leaves
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.storage.hdf5 import ChunkedArray

PICTURE = Column(np.dtype("u1"), (20, 20, 3), extra_row=True, image_chunk=1)
CAMERAS = ["corner2", "wrist"]
ROBOT = synthetic.layout_of(synthetic.VECTOR, synthetic.VECTOR).with_columns(
    {"pixels/corner2": PICTURE, "pixels/wrist": PICTURE, "sim_state": Column(np.dtype("f8"), (2,), extra_row=True)}
)
LAYOUTS = [
    synthetic.layout_of(synthetic.VECTOR, synthetic.VECTOR),
    synthetic.layout_of(
        {"x": (synthetic.VECTOR, synthetic.SCALAR), "eye": synthetic.Spec((32, 32), np.dtype("u1"))},
        {"arm": synthetic.VECTOR, "grip": synthetic.SCALAR},
    ),
    synthetic.stacked_layout("repeat"),
    synthetic.stacked_layout("zeros"),
]
LENGTHS = [1, 2, 7, 30, 10]
STEP = ["observations", "actions", "rewards", "terminations", "truncations"]
POSITION = ["episode_index", "timestep"]


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    folder = tmp_path_factory.mktemp("robot")
    synthetic.write(folder, ROBOT, LENGTHS)
    return rollpack.load(folder)


@pytest.fixture(scope="module")
def demonstrations(tmp_path_factory):
    """Like a real robot's, they have neither rewards nor final observations. Each number is its own timestep."""
    steps = [np.arange(length, dtype="f4")[:, None] for length in (3, 5)]
    episodes = [{"observations": each, "actions": each, "truncations": each[:, 0] == each[-1]} for each in steps]
    return rollpack.write(episodes, tmp_path_factory.mktemp("demonstrations") / "data")


def positions(batch):
    return enumerate(zip(batch["episode_index"].tolist(), batch["timestep"].tolist(), strict=True))


def item(columns, index):
    return map_leaves(lambda column: column[index], columns)


def history_of(states, step, history):
    """The rows, and their mask."""
    times = range(step - history, step + 1)
    return item(states, [max(time, 0) for time in times]), np.array([time >= 0 for time in times])


@settings(max_examples=25)
@given(
    st.sampled_from(LAYOUTS),
    st.lists(st.sampled_from([1, 2, 3, 5, 16, 19]), min_size=1, max_size=4),
    st.sampled_from([0, 2**30]),
    st.sampled_from([1, 3, 20]),
    st.sampled_from([0, 1, 4]),
    st.sampled_from([1, 3]),
)
def test_chunks_and_histories_against_a_naive_reading(layout, lengths, memory, horizon, history, n_step):
    states = [f"{prefix}observations" for prefix in ("", "previous_", "next_", "final_", "goal_")]
    unchanged = ["goal_observations", "previous_actions", "rewards", "discounts", "log_probs", "infos", *POSITION]
    options = {"n_step": n_step, "goals": "uniform", "columns": [*states[:-1], "actions", *unchanged]}
    with tempfile.TemporaryDirectory() as folder:
        episodes = synthetic.write(Path(folder), layout, lengths)[::-1]
        data = rollpack.load(folder, memory=memory)[::-1]
        batch = next(data.sampler(20, action_horizon=horizon, history=history, **options))
        plain = next(data.sampler(20, **options))
    for name in unchanged:
        assert_same(batch[name], plain[name])
    for row, (index, step) in positions(batch):
        found, length = item(batch, row), len(episodes[index]["rewards"])
        observations, actions = (synthetic.nested(layout, episodes[index], name) for name in STEP[:2])
        times = range(step, step + horizon)
        assert_same(found["actions"], item(actions, [min(time, length - 1) for time in times]))
        assert_same(found["action_mask"], np.array([time < length for time in times]))
        for prefix, time in {
            "": step,
            "previous_": step - 1,
            "next_": min(step + n_step, length),
            "final_": length,
        }.items():
            rows, mask = history_of(observations, time, history)
            assert_same(found[f"{prefix}observations"], rows if time >= 0 else map_leaves(np.zeros_like, rows))
            assert_same(found[f"{prefix}history_mask"], mask)


def test_a_default_batch_has_every_camera(robot):
    batch = next(robot.sampler(64, action_horizon=16, history=1))
    assert list(batch) == [*STEP, *POSITION, "pixels", "action_mask", "history_mask"]
    assert batch["actions"].shape == (64, 16, 3) and batch["action_mask"].shape == (64, 16)
    assert batch["observations"].shape == (64, 2, 3) and list(batch["pixels"]) == CAMERAS
    states = next(robot.sampler(64, history=1, columns=["sim_state"]))["sim_state"]
    for row, (index, step) in positions(batch):
        assert_same(item(batch["pixels"], row), history_of(robot[index].pixels, step, 1)[0])
        assert_same(states[row], history_of(robot[index].sim_state, step, 1)[0])
    robot.check(batch)


@pytest.mark.parametrize(
    ("selected", "options", "added"),
    [
        (STEP, {"action_horizon": 4, "n_step": 4}, "pixels action_mask next_observations next_pixels discounts"),
        (STEP, {"history": 1}, "next_observations history_mask next_history_mask"),
        (
            STEP,
            {"action_horizon": 4, "goals": "uniform"},
            "pixels action_mask goal_observations goal_pixels goal_episode_index goal_timestep",
        ),
        (["observations", "actions"], {"action_horizon": 4}, "action_mask"),
        (["pixels/wrist", "actions"], {"action_horizon": 4, "n_step": 4}, "action_mask next_pixels/wrist discounts"),
    ],
)
def test_default_columns(robot, selected, options, added):
    data = robot if selected is STEP else robot.select(selected)
    batch = next(data.sampler(4, **options))
    assert set(batch) == {*selected, *POSITION, *added.split()}
    data.check(batch)


@pytest.mark.parametrize(
    ("options", "cameras", "offsets"),
    [
        ({"action_horizon": 16}, 2, [0]),
        ({"action_horizon": 16, "history": 2}, 2, [-2, -1, 0]),
        ({"action_horizon": 16, "history": 1, "columns": ["pixels/wrist", "actions", *POSITION]}, 1, [-1, 0]),
        ({"history": 1, "columns": ["pixels", "next_pixels", *POSITION]}, 2, [-1, 0, 1]),
        ({"action_horizon": 5, "history": 1, "n_step": 5}, 2, [-1, 0, 4, 5]),
        ({"action_horizon": 16, "history": 1, "columns": ["observations", "actions", *POSITION]}, 0, []),
    ],
)
def test_only_the_frames_of_the_batch_are_decoded_and_each_once(robot, monkeypatch, options, cameras, offsets):
    decoded, decode = [], ChunkedArray.chunk

    def counting(array, read, index):
        decoded.append(array.shape[1:])
        return decode(array, read, index)

    monkeypatch.setattr(ChunkedArray, "chunk", counting)
    batch = next(rollpack.load(robot.path)[3:4].sampler(6, where=np.arange(25), **options))
    frames = {max(step + offset, 0) for step in batch["timestep"].tolist() for offset in offsets}
    assert decoded.count(PICTURE.shape) == cameras * len(frames)


@pytest.mark.parametrize(
    "options",
    [{"by": "episode"}, {"where": "last"}, {"priorities": np.arange(50.0)}, {"start": 3, "rank": 1, "world_size": 2}],
)
def test_the_same_steps_are_drawn_as_without_chunks(robot, options):
    plain = robot.sampler(8, batches=3, **options)
    for batch, expected in zip(robot.sampler(8, action_horizon=4, history=2, batches=3, **options), plain, strict=True):
        expected.pop("next_observations")
        now = batch | {"actions": batch["actions"][:, 0], "observations": batch["observations"][:, -1]}
        assert_same({name: now[name] for name in expected}, expected)


def test_a_data_loader_gives_the_same_batches(robot):
    options = {"action_horizon": 4, "history": 1, "batches": 3}
    loader = torch.utils.data.DataLoader(robot.sampler(8, **options), batch_size=None, num_workers=1)
    for loaded, batch in zip(loader, robot.sampler(8, **options), strict=True):
        assert_same(map_leaves(torch.Tensor.numpy, loaded), batch)


def test_a_teachers_labels_and_raw_actions_come_in_chunks(tmp_path):
    options = {"teacher": "random", "teacher_share": 0.5, "env.max_episode_steps": 6}
    data = rollpack.collect("demo:hopper", tmp_path / "data", episodes=1, workers=1, settings=options)
    batch = next(data.sampler(20, action_horizon=3, columns=["infos", *POSITION]))
    steps = np.minimum(batch["timestep"][:, None] + np.arange(3), 5)
    for key in ("teacher_actions", "_teacher_actions", "teacher_acted", "raw_actions"):
        assert_same(batch["infos"][key], data[0].infos[key][steps])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"action_horizon": 0}, "action_horizon must be an integer of at least 1"),
        ({"action_horizon": 2.5}, "action_horizon must be an integer"),
        ({"history": -1}, "history must be an integer of at least 0"),
        ({"columns": ["actions", "action_mask"]}, "action_mask needs .* action_horizon="),
        ({"columns": ["observations", "history_mask"], "action_horizon": 2}, "history_mask needs .* history="),
        ({"columns": ["pixels/corner"]}, "Did you mean pixels/corner2"),
    ],
)
def test_refusals(robot, options, message):
    with pytest.raises(rollpack.InputError, match=message):
        robot.sampler(4, **options)


def test_transitions_of_several_cameras(robot):
    names = ["pixels", "next_pixels", "goal_pixels", "next_pixels/wrist", "goal_timestep", *POSITION]
    batch = next(robot.sampler(20, goals="uniform", columns=names))
    for row, (index, step) in positions(batch):
        for name, time in {"pixels": step, "next_pixels": step + 1, "goal_pixels": batch["goal_timestep"][row]}.items():
            assert_same(item(batch[name], row), item(robot[index].pixels, time))
    assert_same(batch["next_pixels/wrist"], batch["next_pixels"]["wrist"])
    robot.check(batch)


def test_windows_and_episodes_of_several_cameras(robot):
    view, names = robot[2:3], ["pixels", "next_pixels/wrist"]
    window = item(next(view.windows(1, length=9, stride=9, end="pad", columns=names)), 0)
    whole = item(next(view.episode_sampler(1, columns=names)), 0)
    for run in (window, whole):
        assert_same(item(run["pixels"], slice(7)), item(view[0].pixels, slice(7)))
        assert_same(run["next_pixels/wrist"][:7], view[0].pixels["wrist"][1:])
    assert not any(window["pixels"][camera][7:].any() for camera in CAMERAS)


def test_chunks_start_at_a_last_step_that_lacks_its_final_observation(demonstrations):
    batch = next(demonstrations.sampler(200, action_horizon=2, history=1))
    assert {position for _, position in positions(batch)} == {(0, 0), (0, 1), (0, 2), *((1, t) for t in range(5))}
    # A step needs its next observation here, but the last action is still part of the chunk before it.
    names = ["actions", "next_observations"]
    batch = next(demonstrations[1:].sampler(1, action_horizon=3, where=[3], columns=names))
    assert batch["actions"].ravel().tolist() == [3, 4, 4] and batch["action_mask"].tolist() == [[True, True, False]]


SAMPLERS = {
    "transitions": lambda data, **options: data.sampler(4, **options),
    "chunks": lambda data, **options: data.sampler(4, action_horizon=2, **options),
    "windows": lambda data, **options: data.windows(4, length=2, **options),
    "episodes": lambda data, **options: data.episode_sampler(4, **options),
}


@pytest.mark.parametrize("kind", SAMPLERS)
def test_without_rewards(demonstrations, robot, kind):
    make = SAMPLERS[kind]
    batch = next(make(demonstrations))
    assert set(batch) == set(next(make(robot))) - {"rewards", "pixels"}
    demonstrations.check(batch)
    asking = [{"columns": [name]} for name in ("rewards", "previous_rewards", "returns_to_go")]
    for options in [*asking, {"clip_rewards": True}]:
        with pytest.raises(rollpack.InputError, match="this dataset has no rewards"):
            make(demonstrations, **options)


def test_n_step_needs_rewards(demonstrations):
    with pytest.raises(rollpack.InputError, match="n_step needs rewards, and this dataset has no rewards"):
        demonstrations.sampler(4, n_step=2)


def test_cached_images_give_the_same_batches_and_are_not_decoded_again(tmp_path, monkeypatch):
    # Beside frames that are stored in groups, a shard has gaps between the episodes of its pixels.
    layout = synthetic.stacked_layout("zeros").with_columns({"pixels/corner2": PICTURE, "pixels/wrist": PICTURE})
    synthetic.write(tmp_path / "data", layout, LENGTHS)
    options = {"action_horizon": 3, "history": 1, "n_step": 3, "batches": 2}

    def samplers(**cache):
        data = rollpack.load(tmp_path / "data", **cache)
        return [view.sampler(30, **options) for view in (data, data[3:].join(data[:3]), data[:3].join(data[3:]))]

    expected = tuple(map(tuple, samplers()))
    samplers(cache=tmp_path / "cache", cache_images=True)
    cached = samplers(cache=tmp_path / "cache", cache_images=True)
    monkeypatch.delattr(ChunkedArray, "chunk")
    assert_same(tuple(map(tuple, cached)), expected)
    with pytest.raises(rollpack.InputError, match="cache_images needs a folder"):
        rollpack.load(tmp_path / "data", cache_images=True)
