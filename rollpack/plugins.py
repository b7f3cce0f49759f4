"""Imports the user's modules, which register custom environments and models."""

import importlib
import logging
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from rollpack.errors import InputError, import_extra, one_line

# Sample Factory's examples register nothing on import, and most name their function so.
_CONVENTIONAL_FUNCTION = "register_custom_components"


def import_modules(specs: Iterable[str]) -> None:
    """Each is MODULE or FILE.py, perhaps followed by :FUNCTION to call."""
    for spec in specs:
        target, function = split_spec(spec)
        module = import_module(target)
        if function or hasattr(module, _CONVENTIONAL_FUNCTION):
            try:
                getattr(module, function or _CONVENTIONAL_FUNCTION)()
            except Exception as error:
                raise InputError(f"Cannot import {spec}: {one_line(error)}.") from error


def import_module(target: str) -> ModuleType:
    """A name, which the working folder may also provide, or a file."""
    path = Path(target).expanduser().resolve() if target.endswith(".py") else None
    if path and not path.is_file():
        raise InputError(f"Cannot import {target}: there is no such file.")
    if (folder := str(path.parent) if path else os.getcwd()) not in sys.path:
        sys.path.append(folder)
    try:
        module = importlib.import_module(path.stem if path else target)
    except Exception as error:
        needs_extra = isinstance(error, ModuleNotFoundError) and error.name == "sample_factory"
        remedy = " In rollpack's checkout, run: pip install '.[sample-factory]'" if needs_extra else ""
        raise InputError(f"Cannot import {target}: {one_line(error)}.{remedy}") from error
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InputError(f"Cannot import {target}: another module is already called {path.stem}. Rename the file.")
    _quieten_sample_factory()
    return module


def split_spec(spec: str) -> tuple[str, str]:
    target, _, function = spec.rpartition(":")
    return (target, function) if target and function.isidentifier() else (spec, "")


def sample_factory_config(saved: dict[str, Any]) -> Any:
    """An experiment's config as the real library wants it, with defaults for keys newer than the experiment."""
    arguments = import_extra("sample_factory.cfg.arguments", "sample-factory", "A custom model or environment")
    from sample_factory.utils.attr_dict import AttrDict

    _quieten_sample_factory()
    return AttrDict({**vars(arguments.default_cfg()), **saved})


def _quieten_sample_factory() -> None:
    if "sample_factory" in sys.modules:
        logging.getLogger("rl").setLevel(logging.ERROR)
