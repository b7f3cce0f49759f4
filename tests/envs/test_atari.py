"""Each pipeline against the library that it reproduces."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import cv2
import gymnasium
import numpy as np
import pytest

from rollpack.collectors import atari_games
from rollpack.envs.atari import AtariSimulator, GameRules
from rollpack.envs.atari_gym import AtariEnv

GAMES = ["breakout", "pong", "ms_pacman", "seaquest", "enduro"]  # Ms. Pac-Man has no FIRE
LEAKY = ["berzerk", "tennis", "surround", "yars_revenge", "qbert"]


def rules(rom, pipeline="envpool", **changes):
    return replace(GameRules(rom, pipeline, 30, 0.0, True, 4, 4), **changes)


def idle_frames(seed):
    return int(np.random.default_rng(seed).integers(1, 31))


def compare(ours, seed, first, real_step, steps=150):
    """Compares frames and rewards, up to and including the step that loses the first life. Returns the rewards."""
    observation, facts = ours.reset(seed=seed)
    np.testing.assert_array_equal(observation, first)
    rewards = []
    for action in np.random.default_rng(seed).integers(ours.action_space.n, size=steps):
        observation, reward, over, _, now = ours.step(action)
        expected, expected_reward = real_step(action)
        assert reward == expected_reward
        if over:
            break
        np.testing.assert_array_equal(observation, expected)
        rewards.append(reward)
        if now["lives"] < facts["lives"]:
            break
    assert len(rewards) >= 15
    return rewards


def assert_same_game(rom, *arguments):
    rewards = compare(*arguments)
    if rom == "ms_pacman":  # A pellet is worth 10, so this game shows a reward that has been clipped to its sign.
        assert max(rewards) >= 10


def envpool_env(rom, **options):
    import envpool

    pool = envpool.make(
        f"{atari_games.camel_case(rom)}-v5", "gymnasium", num_envs=1, episodic_life=True, reward_clip=False, **options
    )
    return pool.reset()[0][0], lambda action: [each[0] for each in pool.step(np.array([action], np.int32))[:2]]


@pytest.mark.parametrize("rom", GAMES)
def test_envpool(rom):
    assert_same_game(rom, AtariEnv(rules(rom, noop_max=1)), 0, *envpool_env(rom, noop_max=1))


def test_envpool_starts_are_ours():
    """Its random number generator is another, so its start must be one of our 30."""
    seeds = {idle_frames(seed): seed for seed in range(300)}
    assert sorted(seeds) == list(range(1, 31))
    ours = AtariEnv(rules("enduro"))
    for pool_seed in range(2):
        first, step = envpool_env("enduro", seed=pool_seed)
        expected = [first, *(step(1)[0] for _ in range(30))]
        assert any(
            np.array_equal(ours.reset(seed=seed)[0], first)
            and all(np.array_equal(ours.step(1)[0], e) for e in expected[1:])
            for seed in seeds.values()
        )


def register_no_frameskip(rom):
    env_id, options = (
        f"{atari_games.camel_case(rom)}NoFrameskip-v4",
        {"game": rom, "frameskip": 1, "repeat_action_probability": 0.0},
    )
    if env_id not in gymnasium.registry:  # ale-py registers its games with Gymnasium 1.x only
        gymnasium.register(env_id, "ale_py.env:AtariEnv", kwargs=options)
    return env_id


def wrapper_called(env, name):
    while type(env).__name__ != name:
        env = env.env
    return env


def set_noops(env, count):
    wrapper_called(env, "NoopResetEnv").override_num_noops = count


@pytest.mark.sample_factory
@pytest.mark.parametrize("rom", GAMES)
def test_sample_factory_wrappers(rom):
    from sf_examples.atari.atari_utils import make_atari_env

    register_no_frameskip(rom)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        real = make_atari_env(atari_games.task_name(rom), SimpleNamespace(env_frameskip=4, env_framestack=4), None)
        set_noops(real, idle_frames(3))
        wrapper_called(real, "ClipRewardEnv").reward = float  # The library has no setting that turns clipping off.
        assert_same_game(
            rom, AtariEnv(rules(rom, "sample-factory")), 3, real.reset()[0], lambda action: real.step(action)[:2]
        )


@pytest.mark.current
@pytest.mark.parametrize("rom", GAMES)
def test_stable_baselines3_wrappers(rom):
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

    wrapped = AtariWrapper(gymnasium.make(register_no_frameskip(rom)), clip_reward=False)
    set_noops(wrapped, idle_frames(3))
    real = VecTransposeImage(VecFrameStack(DummyVecEnv([lambda: wrapped]), 4))

    def step(action):
        observations, rewards, _, infos = real.step(np.array([action]))
        return infos[0].get("terminal_observation", observations[0]), rewards[0]

    assert_same_game(rom, AtariEnv(rules(rom, "sb3")), 3, real.reset()[0], step)


def trajectory(env, seed, steps):
    frames = [env.reset(seed=seed)[0].tobytes()]
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=steps):
        stack, reward, over, *_ = env.step(action)
        frames.append((stack[-1].tobytes(), reward, env.ale.getRAM().tobytes()))
        if over:
            break
    return frames


@pytest.mark.parametrize(
    "rom",
    [rom if rom in LEAKY else pytest.param(rom, marks=pytest.mark.slow) for rom in atari_games.ROM_BY_TASK.values()],
)
def test_no_game_leaks_into_the_next(rom):
    # Without idle frames, the first screen is the one most likely to be stale.
    env = AtariEnv(rules(rom, noop_max=0, auto_fire=False, sticky_actions=0.25))
    first = trajectory(env, 1, 60)
    trajectory(env, 2, 250)
    assert trajectory(env, 1, 60) == first


def test_the_final_frame_is_the_screen_at_game_over():
    env = AtariEnv(rules("breakout"))
    last = trajectory(env, 0, 2000)[-1][0]
    assert env.ale.game_over()
    assert last == cv2.resize(env.ale.getScreenGrayscale(), (84, 84), interpolation=cv2.INTER_AREA).tobytes()


def test_actions_stick_on_a_quarter_of_frames():
    simulator = AtariSimulator(rules("pong", sticky_actions=0.25, frame_skip=1), 1)
    simulator.reset(0, 0)
    game, stuck = simulator._games[0], 0
    for _ in range(2000):
        action = (game.held_action + 1) % 6
        game.step(action)
        stuck += game.held_action != action
    assert 440 < stuck < 560
