"""The libraries and hardware that a shard was made with. Any of them can change the last bits of an episode."""

import functools
import hashlib
import importlib.metadata
import math
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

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

# With this many arguments for each function, glibc's variants with and without FMA differ in about thirty results.
_ARGUMENT_COUNT = 2**13
_GOLDEN_RATIO = 0.6180339887498949

# That is enough to get from an environment, through an adapter's task, to the physics engine.
_ATTRIBUTE_DEPTH = 3
# These are recorded anyway, under these same names. Looking up any other takes a fifth of a second.
_WELL_KNOWN = {"gymnasium", "mujoco"}
_LEFT_OUT = {"numpy", "rollpack", "typing_extensions", *sys.stdlib_module_names}


def current(libraries: Iterable[str], device: Device = CPU) -> dict[str, str]:
    """The versions of this machine, as a shard records them. Libraries that are not installed are left out."""
    found = {"rollpack": __version__, "numerics": str(NUMERICS_REVISION), "cpu": _cpu_model()}
    found["libm"] = _libm_fingerprint()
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


@functools.cache
def _libm_fingerprint() -> str:
    """A fingerprint of the C library's maths, which MuJoCo and most other simulators call.

    glibc has several variants of each function, and picks one by the processor. They round otherwise for about one
    argument in two thousand, which a simulation soon magnifies. The fingerprint begins with the architecture, since a
    simulator's build for another one may also round otherwise.
    """
    fractions = np.arange(1, _ARGUMENT_COUNT + 1) * _GOLDEN_RATIO % 1
    small, large = fractions.tolist(), (8 * fractions - 4).tolist()
    # Python's functions call the C library. Most of NumPy's do not, but the MuJoCo tasks use its sine and cosine.
    results = [
        *(list(map(function, large)) for function in (math.sin, math.cos, math.tan, math.exp, math.expm1, math.cbrt)),
        *(list(map(function, small)) for function in (math.asin, math.acos, math.log, math.log1p)),
        *(list(map(function, small, large)) for function in (math.atan2, math.pow)),
        np.sin(large),
        np.cos(large),
    ]
    return f"{platform.machine()} {hashlib.sha256(np.array(results, '<f8').tobytes()).hexdigest()[:8]}"


def packages_behind(objects: Iterable[Any]) -> list[str]:
    """The installed packages that define the objects or their attributes, or that the defining modules import."""
    modules = _defining_modules(list(objects))
    for name in list(modules):
        if _top_level(name) not in _LEFT_OUT and name in sys.modules:
            modules.update(map(_module_of, list(vars(sys.modules[name]).values())))
    top_levels = set(map(_top_level, modules)) - _LEFT_OUT - {"__main__"}
    if top_levels <= _WELL_KNOWN:
        return sorted(top_levels)
    packages_by_module = importlib.metadata.packages_distributions()
    return sorted({package for name in top_levels for package in packages_by_module.get(name, [name])})


def _defining_modules(level: list[Any]) -> set[str]:
    modules = set()
    for _ in range(_ATTRIBUTE_DEPTH):
        attributes: dict[int, Any] = {}
        for value in level:
            modules.add(_module_of(value))
            modules.update(map(_module_of, type(value).__mro__))
            if type(value).__dictoffset__ and not isinstance(value, ModuleType | type):
                attributes.update({id(attribute): attribute for attribute in vars(value).values()})
        level = list(attributes.values())
    return modules


def _module_of(value: Any) -> str:
    """The module that defines a value. It asks the type where it can, so that no lazy module gets imported."""
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__"))
    is_definition = issubclass(type(value), (type, FunctionType, BuiltinFunctionType))
    return str(getattr(value if is_definition else type(value), "__module__", None) or "builtins")


def _top_level(module: str) -> str:
    return module.partition(".")[0]
