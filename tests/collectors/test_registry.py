"""The built-in names, and what it takes to add a family of tasks."""

import subprocess
import sys

import pytest
from helpers import cli, first_episodes, resolved_for, with_plugged_in
from pendulum_family import PendulumFamily

import rollpack
from rollpack.collectors import registry
from rollpack.collectors.atari_games import ROM_BY_TASK
from rollpack.collectors.mujoco import TASKS
from rollpack.collectors.settings import EnvKeys

ALL_NAMES = [*ROM_BY_TASK, *TASKS]


def test_there_are_68_names():
    assert (len(ROM_BY_TASK), len(ALL_NAMES)) == (57, 68)


@pytest.mark.current  # Gymnasium 0.29 imports simulators by itself.
def test_listing_the_families_imports_no_simulator():
    script = "import sys, rollpack.collectors.registry; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"ale_py", "cv2", "dm_control", "metaworld", "minigrid", "mujoco"} & set(imported)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL_NAMES)
def test_every_name_collects(tmp_path, name):
    data = rollpack.collect("random", tmp_path, env=name, episodes=1, settings={"env.max_episode_steps": 20})
    episode = data[0]
    assert data.complete and len(episode.observations) == len(episode.actions) + 1
    assert episode.observations.any() and (episode.terminations | episode.truncations)[-1]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [("atari_pong", "kwargs", {"a": 1}), ("CartPole-v1", "fast_path", True), ("Hopper-v4", "pipeline", "sb3")],
)
def test_a_task_takes_only_the_keys_of_its_own_family(name, key, value):
    assert first_episodes(resolved_for("random", env__id=name, env__max_episode_steps=2), 1)[0].length == 2
    with pytest.raises(rollpack.InputError, match=f"env.{key} does not apply to {name}"):
        resolved_for("random", env__id=name, **{f"env__{key}": value})


def test_two_families_cannot_declare_the_same_key():
    class ClashingKeys(EnvKeys):
        frame_skip: str | None = None

    clashing = PendulumFamily()
    clashing.keys = ClashingKeys
    with pytest.raises(TypeError, match=r"Both EnvKeys and ClashingKeys declare env\.frame_skip"):
        registry.key_classes([*registry.FAMILIES, clashing])


def test_a_family_knows_the_names_that_it_lists():
    assert [PendulumFamily().canonical_name(name) for name in ("pendulum_moon", "atari_pong")] == [
        "pendulum_moon",
        None,
    ]


@pytest.mark.slow
def test_a_new_family_takes_one_module_and_one_registration(tmp_path):
    environment = with_plugged_in(
        tmp_path, "pendulum_family.py", "collectors/registry.py", "FAMILIES", "PendulumFamily"
    )

    def run(*arguments, **options):
        return cli(*arguments, env=environment, cwd=tmp_path, **options)

    assert "pendulum_moon" in run("list").stdout
    assert '"gravity"' in run("schema").stdout
    assert (
        "Did you mean pendulum_moon?" in run("collect", "random", "--env", "pendulum_mon", "-o", "x", status=2).stderr
    )
    job = ["collect", "random", "--env", "pendulum_moon", "--episodes", 2, "--workers", 1]
    run(*job, "-o", "moon")
    run(*job, "-o", "mars", "--set", "env.gravity=3.7")
    moon, mars = rollpack.load(tmp_path / "moon"), rollpack.load(tmp_path / "mars")
    assert (moon.recipe["env"]["gravity"], mars.recipe["env"]["gravity"]) == (1.6, 3.7) and moon.digest != mars.digest
    assert "env.gravity (1.6 there, 3.7 here)" in run(*job, "-o", "moon", "--set", "env.gravity=3.7", status=2).stderr
    assert "all match" in run("verify", "mars", "--replay", "all").stdout
    run("report", "mars", "-o", "page.html", "--no-clips")
    assert "Upright-normalised" in (tmp_path / "page.html").read_text()
    run("export", "mars", "--to", "minari", "-o", "mars-v0")
    assert r"\"g\": 3.7" in (tmp_path / "mars-v0/data/metadata.json").read_text()
