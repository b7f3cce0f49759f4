"""Finds the installed packages that an object's code comes from."""

import importlib.metadata
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

# That is enough to get from an environment, through an adapter's task, to the physics engine.
_ATTRIBUTE_DEPTH = 3
# These are recorded anyway, under these same names. Looking up any other takes a fifth of a second.
_WELL_KNOWN = {"gymnasium", "mujoco"}
_LEFT_OUT = {"numpy", "rollpack", "typing_extensions", *sys.stdlib_module_names}


def packages_behind(objects: Iterable[Any]) -> list[str]:
    """Those that define the objects or their attributes, and those that the defining modules import."""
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
    """It goes by the type alone where it can, since asking a lazy module for an attribute would import it."""
    if issubclass(type(value), ModuleType):
        return str(vars(value).get("__name__"))
    is_definition = issubclass(type(value), (type, FunctionType, BuiltinFunctionType))
    return str(getattr(value if is_definition else type(value), "__module__", None) or "builtins")


def _top_level(module: str) -> str:
    return module.partition(".")[0]
