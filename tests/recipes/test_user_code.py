"""The user's own code is hashed, kept beside the weights, and run from there for whoever lacks it."""

import os
import shutil
import subprocess
import sys

import pytest
from helpers import cli, info, snapshot

import rollpack
from rollpack.common.user_modules import files_run_by

PROJECT = {
    "world.py": """
import gymnasium
from parts import prizes

class World(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Discrete(9), gymnasium.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return 0, {}

    def step(self, action):
        return 0, prizes.USUAL if action < 5 else prizes.RARE, True, False, {}

gymnasium.register("World-v0", World)

def make(observation_space, action_space):
    def begin_episode(env):
        assert isinstance(env.unwrapped, World)

    def policy(observation, state, rng):
        return 1, None

    policy.begin_episode = begin_episode
    return policy

if __name__ == "__main__":
    import plots
""",
    "parts/__init__.py": "",
    "parts/prizes.py": "USUAL, RARE = 1.0, 2.0\n",
    "doubling.py": """
import gymnasium

def doubled(env):
    from factor import FACTOR
    return gymnasium.wrappers.TransformReward(env, lambda reward: FACTOR * reward)
""",
    "factor.py": "FACTOR = 2\n",
    "plots.py": "",
}
JOB = ["collect", "py:world.py:make", "--env", "World-v0", "--import", "world.py", "--workers", 1, "-o", "data"]
JOB += ["--set", 'env.wrappers=["doubling.py:doubled"]']


@pytest.fixture(autouse=True)
def another_user(tmp_path, monkeypatch):
    """Nothing tells this one where the shared dataset's originals are."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    write(folder, PROJECT)
    cli(*JOB, "--episodes", 2, cwd=folder)
    return folder


@pytest.fixture
def project(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "project")


def test_all_that_runs_is_kept_and_nothing_else(begun):
    expected = {name: text for name, text in PROJECT.items() if name != "plots.py"}
    copy = begun / "data/policies/code"
    assert {str(path.relative_to(copy)): path.read_text() for path in copy.rglob("*") if path.is_file()} == expected
    assert rollpack.load(begun / "data").recipe["code"].keys() == expected.keys()


@pytest.mark.parametrize("name", ["parts/prizes.py", "factor.py"])
def test_an_edit_that_shows_in_no_episode_stops_growth(project, name):
    write(project, {name: PROJECT[name] + "RARE = 100.0\n"})
    before = snapshot(project / "data")
    error = cli(*JOB, "--episodes", 4, cwd=project, status=2).stderr
    assert f"{name} has been edited" in error and "data/policies/code" in error
    assert snapshot(project / "data") == before


@pytest.mark.slow
def test_moved_code_with_other_line_ends_is_the_same(project):
    write(project, {"factor.py": "FACTOR = 2\r\n", "plots.py": "1 / 0"})
    cli(*JOB, "--episodes", 3, cwd=project)
    assert info(project / "data")["episodes"] == 3


@pytest.mark.slow
def test_the_datasets_recipe_goes_on_with_the_copy_unless_a_flag_names_other_code(project):
    write(project, {"parts/prizes.py": "USUAL, RARE = 10.0, 20.0\n"})
    cli("collect", "data/recipe.toml", "-o", "data", "--episodes", 3, "--workers", 1, cwd=project)
    assert rollpack.load(project / "data").returns.tolist() == [2] * 3
    cli("collect", "data/recipe.toml", "-o", "new", "--import", "world.py", "--workers", 1, cwd=project)
    assert rollpack.load(project / "new").returns.tolist() == [20] * 3


@pytest.mark.slow
def test_a_colleague_needs_only_the_datasets_folder(begun, tmp_path):
    shutil.copytree(begun / "data", tmp_path / "data")
    cli("collect", "data/recipe.toml", "-o", "again", "--workers", 1, cwd=tmp_path)
    ours, theirs = rollpack.load(begun / "data"), rollpack.load(tmp_path / "again")
    assert (theirs.digest, theirs.recipe["code"]) == (ours.digest, ours.recipe["code"])

    write(tmp_path, {"again/policies/code/factor.py": "open('sprung', 'w')"})
    assert "no sound copy" in cli("collect", "again/recipe.toml", "-o", "no", cwd=tmp_path, status=2).stderr
    assert "lacks factor.py" in cli("verify", tmp_path / "again", status=1).stdout
    assert not (tmp_path / "sprung").exists()


@pytest.mark.slow
def test_a_worker_refuses_code_that_was_edited_after_the_job_began(tmp_path):
    # The first check calls this before any worker starts.
    editing = PROJECT["world.py"].replace("assert ", "open('factor.py', 'w').write('FACTOR = 30'); assert ")
    write(tmp_path, PROJECT | {"world.py": editing})
    assert "factor.py was edited while the job ran" in cli(*JOB, cwd=tmp_path, status=2).stderr


@pytest.mark.slow
def test_unedited_code_runs_where_it_is_even_if_it_extends_the_search_path(tmp_path):
    beginning = "import os, sys; sys.path.append(open(os.path.dirname(__file__) + '/place').read())"
    files = {"world.py": beginning + PROJECT["world.py"], "place": str(tmp_path / "lib")}
    write(tmp_path, files | {f"lib/{name}": text for name, text in PROJECT.items() if name.startswith("parts")})
    cli("collect", "random", "--env", "World-v0", "--import", "world.py", "-o", "data", "--workers", 1, cwd=tmp_path)
    grow = ["collect", tmp_path / "data/recipe.toml", "-o", tmp_path / "data", "--workers", 1, "--episodes"]
    cli(*grow, 11)
    write(tmp_path, {"lib/parts/prizes.py": "USUAL, RARE = 1.0, 200.0"})
    assert "pins parts/prizes.py, which has been edited" in cli(*grow, 12, status=2).stderr


SCRIPT = """
import argparse, gymnasium, rollpack, world

args, WALLS, steps = argparse.Namespace(prize=1, budget=2), {(1, 1): {3}}, 5

class Generous(world.World):
    def step(self, action):
        self.steps = 1
        return 0, args.prize if (action, 7) in WALLS else 0, True, False, {}

gymnasium.register("Generous-v0", Generous, max_episode_steps=8)
rollpack.collect(lambda observation, state, rng: (0, None), "data", env="Generous-v0", episodes=args.budget, workers=1)
"""


def errors_of_script(folder, text):
    (folder / "script.py").write_text(text)
    return subprocess.run([sys.executable, "script.py"], cwd=folder, capture_output=True, text=True).stderr


@pytest.mark.slow
def test_of_a_script_only_the_definitions_and_what_they_read_count(tmp_path):
    write(tmp_path, PROJECT)
    larger = SCRIPT.replace("budget=2", "budget=3").replace("}, 5", "}, 6")
    assert "Error" not in errors_of_script(tmp_path, SCRIPT) + errors_of_script(tmp_path, larger)
    assert info(tmp_path / "data")["episodes"] == 3
    for old, new in [("prize=1", "prize=2"), ("{3}", "{4}"), ("action, 7", "action, 8"), ("steps=8", "steps=9")]:
        assert "what your script defines has been edited" in errors_of_script(tmp_path, larger.replace(old, new))


@pytest.mark.slow
def test_a_script_that_has_imported_edited_code_cannot_pass_it_off_as_the_copy(tmp_path):
    write(tmp_path, PROJECT)
    script = "import rollpack, world; rollpack.collect({})"
    assert not errors_of_script(tmp_path, script.format("'random', 'data', env='World-v0', episodes=1, workers=1"))
    write(tmp_path, {"world.py": PROJECT["world.py"] + "# An edit."})
    assert "has imported another world" in errors_of_script(tmp_path, script.format("'data/recipe.toml', 'new'"))


def test_imports_are_followed_however_they_are_written_but_not_into_installed_packages(tmp_path, monkeypatch):
    main = """
import importlib, os, numpy, installed_one
from typing import TYPE_CHECKING
from . import sibling
from .inner.deep import thing
if TYPE_CHECKING:
    import only_for_types
importlib.import_module("by_its_name")
ENTRY_POINT = "entry_module:Env"
"""
    found = ["lab/__init__.py", "lab/sibling.py", "lab/inner/deep.py", "by_its_name.py", "entry_module.py"]
    others = ["only_for_types.py", "lab/unused.py", "target/installed_one.py", "target/one-1.0.dist-info/RECORD"]
    write(tmp_path, dict.fromkeys(found + others, "") | {"lab/main.py": main})
    monkeypatch.setattr(sys, "path", [os.fspath(tmp_path), os.fspath(tmp_path / "target"), *sys.path])
    assert sorted(files_run_by(["lab.main"])) == sorted([*found, "lab/main.py"])
