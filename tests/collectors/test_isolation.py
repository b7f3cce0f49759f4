"""An episode does not depend on what ran before it or beside it. These tests run the rollout loop in this process."""

import gc
import weakref
from contextlib import closing
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import unruly_envs
from helpers import UNRULY, cli, first_episodes, resolved_for, unruly

from rollpack.collectors.gymnasium import CLASSIC_TASKS, GymnasiumCollector
from rollpack.collectors.trace import Trace
from rollpack.common import global_generators
from rollpack.envs.gymnasium_simulator import LaneEnvs
from rollpack.replay.differences import EpisodeColumns

CLASSIC_IDS = [spec.id for spec in gymnasium.registry.values() if spec.name in CLASSIC_TASKS and not spec.namespace]


@pytest.fixture(autouse=True)
def as_in_a_new_worker(monkeypatch):
    monkeypatch.setattr(global_generators, "_in_use", [])


def planted(name="Planted-v0", reuse=None, **kwargs):
    return resolved_for("random", env__id=name, env__kwargs=kwargs, env__reuse=reuse)


def digests(resolved, lanes, count=12):
    global_generators._in_use.clear()
    return [episode.digest for episode in first_episodes(resolved, count, lanes)]


def leaked_values(resolved, count=12):
    return np.array([episode.arrays["observations"][1:, 1] for episode in first_episodes(resolved, count)])


def test_each_episode_gets_a_new_environment_unless_the_recipe_vouches():
    assert not leaked_values(planted(leaks="object")).any()
    assert leaked_values(planted(leaks="object", reuse=True))[:, 0].tolist() == [0] * 4 + [12] * 4 + [24] * 4


@pytest.mark.parametrize("env_id", CLASSIC_IDS)
def test_a_classic_task_is_reused_and_gives_what_a_new_environment_gives(env_id):
    resolved = resolved_for("random", env__id=env_id, env__max_episode_steps=150, record__infos=True)
    simulator = resolved.collector.simulator(1)
    simulator.reset(0, 1)
    first = simulator.environment(0)
    simulator.reset(0, 2)
    assert simulator.environment(0) is first

    general = GymnasiumCollector(resolved.collector.factory, resolved.recipe.env, resolved.recipe.record)
    anew = replace(resolved, plans={"default": replace(resolved.plans["default"], collector=general)})
    assert digests(resolved, lanes=1, count=30) == digests(anew, lanes=7, count=30)


def test_a_classic_task_takes_the_actions_that_gymnasium_takes():
    simulator = resolved_for("random", env__id="CartPole-v1").collector.simulator(1)
    simulator.reset(0, 1)
    ours, theirs = simulator.environment(0).action_space, gymnasium.make("CartPole-v1").action_space
    assert ours == theirs
    for action in (-1, 0, 1, 2, True, 1.0, np.int8(1), np.int64(2), np.array(1), np.array([1]), "1", None):
        assert ours.contains(action) == theirs.contains(action), action


def test_a_classic_task_with_arguments_is_not_reused():
    resolved = resolved_for("random", env__id="FrozenLake-v1", env__kwargs={"map_name": "8x8"})
    simulator = resolved.collector.simulator(1)
    simulator.reset(0, 1)
    first = simulator.environment(0)
    simulator.reset(0, 2)
    assert simulator.environment(0) is not first


@pytest.mark.parametrize("generator", ["numpy", "random", "torch"])
@pytest.mark.parametrize("rarity", [1, 6])
def test_each_episode_has_its_own_state_of_a_global_generator(generator, rarity):
    resolved = planted(leaks=generator, rarity=rarity, from_step=3)
    assert digests(resolved, lanes=1) == digests(resolved, lanes=5) == digests(resolved, lanes=12)
    drawn = leaked_values(resolved)
    assert 9 <= np.count_nonzero(drawn) == len(np.unique(drawn[drawn != 0]))
    assert global_generators.count_in_use() == 1


def test_nothing_is_swapped_for_an_environment_that_uses_no_global_generator():
    digests(planted(), lanes=3)
    assert global_generators.count_in_use() == 0


def test_an_environment_that_seeds_the_global_generator_gives_what_it_gives_alone():
    for episode in first_episodes(planted("Reseeding-v0", leaks="numpy"), 4):
        env = unruly_envs.Reseeding("numpy")
        alone = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.arrays["actions"])]
        np.testing.assert_array_equal(episode.arrays["observations"], alone)


@pytest.mark.parametrize(("reuse", "layouts"), [(None, 12), (True, 1)])
def test_numbers_that_are_drawn_while_an_environment_is_made(reuse, layouts):
    resolved = planted("RandomLayout-v0", reuse)
    assert digests(resolved, lanes=1) == digests(resolved, lanes=5)
    assert len({episode.arrays["observations"][0, 0] for episode in first_episodes(resolved, 12)}) == layouts
    assert len(np.unique(leaked_values(resolved)[:, 0])) == 12  # The constant seed does not reach the episodes.


def test_steps_are_not_reported_for_an_episode_that_will_begin_again():
    plan = planted(leaks="numpy", from_step=2).plans["default"]
    with closing(plan.rollout(Trace.for_lanes(1))) as rollout:
        rollout.start(plan.start_of(0))
        reported = []
        for _ in range(6):
            rollout.step()
            reported.append(rollout.steps_by_episode()[0])
    assert reported == [1, 2, 0, 1, 2, 3]


def test_a_replay_starts_every_episode_in_a_new_environment_even_with_reuse():
    plan = resolved_for("random", env__id="Planted-v0", env__kwargs={"leaks": "object"}, env__reuse=True, run__lanes=2)
    episodes = list(plan.plans["default"].make_here(range(7)))
    observations = [EpisodeColumns.made(each, plan.header.layout, "gzip").whole("observations") for each in episodes]
    assert len(episodes) == 7 and not np.array(observations)[..., 1].any()


def test_discarded_environments_do_not_pile_up():
    made = []

    def factory():
        env = unruly_envs.Planted()
        env.itself = env
        made.append(weakref.ref(env))
        return env

    envs = LaneEnvs(factory, reuse=False)
    gc.disable()
    try:
        for seed in range(2):
            envs.prepare(0, seed)
    finally:
        gc.enable()
    assert [reference() is None for reference in made] == [True, False]


@pytest.mark.slow
def test_the_summary_names_the_key_where_making_environments_is_costly(tmp_path):
    job = ["collect", *unruly("Costly-v0"), "--episodes", 60, "--workers", 1, "--set", "run.lanes=2"]
    isolated = cli(*job, "-o", tmp_path / "a").stdout
    reused = cli(*job, "-o", tmp_path / "b", "--set", "env.reuse=true").stdout
    assert "% of the workers' time" in isolated and "env.reuse" in isolated and "env.reuse" not in reused
    [digest] = [line for line in isolated.splitlines() if "digest" in line]
    assert digest in reused
    # The key is no part of the identity, so it can be set when the dataset grows.
    cli(*job, "-o", tmp_path / "a", "--episodes", 61, "--set", "env.reuse=true")


@pytest.mark.current
def test_versions_names_the_packages_of_the_environment():
    assert "Box2D" in resolved_for("random", env__id="LunarLander-v3").plans["default"].versions()
    assert resolved_for("random", env__id="CartPole-v1").collector.libraries == ["gymnasium"]


def test_versions_names_an_engine_that_an_adapter_holds():
    import mujoco

    class Task:
        def __init__(self):
            self.model = mujoco.MjModel.from_xml_string("<mujoco/>")

    class Adapter(unruly_envs.Planted):
        def __init__(self):
            super().__init__()
            self.task = Task()

    gymnasium.register("Adapter-v0", Adapter)
    assert resolved_for("random", env__id="Adapter-v0").plans["default"].versions()["mujoco"] == mujoco.__version__


@pytest.mark.slow
def test_a_replay_gives_the_environment_the_same_global_numbers_without_the_policy(tmp_path):
    (tmp_path / "dice.py").write_text(
        "import numpy as np\ndef make(*spaces):\n    return lambda *_: (np.random.randint(3), None)\n"
    )
    cli("collect", "py:dice.py:make", *unruly("Planted-v0", leaks="numpy")[1:], "-o", "d", cwd=tmp_path)
    assert (
        "Replayed 10 episodes: all match"
        in cli("verify", tmp_path / "d", "--replay", "all", "--import", UNRULY, "--trust").stdout
    )


@pytest.mark.parametrize("env_id", ["FrozenLake-v1", "Hopper-v4"])
def test_a_plain_function_gets_fewer_lanes_than_a_batched_policy(env_id):
    def lanes(policy, **keys):
        return resolved_for(policy, env__id=env_id, **keys).plans["default"].lanes

    def function(observation, state, rng):
        return 0 if env_id == "FrozenLake-v1" else np.zeros(3), state

    assert (lanes("random"), lanes(function), lanes(function, run__lanes=100)) == (256, 32, 100)
