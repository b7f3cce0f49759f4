"""What reaches a real Slurm, and what becomes of the jobs there. All tests share one cluster."""

import os
import re
import shutil
from pathlib import Path

import pytest
from helpers import TOYS, needs, shards, start_cli, toy, wait_for
from local_slurm import ask, running_slurm

import rollpack

pytestmark = pytest.mark.slow

# Slurm keeps such jobs pending until they are released.
HELD = {"slurm.options.hold": True}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """It binds each task to the cores that the task has asked for."""
    folder = tmp_path_factory.mktemp("slurm")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        with running_slurm(folder, "TaskPlugin=task/affinity", "TaskPluginParam=Cores", "GresTypes=gpu"):
            yield


@pytest.fixture(autouse=True)
def empty_queue(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    ask("scancel", "--me")
    wait_for(lambda: not queued())


def queued(*filters):
    """The ids of the arrays that have not ended."""
    return set(ask("squeue", "--noheader", "--format=%F", *filters).split())


def described(job):
    """For an array, the facts of one of its jobs."""
    return dict(re.findall(r"(\S+?)=(\S*)", ask("scontrol", "show", "job", job)))


def submit(folder, settings, **arguments):
    """Returns the ids of the arrays that have been added to the queue."""
    before = queued()
    settings = {"slurm.cpus": 1, "slurm.wait": False, "run.shard_seconds": 0.2, "run.lanes": 2, **settings}
    arguments = {"env": "Counter-v0", "imports": TOYS, "episodes": 4, "executor": "slurm", **arguments}
    rollpack.collect("random", folder, settings=settings, **arguments)
    return queued() - before


def submit_endless(folder, settings):
    return submit(folder, {"env.kwargs.delay": 0.001, **settings}, episodes=10**7)


def wait_for_a_new_shard(folder):
    count = len(shards(folder))
    wait_for(lambda: len(shards(folder)) > count)


def preempt():
    ask("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")


def restarts_once_it_has_left_its_node(job):
    wait_for(lambda: described(job)["Restarts"] != "0" or job not in queued())
    return int(described(job)["Restarts"])


def test_workers_may_use_all_the_cores_of_their_job(tmp_path):
    needs({0, 1} <= os.sched_getaffinity(0), "the first two cores")
    [job] = submit_endless(tmp_path / "d", {"slurm.cpus": 2})
    wait_for_a_new_shard(tmp_path / "d")
    processes = [int(line.split()[0]) for line in ask("scontrol", "listpids", f"{job}.0").splitlines()[1:]]
    workers = [pid for pid in processes if b"rollpack.run.worker" in Path(f"/proc/{pid}/cmdline").read_bytes()]
    assert len(workers) >= 2 and all(len(os.sched_getaffinity(pid)) == 2 for pid in workers)


def test_jobs_that_are_submitted_from_a_job_do_not_take_its_variables(tmp_path, monkeypatch):
    allocation = {"SLURM_JOB_ID": "999999", "SLURM_MEM_PER_GPU": "999999", "SRUN_CPUS_PER_TASK": "999999"}
    for name, value in (allocation | {"SBATCH_JOB_NAME": "mine"}).items():
        monkeypatch.setenv(name, value)
    seen = tmp_path / "variables"
    submit(tmp_path / "d", {"slurm.setup": [f"env > {seen}"], "slurm.wait": True})
    assert "=999999" not in seen.read_text() and "SBATCH_JOB_NAME=mine" in seen.read_text()
    assert len(rollpack.load(tmp_path / "d")) == 4 and allocation.items() <= os.environ.items()


def test_preemption_with_a_grace_time_requeues_and_scancel_does_not(tmp_path):
    settings = {"slurm.partition": "graceful", "slurm.jobs": 2}
    [job] = submit_endless(tmp_path / "d", settings)
    wait_for(lambda: {int(path.name[:9]) % 2 for path in shards(tmp_path / "d")} == {0, 1})
    preempt()
    parts = [f"{job}_0", f"{job}_1"]
    wait_for(lambda: all(described(part)["Restarts"] == "1" for part in parts) or job not in queued())
    assert job in queued() and not submit_endless(tmp_path / "d", settings)

    wait_for(lambda: all(described(part)["JobState"] == "RUNNING" for part in parts))
    wait_for_a_new_shard(tmp_path / "d")
    assert not submit_endless(tmp_path / "d", settings)
    ask("scancel", job)
    # Cancelled jobs take a moment to end, and must not be followed meanwhile.
    assert len(submit_endless(tmp_path / "d", settings | HELD)) == 1
    wait_for(lambda: job not in queued())
    assert [(described(part)["JobState"], described(part)["Restarts"]) for part in parts] == [("CANCELLED", "1")] * 2


SLOW_START = """
import pathlib, time
pathlib.Path("starting").touch()
while not pathlib.Path("go-on").exists():
    time.sleep(0.05)
"""


@pytest.mark.parametrize(("is_cancelled", "restarts"), [(False, 1), (True, 0)])
def test_preemption_while_python_starts_requeues_unless_it_is_cancelled(tmp_path, is_cancelled, restarts):
    (tmp_path / "sitecustomize.py").write_text(SLOW_START)
    setup = [f"export PYTHONPATH={tmp_path}:$PYTHONPATH"]
    [job] = submit_endless(tmp_path / "d", {"slurm.partition": "graceful", "slurm.setup": setup})
    wait_for((tmp_path / "starting").exists)
    preempt()
    wait_for(lambda: described(job)["PreemptTime"] != "None")
    if is_cancelled:
        ask("scancel", job)
    (tmp_path / "go-on").touch()
    assert restarts_once_it_has_left_its_node(job) == restarts


def test_a_job_runs_out_of_time_no_more_often_than_requeues_allows(tmp_path):
    [job] = submit_endless(tmp_path / "d", {"slurm.requeues": 0, "slurm.minutes": 9})
    wait_for_a_new_shard(tmp_path / "d")
    ask("scancel", "--signal=USR2", job)  # Slurm sends this shortly before the time limit.
    assert restarts_once_it_has_left_its_node(job) == 0


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ({"contiguous": True}, {"Contiguous": "1", "Requeue": "1"}),
        ({"contiguous": False, "exclusive": False, "comment": False}, {"Contiguous": "0", "Comment": None}),
        ({"requeue": False}, {"Requeue": "0"}),
        ({"no-requeue": True}, {"Requeue": "0"}),
        ({"no_requeue": False}, {"Requeue": "1"}),
        ({"kill-on-invalid-dep": True, "wait-all-nodes": True}, {"KillOInInvalidDependent": "Yes"}),
        ({"kill-on-invalid-dep": False, "wait-all-nodes": False}, {"KillOInInvalidDependent": "No"}),
        ({"job-name": "mine", "cpus-per-task": 2, "nice": 0}, {"JobName": "mine", "CPUs/Task": "2", "Nice": "0"}),
    ],
)
def test_options_reach_sbatch_as_they_are_meant(tmp_path, options, facts):
    [job] = submit(tmp_path / "d", {"slurm.options": {"hold": True, **options}})
    assert {name: described(job).get(name) for name in facts} == facts


@pytest.mark.parametrize(("option", "message"), [("comment", "--comment needs a value"), ("parsable", "the job's id")])
def test_options_that_would_go_wrong_are_refused(tmp_path, option, message):
    with pytest.raises(rollpack.InputError, match=message):
        submit(tmp_path / "d", {**HELD, f"slurm.options.{option}": True})
    assert not queued() and not (tmp_path / "d").exists()


@pytest.mark.parametrize("settings", [{}, {"slurm.options.gres": "scratch:1"}, {"slurm.options.exclusive": False}])
def test_cuda_without_a_gpu_is_refused(tmp_path, settings):
    with pytest.raises(rollpack.InputError, match="ask for no GPU"):
        submit(tmp_path / "d", HELD | settings, device="cuda")
    assert not queued() and not (tmp_path / "d").exists()


@pytest.mark.parametrize(
    ("settings", "variables"),
    [
        ({"slurm.gpus": 1}, {}),
        ({"slurm.options.gres": "gpu:1"}, {}),
        ({"slurm.options.gpus_per_node": 1}, {}),
        ({"slurm.options.gpus": 1}, {}),
        ({"slurm.setup": ["#SBATCH --gres=gpu:1"]}, {}),
        ({}, {"SBATCH_GRES": "gpu:1"}),
    ],
)
def test_every_way_to_ask_for_a_gpu_reaches_slurm(tmp_path, monkeypatch, settings, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    [job] = submit(tmp_path / "d", HELD | settings, device="cuda")
    facts = described(job)
    assert "gpu" in facts.get("TresPerNode", "") + facts.get("TresPerJob", "")


@pytest.mark.parametrize(("device", "settings"), [("cuda", {"slurm.options.exclusive": True}), ("auto", {})])
def test_gpus_that_need_no_request_can_be_used(tmp_path, device, settings):
    assert len(submit(tmp_path / "d", HELD | settings, device=device)) == 1


def test_commands_at_once_and_after_a_kill_follow_one_array(tmp_path):
    command = ["collect", *toy("Counter-v0"), "--episodes", 4, "-o", tmp_path / "d", "--executor", "slurm"]
    command += ["--set", "slurm.cpus=1", "--set", "slurm.jobs=2", "--set", "slurm.options.hold=true"]
    # With a slow sbatch, both commands would find the queue empty unless they took turns.
    (tmp_path / "sbatch").write_text(f'#!/bin/sh\nsleep 0.5\nexec {shutil.which("sbatch")} "$@"\n')
    (tmp_path / "sbatch").chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    launchers = [start_cli(*command, env=environment) for _ in range(2)]
    first_lines = [launcher.stderr.readline() for launcher in launchers]
    for launcher in launchers:
        launcher.kill()
        launcher.communicate()
    [job] = queued()
    assert sum(f"Submitted Slurm job {job};" in line for line in first_lines) == 1
    assert sum(f"Slurm job {job} is already collecting" in line for line in first_lines) == 1

    follower = start_cli(*command)
    assert f"Slurm job {job} is already collecting" in follower.stderr.readline()
    ask("scontrol", "release", job)
    output, errors = follower.communicate(timeout=300)
    assert follower.returncode == 0 and rollpack.load(tmp_path / "d").digest in output, errors


def test_live_jobs_are_followed_by_any_path_and_with_any_settings(tmp_path, monkeypatch, caplog):
    [job] = submit(tmp_path / "d", HELD)
    (tmp_path / "link").symlink_to(tmp_path / "d")
    assert not submit(tmp_path / "link", HELD) and "keeps its own" not in caplog.text
    assert not submit(tmp_path / "d", {**HELD, "slurm.jobs": 2}) and f"`scancel {job}`" in caplog.text
    monkeypatch.setenv("SQUEUE_PARTITION", "urgent")
    submit(tmp_path / "d", HELD)
    monkeypatch.delenv("SQUEUE_PARTITION")
    assert queued() == {job}


@pytest.mark.parametrize(("change", "named"), [({"episodes": 8}, "episodes .4 there, 8 here"), ({"seed": 1}, "seed")])
def test_another_budget_or_recipe_is_refused_until_the_jobs_end(tmp_path, change, named):
    [job] = submit(tmp_path / "d", HELD)
    recipe = (tmp_path / "d/recipe.toml").read_text()
    with pytest.raises(rollpack.InputError, match=f"{named}.*scancel {job}"):
        submit(tmp_path / "d", HELD, **change)
    assert queued() == {job} and (tmp_path / "d/recipe.toml").read_text() == recipe
    ask("scancel", job)
    assert len(submit(tmp_path / "d", HELD, **change)) == 1


def test_the_jobs_of_a_copied_or_deleted_folder_are_not_followed(tmp_path):
    submit(tmp_path / "d", HELD)
    shutil.copytree(tmp_path / "d", tmp_path / "copy", symlinks=True)
    assert len(submit(tmp_path / "copy", HELD)) == 1
    shutil.rmtree(tmp_path / "d")
    assert len(submit(tmp_path / "d", HELD)) == 1


def renumber(logs, old_id, new_id):
    for path in logs.glob(f"{old_id}_*"):
        shutil.copy(path, logs / path.name.replace(str(old_id), str(new_id), 1))


def test_job_ids_that_are_used_again_mislead_nothing(tmp_path):
    folder = tmp_path / "d"
    submit(folder, {"slurm.wait": True})
    [result] = (folder / "logs").glob("*_result.pkl")
    job = int(result.name.partition("_")[0])
    # The next two ids now seem to have been this dataset's before, as after Slurm has begun to count again.
    renumber(folder / "logs", job, job + 1)
    renumber(folder / "logs", job, job + 2)
    assert ask("sbatch", "--parsable", "--hold", "--wrap=true").strip() == str(job + 1)
    submit(folder, {"slurm.wait": True}, episodes=8)
    assert len(rollpack.load(folder)) == 8 and (folder / f"logs/{job + 2}_0_result.pkl").exists()
