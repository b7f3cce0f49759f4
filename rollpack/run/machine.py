"""The cores that this process may use."""

import math
import os

import proclimits


def usable_cores() -> int:
    """The number of cores that its affinity, its cgroups and its Slurm allocation all allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    cgroup_limit = proclimits.get_cpu_limit()
    if cgroup_limit is not None:
        limits.append(math.ceil(cgroup_limit))
    allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if allocated.isdecimal():
        limits.append(int(allocated))
    return max(1, min(limits))
