"""Meta-World's tasks and scripted policies. They run in a virtual environment of their own."""

import json

import gymnasium
import numpy as np
import pytest
from helpers import ROOT, assert_replays, cli, first_episodes, resolved_for

import rollpack
from rollpack.collectors.metaworld import INSTRUCTIONS, TASKS, MetaWorldCollector
from rollpack.formats.export import export
from rollpack.recipes.request import read_request

pytestmark = [pytest.mark.metaworld, pytest.mark.filterwarnings("ignore")]


def test_the_shipped_recipes_have_the_tasks_of_mt10_and_mt50():
    from metaworld.env_dict import MT10_V3, MT50_V3

    for file, tasks in (("metaworld-mt10.toml", MT10_V3), ("metaworld-mt50.toml", MT50_V3)):
        recipes = read_request(ROOT / "configs" / file, {}).recipes
        assert sorted(TASKS[name] for name in recipes) == sorted(tasks)
    assert len(set(INSTRUCTIONS.values())) == 50


@pytest.mark.parametrize("name", TASKS)
def test_every_task_is_solved_and_replays_with_a_goal_for_each_seed(name):
    resolved = resolved_for("expert", env__id=name, env__stop_on="success")
    first, second = first_episodes(resolved, 2, lanes=2)
    assert first.success == 1 or second.success == 1
    assert json.loads(first.metadata) == {"instruction": INSTRUCTIONS[TASKS[name].removesuffix("-v3")]}
    assert not np.array_equal(first.arrays["observations"][0], second.arrays["observations"][0])
    assert_replays(resolved, min(first, second, key=lambda episode: episode.length))


def test_an_episode_is_what_metaworlds_own_benchmark_gives_for_that_goal():
    import pickle

    from metaworld.env_dict import ALL_V3_ENVIRONMENTS
    from metaworld.types import Task

    resolved = resolved_for("expert", env__id="metaworld-pick-place", env__max_episode_steps=40)
    [episode] = first_episodes(resolved, 1)
    ours = resolved.collector.make_env()
    ours.reset(seed=episode.seed)
    theirs = ALL_V3_ENVIRONMENTS["pick-place-v3"]()
    goal = {"env_cls": type(theirs), "rand_vec": ours.unwrapped._last_rand_vec, "partially_observable": False}
    theirs.set_task(Task("pick-place-v3", pickle.dumps(goal)))
    seen = [theirs.reset()[0], *(theirs.step(action)[0] for action in episode.arrays["actions"])]
    np.testing.assert_array_equal(episode.arrays["observations"], np.array(seen, np.float32))
    assert episode.arrays["observations"][0, -3:].any()


def test_one_digest_with_one_and_two_workers_and_the_exports(tmp_path):
    import pyarrow.parquet

    options = {"env": "metaworld_reach", "episodes": 3, "settings": {"env.max_episode_steps": 30, "run.lanes": 1}}
    one, two = (rollpack.collect("expert", tmp_path / str(count), workers=count, **options) for count in (1, 2))
    assert one.digest == two.digest

    export(one.path, "jat", tmp_path / "jat")
    row = pyarrow.parquet.read_table(tmp_path / "jat/metaworld-reach/train-00000.parquet").to_pylist()[0]
    assert list(row) == ["continuous_observations", "continuous_actions", "rewards"]
    assert row["continuous_observations"] == one[0].observations[:-1].tolist()

    export(one.path, "minari", tmp_path / "reach-v0")
    spec = json.loads((tmp_path / "reach-v0/data/metadata.json").read_text())["env_spec"]
    env = gymnasium.make(gymnasium.envs.registration.EnvSpec.from_json(spec))
    np.testing.assert_allclose(env.reset(seed=one[1].seed)[0], one[1].observations[0], atol=1e-6)


def test_a_reused_task_begins_with_the_poses_of_a_new_one():
    collector = resolved_for("expert", env__id="metaworld_push").collector
    new, reused = collector.make_env(), collector.make_env()
    reused.reset(seed=1)
    for _ in range(20):
        reused.step(np.ones(4, np.float32))
    for env in (new, reused):
        env.reset(seed=2)
    for poses in ("site_xpos", "geom_xpos"):
        np.testing.assert_array_equal(getattr(reused.unwrapped.data, poses), getattr(new.unwrapped.data, poses))


def test_a_list_of_cameras_is_upright_and_one_name_is_as_it_was_stored(tmp_path, opengl):
    names = ["topview", "corner", "corner2", "corner3", "corner4", "behindGripper", "gripperPOV"]
    single = rollpack.load(ROOT / "tests/dataset/frozen/v1/upside_down")
    picture, _ = single.make_env(pixels=True).reset(seed=single[0].seed)
    assert np.abs(picture.astype(int) - single[0].pixels[0]).mean() < 1

    cli("replay", single.path, "-o", tmp_path / "data", "--workers", 1, "--set", f"record.pixels.camera={names}")
    data = rollpack.load(tmp_path / "data")
    assert data[0].instruction == "Move the gripper to the goal."
    np.testing.assert_array_equal(data[0].pixels["corner2"][0], np.rot90(picture, 2))
    env = data.make_env(pixels=True)
    views, _ = env.reset(seed=data[0].seed)
    assert env.unwrapped.model.ncam == len(names)
    for name, pictures in data[0].pixels.items():
        # The second axis of a camera points to the top of its picture, and the third of the world to the sky.
        top_points_down = env.unwrapped.data.camera(name).xmat.reshape(3, 3)[2, 1] < -0.01
        assert top_points_down == (name in MetaWorldCollector.upside_down_cameras)
        np.testing.assert_array_equal(pictures[0], views[name])
    rollpack.export(data, tmp_path / "data.thin", "thin")
    assert rollpack.import_dataset(tmp_path / "data.thin", tmp_path / "expanded", workers=1).digest == data.digest
