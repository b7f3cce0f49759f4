"""Imports the user's own modules, and finds their files without running any of them.

Files are looked for on disk and not among the imported modules, since a worker is a fresh process that imports what is
on disk.
"""

import ast
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

from rollpack.common import sample_factory
from rollpack.errors import InputError, UnknownEnvironmentError, install_hint, one_line, require, suggestion

_NEVER_LOCAL = {"rollpack", "__main__", *sys.stdlib_module_names}
_ENTRY_POINT = re.compile(r"([\w.]+):[\w.]+")
_FALSE_ON_IMPORT = {"__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING"}


# An environment's function comes only from these two, which the caller fills. So a dataset cannot name any other.
_named_modules: dict[str, ModuleType] = {}
given_functions: dict[str, Callable[..., Any]] = {}  # These were passed in Python, and go by their ids.


def import_modules(references: Iterable[str]) -> None:
    """Imports each MODULE or FILE.py. If :FUNCTION follows, that function is called after the import."""
    for reference in references:
        target, function = split_reference(reference)
        module = _named_modules[module_name(target)] = import_module(target)
        if not function and hasattr(module, sample_factory.REGISTERING_FUNCTION):
            function = sample_factory.REGISTERING_FUNCTION
        if function:
            try:
                getattr(module, function)()
            except Exception as error:
                raise InputError(f"Cannot import {reference}: {one_line(error)}.") from error


def names_a_function(env_id: str) -> bool:
    return env_id.startswith(("py:", "object:"))


def split_env_id(text: str) -> tuple[str, str]:
    """The module or file that an environment's name has in it, if any, and the id that a dataset records."""
    if text.startswith("object:"):
        return "", text
    if text.startswith("py:"):
        target, function = split_reference(text.removeprefix("py:"))
        require(function, f"{text:.200} is not of the form py:FILE.py:NAME or py:MODULE:NAME")
        return target, f"py:{module_name(target)}:{function}"
    module, _, env_id = text.rpartition(":")
    return module, env_id


def function_called(env_id: str) -> Callable[..., Any]:
    """The function behind an id that `names_a_function`. It imports nothing."""
    if env_id.startswith("object:"):
        require(
            env_id in given_functions,
            f"{env_id} was a function in Python. Pass it to rollpack.collect again, which leaves a finished dataset as "
            "it is. To use it from any process, collect with py:FILE.py:NAME",
        )
        return given_functions[env_id]
    module, name = split_reference(env_id.removeprefix("py:"))
    if module not in _named_modules:
        raise UnknownEnvironmentError(f"Unknown environment {env_id}.")
    function = getattr(_named_modules[module], name, None)
    if not callable(function):
        raise InputError(f"{module} has no function {name}.{suggestion(name, dir(_named_modules[module]))}")
    return function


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
    path = Path(target) if target.endswith(".py") else find_file(target)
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


def find_file(module: str) -> Path | None:
    top_level, *inner_names = module.split(".")
    specs = (finder.find_spec(top_level, None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    for name in inner_names:
        folders = list(spec.submodule_search_locations or []) if spec else []
        spec = importlib.machinery.PathFinder.find_spec(name, folders)
    return Path(str(spec.origin)) if spec and spec.has_location else None


def module_of(file_name: str) -> str:
    """The module in a file whose name starts where the module's does, as in robots/arm.py or robots/__init__.py."""
    return file_name.partition(".")[0].removesuffix("/__init__").replace("/", ".")


def files_run_by(modules: Iterable[str]) -> dict[str, bytes]:
    """The local files among these modules and all that they import, by name. An import inside a function counts."""
    files, waiting, seen = {}, list(modules), {""}
    while waiting:
        module = waiting.pop()
        if module in seen or module.partition(".")[0] in _NEVER_LOCAL:
            continue
        seen.add(module)
        waiting.append(module.rpartition(".")[0])
        path = find_file(module)
        if path is None:
            continue
        depth = module.count(".") + (path.name == "__init__.py")
        if _holds_installed_packages(path.parents[depth]):
            continue
        name = PurePosixPath(*module.split(".")[:depth], path.name)
        files[str(name)] = content = path.read_bytes()
        if path.suffix == ".py":
            waiting += _imported_by(content, ".".join(name.parts[:-1]))
    return files


def sha256_of(code: bytes) -> str:
    """A hash of source code, whatever its line ends, since Git may give it other ones on another machine."""
    return hashlib.sha256(code.replace(b"\r\n", b"\n")).hexdigest()


def sha256_on_disk(file_name: str) -> str | None:
    path = find_file(module_of(file_name))
    return sha256_of(path.read_bytes()) if path else None


def _holds_installed_packages(folder: Path) -> bool:
    return folder.name.endswith("-packages") or any(folder.glob("*.dist-info"))


def _imported_by(source: bytes, package: str) -> Iterator[str]:
    """The names that this source imports.

    Some of these names may be no modules, such as that of a function which is imported from one.
    """
    try:
        waiting: list[ast.AST] = [ast.parse(source)]
    except (SyntaxError, ValueError):  # Importing the file will report that.
        return
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.If) and ast.unparse(node.test) in _FALSE_ON_IMPORT:
            waiting += node.orelse
            continue
        waiting += ast.iter_child_nodes(node)
        match node:
            case ast.Import(names=names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                prefix = "." * level + (f"{module}." if module else "")
                yield from (_absolute(prefix + alias.name, package) for alias in names)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield _absolute(name, package)
            case ast.Constant(value=str(text)) if entry_point := _ENTRY_POINT.fullmatch(text):
                yield entry_point[1]


def _absolute(name: str, package: str) -> str:
    try:
        return importlib.util.resolve_name(name, package)
    except ImportError:  # It is a relative name outside any package.
        return ""
