"""A folder grows only if its episodes still come out the same, whatever has changed that no hash covers."""

import importlib
import os
import shutil
import sys
from pathlib import Path

import mujoco
import numpy as np
import pytest
from helpers import cli, collect_unruly, info, is_reproducible, snapshot

import rollpack
from rollpack.common import versions
from rollpack.dataset.schema.layout import Column
from rollpack.jobs.checks.growth import unexplained_by_rounding
from rollpack.replay.differences import Departure, EpisodeColumns, compare

ENVIRONMENT = """
import os, gymnasium, numpy as np

class Chaos(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 1, (1,), np.float64)
    action_space = gymnasium.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(0.1, 0.9), 0
        return np.array([self.x]), {}

    def step(self, action):
        self.steps += 1
        self.x = (3.8 + 0.1 * float(action[0])) * self.x * (1 - self.x)
        reward = self.x + (5 if self.steps == 45 else 0)
        return np.array([self.x]), reward, self.steps == 48, False, {}

gymnasium.register("Chaos-v0", Chaos)
"""
FACTORY = """
import numpy as np

def make(observation_space, action_space):
    weights = np.load("weights.npy")
    return lambda observation, state, rng: (weights * observation, None)
"""
# It stands for an installed library, whose code is not hashed.
LOADER = 'exec(open("chaos.txt").read())'
JOB = ["collect", "py:actor.py:make", "--env", "Chaos-v0", "--import", "chaos.py", "-o", "data", "--workers", 1]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    (folder / "chaos.py").write_text(LOADER)
    (folder / "chaos.txt").write_text(ENVIRONMENT)
    (folder / "actor.py").write_text(FACTORY)
    np.save(folder / "weights.npy", [0.5])
    cli(*JOB, "--episodes", 5, cwd=folder)
    return folder


@pytest.fixture
def project(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "project")


def edit(project, old, new):
    assert old in ENVIRONMENT
    (project / "chaos.txt").write_text(ENVIRONMENT.replace(old, new))


def refusal(project, job=JOB):
    before = snapshot(project / "data")
    error = cli(*job, "--episodes", 10, cwd=project, status=2).stderr
    assert snapshot(project / "data") == before and "cannot grow" in error
    return error


@pytest.mark.slow
def test_an_edit_that_changes_nothing_is_no_obstacle(project):
    edit(project, "class Chaos", "# A comment.\nclass Chaos")
    assert "warning" not in cli(*JOB, "--episodes", 10, cwd=project).stderr
    assert info(project / "data")["episodes"] == 10


@pytest.mark.parametrize(
    ("old", "new", "finding"),
    [
        ("reward = self.x", "reward = 100 * self.x", "episode 0 of source default first differs at step 0, in rewards"),
        pytest.param("(5 if", "(6 if", "first differs at step 44, in rewards", marks=pytest.mark.slow),
        pytest.param(
            "self.steps == 48", "self.steps == 49", "first differs at step 47, in terminations", marks=pytest.mark.slow
        ),
        # At first this is as small as rounding, but nothing has changed that could make the simulator round otherwise.
        pytest.param("3.8 +", "3.800001 +", "first differs at step", marks=pytest.mark.slow),
        pytest.param(
            "reward = self.x",
            "reward = os.urandom(1)[0] + self.x",
            "first differs at step 0, in rewards",
            marks=pytest.mark.slow,
        ),
        pytest.param("self.steps += 1", "self.steps += 1 / 0", "ZeroDivisionError", marks=pytest.mark.slow),
    ],
)
def test_an_edited_environment_is_refused(project, old, new, finding):
    edit(project, old, new)
    assert finding in refusal(project)


def test_other_weights_are_refused(project):
    np.save(project / "weights.npy", [0.6])
    assert "first differs at step 0, in actions" in refusal(project)


@pytest.mark.slow
def test_a_policy_that_rounds_otherwise_for_no_recorded_reason_marks_the_dataset(project):
    np.save(project / "weights.npy", [0.5 + 1e-6])
    assert "as rounding can explain" in cli(*JOB, "--episodes", 10, cwd=project).stderr
    facts = info(project / "data")
    assert (facts["episodes"], facts["reproducible"]) == (10, False)


@pytest.mark.slow
def test_that_does_not_hide_an_edit_of_the_environment(project):
    np.save(project / "weights.npy", [0.5 + 1e-6])
    edit(project, "(5 if", "(6 if")
    assert "first differs at step 44, in rewards" in refusal(project)


@pytest.mark.slow
def test_a_simulator_that_rounds_otherwise_on_other_hardware_gets_a_warning(project, monkeypatch, caplog):
    edit(project, "3.8 +", "3.800001 +")
    monkeypatch.chdir(project)
    monkeypatch.setattr(versions, "_cpu_model", lambda: "Z80")
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert len(rollpack.collect("py:actor.py:make", "data", env="Chaos-v0", imports="chaos.py", episodes=6)) == 6
    assert "as rounding can explain" in caplog.text and "and is now Z80" in caplog.text


@pytest.mark.parametrize(
    ("small", "large", "gross", "machine_changed", "expected"),
    [
        ({"log_probs": 0}, {}, {}, False, {}),
        ({"actions": 0}, {"actions": 7}, {}, True, {"actions": 7}),
        ({"observations": 3}, {"observations": 8}, {"observations": 12, "rewards": 12}, True, {}),
        ({"observations": 3}, {"observations": 8}, {}, False, {"observations": 8}),
        ({"observations": -1}, {"observations": 0}, {}, True, {"observations": 0}),
        ({"observations": 3}, {"actions": 6}, {}, True, {}),
        ({"observations": -1}, {"rewards": 40}, {"rewards": 40}, True, {"rewards": 40}),
    ],
)
def test_what_rounding_explains(small, large, gross, machine_changed, expected):
    assert unexplained_by_rounding(Departure(gross | large | small, gross | large, gross), machine_changed) == expected


def test_a_huge_feature_does_not_hide_a_change_in_a_small_one():
    def episode(observations):
        columns = {"observations": Column(np.dtype("f4"), (2,), extra_row=True)}
        return EpisodeColumns(1, str(observations), columns, lambda _: iter([np.float32(observations)]))

    departure = compare(episode([[1e5, 1], [1e5, 1]]), episode([[1e5 + 1, 1], [1e5, -5]]), was_cut=False)
    assert (departure.steps, departure.steps_beyond_rounding) == ({"observations": -1}, {"observations": 0})


@pytest.mark.slow
def test_a_slow_episode_is_played_to_its_end(project):
    edit(project, "reward = self.x +", "import time; time.sleep(0.01); reward = self.x +")
    text = (project / "chaos.txt").read_text().replace("== 45", "== 80").replace("== 48", "== 80")
    (project / "chaos.txt").write_text(text)
    shutil.rmtree(project / "data")
    cli(*JOB, "--episodes", 4, cwd=project)
    (project / "chaos.txt").write_text(text.replace("(5 if", "(500 if"))
    assert "first differs at step 79, in rewards" in refusal(project)


@pytest.mark.slow
def test_a_new_info_key_is_a_difference(project):
    shutil.rmtree(project / "data")
    cli(*JOB, "--episodes", 1, "--set", "record.infos=true", cwd=project)
    edit(project, "False, {}", "False, {'late': 1} if self.steps > 9 else {}")
    done = cli(*JOB, "--episodes", 2, "--set", "record.infos=true", cwd=project, status=2)
    assert "first differs at step 9, in infos/_late, infos/late" in done.stderr


def test_a_vouched_family_is_checked_too(hopper, tmp_path):
    folder = shutil.copytree(hopper.path, tmp_path / "data")
    # This copy of the package stands for an upgrade that changes MuJoCo's results.
    package = shutil.copytree(Path(mujoco.__file__).parent, tmp_path / "upgraded/mujoco", copy_function=os.symlink)
    source = (package / "__init__.py").read_text()
    (package / "__init__.py").unlink()
    (package / "__init__.py").write_text(
        f"{source}\nold_step = mj_step\nmj_step = lambda model, data, nstep: old_step(model, data, nstep + 1)\n"
    )
    upgraded = os.environ | {"PYTHONPATH": str(package.parent), "PYTHONDONTWRITEBYTECODE": "1"}
    done = cli("collect", folder / "recipe.toml", "-o", folder, "--episodes", 9, env=upgraded, status=2)
    assert "first differs at step 0, in observations" in done.stderr


FUNCTIONS = """
def left(observation, state, rng):
    return 0, None

def also_left(observation, state, rng):
    return 0 if observation[0] < 100 else 1, None

left.version = also_left.version = 1

def unversioned(observation, state, rng):
    return 0 if observation[0] < 100 else 1, None
"""


@pytest.mark.slow
def test_a_function_is_known_by_its_name_and_source(tmp_path, monkeypatch):
    """These changes show in no stored episode."""
    (tmp_path / "two_functions.py").write_text(FUNCTIONS)
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("two_functions")
    for function in (module.left, module.unversioned):
        rollpack.collect(function, tmp_path / function.__name__, env="CartPole-v1", episodes=1)
    with pytest.raises(rollpack.InputError, match="holds another dataset"):
        rollpack.collect(module.also_left, tmp_path / "left", env="CartPole-v1", episodes=2)
    assert len(rollpack.collect(module.left, tmp_path / "left", env="CartPole-v1", episodes=2)) == 2
    (tmp_path / "two_functions.py").write_text(FUNCTIONS.replace("< 100", "< 1000"))
    importlib.reload(module)
    with pytest.raises(rollpack.InputError, match=r"two_functions\.py has been edited"):
        rollpack.collect(module.unversioned, tmp_path / "unversioned", env="CartPole-v1", episodes=2)


@pytest.mark.slow
def test_reuse_cannot_spoil_a_dataset_that_was_begun_without_it(tmp_path):
    collect_unruly(tmp_path, leaks="object", episodes=2)
    with pytest.raises(rollpack.InputError, match="cannot grow"):
        collect_unruly(tmp_path, leaks="object", episodes=4, settings={"env.reuse": True})
    assert is_reproducible(rollpack.load(tmp_path))
