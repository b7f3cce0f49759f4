import os

import pytest
import torch
from helpers import job_for

from rollpack.jobs import machine, pool
from rollpack.jobs.planner import Planner


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        (
            "3:cpu,cpuacct:/j\n2:memory:/j",
            {"cpu,cpuacct/j/cpu.cfs_quota_us": "400000", "cpu,cpuacct/j/cpu.cfs_period_us": "100000"},
            4,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cgroup_quotas(tmp_path, monkeypatch, membership, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    for name, text in {**files, "membership": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert machine.usable_cores(tmp_path, tmp_path / "membership") == cores


def test_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert machine.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


def test_workers_spread_over_the_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    started = []
    monkeypatch.setattr(pool, "WorkerProcess", lambda _number, _lanes, briefing: started.append(briefing.device))
    job = job_for("demo:hopper", episodes=99)
    planner = Planner(job.recipe.sources["default"].budget, {}, None)
    pool.Pool(job.assignment("default"), planner, tmp_path, machine.choose_devices("auto"), 5)._replenish()
    assert started == ["cuda:0", "cuda:1", "cuda:0", "cuda:1", "cuda:0"]
