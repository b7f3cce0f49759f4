"""Stops the clock with which MuJoCo times each stage of a step. It takes up to a third of a small model's step."""

import ctypes
import functools
import sys
from contextlib import suppress
from types import ModuleType


def stop_profiling_clock() -> None:
    """Stops it for the whole process, if that has imported MuJoCo. So this must never run in the user's own."""
    if mujoco := sys.modules.get("mujoco"):
        _stop_once(mujoco)


@functools.cache
def _stop_once(mujoco: ModuleType) -> None:
    # These names are private, and a MuJoCo that lacks them is only slower.
    with suppress(AttributeError, ValueError):
        # A clock of the environment's own stays. `set_mjcb_time(None)` would only put the default one back.
        if mujoco.get_mjcb_time() is None:
            ctypes.c_void_p.in_dll(ctypes.CDLL(mujoco._callbacks.__file__), "mjcb_time").value = None
