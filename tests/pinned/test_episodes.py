"""A recipe always gives the same episodes: to the bit, where no processor can change one."""

import json
import shutil
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec

import rollpack

# With each, the bundled policy plays two short episodes.
POLICY_RUNS = {
    "pong sampled": ("demo:pong", {}),
    "pong deterministic": ("demo:pong", {"deterministic": True}),
    "pong exploring": ("demo:pong", {"epsilon": 0.2, "temperature": 1.5}),
    "hopper sampled": ("demo:hopper", {}),
    "hopper with noise": ("demo:hopper", {"deterministic": True, "noise": 0.2}),
    "hopper exploring": ("demo:hopper", {"epsilon": 0.2, "temperature": 1.5}),
    "hopper milestone": ("demo:hopper", {"checkpoint": "checkpoint_000001020_208896.pth"}),
}


def run(*arguments):
    command = [sys.executable, "-m", "rollpack", *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def sticky_breakout(folder, pipeline):
    settings = {"env.pipeline": pipeline, "env.sticky_actions": 0.25, "record.sim_state": True}
    return rollpack.collect("random", folder, env="atari_breakout", episodes=2, seed=7, workers=1, settings=settings)


def policy_run(folder, name):
    policy, settings = POLICY_RUNS[name]
    # Few steps of Hopper, because its dynamics magnify the last bits in which processors differ.
    steps = 40 if policy == "demo:pong" else 10
    return rollpack.collect(
        policy, folder, episodes=2, workers=1, settings={**settings, "env.max_episode_steps": steps}
    )


@pytest.mark.parametrize("pipeline", ["envpool", "sample-factory", "sb3"])
def test_random_atari_with_sticky_actions_has_its_digest(tmp_path, golden, pipeline):
    data = sticky_breakout(tmp_path, pipeline)
    assert all(episode.terminations[-1] and episode.infos["forced"].any() for episode in data)
    assert data.digest == golden["digests"][f"breakout {pipeline}"]


def test_random_play_in_nested_spaces_has_its_digest(nested, golden):
    assert nested.digest == golden["digests"]["nested"]


@pytest.mark.parametrize("name", POLICY_RUNS)
def test_the_bundled_policies_take_their_actions(tmp_path, golden, name):
    data = policy_run(tmp_path, name)
    for episode, expected in zip(data, golden["policies"][name], strict=True):
        assert episode.seed == expected["seed"]
        np.testing.assert_allclose(episode.actions, expected["actions"], rtol=0, atol=1e-4)
        np.testing.assert_allclose(episode.log_probs, expected["log_probs"], rtol=0, atol=1e-4)


def test_the_frozen_atari_dataset_replays(frozen):
    assert "Replayed 3 episodes: all match." in run("verify", frozen / "pong", "--replay", "all")


def test_the_frozen_atari_recipe_gives_the_same_game(frozen, tmp_path):
    """The network's arithmetic has changed since it was frozen, so only the last bits of `log_probs` may differ."""
    again = rollpack.collect(frozen / "pong" / "recipe.toml", tmp_path)
    for episode, stored in zip(again, rollpack.load(frozen / "pong"), strict=True):
        for column in ("observations", "actions", "rewards", "terminations", "truncations"):
            np.testing.assert_array_equal(getattr(episode, column), getattr(stored, column))
        np.testing.assert_allclose(episode.log_probs, stored.log_probs, rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["hopper", "pong"])
def test_a_frozen_dataset_grows(frozen, tmp_path, name):
    folder = shutil.copytree(frozen / name, tmp_path / name)
    before = rollpack.load(folder)
    grown = rollpack.collect(folder / "recipe.toml", folder, episodes=4)
    assert len(grown) == 4 and grown[:3].digest == before.digest
    assert grown.recipe["env"] == before.recipe["env"]
    assert "sound" in run("verify", folder)


def test_the_atari_environment_that_a_minari_export_names(frozen, tmp_path, golden):
    run("export", frozen / "pong", "--to", "minari", "-o", tmp_path / "pong-v0")
    spec = json.loads((tmp_path / "pong-v0/data/metadata.json").read_text())["env_spec"]
    assert json.loads(spec) == golden["minari_env_spec"]
    env = gymnasium.make(EnvSpec.from_json(spec), disable_env_checker=True)
    episode = rollpack.load(frozen / "pong")[1]
    observations = [env.reset(seed=episode.seed)[0]]
    observations += [env.step(action)[0] for action in episode.actions]
    np.testing.assert_array_equal(observations, episode.observations)
