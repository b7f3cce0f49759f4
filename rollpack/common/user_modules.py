"""Imports the user's modules, which register custom environments and models."""

import importlib
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from rollpack.common import local_modules, sample_factory
from rollpack.errors import InputError, install_hint, one_line


def import_modules(references: Iterable[str]) -> None:
    """Each reference is MODULE or FILE.py. If :FUNCTION follows, that function is called after the import."""
    for reference in references:
        target, function = split_reference(reference)
        module = import_module(target)
        if not function and hasattr(module, sample_factory.REGISTERING_FUNCTION):
            function = sample_factory.REGISTERING_FUNCTION
        if function:
            try:
                getattr(module, function)()
            except Exception as error:
                raise InputError(f"Cannot import {reference}: {one_line(error)}.") from error


def import_module(target: str) -> ModuleType:
    """Imports a .py file, or a module by its name. A module may also lie in the working folder."""
    search_beside(target)
    if not target.endswith(".py"):
        return _import(target, target)
    path = Path(target).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"Cannot import {target}: there is no such file.")
    module = _import(path.stem, target)
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InputError(f"Cannot import {target}: another module is already called {path.stem}. Rename the file.")
    return module


def module_name(target: str) -> str:
    """What a module or a .py file is called once it is imported."""
    return Path(target).name.removesuffix(".py")


def module_file(target: str) -> Path:
    """Where a module's code is. It is not run, and neither are its packages."""
    search_beside(target)
    path = Path(target) if target.endswith(".py") else local_modules.find_file(target)
    if path is None:
        raise InputError(f"Cannot import {target}: there is no such module.")
    return path


def search_beside(target: str) -> None:
    """Lets Python find a .py file and the modules beside it, or a module that lies in the working folder."""
    folder = str(Path(target).expanduser().resolve().parent) if target.endswith(".py") else os.getcwd()
    if folder not in sys.path:
        sys.path.append(folder)


def _import(name: str, as_given: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except Exception as error:
        lacks_sample_factory = isinstance(error, ModuleNotFoundError) and error.name == "sample_factory"
        remedy = f" {install_hint('sample-factory')}" if lacks_sample_factory else ""
        raise InputError(f"Cannot import {as_given}: {one_line(error)}.{remedy}") from error
    sample_factory.quieten()
    return module


def split_reference(reference: str) -> tuple[str, str]:
    """The module or file, and the function to call. The function is empty if the reference names none."""
    target, _, function = reference.rpartition(":")
    if target and function.isidentifier():
        return target, function
    return reference, ""
