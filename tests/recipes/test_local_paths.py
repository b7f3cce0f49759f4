"""Nothing that is written for sharing has a path of this machine, and yet the same command still goes on."""

import json
import shutil
import zipfile

import pytest
from helpers import DEMOS, cli, info

import rollpack
from rollpack.dataset.schema import local_paths

WRAPPER = """
import gymnasium

def scaled(env, factor_file):
    factor = float(open(factor_file).read())
    return gymnasium.wrappers.TransformReward(env, lambda reward: factor * reward)
"""
RECIPE = """
policy = "../secret/run"
episodes = 2
run.workers = 1
slurm = { account = "secret", setup = ["source /secret/bin/activate"] }
env.max_episode_steps = 5
env.wrappers = [{ name = "code/scaling.py:scaled", kwargs.factor_file = "./factor" }]
"""
TRUSTED = ["--import", "code/scaling.py", "--trust"]


@pytest.fixture
def project(tmp_path):
    shutil.copytree(DEMOS / "hopper", tmp_path / "secret/run")
    (tmp_path / "project/code").mkdir(parents=True)
    for name, text in {"code/scaling.py": WRAPPER, "factor": "2", "recipe.toml": RECIPE}.items():
        (tmp_path / "project" / name).write_text(text)
    return tmp_path / "project"


def leaks(output, project):
    contents = {path: path.read_bytes() for path in [output, *output.rglob("*")] if path.is_file()}
    if output.suffix == ".thin":
        with zipfile.ZipFile(output) as archive:
            contents = {name: archive.read(name) for name in archive.namelist()}
    assert contents
    return [name for name, content in contents.items() if b"secret" in content or bytes(project.parent) in content]


def assert_nothing_derived_leaks(project):
    commands = {
        "data.thin": ["export", "data", "--to", "thin", *TRUSTED],
        "minari/data-v0": ["export", "data", "--to", "minari"],
        "flat.hdf5": ["export", "data", "--to", "d4rl"],
        "page.html": ["report", "data"],
        "selection": ["select", project / "data"],
        "copy": ["replay", "data", *TRUSTED],
    }
    for output, command in commands.items():
        cli(*command, "-o", output, cwd=project)
        assert not leaks(project / output, project)


@pytest.mark.slow
def test_no_file_has_a_path(project):
    cli("collect", "recipe.toml", "-o", "data", cwd=project)
    assert not leaks(project / "data", project)
    assert_nothing_derived_leaks(project)


@pytest.mark.slow
def test_the_paths_in_an_old_dataset_stay_there_and_it_still_grows(project, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(local_paths, "shareable", dict)
        patch.syspath_prepend(project / "code")
        rollpack.collect(project / "recipe.toml", project / "data")
    assert leaks(project / "data", project)
    assert_nothing_derived_leaks(project)
    cli("collect", "recipe.toml", "-o", "data", "--episodes", 3, cwd=project)
    offline = ("env", "HF_HUB_OFFLINE=1")
    assert "Push a copy" in cli("push", project / "data", "lab/data", status=2, prefix=offline).stderr


@pytest.mark.slow
def test_a_path_is_still_told_from_another_of_its_name(project):
    job = ["collect", project / "recipe.toml", "-o", project / "data"]
    cli(*job, cwd=project)
    recipe = rollpack.load(project / "data").recipe
    assert recipe["sources"]["default"]["policy"] == "./run" and "slurm" not in recipe
    assert recipe["env"]["wrappers"] == [{"name": "./code/scaling.py:scaled", "kwargs": {"factor_file": "./factor"}}]
    cli("collect", "data/recipe.toml", "-o", "data", "--episodes", 3, cwd=project)

    [latest] = project.glob("../secret/run/checkpoint_p0/*.pth")
    shutil.copy(min(latest.parent.glob("milestones/*")), latest)
    shutil.copytree(project / "../secret/run", project / "other/run")
    assert "Going on with the recorded" in cli(*job, "--episodes", 4, cwd=project.parent).stderr
    assert "checkpoint_sha256" in cli(*job, "--set", "policy=other/run", cwd=project, status=2).stderr
    shutil.copy(project / "factor", project / "other")
    shutil.copy(project / "recipe.toml", project / "other")
    shutil.copytree(project / "code", project / "other/code")
    job[1] = project / "other/recipe.toml"
    assert "env.wrappers" in cli(*job, "--set", "policy=../secret/run", cwd=project, status=2).stderr
    assert info(project / "data")["episodes"] == 4


@pytest.mark.slow
def test_a_file_among_the_arguments_is_found_from_any_folder_by_its_owner_alone(project, tmp_path):
    cli("collect", "recipe.toml", "-o", "data", cwd=project)
    (tmp_path / "factor").write_text("3")
    replay = ["verify", project / "data", "--replay", 1, "--import", project / "code/scaling.py", "--trust"]
    cli(*replay, cwd=tmp_path)
    colleague = ("env", f"XDG_STATE_HOME={tmp_path}/nothing")
    assert "in rewards" in cli(*replay, cwd=tmp_path, prefix=colleague, status=1).stdout
    cli(*replay, cwd=project, prefix=colleague)


def test_what_counts_as_a_path_and_what_it_becomes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", f"{tmp_path}/ada")
    monkeypatch.chdir(tmp_path)
    config = {"train_dir": "ada", "command_line": "--map=/tmp/a/map", "wandb_user": "ada", "map": "/tmp/a/map", "n": 1}
    kwargs = {"prim": "/World/robot", "mine": f"{tmp_path}/ada/x", "nested": ["./x", "/gone/b/map.xml"]}
    env = {"id": "A", "kwargs": kwargs, "sample_factory_config": json.dumps(config)}
    recipe = {"env": env, "sources": {"a": {"policy": "/gone/1/run"}, "b": {"policy": "/gone/2/run"}}}
    shared = local_paths.shareable(recipe)
    assert shared["sources"] == {"a": {"policy": "./1/run"}, "b": {"policy": "./2/run"}}
    assert shared["env"]["kwargs"] == {"prim": "/World/robot", "mine": "./0/x", "nested": ["./x", "./map.xml"]}
    assert json.loads(shared["env"]["sample_factory_config"]) == {"map": "./map", "n": 1}
    assert local_paths.shareable(shared) == shared
    assert local_paths.comparable(shared, shared["paths"])["env"] == local_paths.comparable(recipe, {})["env"]


def test_a_message_loses_its_folders():
    message = "No such file: '/home/ada/my maps/a.xml', in 3/4 of https://example.org/a/b"
    assert local_paths.without_folders(message) == "No such file: 'a.xml', in 3/4 of https://example.org/a/b"
