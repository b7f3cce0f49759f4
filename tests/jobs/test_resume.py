import os
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import DEMOS, ROOT, cli, info, shards, snapshot, start_cli, toy, wait_for

import rollpack
from rollpack.collectors.seeds import Seeds
from rollpack.common import versions
from rollpack.recipes import policy_files

SHORT = {"env.max_episode_steps": 120}
SLOW = [*toy("Counter-v0", delay=0.001), "--steps", 6000, "--set", "run.lanes=2"]


@pytest.fixture
def copy(hopper, tmp_path):
    return shutil.copytree(hopper.path, tmp_path / "copy")


@pytest.fixture(scope="module")
def slow_digest(tmp_path_factory):
    return rollpack.collect("random", tmp_path_factory.mktemp("s"), env="Counter-v0", steps=6000).digest


def test_a_finished_dataset_is_left_as_it_is(hopper, copy):
    before = snapshot(copy)
    assert (
        rollpack.collect("demo:hopper", copy, episodes=8, workers=2, compression="zstd", settings=SHORT).digest
        == hopper.digest
    )
    assert len(rollpack.collect("demo:hopper", copy, settings=SHORT)) == 8
    assert snapshot(copy) == before


@pytest.mark.slow
def test_growing_and_shrinking(hopper, copy, tmp_path, caplog):
    before = shards(copy)
    grown = rollpack.collect("demo:hopper", copy, steps=1500, compression="zstd", settings=SHORT)
    assert grown.digest == rollpack.collect("demo:hopper", tmp_path / "fresh", steps=1500, settings=SHORT).digest
    assert set(before) < set(after := shards(copy))
    assert rollpack.collect(copy / "recipe.toml", tmp_path / "again").digest == grown.digest

    assert rollpack.collect("demo:hopper", copy, episodes=8, settings=SHORT).digest == hopper.digest
    assert "stay on disk" in caplog.text and len(rollpack.load(copy)) == 8
    assert rollpack.collect("demo:hopper", copy, steps=1500, settings=SHORT).digest == grown.digest
    assert shards(copy) == after


def test_another_identity_is_refused_with_the_keys(copy):
    before = snapshot(copy)
    with pytest.raises(rollpack.InputError) as caught:
        rollpack.collect("demo:hopper", copy, seed=4, checkpoint="checkpoint_000001020_208896.pth", deterministic=True)
    for key in (
        "seed (0 there, 4 here)",
        "env.max_episode_steps (120 there, 1000 here)",
        "checkpoint_sha256",
        "deterministic",
    ):
        assert key in str(caught.value)
    assert snapshot(copy) == before


def test_editing_the_recipe_in_place_does_not_get_past_that(copy):
    (copy / "recipe.toml").write_text((copy / "recipe.toml").read_text().replace("seed = 0", "seed = 1"))
    (copy / "manifest.json").unlink()
    with pytest.raises(rollpack.InputError, match="seed"):
        rollpack.collect(copy / "recipe.toml", copy)


@pytest.mark.parametrize("name", ["thesis.tex", "recipe.toml", "manifest.json", "README.md"])
def test_a_folder_with_something_else_in_it_is_refused(tmp_path, name):
    (tmp_path / name).write_text("{}" if name.endswith("json") else "seed = 0\n")
    before = snapshot(tmp_path)
    with pytest.raises(rollpack.InputError, match=f"not a dataset.*{name}"):
        rollpack.collect("demo:hopper", tmp_path)
    assert snapshot(tmp_path) == before


@pytest.mark.slow
def test_a_resumed_run_keeps_the_recorded_weights(hopper, tmp_path, caplog):
    experiment, folder = shutil.copytree(DEMOS / "hopper", tmp_path / "training"), tmp_path / "data"
    rollpack.collect(experiment, folder, episodes=2, settings=SHORT)
    next(experiment.glob("checkpoint_p0/*.pth")).unlink()
    next(experiment.glob("*/milestones/*")).rename(experiment / "checkpoint_p0/checkpoint_000099999_9999999.pth")
    rollpack.collect(experiment, folder, episodes=4, settings=SHORT)
    assert "Going on with the recorded checkpoint_p0/checkpoint_000014680" in caplog.text
    shutil.rmtree(experiment)
    assert rollpack.collect(experiment, folder, episodes=8, settings=SHORT).digest == hopper.digest
    assert rollpack.collect(folder / "recipe.toml", tmp_path / "again").digest == hopper.digest


def test_a_pin_is_never_met_with_newer_weights(tmp_path):
    experiment = shutil.copytree(DEMOS / "hopper", tmp_path / "training")
    rollpack.collect(experiment, tmp_path / "data", episodes=1, settings=SHORT)
    shutil.rmtree(tmp_path / "data/policies")
    next(experiment.glob("*/milestones/*")).replace(next(experiment.glob("checkpoint_p0/*.pth")))
    with pytest.raises(rollpack.InputError, match="no longer has the pinned checkpoint"):
        rollpack.collect(experiment, tmp_path / "data", episodes=2, settings=SHORT)


def test_a_checkpoint_that_vanishes_while_it_is_chosen(hopper, tmp_path, monkeypatch):
    experiment = shutil.copytree(DEMOS / "hopper", tmp_path / "training")
    choose, old = policy_files._choose, next(experiment.glob("checkpoint_p0/*.pth"))

    def overtaken(*arguments):
        name = choose(*arguments)
        if old.exists():
            old.rename(old.with_name("checkpoint_000099999_9999999.pth"))
        return name

    monkeypatch.setattr(policy_files, "_choose", overtaken)
    assert rollpack.collect(experiment, tmp_path / "data", episodes=8, settings=SHORT).digest == hopper.digest


def test_other_versions_or_hardware_get_a_warning(copy, monkeypatch, caplog):
    real = versions.current
    monkeypatch.setattr(versions, "current", lambda *arguments: real(*arguments) | {"mujoco": "99.0", "cpu": "Z80"})
    rollpack.collect("demo:hopper", copy, episodes=9, settings=SHORT)
    assert "and is now 99.0" in caplog.text and "cpu was" in caplog.text and "numpy" not in caplog.text


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_signal_seals_what_is_finished(tmp_path, slow_digest, number, caplog):
    marker = tmp_path / "reached"
    folder = tmp_path / "data"
    # The episode with this seed hangs once, by when earlier ones have finished but none has been sealed.
    hanging = toy("Counter-v0", fault="hang", bad_seed=Seeds(0, "default").start_of(30).env_seed, once=marker)
    command = ["collect", *hanging, "--steps", 6000, "-o", folder, "--workers", 1]
    process = start_cli(*command, "--set", "run.lanes=1", start_new_session=True)
    wait_for(marker.exists)
    assert not shards(folder)
    os.killpg(process.pid, number)  # as a terminal or a scheduler does
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == 128 + number and "Traceback" not in errors

    unfinished = rollpack.load(folder)
    assert not unfinished.complete and "unfinished" in caplog.text and not info(folder)["complete"]
    assert [episode.id for episode in unfinished] == list(range(30))
    cli(*command)
    assert info(folder)["digest"] == slow_digest


@pytest.mark.slow
def test_shards_are_sealed_by_time_and_outlive_a_hard_kill(tmp_path, slow_digest):
    process = start_cli("collect", *SLOW, "-o", tmp_path, "--set", "run.shard_seconds=0.2")
    wait_for(lambda: shards(tmp_path))
    process.kill()
    process.communicate(timeout=60)
    assert 0 < rollpack.load(tmp_path, partial=True).total_steps < 6000
    kept = shards(tmp_path)
    cli("collect", *SLOW, "-o", tmp_path)
    assert info(tmp_path)["digest"] == slow_digest and set(kept) < set(shards(tmp_path))


def test_shards_are_sealed_by_size(hopper):
    assert len(shards(hopper.path)) >= 3


@pytest.mark.slow
def test_two_runs_on_one_folder(tmp_path, slow_digest):
    runs = [start_cli("collect", *SLOW, "-o", tmp_path / "d", "--set", f"run.shard_seconds=0.{n}") for n in (1, 3)]
    for process in runs:
        output, errors = process.communicate(timeout=200)
        assert process.returncode == 0 and slow_digest in output, errors
    assert slow_digest in cli("verify", tmp_path / "d").stdout


@pytest.mark.slow
def test_of_two_identities_that_start_together_one_wins(tmp_path):
    runs = [
        start_cli("collect", *toy("Counter-v0"), "--episodes", 5, "-o", tmp_path / "d", "--seed", n) for n in (1, 2)
    ]
    for process in runs:
        process.communicate(timeout=200)
    assert sorted(process.returncode for process in runs) == [0, 2]
    cli("verify", tmp_path / "d")


@pytest.mark.slow
def test_random_kills():
    output = subprocess.check_output([sys.executable, ROOT / "scripts/kill_and_resume.py", "--kills", "8"], text=True)
    assert output.count("4 kills") == 2
