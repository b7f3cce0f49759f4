"""A loaded policy against the episodes that a collection makes of the same policy."""

import copy
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gymnasium
import numpy as np
import pytest
import toy_envs  # noqa: F401 - registers them
from helpers import DEMOS, assert_same, first_episodes, public_policy, resolved_for
from hub_server import files_of

import rollpack
from rollpack.common import global_generators
from rollpack.common.trees import map_leaves
from rollpack.dataset.schema import spaces

CARTPOLE, PENDULUM = {"env.id": "CartPole-v1"}, {"env.id": "Pendulum-v1"}
STEPS = 70  # Random numbers are drawn for 64 steps at a time, so this goes past the first block.


def recurrent(observations, state):
    return observations[:, :2] + state, state / 2 + observations[:, 2:]


def planning(observations, state):
    return (observations + state)[..., None], state / 2 + observations


def growing_a_list(observation, history, rng):
    history = history or []
    history.append(observation[0])
    return np.array([sum(history) % 5 - 2.5 + rng.normal()]), history


def chunk_of_noise(observation, count, rng):
    return observation[0] + rng.normal(count or 0, 1, (4, 1)), (count or 0) + 0.01


def from_global_generators(observation, state, rng):
    return np.array([np.random.normal() + random.random()]), state


class Remembering:
    def __init__(self, ballast=0):
        self.total, self.ballast, self.generator = 0.0, np.zeros(ballast, np.uint8), np.random.default_rng()

    def __call__(self, observation, state, rng):
        self.total += float(observation[0])
        return np.array([self.total % 1 + self.generator.random()]), state


CASES = {
    "GRU": ("demo:hopper", {"deterministic": True}),
    "exploring": ("demo:hopper", {"epsilon": 0.1, "noise": 0.3, "checkpoint": "checkpoint_000001020_208896.pth"}),
    "portable": ("demo:hopper", {"portable": True, "env.clip_actions": False, "env.max_episode_steps": 10}),
    "convolutions": ("demo:pong", {"env.max_episode_steps": 20}),
    "nested": ("random", {"env.id": "Nested-v0"}),
    "Network": (rollpack.Network(recurrent, state_size=2), CARTPOLE | {"temperature": 2}),
    "chunks": (rollpack.Network(planning, state_size=3), PENDULUM | {"chunk": 3, "noise": 0.1}),
    "function": (growing_a_list, PENDULUM),
    "exploring function": (chunk_of_noise, PENDULUM | {"chunk": 3, "epsilon": 0.3}),
    "global generators": (from_global_generators, PENDULUM),
    "memory in itself": (Remembering(), PENDULUM),
    "large, with memory in itself": (Remembering(10**5), PENDULUM),
}
SLOW = ("convolutions", "portable", "large, with memory in itself")


@pytest.fixture(autouse=True)
def no_generator_stays_in_use():
    yield
    global_generators.forget_uses()


def assert_repeats(reference, settings, watches=False, count=2):
    """Plays a collection's episodes in turn, a step at a time. Unless it watches, it takes each step twice."""
    settings = {"env.max_episode_steps": STEPS, **settings}
    resolved, policy = resolved_for(reference, **settings), rollpack.load_policy(reference, settings=settings)
    plan = replace(resolved.plans["default"], copy_policy=True)  # A job's trial would set that.
    episodes = list(plan.make_here(range(count)))

    def play(episode):
        env, state = policy.make_env(), None
        observation, _ = env.reset(seed=episode.seed)
        rng = policy.rng_of(rollpack.Episode("default", episode.id, episode.seed, episode.length, None))
        if watches:
            state = policy.begin_episode(env)
        stored = spaces.nest(plan.layout.action_space, "actions", episode.arrays)
        for step in range(episode.length):
            expected, rng_before = map_leaves(lambda array, step=step: array[step], stored), copy.deepcopy(rng)
            action, next_state = policy(observation, state, rng)
            assert_same(action, expected)
            if not watches:
                action, again = policy(observation, state, rng_before)
                assert_same(action, expected)
                next_state = again if step % 2 else next_state
            observation, state = env.step(action)[0], next_state
            yield True

    players = [play(episode) for episode in episodes]
    while players:
        players = [player for player in players if next(player, False)]
    return episodes


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW else name for name in CASES]
)
def test_it_repeats_a_collection(case):
    assert_repeats(*CASES[case])


@pytest.mark.slow
@pytest.mark.current
def test_an_expert():
    assert_repeats("expert", {"env.id": "babyai_go_to_obj"}, watches=True)
    policy = rollpack.load_policy("expert", env="babyai_go_to_obj")
    with pytest.raises(rollpack.InputError, match=r"state = policy.begin_episode\(env\)"):
        policy(policy.make_env().reset()[0], None, np.random.default_rng())


@pytest.mark.metaworld
def test_a_scripted_robot():
    assert_repeats("expert", {"env.id": "metaworld_reach", "noise": 0.1}, watches=True, count=1)


def test_a_large_function_without_memory_is_shared_and_its_state_is_copied():
    class Large:
        def __init__(self):
            self.weights, self.token = np.zeros(2**20), object()

        def __call__(self, observation, history, rng):
            history = [] if history is None else history
            history.append(self.token)
            return np.array([history.count(self.token) / 10]), history

    policy = rollpack.load_policy(Large(), env="Pendulum-v1", settings={"env.max_episode_steps": 3})
    _, state = policy(np.zeros(3))
    assert policy(np.zeros(3), state)[0] == policy(np.zeros(3), state)[0] == np.float32(0.2)


def test_a_lost_life_presses_fire_and_clears_the_memory():
    def counting(observation, count, rng):
        return 2 + (count or 0) // 7 % 2, (count or 0) + 1

    settings = {"env.id": "atari_breakout", "env.sticky_actions": 0.8, "env.max_episode_steps": 150}
    [episode] = assert_repeats(counting, settings, watches=True, count=1)
    assert episode.arrays["infos/forced"].sum() > 1


@pytest.mark.slow
def test_each_row_of_a_batch_watches_its_own_game():
    policy = rollpack.load_policy(lambda observation, state, rng: (0, None), env="atari_breakout")
    envs = [policy.make_env(), policy.make_env()]
    observations = np.stack([env.reset(seed=0)[0] for env in envs])
    states = [policy.begin_episode(env) for env in envs]
    assert any(envs[1].step(0)[4]["lost_life"] for _ in range(200))
    columns, _ = policy.batch(observations, states)
    assert columns["actions"].tolist() == columns["infos"]["forced"].tolist() == [0, 1]


@pytest.mark.slow
@pytest.mark.current
@pytest.mark.filterwarnings("ignore")
def test_stable_baselines3_and_onnx(tmp_path):
    import torch
    from sb3_contrib import MaskablePPO, RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    env = VecNormalize(DummyVecEnv([lambda: gymnasium.make("Pendulum-v1")]))
    small = {"n_steps": 16, "batch_size": 16, "n_epochs": 1}
    model = RecurrentPPO("MlpLstmPolicy", env, policy_kwargs={"lstm_hidden_size": 8}, **small).learn(16)
    model.save(tmp_path / "Pendulum-v1")
    env.save(tmp_path / "vecnormalize.pkl")
    assert_repeats(tmp_path / "Pendulum-v1.zip", {})

    MaskablePPO("MlpPolicy", Masked(), **small).save(tmp_path / "masked" / "MaskedLake-v0")
    episodes = assert_repeats(tmp_path / "masked", {"env.id": "MaskedLake-v0"}, watches=True)
    assert set(episodes[0].arrays["actions"].tolist()) <= {0, 3}

    module = torch.nn.Sequential(torch.nn.Linear(4, 2048), torch.nn.Tanh(), torch.nn.Linear(2048, 2))
    torch.onnx.export(module, (torch.zeros(1, 4),), tmp_path / "agent.onnx", dynamo=False)
    assert_repeats(tmp_path / "agent.onnx", CARTPOLE | {"outputs": "logits"})
    assert_repeats(rollpack.Network(module, "logits"), CARTPOLE)
    assert_repeats(lambda observation, state, rng: (torch.randn(1).numpy(), state), PENDULUM)


class Masked(gymnasium.Wrapper):
    def __init__(self):
        super().__init__(gymnasium.make("FrozenLake-v1").unwrapped)

    def action_masks(self):
        return [True, False, False, True]


gymnasium.register("MaskedLake-v0", lambda: Masked())


@pytest.mark.slow
@pytest.mark.current
@pytest.mark.parametrize("run", ["ppo/Walker2d-v3_1", "tqc/HalfCheetah-v3_1", "ars/Hopper-v3_1"])
def test_public_agents(run):
    assert_repeats(public_policy(f"rl-trained-agents/{run}"), {})


@pytest.mark.slow
@pytest.mark.current
def test_torch_has_one_thread_and_a_network_is_taken_as_it_is_now():
    import torch

    class Counting(torch.nn.Linear):
        def forward(self, observations):
            return super().forward(observations) * 0 + self.bias + torch.get_num_threads()

    module, threads = Counting(3, 1), torch.get_num_threads()
    module.bias.data[:] = 0
    torch.set_num_threads(2)
    try:
        policy = rollpack.load_policy(rollpack.Network(module), env="Pendulum-v1")
        module.bias.data[:] = -1
        assert policy(np.zeros(3))[0] == copy.deepcopy(policy)(np.zeros(3))[0] == 1
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def policy():
    return rollpack.load_policy("demo:hopper")


def test_a_datasets_own_policy_repeats_its_stored_episodes(hopper):
    policy, episode, state = rollpack.load_policy(hopper.path / "recipe.toml"), hopper[5], None
    rng = policy.rng_of(episode)
    for observation, stored in zip(episode.observations, episode.actions, strict=False):
        action, state = policy(observation.astype(np.float64), state, rng)
        assert_same(action, stored)
    with pytest.raises(rollpack.InputError, match="not collected with seed=1"):
        rollpack.load_policy("random", env="CartPole-v1", seed=1).rng_of(episode)


def test_it_is_a_function_of_its_arguments(policy, hopper):
    observations = hopper[0].observations
    _, state = policy(observations[0], None, np.random.default_rng(0))

    def action(seed):
        return tuple(policy(observations[1], state, np.random.default_rng(seed))[0])

    alone = list(map(action, range(40)))
    assert len(set(alone)) == 40
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(action, range(40))) == alone
    rng = np.random.default_rng(0)
    assert len({tuple(policy(observations[1], state, rng)[0]) for _ in range(5)}) == 5
    twin, its_state = pickle.loads(pickle.dumps((policy, state)))
    assert tuple(twin(observations[1], its_state, np.random.default_rng(0))[0]) == alone[0]


def test_the_callers_generators_are_its_own():
    np.random.seed(5)
    expected = np.random.random()
    np.random.seed(5)
    rollpack.load_policy(Remembering(10**5), env="Pendulum-v1")
    policy, rng = rollpack.load_policy(from_global_generators, env="Pendulum-v1"), np.random.default_rng(0)
    assert policy(np.zeros(3), None, rng)[0] != policy(np.zeros(3), None, rng)[0]
    assert (np.random.random(), rng.random()) == (expected, np.random.default_rng(0).random())


def test_a_used_state_that_could_not_be_copied_is_refused():
    policy = rollpack.load_policy(lambda observation, state, rng: (0, np.zeros(2**20)), env="CartPole-v1")
    _, state = policy(np.zeros(4))
    policy(np.zeros(4), state)
    with pytest.raises(rollpack.InputError, match="Pass the latest state"):
        policy(np.zeros(4), state)


def test_a_batch_has_the_columns_of_a_collection():
    settings = {"deterministic": True, "record.distribution": True, "record.values": True, "env.max_episode_steps": 9}
    episodes = first_episodes(resolved_for("demo:hopper", **settings), 3)
    policy, states = rollpack.load_policy("demo:hopper", settings=settings), [None] * 600
    for step in range(9):
        stored = {path: np.stack([each.arrays[path][step] for each in episodes] * 200) for path in episodes[0].arrays}
        columns, states = policy.batch(stored["observations"], states)
        infos = {name: stored[f"infos/{name}"] for name in ("distribution", "values", "raw_actions")}
        assert_same(columns, {"actions": stored["actions"], "log_probs": stored["log_probs"], "infos": infos})


def test_one_batch_repeats_an_episode_of_a_network_without_memory():
    network, settings = rollpack.Network(lambda seen: seen[:, :1]), PENDULUM | {"epsilon": 0.5}
    [episode] = first_episodes(resolved_for(network, **settings), 1)
    policy = rollpack.load_policy(network, settings=settings)
    rng = policy.rng_of(rollpack.Episode("default", 0, episode.seed, episode.length, None))
    columns, states = policy.batch(episode.arrays["observations"][:-1], rng=rng)
    assert_same(columns["actions"], episode.arrays["actions"])
    assert states == [None] * 200


@pytest.mark.slow
def test_collecting_with_it_gives_the_same_episodes(policy, hopper, tmp_path):
    options = {"episodes": 2, "workers": 1, "settings": {"env.max_episode_steps": 120}}
    data = rollpack.collect(policy, tmp_path, **options)
    for ours, original in zip(data, hopper[:2], strict=True):
        assert_same(ours.actions, original.actions)
    with pytest.raises(rollpack.InputError, match="checkpoint_sha256"):
        rollpack.collect(rollpack.load_policy("demo:hopper", deterministic=True), tmp_path, **options)
    assert rollpack.collect(rollpack.load_policy("demo:hopper"), tmp_path, **options).digest == data.digest


@pytest.mark.slow
def test_from_the_hub(hub, hopper):
    hub.add("lab/hopper", files_of(DEMOS / "hopper"))
    script = (
        f"import rollpack; policy, episode = rollpack.load_policy('hf:lab/hopper'), rollpack.load('{hopper.path}')[0]\n"
        "assert (policy(episode.observations[0], None, policy.rng_of(episode))[0] == episode.actions[0]).all()"
    )
    subprocess.run([sys.executable, "-c", script], env=hub.environment, check=True)


def test_a_source_and_a_task_are_chosen_by_name(tmp_path):
    recipe = tmp_path / "suite.toml"
    recipe.write_text(
        'sources.good.policy = "random"\nsources.lost.policy = "missing.onnx"\n'
        'tasks.pole.env.id = "CartPole-v1"\ntasks.swing.env.id = "Pendulum-v1"'
    )
    assert rollpack.load_policy(recipe, task="swing", source="good")(np.zeros(3))[0].shape == (1,)
    with pytest.raises(rollpack.InputError, match="Pass task= with one of: pole, swing"):
        rollpack.load_policy(recipe)
    with pytest.raises(rollpack.InputError, match="Pass source= with one of: default-000000208896, "):
        rollpack.load_policy("demo:hopper", checkpoint="milestones")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"run.device": "cuda"}, "runs on the CPU"),
        ({"teacher": "random", "teacher_share": 0.5}, "two policies take turns"),
        ({"target_return": 100}, "Only collecting finds"),
    ],
)
def test_settings_that_are_refused(settings, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.load_policy(rollpack.Network(lambda seen: seen[:, :1]), env="Pendulum-v1", settings=settings)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda policy: policy(np.zeros((2, 11))), r"shape \(2, 11\).*policy.batch takes many"),
        (lambda policy: policy((np.zeros(11), {})), "no array for observations"),
        (lambda policy: policy(np.full(11, np.nan)), "not finite either"),
        (lambda policy: policy(np.zeros(11), np.zeros(64)), "one that this policy has given"),
        (lambda policy: policy(np.zeros(11), None, 0), "rng must be a generator"),
        (lambda policy: policy.batch(np.zeros((3, 11))), r"states=\[None\] \* 3"),
        (lambda policy: policy.batch(np.zeros((3, 11)), [None]), "a list of 3"),
        (lambda policy: policy.batch(np.zeros((0, 11))), "needs rows"),
        (lambda _: rollpack.load_policy("random", env="FrozenLake-v1")(0.5), "int64 cannot hold"),
    ],
)
def test_calls_that_are_refused(policy, call, message):
    with pytest.raises(rollpack.InputError, match=message):
        call(policy)
