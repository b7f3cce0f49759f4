"""The function that `py:MODULE:FACTORY` names, with its arguments."""

import copy
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import chdir, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from rollpack.common import global_generators
from rollpack.common.user_modules import import_module
from rollpack.errors import InputError, blaming_input, one_line, require, suggestion


def split_factory(reference: str) -> tuple[str, str]:
    """The module or file, and the function's name."""
    target, _, name = reference.removeprefix("py:").rpartition(":")
    require(target and name, f"{reference} is not of the form py:MODULE:FACTORY")
    return target, name


class Factory:
    def __init__(self, reference: str, kwargs: dict[str, Any]) -> None:
        self.reference = reference
        self.kwargs = kwargs
        self._target, self.name = split_factory(reference)

    def module(self) -> ModuleType:
        return import_module(self._target)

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
            with global_generators.seeded(0):
                return function(observation_space, action_space, **copy.deepcopy(self.kwargs))
        except Exception as error:
            raise InputError(f"{self.reference} failed: {one_line(error)}") from error


class KeptFactory(Factory):
    """Runs from a dataset's copy of its files.

    They are laid out in a temporary folder, so that nothing but what the recipe has pinned can be imported or read.
    """

    def __init__(self, reference: str, contents: Mapping[tuple[str, ...], bytes]) -> None:
        """`contents` go by path, with the module's own file first."""
        super().__init__(reference, {})
        self._temporary: Any = tempfile.TemporaryDirectory(prefix="rollpack-policy-")
        root = Path(self._temporary.name)
        self.paths = [root.joinpath(*parts) for parts in contents]
        for path, content in zip(self.paths, contents.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        self._working_folder = root / next(iter(contents))[0]
        self._module_name = root.name.replace("-", "_")

    def __getstate__(self) -> dict[str, Any]:
        """The folder belongs to the process that made it."""
        return {**self.__dict__, "_temporary": None}

    def module(self) -> ModuleType:
        if self._module_name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(self._module_name, self.paths[0])
            with self._among_its_files(), blaming_input(f"Cannot import the dataset's copy of {self._target}"):
                sys.modules[self._module_name] = module = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(module)
        return sys.modules[self._module_name]

    def make(self, observation_space: Any, action_space: Any) -> Any:
        with self._among_its_files():
            return super().make(observation_space, action_space)

    @contextmanager
    def _among_its_files(self) -> Iterator[None]:
        """Relative paths and imports then find the copies, and not files of the same names that have since changed."""
        folder = os.fspath(self.paths[0].parent)
        sys.path.insert(0, folder)
        try:
            with chdir(self._working_folder):
                yield
        finally:
            sys.path.remove(folder)
