"""Records and restores where everything in a MuJoCo scene stands, which is all that its pictures depend on.

A picture cannot be drawn again from qpos. After a step, the poses that it shows are still those of the last substep.
"""

import functools
from typing import Any

import numpy as np

from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.probes import Probe

# The renderer rounds the first group to float32 at once, so nothing is lost by storing that. It computes with the rest.
_FIELDS: dict[str, tuple[np.dtype, tuple[str, ...]]] = {
    "poses/objects": (np.dtype("f4"), ("geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "light_xpos", "light_xdir")),
    "poses/others": (np.dtype("f8"), ("cam_xpos", "cam_xmat", "ten_wrapadr", "ten_wrapnum", "wrap_obj", "wrap_xpos")),
}
POSE_PATHS = tuple(_FIELDS)


def data_of(backend: Any) -> Any:
    """The MjData behind what `Simulator.backend` gives, or None."""
    physics = getattr(getattr(backend, "unwrapped", None), "physics", None)  # DeepMind Control has this.
    data = backend if physics is None else physics.data.ptr
    return data if hasattr(data, "geom_xpos") else None


def pose_probes(example: Any) -> dict[str, Probe]:
    """Probes that record the poses. `example` is the backend of a simulator that has been reset."""
    return {
        path: Probe(Column(dtype, _read(fields, example).shape, extra_row=True), functools.partial(_read, fields))
        for path, (dtype, fields) in _FIELDS.items()
    }


def _read(fields: tuple[str, ...], backend: Any) -> np.ndarray:
    data = data_of(backend)
    # The zero keeps the row from being empty in a model without cameras or tendons.
    return np.concatenate([*(getattr(data, field).ravel() for field in fields), [0]])


def set_poses(backend: Any, rows: Arrays) -> None:
    """Puts a scene into the poses of one step. `rows` has one row of each pose column."""
    data = data_of(backend)
    for path, (_, fields) in _FIELDS.items():
        start = 0
        for array in (getattr(data, field) for field in fields):
            array[...] = rows[path][start : start + array.size].reshape(array.shape)
            start += array.size
