"""One recipe gives one digest: here, in parts, on Slurm and on Ray, with interruptions."""

import os
import re
import signal
import subprocess
import sys
import tempfile

import pytest
from helpers import cli, info, shards, start_cli, toy, wait_for
from local_slurm import LOOPBACK, ask, listening_addresses

import rollpack

RECIPE = """
policy = "demo:hopper"
env.max_episode_steps = 400
run = { lanes = 2, shard_seconds = 0.2 }
sources.expert = { steps = "30k" }
sources.noisy = { episodes = 7, noise = 0.3 }
sources.picked = { policy = "random", episodes = 5, keep.min_length = 30, teacher = "demo:hopper" }
"""


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reference")
    (folder / "job.toml").write_text(RECIPE)
    cli("collect", folder / "job.toml", "-o", folder / "local", "--set", "run.lanes=32")
    return folder / "job.toml", info(folder / "local")["digest"]


@pytest.mark.slow
def test_three_parts_at_once_with_a_kill(reference, tmp_path):
    recipe, digest = reference
    commands = [["collect", recipe, "-o", tmp_path, "--part", f"{number}/3", "--workers", 1] for number in range(3)]
    parts = [start_cli(*command) for command in commands]
    wait_for(lambda: len(shards(tmp_path)) > 4)
    parts[1].kill()
    assert [part.communicate(timeout=300) and part.returncode for part in parts] == [0, -9, 0]
    assert not info(tmp_path)["complete"]
    cli(*commands[1])
    assert info(tmp_path)["complete"] and digest in cli("verify", tmp_path).stdout


@pytest.mark.parametrize("budget", [("--steps", 1500), ("--episodes", 2)])
@pytest.mark.slow
def test_parts_in_turn(tmp_path, budget):
    job = ["collect", *toy("Counter-v0"), *budget, "--workers", 1]
    cli(*job, "-o", tmp_path / "parts", "--part", "2/3")
    assert all(episode.id % 3 == 2 for episode in rollpack.load(tmp_path / "parts", partial=True))
    cli(*job, "-o", tmp_path / "parts", "--part", "0/3")
    assert not info(tmp_path / "parts")["complete"]
    cli(*job, "-o", tmp_path / "parts", "--part", "1/3")
    assert info(tmp_path / "parts")["complete"]
    assert info(tmp_path / "parts")["digest"] in cli(*job, "-o", tmp_path / "whole").stdout


@pytest.mark.slow
def test_a_digest_is_checked_once_slurm_has_finished_the_dataset(slurm, tmp_path):
    job = ["collect", "random", "--env", "CartPole-v1", "--episodes", 4, "-o", tmp_path / "data", "--executor", "slurm"]
    job += ["--set", "slurm.jobs=2", "--set", "slurm.cpus=1", "--set", "slurm.memory_gb=1"]
    failure = cli(*job, "--set", f"expected_digest={'0' * 64}", status=1, cwd=tmp_path).stderr
    stored = info(tmp_path / "data")
    assert stored["complete"] and f"found     {stored['digest']}" in failure
    assert "confirmed" in cli(*job, "--set", f"expected_digest={stored['digest']}", cwd=tmp_path).stdout


def restarts(job):
    return sum(map(int, re.findall(r"Restarts=(\d+)", ask("scontrol", "show", "job", job))))


@pytest.mark.slow
def test_slurm_with_preemption_a_time_out_and_a_logout(slurm, reference, tmp_path):
    recipe, digest = reference
    options = [
        word
        for each in ("jobs=2", "cpus=1", "memory_gb=1", "minutes=30", "partition=main")
        for word in ("--set", f"slurm.{each}")
    ]
    launcher = start_cli("collect", recipe, "-o", tmp_path / "d", "--executor", "slurm", *options, cwd=tmp_path)
    job = re.search(r"Submitted Slurm job (\d+)", launcher.stderr.readline())[1]
    launcher.kill()
    launcher.communicate()
    described = ask("scontrol", "show", "job", job)
    assert all(
        fact in described for fact in ("TimeLimit=00:30:00", "MinMemoryNode=1G", "Partition=main", "ArrayTaskId=")
    )

    wait_for(lambda: len(shards(tmp_path / "d")) > 2)
    ask("sbatch", "--partition=urgent", "--cpus-per-task=2", "--output=/dev/null", "--wrap=true")
    wait_for(lambda: restarts(job) == 2)
    wait_for(lambda: ask("squeue", "--noheader", "--states=RUNNING", "--jobs", job).count("\n") == 2)
    sealed = len(shards(tmp_path / "d"))
    wait_for(lambda: len(shards(tmp_path / "d")) > sealed + 4)
    ask("scancel", "--signal=USR2", f"{job}_0")  # what Slurm sends shortly before the time limit
    wait_for(lambda: restarts(job) == 3)
    wait_for(lambda: not ask("squeue", "--noheader"), 300)
    assert info(tmp_path / "d")["complete"] and digest in cli("verify", tmp_path / "d").stdout


@pytest.mark.slow
def test_a_suite_on_slurm_runs_side_by_side_and_reports_a_failure(slurm, tmp_path):
    (tmp_path / "suite.toml").write_text(
        "policy = 'demo:hopper'\nepisodes = 2\nrun.executor = 'slurm'\nslurm.cpus = 1\n[tasks]\n"
        "good.env.id = 'Hopper-v4'\nunstable.env = { id = 'Hopper-v4', kwargs.reset_noise_scale = 1e12 }\n"
        "refused = { env.id = 'Hopper-v4', slurm.partition = 'nowhere' }\n"
    )
    done = cli("collect", "suite.toml", "-o", "out", status=1, cwd=tmp_path)
    assert done.stderr.partition("\nHopper-v4: ")[0].count("Submitted") == 2  # before any progress
    assert "Slurm refused" in done.stderr and "became unstable" in done.stderr
    assert done.stdout.splitlines()[1].endswith("complete")


@pytest.mark.slow
def test_a_slurm_job_that_is_cancelled_is_reported(slurm, tmp_path):
    flags = ["--steps", "1B", "--executor", "slurm", "--set", "slurm.cpus=1"]
    launcher = start_cli("collect", "demo:hopper", "-o", tmp_path / "d", *flags, cwd=tmp_path)
    job = re.search(r"Submitted Slurm job (\d+)", launcher.stderr.readline())[1]
    wait_for(lambda: ask("squeue", "--noheader", "--states=RUNNING", "--jobs", job))
    with pytest.raises(subprocess.TimeoutExpired):  # By now it has asked squeue, and must still be waiting.
        launcher.wait(8)
    ask("scancel", "--signal=KILL", "--full", job)
    errors = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == 1 and f"job {job}" in errors.splitlines()[-1] and "cancelled or killed" in errors


RAY_CLUSTER = """
import sys, time
from unittest import mock
from ray._raylet import GcsClient
from ray.cluster_utils import Cluster
# Even without a dashboard or usage statistics, this process would ask cloud metadata servers where it is running.
mock.patch("ray._private.node.Node.start_api_server").start()
options = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 2**27}
cluster = Cluster(initialize_head=True, head_node_args={**options, "include_dashboard": False})
second = cluster.add_node(**options)
print(cluster.address, flush=True)
for order in sys.stdin:
    if order == "drain\\n":
        preemption, deadline_ms = 2, int(time.time() + 600) * 1000
        GcsClient(address=cluster.address).drain_node(second.node_id, preemption, "a test", deadline_ms)
        print("draining", flush=True)
    else:
        cluster.remove_node(second, allow_graceful=False)
        print("killed", flush=True)
cluster.shutdown()
"""


@pytest.fixture
def ray_settings(monkeypatch):
    with tempfile.TemporaryDirectory() as short_path:  # Ray's sockets go there, and their paths are limited
        os.mkdir(f"{short_path}/ray")
        monkeypatch.setenv("RAY_TMPDIR", short_path)
        monkeypatch.setenv("HOME", short_path)  # for the token that it generates
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # makes it use loopback alone
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield


@pytest.mark.slow
def test_ray_with_a_node_killed(ray_settings, reference, tmp_path):
    recipe, digest = reference
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RAY_CLUSTER], **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        options = ["--executor", "ray", "--set", f"ray.address={address}", "--set", "ray.jobs=2"]
        launcher = start_cli("collect", recipe, "-o", tmp_path, *options)
        wait_for(lambda: launcher.poll() or {int(path.name[:9]) % 2 for path in shards(tmp_path)} == {0, 1})
        assert launcher.poll() is None, launcher.stderr.read()
        assert listening_addresses(cluster.pid) == LOOPBACK
        print(file=cluster.stdin, flush=True)
        assert cluster.stdout.readline() == "killed\n" and not info(tmp_path)["complete"]
        output, errors = launcher.communicate(timeout=400)
    assert launcher.returncode == 0 and digest in output, errors


@pytest.mark.slow
def test_ray_with_a_node_drained_and_with_cuda_but_no_gpu(ray_settings, tmp_path):
    folder = tmp_path / "d"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", RAY_CLUSTER], **pipes) as cluster:
        address = cluster.stdout.readline().strip()
        assert address.startswith("127.0.0.1:")
        command = ["collect", *toy("Counter-v0", delay=0.001), "--steps", "1B", "-o", folder, "--executor", "ray"]
        command += ["--set", f"ray.address={address}", "--set", "ray.jobs=2", "--set", "run.shard_seconds=0.2"]
        assert "Set ray.gpus" in cli(*command, "--device", "cuda", status=2).stderr and not folder.exists()

        launcher = start_cli(*command)
        try:
            wait_for(lambda: launcher.poll() or {int(path.name[:9]) % 2 for path in shards(folder)} == {0, 1})
            first_tasks = processes_at_work(folder)
            assert len(first_tasks) == 2 and listening_addresses(cluster.pid) == LOOPBACK
            print("drain", file=cluster.stdin, flush=True)
            assert cluster.stdout.readline() == "draining\n"
            # A machine that shuts down sends this to every process. One task can go on, on the node that is left.
            for task in first_tasks:
                os.kill(task, signal.SIGTERM)
            wait_for(lambda: launcher.poll() or processes_at_work(folder) - first_tasks)
            stored = len(shards(folder))
            wait_for(lambda: launcher.poll() or len(shards(folder)) > stored + 2)
            assert launcher.poll() is None, launcher.stderr.read()
        finally:
            launcher.terminate()
            launcher.communicate()


def processes_at_work(folder):
    """Their ids are in the names of the files with which they announce themselves."""
    return {int(path.name.split("-")[2]) for path in folder.glob(".rollpack-*.run")}
