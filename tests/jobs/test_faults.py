"""Each fault is a real one. Each ends in a correct dataset, or in an error that names the episode."""

import functools
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    ROLLPACK,
    UNRULY,
    children_of,
    cli,
    info,
    needs,
    shards,
    start_cli,
    toy,
    unruly,
    untrained_experiment,
    wait_for,
    with_mounts,
)

import rollpack
from rollpack.collectors.seeds import Seeds
from rollpack.jobs.checks import remaking

BAD_SEED = Seeds(0, "default").start_of(17).env_seed
NO_LOCKS = """
#include <errno.h>
int flock(int descriptor, int operation) { errno = ENOLCK; return -1; }
int link(const char *from, const char *to) { errno = EPERM; return -1; }
"""


@pytest.fixture(scope="module")
def digest(tmp_path_factory):
    return rollpack.collect(
        "random", tmp_path_factory.mktemp("d"), env="Counter-v0", imports="toy_envs", episodes=40
    ).digest


def faulty(fault, folder, **more):
    return ["collect", *toy("Counter-v0", fault=fault, bad_seed=BAD_SEED, **more), "--episodes", 40, "-o", folder]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "episode 17, step 0: RuntimeError: the gearbox broke"),
        pytest.param("hang", "episode 17: no progress for 3 s", marks=pytest.mark.slow),
        pytest.param("deadlock", "episode 17: no progress for 3 s", marks=pytest.mark.slow),
        pytest.param(
            "crash", "episode 17: its worker died (signal 6, Aborted), as 3 had before it", marks=pytest.mark.slow
        ),
        ("nan_reward", "the reward of step 0 is NaN or infinite"),
        pytest.param("nan_observation", "row 1 of observations holds NaN", marks=pytest.mark.slow),
        pytest.param(
            "wrong_shape",
            "episode 17, step 0: observations has shape (), but its space says (2,)",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            "huge", "episode 17, step 0: observations has values too large for float32", marks=pytest.mark.slow
        ),
    ],
)
def test_a_faulty_environment(tmp_path, fault, message):
    options = ["--workers", 1, "--set", "run.lanes=3", "--set", "run.timeout_seconds=3"]
    error = cli(*faulty(fault, tmp_path / "d"), *options, status=1, cwd=tmp_path).stderr.splitlines()[-1]
    assert error.startswith("error: Counter-v0, episode 17") and message in error
    cli("verify", tmp_path / "d")
    kept = [episode.id for episode in rollpack.load(tmp_path / "d", partial=True)]
    assert 17 not in kept and (len(kept) > 10 or fault in ("crash", "deadlock"))


@pytest.mark.slow
def test_a_dead_worker_is_replaced(tmp_path, digest):
    done = cli(*faulty("crash", tmp_path / "d", once=tmp_path / "struck"), cwd=tmp_path)
    assert "A worker died (signal 6, Aborted) during episode 17" in done.stderr
    assert info(tmp_path / "d")["digest"] == digest


class KilledAtFirst(remaking.RemakeSink):
    """Kills its worker the first seven times."""

    def __init__(self, tally, stored):
        super().__init__(stored)
        self.tally = tally

    def open(self, plan):
        super().open(plan)
        if len(self.tally.read_text()) < 7:
            self.tally.write_text(self.tally.read_text() + "x")
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.slow
def test_a_killed_check_does_not_keep_a_dataset_from_growing(tmp_path, digest, monkeypatch):
    job, tally = {"env": "Counter-v0", "imports": "toy_envs"}, tmp_path / "kills"
    rollpack.collect("random", tmp_path / "d", episodes=20, **job)
    tally.touch()
    monkeypatch.setattr(remaking, "RemakeSink", functools.partial(KilledAtFirst, tally))
    with pytest.raises(rollpack.InputError, match=r"its worker died \(signal 9"):
        rollpack.collect("random", tmp_path / "d", episodes=40, **job)
    assert len(tally.read_text()) == 4
    assert rollpack.collect("random", tmp_path / "d", episodes=40, **job).digest == digest
    assert len(tally.read_text()) == 7


def test_even_a_deadlocked_worker_dies_with_its_parent(tmp_path):
    process = start_cli(*faulty("deadlock", tmp_path / "d", once=tmp_path / "struck"))
    wait_for((tmp_path / "struck").exists)
    assert children_of(process.pid, "run.worker")
    process.kill()
    process.communicate(timeout=60)  # every worker holds standard error open for as long as it lives


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("Z")
    except (FileNotFoundError, ProcessLookupError):
        return True


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
@pytest.mark.slow
def test_what_an_environment_has_started_ends_with_a_killed_job(tmp_path, kill):
    note = tmp_path / "pid"
    job = [*unruly("Parent-v0", note=note), "--episodes", 1, "-o", tmp_path / "d"]
    process = start_cli("collect", *job, start_new_session=True)
    pid = wait_for(lambda: note.exists() and note.read_text())
    assert not has_ended(pid)
    kill(process.pid, signal.SIGKILL)
    process.communicate(timeout=60)
    wait_for(lambda: has_ended(pid), seconds=30)


@pytest.mark.slow
def test_an_environment_that_never_ends_soon_names_the_time_limit(tmp_path):
    job = ["collect", *unruly("Planted-v0", length=-1), "--steps", 1000, "-o", tmp_path / "d"]
    plan = cli(*job, "--dry-run").stdout
    assert "the total is unknown" in plan and "set env.max_episode_steps" in plan
    process = start_cli(*job)
    assert "env.max_episode_steps" in next(line for line in process.stderr if line.startswith("warning"))
    process.terminate()
    process.communicate(timeout=60)
    cli(*job, "--set", "env.max_episode_steps=500")


@pytest.mark.slow
def test_in_the_end_it_fails(tmp_path, monkeypatch):
    monkeypatch.setattr("rollpack.run.work._ENDLESS_STEPS", 0)
    with pytest.raises(rollpack.CollectionError, match=r"episode 0 has not ended after .* Set env\.max_episode_steps"):
        # With more workers, the error would name the episode of whichever reported first.
        options = {"imports": UNRULY, "steps": 10, "workers": 1, "settings": {"env.kwargs.length": -1}}
        rollpack.collect("random", tmp_path, env="Planted-v0", **options)


@pytest.mark.slow
def test_an_episode_that_hangs_in_the_trial_is_named(tmp_path):
    job = toy("Counter-v0", fault="deadlock", bad_seed=Seeds(0, "default").start_of(1).env_seed)
    done = cli("collect", *job, "-o", tmp_path / "d", "--set", "run.timeout_seconds=1", status=1)
    assert "Counter-v0, episode 1: no progress for 1 s" in done.stderr and not (tmp_path / "d").exists()


SLOW_TO_START = """
import time

time.sleep(2.5)
pauses = [0.4]


def make(observation_space, action_space):
    def policy(observation, state, rng):
        time.sleep(pauses.pop() if pauses else 0)
        return 0, state

    return policy
"""


@pytest.mark.slow
def test_a_slow_start_does_not_count_towards_the_limit_for_a_step(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW_TO_START)
    job = [f"py:{tmp_path}/slow.py:make", "--env", "CartPole-v1", "--episodes", 3, "--workers", 1]
    cli("collect", *job, "-o", tmp_path / "d", "--set", "run.timeout_seconds=2")
    assert len(rollpack.load(tmp_path / "d")) == 3


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_policy_that_is_not_finite(tmp_path, value):
    def poison(weights):
        weights["action_parameterization.distribution_linear.bias"][0] = value

    experiment = untrained_experiment(tmp_path / "p", "CartPole-v1", poison)
    with pytest.raises(rollpack.CollectionError, match="episode 0, step 0: the policy gave NaN or infinity"):
        rollpack.collect(experiment, tmp_path / "d", episodes=1)
    assert not shards(tmp_path / "d")


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    job = [*toy("Counter-v0"), "--episodes", "2000", "--set", "run.shard_mb=0.1"]
    collect = shlex.join([*ROLLPACK, "collect", *job])
    script = f'mount -t tmpfs -o size=200k none "$0/disk" && {collect} -o "$0/disk/d"; echo $?; cp -r "$0/disk/d" "$0"'
    done = with_mounts(script, tmp_path)
    assert done.stdout == "1\n" and "Traceback" not in done.stderr
    assert "episodes" in done.stderr.splitlines()[-1] and "No space left on device" in done.stderr.splitlines()[-1]
    assert not list((tmp_path / "d").rglob("*.tmp"))
    cli("verify", tmp_path / "d")
    assert 0 < len(rollpack.load(tmp_path / "d", partial=True)) < 2000
    for name in ("d", "fresh"):
        cli("collect", *job, "-o", tmp_path / name)
    assert info(tmp_path / "d")["digest"] == info(tmp_path / "fresh")["digest"]


@pytest.mark.slow
def test_a_read_only_folder(tmp_path, hopper):
    shutil.copytree(hopper.path, tmp_path / "d")
    command = shlex.join(ROLLPACK)
    steps = [
        'collect "$0/d/recipe.toml" -o "$0/d"',
        'verify "$0/d"',
        'collect "$0/d/recipe.toml" -o "$0/d" --episodes 9',
    ]
    steps.append('collect demo:hopper --episodes 1 -o "$0/new"')
    script = 'mount --bind -o ro "$0" "$0"' + "".join(f"; {command} {step} >/dev/null; echo $?" for step in steps)
    done = with_mounts(script, tmp_path)
    assert done.stdout.split() == ["0", "0", "2", "2"]
    assert [line.count("Read-only file system") for line in done.stderr.splitlines()] == [1, 1]


@pytest.mark.slow
def test_a_file_system_without_locks_or_hard_links(tmp_path, digest):
    needs(shutil.which("cc"), "a C compiler")
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "shim.so"], input=NO_LOCKS, text=True, check=True
    )
    environment = os.environ | {"LD_PRELOAD": str(tmp_path / "shim.so")}
    plain = [sys.executable, "-c", "import h5py; h5py.File('plain.h5', 'w')"]
    assert b"lock" in subprocess.run(plain, env=environment, cwd=tmp_path, capture_output=True).stderr
    cli("collect", *toy("Counter-v0"), "--episodes", 40, "-o", tmp_path / "d", env=environment)
    assert digest in cli("verify", tmp_path / "d", env=environment).stdout


def test_an_environment_that_hangs_as_it_is_made(tmp_path, monkeypatch):
    monkeypatch.setattr("rollpack.recipes.fitting.START_UP_SECONDS", 0)
    monkeypatch.setattr("gymnasium.make", lambda *_, **__: time.sleep(10_000))
    with pytest.raises(rollpack.InputError, match=r"Cannot make CartPole-v1: no end after 0\.5 s"):
        rollpack.collect("random", tmp_path / "out", env="CartPole-v1", settings={"run.timeout_seconds": 0.5})
    assert not (tmp_path / "out").exists()


def test_a_damaged_copy_of_the_weights_is_made_anew(tmp_path):
    experiment = untrained_experiment(tmp_path / "experiment", "CartPole-v1")
    rollpack.collect(experiment, tmp_path / "out", episodes=1)
    (config := next(tmp_path.glob("out/policies/*/config.json"))).write_text("")
    assert len(rollpack.collect(experiment, tmp_path / "out", episodes=2)) == 2
    assert config.read_text() == (experiment / "config.json").read_text()


def test_a_stray_shard_is_set_aside(tmp_path, breakout):
    digest = rollpack.collect("random", tmp_path, env="CartPole-v1", episodes=1).digest
    shutil.copy(shards(breakout.path)[0], tmp_path / "shards")
    assert "another dataset" in cli("verify", tmp_path, status=1).stdout
    rollpack.collect("random", tmp_path, env="CartPole-v1", episodes=1)
    assert digest in cli("verify", tmp_path).stdout
