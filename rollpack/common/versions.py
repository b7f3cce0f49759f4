"""The libraries and hardware that a shard was made with. Any of them can change the last bits of an episode."""

import functools
import importlib.metadata
import platform
from collections.abc import Iterable
from contextlib import suppress

from rollpack.common import libm
from rollpack.common.device import CPU, Device
from rollpack.version import NUMERICS_REVISION, __version__

# These entries describe rollpack itself.
OWN_KEYS = ("rollpack", "numerics")
HARDWARE = frozenset({"cpu", "device"})
# Each other entry is the name of a package.
DESCRIPTIONS = {
    "numerics": "The revision of rollpack's arithmetic (numerics)",
    "cpu": "The processor (cpu)",
    "device": "Where the network ran (device)",
    "libm": "The C library's maths (libm)",
    "rom_sha256": "The game's ROM (rom_sha256)",
    "renderer": "What drew the pictures (renderer)",
}


def current(libraries: Iterable[str], device: Device = CPU) -> dict[str, str]:
    """Libraries that are not installed are left out."""
    found = {"rollpack": __version__, "numerics": str(NUMERICS_REVISION), "cpu": _cpu_model()}
    found["libm"] = libm.fingerprint()
    for library in sorted({"numpy", *libraries}):
        version = _version_of(library)
        if version is not None:
            found[library] = version
    found["device"] = device.model
    return found


@functools.cache
def _version_of(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None


def changes(recorded: Iterable[dict[str, str]], now: dict[str, str]) -> list[str]:
    """Compares the entries that both sides have, since sources differ in their libraries and a replay needs fewer."""
    found = set()
    for then in recorded:
        for key in then.keys() & now.keys():
            if then[key] != now[key]:
                found.add(f"{key} was {then[key]} and is now {now[key]}")
    return sorted(found)


def _cpu_model() -> str:
    facts = _first_processor()
    words = [facts.get("model name") or platform.processor(), platform.machine()]
    # Virtual machines give many models one name. Libraries choose kernels by the widest vector unit, so it is added.
    flags = facts.get("flags", "").split()
    if "avx512f" in flags:
        words.append("avx512f")
    elif "avx2" in flags:
        words.append("avx2")
    return " ".join(words).strip()


@functools.cache
def _first_processor() -> dict[str, str]:
    facts = {}
    with suppress(OSError), open("/proc/cpuinfo") as file:
        for line in file:
            if line == "\n":
                break
            key, _, value = line.partition(":")
            facts[key.strip()] = value.strip()
    return facts
