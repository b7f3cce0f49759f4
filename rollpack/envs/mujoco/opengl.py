"""The process's one OpenGL context, which is current only while rollpack draws.

An environment that renders its own observations makes its context current once, and expects it to stay so. It also
frees its objects in whichever context is current.
"""

import atexit
import ctypes
import functools
import importlib
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def own_context(backend: str) -> Iterator[None]:
    """Within this, OpenGL draws with rollpack's context. Afterwards it has the one that it had before, or none."""
    module = _module_of(backend)
    restore = _way_back_in_egl(module) if backend == "egl" else _way_back_in_osmesa(module)
    _context_of(backend).make_current()
    try:
        yield
    finally:
        restore()


@functools.cache
def _module_of(backend: str) -> Any:
    os.environ["PYOPENGL_PLATFORM"] = backend
    os.environ.setdefault("LP_NUM_THREADS", "0")  # Mesa then keeps to one thread, like the rest of a worker.
    return importlib.import_module(f"mujoco.{backend}")


@functools.cache
def _context_of(backend: str) -> Any:
    context = _module_of(backend).GLContext(8, 8)
    atexit.register(context.free)  # It must go while its library is still loaded.
    return context


def _way_back_in_egl(module: Any) -> Callable[[], object]:
    egl = module.EGL
    context = egl.eglGetCurrentContext()
    if not context:
        return lambda: egl.eglMakeCurrent(module.EGL_DISPLAY, egl.EGL_NO_SURFACE, egl.EGL_NO_SURFACE, context)
    surfaces = egl.eglGetCurrentSurface(egl.EGL_DRAW), egl.eglGetCurrentSurface(egl.EGL_READ)
    return functools.partial(egl.eglMakeCurrent, egl.eglGetCurrentDisplay(), *surfaces, context)


def _way_back_in_osmesa(module: Any) -> Callable[[], object]:
    # PyOpenGL's wrappers want the buffer as an array, and only its address is known.
    library = importlib.import_module("OpenGL.platform").PLATFORM.GL
    context = ctypes.cast(module.osmesa.OSMesaGetCurrentContext(), ctypes.c_void_p)
    width, height, layout, buffer = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    kind = ctypes.c_int(module.GL.GL_FLOAT)
    if context:
        library["OSMesaGetColorBuffer"](context, *map(ctypes.byref, (width, height, layout, buffer)))
        library["OSMesaGetIntegerv"](int(module.osmesa.OSMESA_TYPE), ctypes.byref(kind))
    return functools.partial(library["OSMesaMakeCurrent"], context, buffer, kind, width, height)
