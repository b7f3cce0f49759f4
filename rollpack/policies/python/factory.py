"""The function that `py:MODULE:FACTORY` names. It runs from the user's files, or from a dataset's copy of them."""

import copy
import functools
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rollpack.common import global_generators
from rollpack.common.user_modules import files_run_by, import_module, module_name
from rollpack.errors import InputError, blaming_input, one_line, require, suggestion

# While a kept policy's code runs, this has the originals that it must not read.
_out_of_bounds: set[str] = set()


def split_factory(reference: str) -> tuple[str, str]:
    """The module or file, and the function's name."""
    target, _, name = reference.removeprefix("py:").rpartition(":")
    require(target and name, f"{reference} is not of the form py:MODULE:FACTORY")
    return target, name


class Factory:
    """A factory in the user's own files, with its arguments."""

    def __init__(self, reference: str, kwargs: dict[str, Any]) -> None:
        self.reference = reference
        self.kwargs = kwargs
        self._target, self.name = split_factory(reference)

    def module(self) -> ModuleType:
        return import_module(self._target)

    def surroundings(self) -> AbstractContextManager[Any]:
        """The context in which all of the policy's code runs."""
        return nullcontext()

    def function(self) -> Callable[..., Any]:
        module = self.module()
        function = getattr(module, self.name, None)
        if not callable(function):
            raise InputError(f"{self._target} has no function {self.name}.{suggestion(self.name, dir(module))}")
        return function

    def make(self, observation_space: Any, action_space: Any) -> Any:
        function = self.function()
        try:
            # A factory that draws random weights then makes the same policy in every worker.
            with self.surroundings(), global_generators.seeded(0):
                return function(observation_space, action_space, **copy.deepcopy(self.kwargs))
        except Exception as error:
            raise InputError(f"{self.reference} failed: {one_line(error)}") from error


class KeptFactory(Factory):
    """A factory that runs from a dataset's copy of its files, since the originals are missing or have changed.

    The copies are laid out in a temporary folder, so that nothing else in the dataset can be imported or read. The copy
    that recipes/user_code.py imports would not do, as it has no data files, and each source may list other ones.
    """

    def __init__(self, reference: str, contents: Mapping[tuple[str, ...], bytes], changed_originals: list[str]) -> None:
        """Lays out the copies.

        `contents` go by path, with the module's own file first. `changed_originals` are among the other files.
        """
        super().__init__(reference, {})
        self._changed_originals = changed_originals
        self._temporary: Any = tempfile.TemporaryDirectory(prefix="rollpack-policy-")
        root = Path(self._temporary.name)
        self.paths = [root.joinpath(*parts) for parts in contents]
        self._working_folder = root / next(iter(contents))[0]
        self._import_folder = import_root(self._target, self.paths[0])
        # The copy's package hides any other of its name, so it needs all the modules that it imports.
        modules = {self._import_folder / name: code for name, code in files_run_by([module_name(self._target)]).items()}
        for path, content in (modules | dict(zip(self.paths, contents.values(), strict=True))).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        for folder in self.paths[0].relative_to(self._import_folder).parents[:-1]:
            (self._import_folder / folder / "__init__.py").touch()
        # A module of the original's name may be imported already, so the copy gets a name of its own, in its package.
        package = self.paths[0].parent.relative_to(self._import_folder).parts
        self._module_name = ".".join([*package, root.name.replace("-", "_")])

    def __getstate__(self) -> dict[str, Any]:
        """Leaves the temporary folder to the process that made it."""
        return {**self.__dict__, "_temporary": None}

    def module(self) -> ModuleType:
        if self._module_name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(
                self._module_name, self.paths[0], submodule_search_locations=None
            )
            with self.surroundings(), blaming_input(f"Cannot import the dataset's copy of {self._target}"):
                sys.modules[self._module_name] = module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
            cloudpickle.register_pickle_by_value(module)  # No worker can import an environment that it defines.
            imported = {getattr(each, "__dict__", {}).get("__file__") for each in list(sys.modules.values())}
            for path in self._changed_originals:
                if path in imported:
                    raise _changed(path)
        return sys.modules[self._module_name]

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """Makes relative paths and imports find the copies, and not files of the same names that have changed."""
        _watch_opened_files()
        folder = os.fspath(self._import_folder)
        sys.path.insert(0, folder)
        _out_of_bounds.update(self._changed_originals)
        try:
            with chdir(self._working_folder):
                yield
        finally:
            _out_of_bounds.clear()
            sys.path.remove(folder)


def import_root(target: str, file: Path) -> Path:
    """The folder from which a module is found by its full name."""
    depth = 0 if target.endswith(".py") else target.count(".") + (file.name == "__init__.py")
    return file.parents[min(depth, len(file.parents) - 1)]


def _changed(path: str) -> InputError:
    return InputError(f"The policy uses {path}, which has changed since it was pinned. Restore it from the dataset.")


@functools.cache
def _watch_opened_files() -> None:
    """Stops a kept policy that opens a changed original, as it can by naming the file's absolute path."""

    def refuse_changed_file(event: str, arguments: tuple[Any, ...]) -> None:
        if _out_of_bounds and event == "open" and isinstance(arguments[0], str | os.PathLike):
            path = os.path.realpath(arguments[0])
            if path in _out_of_bounds:
                raise _changed(path)

    sys.addaudithook(refuse_changed_file)
