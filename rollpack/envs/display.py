"""Lets environments draw their own pictures on a machine without a screen."""

import importlib
import os
import sys
from typing import Any


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def renders_off_screen(env_kwargs: dict[str, Any]) -> bool:
    return env_kwargs.get("render_mode") not in (None, "human")


def choose_mujoco_backend() -> None:
    """Left alone, Gymnasium and DeepMind Control would try to open a window. Workers inherit the choice."""
    if has_display():
        return
    from rollpack.envs.mujoco.camera import find_driver

    os.environ["MUJOCO_GL"] = backend = find_driver().backend
    # DeepMind Control reads the variable as this module is imported.
    chooser = sys.modules.get("dm_control._render")
    if chooser is not None and backend != chooser.BACKEND:
        importlib.reload(chooser)
