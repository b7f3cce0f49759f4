"""Renders MuJoCo scenes without a display, through EGL or OSMesa."""

import copy
import functools
import os
import subprocess
import sys
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import mujoco
import numpy as np

from rollpack.envs.mujoco.detail import FONT_SCALE, SufficientDetail
from rollpack.envs.mujoco.model_factors import Target
from rollpack.envs.mujoco.opengl import own_context
from rollpack.errors import InputError, suggestion

BACKENDS = ("egl", "osmesa")
_DEFAULT_SIZE = (64, 64)
_DEFAULT_CAMERA = "track"
_MOST_GEOMS = 10_000
_RENDERING_TRIAL = """
import mujoco, os
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 100)
from OpenGL import GL
print(", ".join(GL.glGetString(name).decode() for name in (GL.GL_RENDERER, GL.GL_VERSION)), flush=True)
os._exit(0)
"""
# Mesa's renderers of these names run on the CPU.
_SOFTWARE_RENDERERS = ("llvmpipe", "softpipe")


class Driver(NamedTuple):
    """An OpenGL backend that works here, and what draws through it."""

    backend: str
    name: str  # This is what OpenGL calls its renderer, followed by its version.

    @property
    def description(self) -> str:
        return f"{self.backend}: {self.name}"

    @property
    def is_software(self) -> bool:
        return self.name.startswith(_SOFTWARE_RENDERERS)


def joint_state(data: mujoco.MjData) -> np.ndarray:
    return np.concatenate([data.qpos, data.qvel])


@functools.cache
def find_driver() -> Driver:
    """Finds the first OpenGL backend that works. If the user has chosen one, only that is tried."""
    variables = [os.environ.get(name, "").lower() for name in ("MUJOCO_GL", "PYOPENGL_PLATFORM")]
    chosen = [name for name in variables if name in BACKENDS]
    for backend in chosen[:1] or BACKENDS:
        # Each is tried in a process of its own, since PyOpenGL cannot switch once it has loaded one.
        environment = os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
        trial = subprocess.run([sys.executable, "-P", "-c", _RENDERING_TRIAL], env=environment, capture_output=True)
        if trial.returncode == 0:
            return Driver(backend, trial.stdout.decode().splitlines()[-1])
    raise InputError(
        "MuJoCo cannot render here. Install OSMesa (Debian and Ubuntu: apt-get install libosmesa6) or a GPU's EGL "
        "driver, and leave MUJOCO_GL unset."
    )


def camera_number(wanted: str | int, names: list[str]) -> int:
    if isinstance(wanted, int) and 0 <= wanted < len(names):
        return wanted
    if wanted not in names:
        listed = ", ".join(f"{name or 'unnamed'} ({number})" for number, name in enumerate(names)) or "none"
        raise InputError(f"The model has no camera {wanted}.{suggestion(str(wanted), names)} It has: {listed}.")
    return names.index(wanted)


class _Renderer(NamedTuple):
    """The objects that one process draws a camera's pictures with."""

    context: mujoco.MjrContext
    scene: mujoco.MjvScene
    detail: SufficientDetail | None


class Camera:
    """Takes pictures of an MjData, from any of its model's cameras, which share one copy of the meshes and textures.

    Shadows and reflections are left out, as in software they take most of the time.
    """

    def __init__(self, env: Any, size: Sequence[int] | None, varied: Sequence[Target] = (), fast: bool = True) -> None:
        """`varied` are the parts of the model that differ by episode. Each picture takes them from its data's model."""
        self._varied, self._fast = varied, fast
        # A model without the default camera is seen from where Gymnasium's own viewer starts.
        self._free_view = getattr(getattr(env, "mujoco_renderer", None), "default_cam_config", None) or {}
        self.size = tuple(size or _DEFAULT_SIZE)
        self._look_at(env.model)
        self.driver = find_driver()

    def for_model(self, model: mujoco.MjModel) -> "Camera":
        """A camera with these settings for another model. It keeps a copy, so later changes to that do not show."""
        camera = copy.copy(self)
        camera._varied = ()
        camera._look_at(model)
        return camera

    def number_of(self, wanted: str | int | None) -> int | None:
        """The number of one of the model's cameras, or None for the free one."""
        wanted = _DEFAULT_CAMERA if wanted is None and _DEFAULT_CAMERA in self.names else wanted
        return None if wanted is None else camera_number(wanted, self.names)

    def _look_at(self, original: mujoco.MjModel) -> None:
        self._model = model = copy.copy(original)
        self.names = [model.camera(index).name for index in range(model.ncam)]
        model.vis.global_.offheight, model.vis.global_.offwidth = self.size
        model.vis.quality.shadowsize = 0
        self._renderer: _Renderer | None = None

    def __getstate__(self) -> dict[str, Any]:
        # OpenGL's objects belong to one process, so each worker makes its own.
        return {**self.__dict__, "_renderer": None}

    def __call__(self, data: mujoco.MjData, wanted: str | int | None) -> np.ndarray:
        with own_context(self.driver.backend):
            self._renderer = self._renderer or self._make_renderer()
            return self._draw(self._renderer, data, wanted)

    def _draw(self, renderer: _Renderer, data: mujoco.MjData, wanted: str | int | None) -> np.ndarray:
        context, scene, detail = renderer
        for target in self._varied:
            target.write(self._model, target.read(data.model))
        view = self._view(wanted)
        mujoco.mjv_updateScene(self._model, data, mujoco.MjvOption(), None, view, mujoco.mjtCatBit.mjCAT_ALL, scene)
        height, width = self.size
        area = mujoco.MjrRect(0, 0, width, height)
        picture = np.empty((height, width, 3), np.uint8)
        with detail.applied_to(scene) if detail else nullcontext():
            mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, context)  # Another context may have been used.
            mujoco.mjr_render(area, scene, context)
        mujoco.mjr_readPixels(picture, None, area, context)
        return picture[::-1]  # OpenGL gives the bottom row first.

    def _make_renderer(self) -> _Renderer:
        context = mujoco.MjrContext(self._model, FONT_SCALE)
        weakref.finalize(self, _free, context, self.driver.backend).atexit = False
        scene = mujoco.MjvScene(self._model, _MOST_GEOMS)
        scene.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
        scene.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        detail = SufficientDetail(self._model, context, self.size) if self._fast else None
        return _Renderer(context, scene, detail)

    def _view(self, wanted: str | int | None) -> mujoco.MjvCamera:
        view = mujoco.MjvCamera()
        mujoco.mjv_defaultFreeCamera(self._model, view)
        number = self.number_of(wanted)
        if number is None:
            for key, value in self._free_view.items():
                setattr(view, key, value)
        else:
            view.type = mujoco.mjtCamera.mjCAMERA_FIXED
            view.fixedcamid = number
        return view


class CameraForEachModel:
    """Takes pictures where each episode's environment is made with other arguments, which may give another model."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        self._by_data: weakref.WeakKeyDictionary[mujoco.MjData, Camera] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return CameraForEachModel, (self._camera,)

    def __call__(self, data: mujoco.MjData, wanted: str | int | None) -> np.ndarray:
        if data not in self._by_data:
            self._by_data[data] = self._camera.for_model(data.model)
        return self._by_data[data](data, wanted)


@dataclass(frozen=True)
class View:
    """Takes the pictures of one column."""

    camera: Camera | CameraForEachModel
    name: str | int | None
    is_turned: bool

    def __call__(self, data: mujoco.MjData) -> np.ndarray:
        picture = self.camera(data, self.name)
        return picture[::-1, ::-1] if self.is_turned else picture


def _free(context: mujoco.MjrContext, backend: str) -> None:
    """Left to itself, it would delete the objects of those numbers in whichever OpenGL context is current."""
    with own_context(backend):
        context.free()
