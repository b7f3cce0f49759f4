"""EnvPool's tasks, by their ids and as pools that a function makes."""

from contextlib import closing

import envpool
import numpy as np
import pytest
from helpers import cli, first_episodes, info, public_policy, resolved_for

import rollpack
from rollpack.common import trees
from rollpack.recipes.env_functions import id_of_function

GO1 = "envpool/Go1JoystickFlatTerrain-v1"


@pytest.mark.parametrize(
    "task",
    ["CartPole-v1", "LunarLanderContinuous-v3", "Taxi-v3", "MiniGrid-DoorKey-5x5-v0", "CheetahRun-v1", "Snake-v1"],
)
def test_an_episode_is_what_a_pool_with_its_seed_gives(task):
    recipe = resolved_for("random", env__id=f"envpool/{task}", env__max_episode_steps=30, record__float64=True)
    layout = recipe.header.layout
    for episode in first_episodes(recipe, 3, lanes=2):
        pool = envpool.make(task, "gymnasium", num_envs=1, seed=episode.seed)
        observations = [pool.reset()[0]]
        for action, reward, terminated in zip(
            *map(episode.arrays.get, ("actions", "rewards", "terminations")), strict=True
        ):
            observation, *outcome = pool.step(action[None])
            assert (outcome[0][0], outcome[1][0]) == (reward, terminated)
            observations.append(observation)
        for path, spec in layout.observation_specs.items():
            expected = np.concatenate([trees.value_at(each, tuple(path.split("/")[1:])) for each in observations])
            if path in episode.arrays:
                np.testing.assert_array_equal(episode.arrays[path], expected)
            assert spec.in_bounds(expected)


def test_the_time_limit_is_the_tasks_own_and_can_be_raised():
    for settings, length in (({}, 200), ({"env__max_episode_steps": 230}, 230), ({"env__frame_skip": 4}, 50)):
        [episode] = first_episodes(resolved_for("random", env__id="envpool/pendulum-v1", **settings), 1)
        assert episode.length == length and episode.arrays["truncations"][-1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"env__id": "envpool/Go1JoystickFlatTerain-v1"}, f"Did you mean {GO1}"),
        ({"env__id": "envpool/D1Basic-v1"}, "use a task such as doom_basic"),
        ({"env__id": "envpool/TicTacToe-v1"}, "several players"),
        ({"env__id": "envpool/CartPole-v1", "env__kwargs": {"seed": 1}}, "env.kwargs.seed is rollpack's to set"),
        ({"env__id": "envpool/CartPole-v1", "env__kwargs": {"colour": 1}}, "Cannot make .*colour"),
    ],
)
def test_bad_input_is_refused(settings, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for("random", **settings)


def test_a_pool_that_a_function_makes_gets_a_new_seed_each_time():
    env = id_of_function(lambda: envpool.make("LunarLander-v3", "gymnasium", num_envs=4, seed=1))
    recipe = resolved_for("random", env__id=env)
    episodes = first_episodes(recipe, 8) + first_episodes(recipe, 8)
    assert recipe.not_reproducible
    assert len({episode.arrays["observations"][0].tobytes() for episode in episodes}) == 16
    assert all(abs(episode.arrays["rewards"][-1]) == 100 or episode.length == 1000 for episode in episodes)
    assert all(recipe.header.layout.observation_space.in_bounds(each.arrays["observations"]) for each in episodes)


@pytest.mark.slow
def test_pictures_of_a_mujoco_task_follow_its_motion(tmp_path):
    flags = ["--set", "record.pixels.size=32", "--set", "env.max_episode_steps=3", "--episodes", 1, "--workers", 1]
    done = cli("collect", "random", "--env", "envpool/HalfCheetah-v4", *flags, "-o", tmp_path)
    pixels = rollpack.load(tmp_path)[0].pixels
    assert pixels.std() > 10 and (pixels[0] != pixels[-1]).any() and "WARN" not in done.stderr


@pytest.mark.slow
@pytest.mark.current
def test_minari_makes_the_environment_of_an_export(tmp_path):
    import minari

    data = rollpack.collect("random", tmp_path / "data", env="envpool/Pendulum-v1", episodes=1, workers=1)
    rollpack.export(data, tmp_path / "swing-v0")
    env = minari.MinariDataset(tmp_path / "swing-v0/data").recover_environment()
    np.testing.assert_array_equal(env.reset(seed=data[0].seed)[0], data[0].observations[0])
    np.testing.assert_array_equal(env.step(data[0].actions[0])[0], data[0].observations[1])


@pytest.mark.slow
def test_a_policy_for_a_robot_needs_only_its_file(tmp_path):
    """MuJoCo Playground exports a model with one input, `obs`, which takes the key `state`."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    weights = np.random.default_rng(0).normal(0, 0.05, (48, 12)).astype(np.float32)
    nodes = [helper.make_node("MatMul", ["obs", "w"], ["x"]), helper.make_node("Tanh", ["x"], ["continuous_actions"])]
    ports = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])
        for name, size in (("obs", 48), ("continuous_actions", 12))
    ]
    graph = helper.make_graph(nodes, "policy", ports[:1], ports[1:], [numpy_helper.from_array(weights, "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "p.onnx")
    recipe = resolved_for(tmp_path / "p.onnx", env__id=GO1, env__max_episode_steps=20)
    [episode] = first_episodes(recipe, 1)
    states = episode.arrays["observations/state"]
    np.testing.assert_allclose(episode.arrays["actions"], np.tanh(states[:-1] @ weights), atol=1e-5)
    assert recipe.collector.frame_rate == 50
    with closing(recipe.collector.make_env()) as env:
        np.testing.assert_array_equal(env.reset(seed=episode.seed)[0]["state"], states[0])


@pytest.mark.slow
def test_the_public_go1_policy_walks(tmp_path):
    cli("collect", public_policy("mujoco_playground/go1_policy.onnx"), "--env", GO1, "--episodes", 6, "-o", tmp_path)
    data = rollpack.load(tmp_path)
    assert (data.lengths == 1000).all() and data.returns.mean() >= 27
    assert info(tmp_path)["reproducible"] is True
