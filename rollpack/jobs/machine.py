"""What this machine offers, and what a shard records about it."""

import importlib.metadata
import math
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rollpack.errors import InputError, import_extra
from rollpack.version import NUMERICS_REVISION, __version__


def usable_cores(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """Within this process's affinity, its cgroups' CPU quotas and its Slurm allocation."""
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    limits += map(math.ceil, _quotas(cgroups, membership))
    if (allocated := os.environ.get("SLURM_CPUS_PER_TASK", "")).isdecimal():
        limits.append(int(allocated))
    return max(1, min(limits))


def _quotas(cgroups: Path, membership: Path) -> Iterator[float]:
    for line in membership.read_text().splitlines() if membership.is_file() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        relative = Path(group.lstrip("/"))
        for level in (relative, *relative.parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = " ".join((cgroups / controllers / level / name).read_text() for name in names).split()
                if int(quota) > 0:
                    yield int(quota) / int(period)


def choose_devices(choice: str) -> list[str]:
    """The devices that workers take in turn."""
    if choice == "cpu":
        return ["cpu"]
    try:
        count = import_extra("torch", "torch", "--device cuda").cuda.device_count()
    except InputError:
        if choice == "cuda":
            raise
        count = 0
    if choice == "cuda" and not count:
        raise InputError(
            "--device cuda needs a GPU, and torch sees none. Check `nvidia-smi`, CUDA_VISIBLE_DEVICES and that torch "
            "is a CUDA build, or use --device cpu."
        )
    return [f"cuda:{index}" for index in range(count)] or ["cpu"]


def versions(libraries: Iterable[str], device: str = "cpu") -> dict[str, str]:
    found = {"rollpack": __version__, "numerics": str(NUMERICS_REVISION), "cpu": _cpu_model()}
    for library in sorted({"numpy", *libraries}):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    found["device"] = "cpu" if device == "cpu" else importlib.import_module("torch").cuda.get_device_name(device)
    return found


def differences(recorded: Iterable[dict[str, str]], current: dict[str, str]) -> list[str]:
    """Only of what both know: a replay has no policy, and a mixture's sources need different libraries."""
    return sorted(
        {
            f"{key} was {made_with[key]} and is now {value}"
            for made_with in recorded
            for key, value in current.items()
            if made_with.get(key, value) != value
        }
    )


def _cpu_model() -> str:
    facts: dict[str, str] = {}
    with suppress(OSError), open("/proc/cpuinfo") as file:
        for line in iter(file.readline, "\n"):
            if not line:
                break
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    # Virtual machines hide the model behind one name; the widest vector unit is what chooses kernels.
    vectors = [flag for flag in ("avx512f", "avx2") if flag in facts.get("flags", "").split()][:1]
    return " ".join([facts.get("model name") or platform.processor(), platform.machine(), *vectors]).strip()
