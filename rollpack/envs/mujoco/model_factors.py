"""Multiplies a MuJoCo model's arrays by the factors of `env.vary.model`, and recomputes what follows from them."""

import functools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import mujoco
import numpy as np

from rollpack.envs.mujoco.model_arrays import ARRAYS, BOUNDS_FOLLOW, VISIBLE
from rollpack.errors import InputError, abridged, require, suggestion

# The start of an array's name says what its elements are. A degree of freedom goes by the name of its joint.
_ELEMENTS = {
    "actuator": "actuator",
    "body": "body",
    "cam": "camera",
    "dof": "joint",
    "geom": "geom",
    "jnt": "joint",
    "light": "light",
    "mat": "material",
    "pair": "pair",
    "site": "site",
    "tendon": "tendon",
}
_SHAPES_WITH_A_SIZE = [
    int(getattr(mujoco.mjtGeom, f"mjGEOM_{shape}")) for shape in ("SPHERE", "CAPSULE", "ELLIPSOID", "CYLINDER", "BOX")
]
_LISTED_ELEMENTS = 12
# Tasks write into these to place their objects and goals.
_PLACES = ("body_pos", "body_quat", "geom_pos", "geom_quat", "geom_size", "site_pos", "site_quat")


class Target(NamedTuple):
    """The part of a model that one key means."""

    key: str
    array: str
    part: Any  # This indexes the array. It is None for an option that is a single number.

    def read(self, model: mujoco.MjModel) -> Any:
        values = attrgetter(self.array)(model)
        return values if self.part is None else values[self.part].copy()

    def write(self, model: mujoco.MjModel, values: Any) -> None:
        if self.part is None:
            setattr(model.opt, self.array.removeprefix("opt."), values)
        else:
            attrgetter(self.array)(model)[self.part] = values


class ModelFactors:
    """Scales any copy of one model. Factors apply to the values that the model had at first, so they never add up."""

    def __init__(self, model: mujoco.MjModel, keys: Sequence[str]) -> None:
        self.targets = [_target_of(model, key) for key in keys]
        self._originals = [target.read(model) for target in self.targets]
        # An element may have two factors: its own, and that of the whole array.
        self._may_overlap = len({target.array for target in self.targets}) < len(self.targets)

    def scale(self, model: mujoco.MjModel, scratch: mujoco.MjData, factors: Iterable[float]) -> None:
        """Sets a factor for each key. `scratch` is overwritten."""
        if self._may_overlap:
            for target, original in zip(self.targets, self._originals, strict=True):
                target.write(model, original)
            for target, factor in zip(self.targets, factors, strict=True):
                target.write(model, target.read(model) * factor)
        else:  # This gives the same in one pass, which matters where episodes last only a few steps.
            for target, original, factor in zip(self.targets, self._originals, factors, strict=True):
                target.write(model, original * factor)
        mujoco.mj_setConst(model, scratch)


class EnvironmentModel:
    """The model of a Gymnasium environment, whose own code may change it too."""

    def __init__(self, model: mujoco.MjModel, keys: Sequence[str]) -> None:
        self._model = model
        self._factors = ModelFactors(model, keys)
        self._scratch = mujoco.MjData(model)
        self._places = {name: getattr(model, name).copy() for name in _PLACES}
        self._as_scaled: list[Any] = []

    def move_to(self, model: mujoco.MjModel) -> None:
        """Goes on with a copy of the model. Factors still apply to the first one's original values."""
        self._model = model

    def scale(self, factors: Iterable[float]) -> None:
        # Where the last episode has put its goal, say, must not get into what is recomputed.
        for name, values in self._places.items():
            getattr(self._model, name)[...] = values
        model, stat = self._model, self._model.stat
        # MuJoCo may recompute two things that should stay: how pictures are framed, and welds that a task has set.
        framing = stat.extent, stat.center.copy(), stat.meansize
        is_weld = model.eq_type == mujoco.mjtEq.mjEQ_WELD
        welds = model.eq_data[is_weld]
        self._factors.scale(model, self._scratch, factors)
        stat.extent, stat.center, stat.meansize = framing
        model.eq_data[is_weld] = welds
        self._as_scaled = [target.read(self._model) for target in self._factors.targets]

    def require_kept(self, model_now: mujoco.MjModel) -> None:
        """Refuses an environment whose reset has undone a factor."""
        require(model_now is self._model, "env.vary.model has no effect, since each reset builds a new model")
        for target, values in zip(self._factors.targets, self._as_scaled, strict=True):
            require(
                np.array_equal(target.read(self._model), values),
                f"env.vary.model.{target.key} would be undone, since the environment sets those values at each reset. "
                "Name elements that it leaves alone",
            )


def visible_targets(model: mujoco.MjModel, keys: Sequence[str]) -> list[Target]:
    """The parts that a renderer reads from the model, rather than from the poses in its data."""
    targets = [_target_of(model, key) for key in keys]
    return [target for target in targets if target.array in VISIBLE]


def _target_of(model: mujoco.MjModel, key: str) -> Target:
    array = key if key.startswith("opt.") else key.partition(".")[0]
    element = key[len(array) + 1 :]
    where = f"env.vary.model.{key}"
    _require_variable(model, array, where)
    rows: Any = slice(None) if np.ndim(attrgetter(array)(model)) else None
    if element:
        rows = _rows_of(model, array, element, where)
    if array == "geom_size":
        # A plane collides as if it had no end, and a mesh or a height field has its size elsewhere.
        rows = np.arange(model.ngeom)[rows]
        rows = rows[model.geom_type[rows] != mujoco.mjtGeom.mjGEOM_PLANE]
        require(
            len(rows) and np.isin(model.geom_type[rows], _SHAPES_WITH_A_SIZE).all(),
            f"{where}: only spheres, capsules, ellipsoids, cylinders and boxes can be resized. Name those to vary",
        )
    # A colour's fourth number is its opacity, which stays as it is.
    target = Target(key, array, (rows, slice(3)) if array.endswith("_rgba") else rows)
    require(np.any(target.read(model)), f"{where} has no effect, since the model has only zeros there, or nothing")
    return target


def _require_variable(model: mujoco.MjModel, array: str, where: str) -> None:
    if array not in ARRAYS:
        owner = model.opt if array.startswith("opt.") else model
        if hasattr(owner, array.removeprefix("opt.")):
            raise InputError(
                f"{where}: that array follows from others, or cannot safely be scaled once the model is compiled. "
                f"These can: {', '.join(ARRAYS)}."
            )
        hint = suggestion(array, ARRAYS) or f" These can be varied: {', '.join(ARRAYS)}."
        raise InputError(f"{where}: a MuJoCo model has no array {array}.{hint}")
    require(
        array not in BOUNDS_FOLLOW or _recomputes_bounds(),
        f"{where}: MuJoCo {mujoco.__version__} does not recompute the bounds that it finds collisions by, so it would "
        "miss some. Use a newer one, such as 4.2",
    )


def _rows_of(model: mujoco.MjModel, array: str, element: str, where: str) -> Any:
    start = array.partition("_")[0]
    kind = _ELEMENTS[start]
    count = model.njnt if start == "dof" else len(getattr(model, array))
    object_type = getattr(mujoco.mjtObj, f"mjOBJ_{kind.upper()}")
    names = [mujoco.mj_id2name(model, object_type, number) or str(number) for number in range(count)]
    if element not in names:
        listed = abridged(names, _LISTED_ELEMENTS) or "none"
        raise InputError(f"{where}: the model has no {kind} {element}.{suggestion(element, names)} It has: {listed}.")
    number = names.index(element)
    return np.flatnonzero(model.dof_jntid == number) if start == "dof" else slice(number, number + 1)


@functools.cache
def _recomputes_bounds() -> bool:
    model = mujoco.MjModel.from_xml_string('<mujoco><worldbody><geom size="1"/></worldbody></mujoco>')
    model.geom_size[0, 0] = 2
    mujoco.mj_setConst(model, mujoco.MjData(model))
    return bool(model.geom_rbound[0] == 2)
