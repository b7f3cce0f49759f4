"""The pictures that `record.pixels` stores."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from helpers import assert_same, cli

import rollpack


def test_atari_pixels_are_the_screen_and_change_nothing_else(breakout, tmp_path):
    data = rollpack.collect("random", tmp_path, env="atari_breakout", episodes=3, settings={"record.pixels": True})
    episode, env = data[2], breakout.make_env(render_mode="rgb_array")
    assert_same(vars(episode) | {"pixels": None}, vars(breakout[2]))
    env.reset(seed=episode.seed)
    assert_same(
        np.stack([env.render(), *(env.step(action) and env.render() for action in episode.actions)]), episode.pixels
    )
    batch = next(data[2:].sampler(8, columns=["next_pixels", "timestep"]))
    assert_same(batch["next_pixels"], episode.pixels[batch["timestep"] + 1])
    cli("verify", tmp_path)


def test_an_unknown_camera(tmp_path):
    with pytest.raises(rollpack.InputError, match="Did you mean track"):
        rollpack.collect("demo:hopper", tmp_path / "a", episodes=1, settings={"record.pixels.camera": "trak"})


def test_without_opengl_the_error_says_what_to_install(tmp_path):
    (tmp_path / "OpenGL.py").write_text("raise ImportError('no library')")
    flags = ["demo:hopper", "--episodes", 1, "-o", tmp_path / "a", "--set", "record.pixels=true"]
    assert "libosmesa6" in cli("collect", *flags, status=2, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stderr


@pytest.mark.current
def test_any_environment_that_renders(tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    [episode] = rollpack.collect("random", tmp_path, env="CartPole-v1", episodes=1, settings={"record.pixels": True})
    env = gymnasium.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=episode.seed)
    assert_same(episode.pixels[0], env.render())


def test_the_recorded_environment_renders_without_a_display(hopper, opengl):
    script = (
        "import rollpack, sys; env = rollpack.make_env(sys.argv[1], render_mode='rgb_array', max_episode_steps=1); "
        "env.reset(seed=0); print(env.render().std() > 10, env.step(env.action_space.sample())[3]); env.close()"
    )
    headless = {key: value for key, value in os.environ.items() if "DISPLAY" not in key}
    assert subprocess.check_output([sys.executable, "-c", script, hopper.path], env=headless) == b"True True\n"
