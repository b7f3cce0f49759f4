"""The cores and GPUs that this process may use."""

import math
import os

import proclimits

from rollpack.errors import InputError, import_extra


def usable_cores() -> int:
    """As many as its affinity, its cgroups and its Slurm allocation all allow."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    cgroup_limit = proclimits.get_cpu_limit()
    if cgroup_limit is not None:
        limits.append(math.ceil(cgroup_limit))
    allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
    if allocated.isdecimal():
        limits.append(int(allocated))
    return max(1, min(limits))


def choose_devices(choice: str) -> list[str]:
    """The devices that workers take in turn. `choice` is the recipe's `run.device`."""
    if choice == "cpu":
        return ["cpu"]
    try:
        gpu_count = import_extra("torch", "torch", "--device cuda").cuda.device_count()
    except InputError:
        if choice == "cuda":
            raise
        gpu_count = 0
    if choice == "cuda" and not gpu_count:
        raise InputError(
            "--device cuda needs a GPU, and torch sees none. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and that torch "
            "is a CUDA build, or use --device cpu."
        )
    return [f"cuda:{index}" for index in range(gpu_count)] or ["cpu"]


def device_standing_in_for_nodes(choice: str) -> str:
    """For work that this machine does on behalf of a cluster's nodes. A login node may have no GPU."""
    return choose_devices("cpu" if choice == "cpu" else "auto")[0]
