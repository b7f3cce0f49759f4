"""Imports the user's modules, which register custom environments and models."""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from rollpack.common import sample_factory
from rollpack.errors import InputError, blaming_input, install_hint, one_line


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
    if not target.endswith(".py"):
        return _import(target, os.getcwd(), target)
    path = Path(target).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"Cannot import {target}: there is no such file.")
    module = _import(path.stem, str(path.parent), target)
    if Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise InputError(f"Cannot import {target}: another module is already called {path.stem}. Rename the file.")
    return module


def module_name(target: str) -> str:
    """What a module or a .py file is called once it is imported."""
    return Path(target).name.removesuffix(".py")


def module_file(target: str) -> Path:
    """Where a module's code is. It is not run, and neither are its packages, unless only they can find it."""
    if target.endswith(".py"):
        return Path(target)
    _search_in(os.getcwd())
    with blaming_input(f"Cannot import {target}"):
        top_level, *inner_names = target.split(".")
        spec = importlib.util.find_spec(top_level)
        for name in inner_names:
            folders = list(spec.submodule_search_locations or []) if spec else []
            spec = importlib.machinery.PathFinder.find_spec(name, folders)
        spec = spec or importlib.util.find_spec(target)
    if spec is None or not spec.has_location:
        raise InputError(f"Cannot import {target}: there is no such module.")
    return Path(str(spec.origin))


def _search_in(folder: str) -> None:
    if folder not in sys.path:
        sys.path.append(folder)


def _import(name: str, folder: str, as_given: str) -> ModuleType:
    _search_in(folder)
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
