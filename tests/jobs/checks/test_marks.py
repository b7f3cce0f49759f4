"""Every collection ends in the one digest of its recipe, or in a dataset that is marked as not reproducible."""

import os
import shutil
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
from helpers import UNRULY, cli, collect_unruly, info, is_reproducible, shards
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from unruly_envs import PlantedPolicy

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.report.reproducibility import verdict_on

POLICIES = """
import threading

def remembers(observation_space, action_space):
    memory = [0.0]
    def policy(observation, state, rng):
        memory[0] += 1
        return int(observation[2] > 0), None, -memory[0]
    return policy

def remembers_and_cannot_be_pickled(*spaces):
    inner, lock = remembers(*spaces), threading.Lock()
    def policy(*arguments):
        with lock:
            return inner(*arguments)
    return policy

DONE = object()

def is_done(state):
    return state is DONE

def shares_names(observation_space, action_space):
    action = 0
    def switch():
        nonlocal action
        action = 2
    def policy(observation, state, rng):
        nonlocal action
        action = 0
        if is_done(state):
            switch()
            return action, DONE
        return action, DONE if state == 60 else (state or 0) + 1
    return policy

def samples(observation_space, action_space):
    return lambda observation, state, rng: (action_space.sample(), None)

def loads_late(observation_space, action_space):
    weights = []
    def policy(observation, state, rng):
        if not weights:
            weights.append(bytes(10**6))
            with open(__file__ + ".loads", "a") as log:
                log.write("x")
        return 0, None
    return policy
"""


def cause_of(data):
    return open_dataset(data.path).not_reproducible


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    return collect_unruly(tmp_path_factory.mktemp("marked") / "data", leaks="clock", episodes=3)


def test_the_mark_is_shown_everywhere(marked, hopper, tmp_path):
    cause = "Planted-v0 depends on more than its seed and its actions"
    assert len(marked) == 3 and info(marked.path)["reproducible"] is False and info(hopper.path)["reproducible"] is True
    assert f"reproducible  no. {cause}" in cli("info", marked.path).stdout
    assert f"It is not reproducible. {cause}" in cli("verify", marked.path).stdout
    cli("report", marked.path, "-o", tmp_path / "page.html", "--no-clips")
    assert f"not reproducible. {cause}" in (tmp_path / "page.html").read_text()
    card = (marked.path / "README.md").read_text()
    assert cause in card and "same digest" not in card and "same digest" in (hopper.path / "README.md").read_text()


def test_the_mark_goes_with_the_shards(marked, tmp_path):
    shutil.copytree(marked.path / "shards", tmp_path / "shards")
    assert cause_of(rollpack.load(tmp_path)) == cause_of(marked)
    assert not verify(tmp_path).problems and "not reproducible" in (tmp_path / "README.md").read_text()


def test_a_lost_mark_is_missed_and_restored(marked, tmp_path):
    folder = shutil.copytree(marked.path, tmp_path / "data")
    mark = shards(folder)[-1]
    mark.unlink()
    assert verify(folder).problems == [f"shards/{mark.name} is missing"]
    grown = collect_unruly(folder, leaks="clock", episodes=5)
    assert len(grown) == 5 and cause_of(grown) == cause_of(marked) and shards(folder)[-1].name.startswith("not-repro")


@pytest.mark.slow
def test_the_mark_is_there_before_the_first_shard(tmp_path):
    def fails_late(observation, count, rng):
        return (0, (count or 0) + 1) if count != 60 else 1 / 0

    with pytest.raises(rollpack.CollectionError, match="step 60"):
        collect_unruly(tmp_path, policy=fails_late, leaks="clock", length=70)
    assert [path.name.rpartition("-")[0] for path in shards(tmp_path)] == ["not-reproducible"]
    # Without an episode, the mark does not hold for the next recipe.
    assert is_reproducible(collect_unruly(tmp_path)) and not verify(tmp_path).problems


@pytest.mark.parametrize(
    "kwargs",
    [
        {"leaks": "clock", "length": 5001, "episodes": 1},
        {"leaks": "class"},
        {"leaks": "process"},  # The trial runs in one process, so the check after collecting finds this.
        {"leaks": "clock", "from_step": 55, "length": 60},  # The trial ends sooner than this.
    ],
    ids=str,
)
@pytest.mark.slow
def test_what_cannot_be_made_to_repeat_is_collected_and_marked(tmp_path, kwargs):
    data = collect_unruly(tmp_path, **kwargs)
    assert data.complete and f"first differs at step {kwargs.get('from_step', 0)}, in observations" in cause_of(data)


@pytest.mark.slow
def test_a_long_episode_is_checked_to_its_end_however_little_time_there_is(tmp_path, monkeypatch):
    monkeypatch.setattr("rollpack.jobs.checks.sequence._CLOSING_SECONDS", (0, 0))
    assert not is_reproducible(collect_unruly(tmp_path / "a", leaks="process", from_step=5999, length=6000, episodes=1))
    assert is_reproducible(collect_unruly(tmp_path / "b", length=6000, episodes=1))


def test_info_and_the_card_say_how_many_episodes_were_checked(tmp_path, monkeypatch):
    monkeypatch.setattr("rollpack.jobs.checks.sequence._CLOSING_SECONDS", (0, 0))
    checked = info(collect_unruly(tmp_path, episodes=30).path)["checked_episodes"]
    assert checked == 2 and "yes, as far as checked: 2 of 30 episodes made again" in cli("info", tmp_path).stdout
    assert "found to be the same: 2 of 30." in (tmp_path / "README.md").read_text()
    (tmp_path / "manifest.json").unlink()
    assert info(tmp_path)["reproducible"] is None


def test_a_dataset_from_two_kinds_of_machine_is_not_called_reproducible(hopper):
    stored = open_dataset(hopper.path)
    [here] = stored.versions
    assert verdict_on(replace(stored, versions=[here, here | {"cpu": "Z80"}])).reproducible is None
    assert verdict_on(replace(stored, versions=[here, here | {"rollpack": "0.1.0"}])).reproducible


def test_a_policy_that_changes_the_environment_is_marked(tmp_path):
    class Pushing:
        def begin_episode(self, env):
            return env.unwrapped

        def __call__(self, observation, env, rng):
            env.position += rng.random()
            return 1, env

    assert "Do that in one of env.wrappers" in cause_of(collect_unruly(tmp_path, policy=Pushing(), episodes=3))


@pytest.mark.slow
def test_a_leak_under_reuse_is_marked_and_a_replay_finds_it(tmp_path):
    data = collect_unruly(tmp_path, leaks="object", settings={"env.reuse": True, "run.lanes": 4})
    assert "With env.reuse" in cause_of(data)
    replayed = cli("verify", tmp_path, "--replay", "all", "--import", UNRULY, "--trust", status=1).stdout
    assert "Replayed 12 episodes: 8 differ" in replayed


@pytest.mark.slow
def test_a_policy_that_cannot_be_made_to_repeat_is_named_and_a_copy_keeps_the_mark(tmp_path):
    data = collect_unruly(tmp_path / "data", policy=PlantedPolicy("class"))
    assert cause_of(data).startswith("The policy's choices") and "in log_probs" in cause_of(data)
    cli("replay", data.path, "-o", tmp_path / "copy", "--import", UNRULY)
    assert open_dataset(tmp_path / "copy").not_reproducible == cause_of(data)


@pytest.fixture(scope="module")
def policies(tmp_path_factory):
    path = tmp_path_factory.mktemp("policies") / "stateful_policies.py"
    path.write_text(POLICIES)
    return path


@pytest.mark.parametrize("factory", ["remembers", "remembers_and_cannot_be_pickled"])
def test_a_policy_that_keeps_state_begins_each_episode_without_it(policies, tmp_path, factory, caplog):
    data = rollpack.collect(f"py:{policies}:{factory}", tmp_path, env="CartPole-v1", episodes=40, workers=1)
    assert is_reproducible(data) and "each episode gets a copy" in caplog.text
    assert all(episode.log_probs.tolist() == list(range(-1, -len(episode) - 1, -1)) for episode in data)


@pytest.mark.slow
def test_a_policy_that_samples_its_space_has_one_digest_and_varied_episodes(policies, tmp_path):
    first, second = (
        rollpack.collect(f"py:{policies}:samples", tmp_path / str(workers), env="CartPole-v1", workers=workers)
        for workers in (1, 2)
    )
    assert first.digest == second.digest and is_reproducible(first)
    assert len({episode.actions[:9].tobytes() for episode in first}) > 7


@pytest.mark.slow
def test_a_policy_that_loads_its_weights_late_does_not_do_so_for_each_episode(policies, tmp_path):
    rollpack.collect(f"py:{policies}:loads_late", tmp_path, env="CartPole-v1", episodes=50, workers=1)
    # The trial makes the policy twice, and the worker and the closing check once each.
    assert policies.with_suffix(".py.loads").read_text() == "xxxx"


def test_a_copy_of_a_policy_shares_its_modules_names_and_keeps_its_closures_together(policies, tmp_path):
    [episode] = collect_unruly(tmp_path, policy=f"py:{policies}:shares_names", episodes=1, length=70)
    assert episode.actions.tolist() == [0] * 61 + [2] * 9


@pytest.mark.slow
def test_an_environment_that_can_exist_only_once_is_checked_on_one_lane(tmp_path):
    for episodes in (3, 5):
        assert is_reproducible(collect_unruly(tmp_path, "Lonely-v0", episodes=episodes, settings={"run.lanes": 1}))


@pytest.mark.slow
def test_the_order_of_a_set_is_the_same_in_every_process(tmp_path):
    data = collect_unruly(tmp_path / "data", leaks="hash")
    assert is_reproducible(data)
    replay = ["verify", data.path, "--replay", 5, "--import", UNRULY, "--trust"]
    assert "Replayed 5 episodes" in cli(*replay, env=os.environ | {"PYTHONHASHSEED": "5"}).stdout


@pytest.mark.slow
def test_an_interrupted_closing_check_is_made_up_for(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("rollpack.jobs.checks.sequence.CheckSequence.after_collecting", interrupt)
        collect_unruly(tmp_path, leaks="process")
    assert not is_reproducible(collect_unruly(tmp_path, leaks="process"))


def test_a_policy_that_keeps_state_is_copied_in_an_environment_that_does_not_repeat_too(tmp_path):
    data = collect_unruly(tmp_path, policy=PlantedPolicy("object", beyond=-1), leaks="clock", episodes=3)
    assert not is_reproducible(data) and data[2].log_probs.tolist() == list(range(-1, -13, -1))


def test_the_callers_policy_and_generators_are_left_alone(tmp_path):
    policy = PlantedPolicy("object numpy")
    np.random.seed(5)
    assert is_reproducible(collect_unruly(tmp_path, policy=policy, leaks="numpy"))
    assert policy.calls == 0 and np.random.random() == np.random.RandomState(5).random()


def some_of(*leaks):
    return st.lists(st.sampled_from(leaks), max_size=2, unique=True).map(" ".join)


@pytest.mark.slow
@settings(max_examples=16, phases=[Phase.generate])
@given(
    env_leaks=some_of("object", "numpy", "random", "class", "clock"),
    rarity=st.sampled_from([1, 4, 12]),
    from_step=st.sampled_from([0, 7, 55]),
    policy_leaks=some_of("object", "own_generator", "numpy", "random", "class", "clock"),
    beyond=st.sampled_from([0.0, 4.0]),
    ballast=st.sampled_from([0, 10**5]),
    seed=st.integers(0, 1000),
)
def test_planted_leaks(tmp_path_factory, env_leaks, rarity, from_step, policy_leaks, beyond, ballast, seed):
    policy = PlantedPolicy(policy_leaks, beyond, ballast)
    kwargs = {"leaks": env_leaks, "rarity": rarity, "from_step": from_step, "length": from_step + 5, "episodes": 24}
    first, second = (
        collect_unruly(
            tmp_path_factory.mktemp("planted"),
            policy=policy,
            workers=workers,
            settings={"seed": seed, **more},
            **kwargs,
        )
        for workers, more in ((1, {}), (2, {"run.lanes": 3}))
    )
    if first.digest != second.digest:
        assert not is_reproducible(first) and not is_reproducible(second)
    leaks = f"{env_leaks} {policy_leaks}"
    # State in a large policy is isolated only if the trial has seen it.
    if "class" not in leaks and "clock" not in leaks and not (ballast and beyond):
        assert first.digest == second.digest and is_reproducible(first) and is_reproducible(second)


STOCK_IDS = [
    env_id
    for env_id, spec in gymnasium.registry.items()
    if any(f"gymnasium.envs.{family}." in str(spec.entry_point) for family in ("box2d", "classic_control", "toy_text"))
]


def assert_replays_in_a_new_environment(env_id, episode):
    env = gymnasium.make(env_id)
    observations = [env.reset(seed=episode.seed)[0]]
    observations += [env.step(action if action.ndim else int(action))[0] for action in episode.actions]
    stored = np.stack(episode.observations, 1) if isinstance(episode.observations, tuple) else episode.observations
    np.testing.assert_array_equal(stored, observations)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env_id", STOCK_IDS)
def test_gymnasiums_own_environments(tmp_path, env_id):
    episodes, limit = {"CarRacing": (4, 15), "BipedalWalker": (40, 150)}.get(env_id.partition("-")[0], (24, 60))
    first, second = (
        rollpack.collect(
            "random",
            tmp_path / str(workers),
            env=env_id,
            episodes=episodes,
            workers=workers,
            settings={"env.max_episode_steps": limit, "run.lanes": 1 + workers},
        )
        for workers in (1, 2)
    )
    assert first.digest == second.digest and is_reproducible(first) and is_reproducible(second)
    for episode in first:
        assert_replays_in_a_new_environment(env_id, episode)


def test_the_stock_environments_are_found():
    assert len(STOCK_IDS) >= 15 and "BipedalWalker-v3" in STOCK_IDS


@pytest.mark.slow
@pytest.mark.parametrize("env_id", ["CartPole-v1", "Blackjack-v1", "LunarLander-v3"])
def test_closing_one_environment_does_not_spoil_the_pictures_of_another(tmp_path, env_id):
    options = {"record.pixels.size": 48, "env.max_episode_steps": 15}
    first, second = (
        rollpack.collect(
            "random", tmp_path / str(lanes), env=env_id, workers=1, settings={**options, "run.lanes": lanes}
        )
        for lanes in (1, 3)
    )
    assert first.digest == second.digest and is_reproducible(first)
