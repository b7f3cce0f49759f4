"""Renders MuJoCo scenes without a display, through EGL or OSMesa."""

import atexit
import copy
import functools
import importlib
import os
import subprocess
import sys
from collections.abc import Sequence
from typing import Any

import mujoco
import numpy as np

from rollpack.errors import InputError, suggestion

_BACKENDS = ("egl", "osmesa")
_DEFAULT_SIZE = (64, 64)
_TRIAL = """
import mujoco, os
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100)
os._exit(0)
"""


def joint_state(data: mujoco.MjData) -> np.ndarray:
    return np.concatenate([data.qpos, data.qvel])


@functools.cache
def find_backend() -> str:
    """Each is tried in a process of its own, since PyOpenGL keeps to the first that it has met."""
    chosen = [os.environ.get(name, "").lower() for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM")]
    for backend in [name for name in chosen if name in _BACKENDS][:1] or _BACKENDS:
        environment = os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
        if subprocess.run([sys.executable, "-P", "-c", _TRIAL], env=environment, capture_output=True).returncode == 0:
            return backend
    raise InputError(
        "MuJoCo cannot render here. Install OSMesa (Debian and Ubuntu: apt-get install libosmesa6) or a GPU's EGL "
        "driver, and leave MUJOCO_GL unset."
    )


class Camera:
    """Called with an MjData. Shadows and reflections are left out: in software they take most of the time."""

    def __init__(self, env: Any, size: Sequence[int] | None, name: str | None) -> None:
        self._model = model = copy.copy(env.model)
        names = [model.camera(index).name for index in range(model.ncam)]
        if name is not None and name not in names:
            raise InputError(
                f"The model has no camera {name}.{suggestion(name, names)} It has: {', '.join(names) or 'none'}."
            )
        self._fixed = names.index(name or "track") if (name or "track") in names else None
        self._free_view = getattr(getattr(env, "mujoco_renderer", None), "default_cam_config", None) or {}
        self.size, self.backend = tuple(size or _DEFAULT_SIZE), find_backend()
        model.vis.global_.offheight, model.vis.global_.offwidth = self.size
        model.vis.quality.shadowsize = 0
        self._tools: tuple[Any, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tools": ()}

    def _open(self) -> tuple[Any, ...]:
        os.environ["PYOPENGL_PLATFORM"] = self.backend
        os.environ.setdefault("LP_NUM_THREADS", "0")  # one thread, like the rest of a worker
        window = _window(self.backend)
        context, scene = mujoco.MjrContext(self._model, 100), mujoco.MjvScene(self._model, 10_000)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)
        scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        view = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(self._model, view)
        if self._fixed is None:
            for key, value in self._free_view.items():
                setattr(view, key, value)
        else:
            view.type, view.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, self._fixed
        return window, context, scene, view

    def __call__(self, data: mujoco.MjData) -> np.ndarray:
        window, context, scene, view = self._tools = self._tools or self._open()
        window.make_current()
        mujoco.mjv_updateScene(self._model, data, mujoco.MjvOption(), None, view, mujoco.mjtCatBit.mjCAT_ALL, scene)
        area, picture = mujoco.MjrRect(0, 0, *self.size[::-1]), np.empty((*self.size, 3), np.uint8)
        mujoco.mjr_render(area, scene, context)
        mujoco.mjr_readPixels(picture, None, area, context)
        return picture[::-1]


@functools.cache
def _window(backend: str) -> Any:
    """One for the process, freed before the interpreter takes its library apart."""
    window = importlib.import_module(f"mujoco.{backend}").GLContext(8, 8)
    window.make_current()
    atexit.register(window.free)
    return window
