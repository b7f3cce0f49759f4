"""DeepMind Control, against the library without Shimmy or rollpack."""

import subprocess
import sys

import pytest
from helpers import cli

import rollpack

pytestmark = [pytest.mark.current, pytest.mark.slow]

# DeepMind Control chooses how to render when it is imported, so this needs a process of its own.
SCRIPT = """
import numpy as np, pytest, rollpack, shimmy
settings = {"env.frame_skip": 2, "env.max_episode_steps": 3, "record.sim_state": True}
settings["record.pixels"] = {"camera": "hand", "size": [24, 32]}
data = rollpack.collect("random", "data", env="dm_control/reacher-easy-v0", episodes=2, workers=1, settings=settings)

from dm_control import suite
evaluation = data.make_env(pixels=True)
for episode in data:
    env = suite.load("reacher", "easy", task_kwargs={"random": episode.seed})
    env.reset()
    picture, _ = evaluation.reset(seed=episode.seed)
    for step, action in enumerate(episode.actions):
        assert np.array_equal(episode.pixels[step], env.physics.render(24, 32, "hand"))
        assert np.array_equal(episode.pixels[step], picture) and picture.std() > 0
        assert np.array_equal(episode.sim_state[step], env.physics.get_state())
        assert episode.rewards[step] == env.step(action).reward + env.step(action).reward
        picture, *_ = evaluation.step(action)

seeing = {"render_mode": "rgb_array", "render_kwargs": {"camera_id": "hand", "height": 24, "width": 32}}
shaped = {"env.kwargs": seeing, "env.wrappers": ["AddRenderObservation"], "env.frame_stack": 2}
shaped |= {"env.frame_skip": 2, "env.max_episode_steps": 3}
from_pixels = rollpack.collect("random", "seeing", env="dm_control/reacher-easy-v0", episodes=1, settings=shaped)
assert np.array_equal(from_pixels[0].observations[:, -1], data[0].pixels)

settings["record.pixels"] = {"camera": ["hand", 0], "size": [24, 32]}
both = rollpack.collect("random", "both", env="dm_control/reacher-easy-v0", episodes=1, workers=1, settings=settings)
assert np.array_equal(both[0].pixels["hand"], data[0].pixels)
views, _ = both.make_env(pixels=True).reset(seed=both[0].seed)
assert np.array_equal(views["0"], both[0].pixels["0"][0]) and not np.array_equal(views["0"], views["hand"])
rollpack.export(both, "both.thin", "thin")
assert rollpack.import_dataset("both.thin", "expanded", workers=1).digest == both.digest

settings["record.pixels"] = {"camera": 2}
with pytest.raises(rollpack.InputError, match=r"no camera 2. It has: fixed .0., hand .1."):
    rollpack.collect("random", "other", env="dm_control/reacher-easy-v0", settings=settings)
"""


def test_pictures_states_and_rewards(tmp_path, opengl):
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


SUITE = """
policy = "random"
episodes = 1
env.max_episode_steps = 3
run.workers = 1

[tasks.without_pictures]
env.id = "CartPole-v1"

[tasks.with_pictures]
env.id = "dm_control/reacher-easy-v0"
record.pixels = { camera = "hand", size = [24, 32] }
"""


def test_pictures_after_a_task_that_needed_none(tmp_path, opengl, monkeypatch):
    for variable in ("MUJOCO_GL", "PYOPENGL_PLATFORM"):
        monkeypatch.delenv(variable, raising=False)
    (tmp_path / "suite.toml").write_text(SUITE)
    cli("collect", tmp_path / "suite.toml", "-o", tmp_path / "out")
    assert rollpack.load(tmp_path / "out/with_pictures")[0].pixels.std() > 0
