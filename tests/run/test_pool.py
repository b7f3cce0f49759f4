"""One pool serves all sources and tasks of a command."""

import re
import signal
import sys

import pytest
import tomli_w
from helpers import TOYS, WATCHED, cli, info, start_cli, wait_for

import rollpack
from rollpack.collectors.seeds import Seeds
from rollpack.dataset.storage.opening import open_dataset
from rollpack.replay.verifying import compare_with_replay
from rollpack.run import pool
from rollpack.run.ids import ListedIds, MissingIds


@pytest.fixture
def started(monkeypatch):
    """The worker processes that have been started to collect, and not to check."""
    processes = []

    class Counted(pool.WorkerProcess):
        def __init__(self, slot, work):
            super().__init__(slot, work)
            if isinstance(work.ids, MissingIds):
                processes.append(self.process)

    monkeypatch.setattr(pool, "WorkerProcess", Counted)
    return processes


def recipe(folder, **keys):
    path = folder / "recipe.toml"
    path.write_text(tomli_w.dumps({"policy": "random", "episodes": 1, "run": {"workers": 2}, **keys}))
    return path


def watched(note, awaited=""):
    return {"imports": [WATCHED], "env": {"id": "Watched-v0", "kwargs": {"note": str(note), "awaited": str(awaited)}}}


@pytest.mark.slow
def test_workers_outlive_sources_and_tasks_and_no_digest_changes(tmp_path, started):
    tasks = {
        "pole": {"env": {"id": "CartPole-v1"}, "sources": {name: {"episodes": 3} for name in "abcdef"}},
        "hopper": {
            "policy": "demo:hopper",
            "steps": 300,
            "episodes": 9,
            "env": {"id": "mujoco_hopper", "max_episode_steps": 40},
        },
        "lake": {"env": {"id": "FrozenLake-v1"}, "episodes": 20},
        "pong": {"policy": "demo:pong", "episodes": 2, "env": {"id": "atari_pong", "max_episode_steps": 30}},
    }
    together = rollpack.collect(recipe(tmp_path, tasks=tasks), tmp_path / "together")
    assert len(started) == 2 and all(process.returncode == 0 for process in started)
    for name, task in tasks.items():
        alone = rollpack.collect(recipe(tmp_path, **task, run={"workers": 1}), tmp_path / name)
        assert together[name].digest == alone.digest


def test_a_free_core_takes_up_the_next_tasks_while_a_long_game_goes_on(tmp_path):
    # The first game cannot end until the last has begun.
    tasks = {
        "long": watched(tmp_path / "a", tmp_path / "c"),
        "b": watched(tmp_path / "b"),
        "c": watched(tmp_path / "c"),
    }
    path = recipe(tmp_path, tasks=tasks, run={"workers": 2, "timeout_seconds": 100})
    assert [len(data) for data in rollpack.collect(path, tmp_path / "out").values()] == [1, 1, 1]


def test_the_closing_check_waits_until_workers_have_closed_their_environments(tmp_path):
    env = {"id": "Licensed-v0", "kwargs": {"licence": str(tmp_path / "licence")}}
    rollpack.collect(recipe(tmp_path, imports=[WATCHED], env=env), tmp_path / "out")
    assert not list(tmp_path.glob("licence*"))


def test_one_process_checks_or_replays_all_sources_of_a_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    processes, start = [], pool.WorkerProcess
    monkeypatch.setattr(pool, "WorkerProcess", lambda slot, work: processes.append(work) or start(slot, work))
    (tmp_path / "sweep.py").write_text("def make(*spaces, action):\n    return lambda *_: (action, None)\n")
    sources = {f"push{action}": {"kwargs": {"action": action}} for action in (0, 1)}
    path = recipe(tmp_path, policy="py:sweep.py:make", sources=sources, env={"id": "CartPole-v1"})
    data = rollpack.collect(path, tmp_path / "out")
    assert not compare_with_replay(open_dataset(data.path), None, workers=1).differences
    assert sum(isinstance(work.ids, ListedIds) for work in processes) == 2


MEDDLING = """
import gymnasium.envs.classic_control as tasks
import sys

if "rollpack.run.worker" in sys.modules:
    step = tasks.CartPoleEnv.step
    tasks.CartPoleEnv.step = lambda env, action: step(env, 0)
"""


@pytest.mark.slow
def test_one_tasks_code_does_not_reach_the_workers_of_another(tmp_path):
    (tmp_path / "meddling.py").write_text(MEDDLING)
    tasks = {"first": {"imports": [str(tmp_path / "meddling.py")]}, "second": {}}
    path = recipe(tmp_path, tasks=tasks, env={"id": "CartPole-v1"}, run={"workers": 1})
    made = rollpack.collect(path, tmp_path / "out")
    alone = rollpack.collect("random", tmp_path / "alone", env="CartPole-v1", episodes=1)
    assert made["first"].digest != made["second"].digest == alone.digest


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["raise", "deadlock"])
def test_a_failing_task_stops_its_own_sources_and_no_other_task(tmp_path, fault):
    broken = {"id": "Counter-v0", "kwargs": {"fault": fault, "bad_seed": Seeds(0, "a").start_of(17).env_seed}}
    sources = {"a": {"episodes": 40}, "endless": {"episodes": 10**9}}
    tasks = {"before": {}, "broken": {"imports": [TOYS], "env": broken, "sources": sources}, "after": {}}
    path = recipe(tmp_path, tasks=tasks, env={"id": "CartPole-v1"}, run={"workers": 2, "timeout_seconds": 5})
    assert "broken: Counter-v0 a, episode 17" in cli("collect", path, "-o", tmp_path / "out", status=1).stderr
    assert [info(tmp_path / "out" / name)["complete"] for name in tasks] == [True, False, True]


@pytest.mark.slow
def test_a_signal_leaves_every_open_task_with_its_episodes_and_ready_to_go_on(tmp_path):
    tasks = {name: watched(tmp_path / name, tmp_path / "go") for name in "abcde"}
    command = ["collect", recipe(tmp_path, tasks=tasks), "-o", tmp_path / "out"]
    process = start_cli(*command)
    wait_for(lambda: (tmp_path / "a").exists() and (tmp_path / "b").exists())
    process.send_signal(signal.SIGINT)
    assert "Finished episodes are kept" in process.communicate(timeout=60)[1] and process.returncode == 130
    assert not list((tmp_path / "out").glob("*/.rollpack-*"))
    (tmp_path / "go").touch()
    cli(*command)
    assert len({data.digest for data in map(rollpack.load, (tmp_path / "out" / name for name in tasks))}) == 1


@pytest.mark.slow
def test_a_dry_run_knows_that_one_game_needs_one_core_and_that_tasks_overlap(tmp_path):
    tasks = {name: {} for name in "abc"}
    env = {"id": "Pendulum-v1", "max_episode_steps": 2_000_000}
    plan = cli("collect", recipe(tmp_path, tasks=tasks, env=env, run={"workers": 64}), "-o", tmp_path, "--dry-run")

    def seconds(before):
        times = re.findall(rf"{before} ([\d:]+)", plan.stdout)
        return [sum(int(part) * 60**power for power, part in enumerate(text.split(":")[::-1])) for text in times]

    alone, [in_all] = seconds("2,000,000 steps:"), seconds("In all: at most")
    # No step of Gymnasium's Pendulum takes less than 5 microseconds, so more cores cannot have been counted.
    assert len(alone) == 3 and min(alone) >= 10
    assert max(alone) <= in_all < sum(alone) - min(alone)
