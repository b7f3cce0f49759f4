"""Finds the code behind objects that a program has made, such as a policy or an environment that it has registered.

What the running script or notebook defines is written out piece by piece. Its whole file would not do, since that also
holds the budget, which may change.
"""

import dataclasses
import dis
import hashlib
import inspect
import itertools
import os
from argparse import Namespace
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import numpy as np

_SCRIPT_MODULE = "__main__"


def code_behind(objects: list[Any]) -> tuple[set[str], str]:
    """The names of the modules that they need, and the text of the script's definitions that they use."""
    # An object that cannot be pickled is refused where it is to be sent to workers.
    with open(os.devnull, "wb") as nowhere, suppress(Exception):
        finder = _Finder(nowhere)
        finder.dump(objects)
    return finder.modules, "".join(f"{text}\n" for text in sorted(finder.definitions))


def as_text(value: Any) -> str:
    """Plain data is spelled out. Any other object stands as its class, since its repr may have an address."""
    if isinstance(value, SimpleNamespace | Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    match value:
        case np.generic():
            return repr(value.item())
        case np.ndarray() if not value.dtype.hasobject:
            return f"array {value.dtype}{list(value.shape)} with the hash {hashlib.sha256(value.tobytes()).hexdigest()}"
        case dict():
            return "{" + ", ".join(f"{as_text(key)}: {as_text(item)}" for key, item in value.items()) + "}"
        case set() | frozenset():
            return "{" + ", ".join(sorted(map(as_text, value))) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(as_text, value)) + "]"
        case int() | float() | str() | bytes() | None:
            return repr(value)
    return type(value).__name__


class _Finder(cloudpickle.CloudPickler):
    """Pickling meets exactly the code that a worker would be sent, or would have to import."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.definitions: set[str] = set()

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and value.__module__ == _SCRIPT_MODULE:
            self.definitions.add(_class_text(value) if isinstance(value, type) else _function_text(value))
        elif isinstance(value, type | FunctionType):
            self.modules.add(str(value.__module__))


def _class_text(kind: type) -> str:
    """Its methods are met one by one."""
    bases = ", ".join(base.__qualname__ for base in kind.__bases__)
    attributes = {name: value for name, value in vars(kind).items() if not name.startswith("__")}
    return f"class {kind.__qualname__}({bases}):\n{_assignments(attributes)}"


def _function_text(function: FunctionType) -> str:
    codes = _with_inner_code(function.__code__)
    used = {name: value for code in codes for name, value in _outer_values(code, function).items()}
    used |= {"defaults": function.__defaults__, "keyword_defaults": function.__kwdefaults__}
    text = f"{[(code.co_code.hex(), code.co_names, as_text(code.co_consts)) for code in codes]}\n"
    # The source of a lambda is its whole line, which often has the budget too.
    if function.__name__ != "<lambda>":
        with suppress(OSError):  # A function that was typed at a prompt has no source.
            text = inspect.getsource(function.__code__)
    return f"# {function.__qualname__}\n{_assignments(used)}{text}"


def _outer_values(code: CodeType, function: FunctionType) -> dict[str, Any]:
    """What it reads from the script or a closure. Of `args.speed` only that attribute counts, and not all of `args`."""
    outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    values = {}
    for load, following in itertools.pairwise(dis.get_instructions(code)):
        is_outer = load.opname == "LOAD_GLOBAL" or (
            load.opname == "LOAD_DEREF" and load.argval in function.__code__.co_freevars
        )
        if not is_outer or load.argval not in outer:
            continue
        value = outer[load.argval]
        has_own_attributes = following.opname == "LOAD_ATTR" and not isinstance(value, ModuleType | type)
        if has_own_attributes and following.argval in getattr(value, "__dict__", {}):
            values[f"{load.argval}.{following.argval}"] = vars(value)[following.argval]
        else:
            values[load.argval] = value
    return values


def _with_inner_code(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(each for constant in inner for each in _with_inner_code(constant))]


def _assignments(values: dict[str, Any]) -> str:
    return "".join(f"{name} = {as_text(value)}\n" for name, value in values.items())
