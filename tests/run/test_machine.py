import os

import proclimits
import pytest

from rollpack.run import machine


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("3:cpu,cpuacct:/j\n2:memory:/j", {"j/cpu.cfs_quota_us": "400000", "j/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu.cfs_quota_us": "-1", "cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_cgroup_quotas(tmp_path, monkeypatch, request, membership, files, cores):
    """The real library reads these files in place of the kernel's, on a machine of 16 cores."""
    file_system = "cgroup2 cgroup2 rw" if membership.startswith("0::") else "cgroup cgroup rw,cpu,cpuacct"
    kernel_files = {
        "_PROC_SELF_CGROUP": membership,
        "_PROC_SELF_MOUNTINFO": f"30 20 0:26 / {tmp_path} rw - {file_system}",
        "_SYS_CPU_ONLINE": "0-15",
    }
    for name, text in (files | kernel_files | {"cgroup.controllers": "cpu"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    for name in kernel_files:
        monkeypatch.setattr(f"proclimits._cgroup.{name}", tmp_path / name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    proclimits.clear_cache()
    request.addfinalizer(proclimits.clear_cache)
    assert machine.usable_cores() == cores


def test_a_slurm_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert machine.usable_cores() == 1


def test_affinity():
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert machine.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)
