"""Reads pickles without running them: every name in one becomes a stand-in that only notes what it was given."""

import io
import math
import pickle
from collections import OrderedDict
from typing import Any, ClassVar

import numpy as np

_NUMPY_NAMES = ("dtype", "ndarray", "scalar", "_reconstruct", "_frombuffer")


class Inert:
    """A subclass stands for a class or function, and an instance for what calling that would have made."""

    module: ClassVar[str]
    name: ClassVar[str]
    arguments: tuple[Any, ...] = ()
    state: Any = None
    items: tuple[Any, ...] = ()  # The pickle appended these to it.

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __call__(self, *_: Any) -> "Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __setitem__(self, _key: Any, _value: Any) -> None:
        """A pickle of a dict subclass sets its items. They are not needed, so they are dropped."""

    def extend(self, items: Any) -> None:
        self.items = (*self.items, *items)


def _inert_class(module: str, name: str) -> type[Inert]:
    # Made anew each time, so that a pickle cannot alter anything that outlives it.
    return type("Inert", (Inert,), {"module": module, "name": name})


class InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("_codecs", "encode"):  # Protocol 2 pickles bytes as a call to this.
            return lambda text, _encoding: text.encode("latin-1")
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _inert_class("numpy", name)
        return self.stand_in(module, name)

    def stand_in(self, module: str, name: str) -> Any:
        return _inert_class(module, name)


def read_pickle(content: bytes) -> Any:
    return InertUnpickler(io.BytesIO(content)).load()


def as_array(value: Any) -> np.ndarray | None:
    """The numbers of a Python number or of a pickled NumPy array or scalar, or None for anything else."""
    if isinstance(value, int | float):
        return np.array(value)
    if not isinstance(value, Inert) or value.module != "numpy":
        return None
    try:
        if value.name == "scalar":
            kind, content = value.arguments
            shape, order = (), "C"
        elif value.name == "_frombuffer":
            content, kind, shape, order = value.arguments[:4]
        else:
            _, shape, kind, fortran, content = value.state
            order = "F" if fortran else "C"
        type_code, byte_order = kind.arguments[0], kind.state[1]
        dtype = np.dtype(str(type_code)).newbyteorder(byte_order)
        if dtype.kind not in "biuf":
            return None
        return np.frombuffer(content, dtype, math.prod(shape)).reshape(shape, order="F" if order == "F" else "C")
    except (TypeError, ValueError, AttributeError, IndexError):
        return None
