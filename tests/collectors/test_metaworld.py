"""Meta-World's tasks and scripted policies. They run in a virtual environment of their own."""

import json

import gymnasium
import numpy as np
import pytest
from helpers import ROOT, assert_replays, first_episodes, resolved_for

import rollpack
from rollpack.collectors.metaworld import TASKS
from rollpack.formats.export import export
from rollpack.recipes.request import read_request

pytestmark = [pytest.mark.metaworld, pytest.mark.filterwarnings("ignore")]


def test_the_shipped_recipe_has_the_tasks_of_mt50():
    from metaworld.env_dict import MT50_V3

    recipes = read_request(ROOT / "configs/metaworld-mt50.toml", {}).recipes
    assert sorted(TASKS[name] for name in recipes) == sorted(MT50_V3)


@pytest.mark.parametrize("name", TASKS)
def test_every_task_is_solved_and_replays_with_a_goal_for_each_seed(name):
    resolved = resolved_for("expert", env__id=name, env__stop_on="success")
    first, second = first_episodes(resolved, 2, lanes=2)
    assert first.success == 1 or second.success == 1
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
