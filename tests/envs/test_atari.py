"""Each pipeline against the library that it reproduces."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import cv2
import gymnasium
import numpy as np
import pytest

from rollpack.envs import names
from rollpack.envs.atari import Game, Rules
from rollpack.envs.atari_gym import AtariEnv

GAMES = ["breakout", "pong", "ms_pacman", "seaquest", "enduro"]  # Ms. Pac-Man has no FIRE
LEAKY = ["berzerk", "tennis", "surround", "yars_revenge", "qbert"]


def rules(rom, pipeline="envpool", **changes):
    return replace(Rules(rom, pipeline, 30, 0.0, True, 4, 4), **changes)


def idle_frames(seed):
    return int(np.random.default_rng(seed).integers(1, 31))


def camel(rom):
    return rom.title().replace("_", "")


def compare(ours, seed, first, real_step, steps=150):
    """Up to and including the step that loses the first life."""
    observation, facts = ours.reset(seed=seed)
    np.testing.assert_array_equal(observation, first)
    compared = 0
    for action in np.random.default_rng(seed).integers(ours.action_space.n, size=steps):
        observation, reward, over, _, now = ours.step(action)
        expected, expected_reward = real_step(action)
        assert np.sign(reward) == np.sign(expected_reward)
        if over:
            break
        np.testing.assert_array_equal(observation, expected)
        compared += 1
        if now["lives"] < facts["lives"]:
            break
    assert compared >= 15


def envpool_env(rom, **options):
    import envpool

    pool = envpool.make(f"{camel(rom)}-v5", "gymnasium", num_envs=1, episodic_life=True, **options)
    return pool.reset()[0][0], lambda action: [each[0] for each in pool.step(np.array([action], np.int32))[:2]]


@pytest.mark.parametrize("rom", GAMES)
def test_envpool(rom):
    compare(AtariEnv(rules(rom, noop_max=1)), 0, *envpool_env(rom, noop_max=1))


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
    env_id, options = f"{camel(rom)}NoFrameskip-v4", {"game": rom, "frameskip": 1, "repeat_action_probability": 0.0}
    if env_id not in gymnasium.registry:  # ale-py registers its games with Gymnasium 1.x only
        gymnasium.register(env_id, "ale_py.env:AtariEnv", kwargs=options)
    return env_id


def set_noops(env, count):
    while type(env).__name__ != "NoopResetEnv":
        env = env.env
    env.override_num_noops = count


@pytest.mark.sample_factory
@pytest.mark.parametrize("rom", GAMES)
def test_sample_factory_wrappers(rom):
    from sf_examples.atari.atari_utils import make_atari_env

    register_no_frameskip(rom)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        real = make_atari_env(names.atari_name(rom), SimpleNamespace(env_frameskip=4, env_framestack=4), None)
        set_noops(real, idle_frames(3))
        compare(AtariEnv(rules(rom, "sample-factory")), 3, real.reset()[0], lambda action: real.step(action)[:2])


@pytest.mark.current
@pytest.mark.parametrize("rom", GAMES)
def test_stable_baselines3_wrappers(rom):
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack, VecTransposeImage

    wrapped = AtariWrapper(gymnasium.make(register_no_frameskip(rom)))
    set_noops(wrapped, idle_frames(3))
    real = VecTransposeImage(VecFrameStack(DummyVecEnv([lambda: wrapped]), 4))

    def step(action):
        observations, rewards, _, infos = real.step(np.array([action]))
        return infos[0].get("terminal_observation", observations[0]), rewards[0]

    compare(AtariEnv(rules(rom, "sb3")), 3, real.reset()[0], step)


def trajectory(game, seed, steps):
    frames = [game.reset(seed).tobytes()]
    for action in np.random.default_rng(seed).integers(len(game.emulator.getMinimalActionSet()), size=steps):
        frame, reward, over = game.step(action)
        frames.append((frame.tobytes(), reward, game.emulator.getRAM().tobytes()))
        if over:
            break
    return frames


@pytest.mark.parametrize(
    "rom", [rom if rom in LEAKY else pytest.param(rom, marks=pytest.mark.slow) for rom in names.ATARI_TASKS.values()]
)
def test_no_game_leaks_into_the_next(rom):
    # Without idle frames, the first screen is the one most likely to be stale.
    game = Game(rules(rom, noop_max=0, auto_fire=False, sticky_actions=0.25))
    first = trajectory(game, 1, 60)
    trajectory(game, 2, 250)
    assert trajectory(game, 1, 60) == first


def test_the_final_frame_is_the_screen_at_game_over():
    game = Game(rules("breakout"))
    last = trajectory(game, 0, 2000)[-1][0]
    assert game.emulator.game_over()
    assert last == cv2.resize(game.emulator.getScreenGrayscale(), (84, 84), interpolation=cv2.INTER_AREA).tobytes()


def test_actions_stick_on_a_quarter_of_frames():
    game = Game(rules("pong", sticky_actions=0.25, frame_skip=1))
    game.reset(0)
    stuck = 0
    for _ in range(2000):
        action = (game.held + 1) % 6
        game.step(action)
        stuck += game.held != action
    assert 440 < stuck < 560


@pytest.mark.parametrize(
    ("name", "rom"),
    [
        ("ATARI_Asteroid", "asteroids"),
        ("atari_kongfumaster", "kung_fu_master"),
        ("atari_kungfumaster", "kung_fu_master"),
        ("UpNDownNoFrameskip-v4", "up_n_down"),
        ("ale/montezumarevenge-v5", "montezuma_revenge"),
        ("Surround-v5", "surround"),
        ("ALE/Tetris-v5", "tetris"),
        ("Hopper-v4", None),
        ("CartPole-v0", None),
    ],
)
def test_names(name, rom):
    assert names.atari_rom(name) == rom
