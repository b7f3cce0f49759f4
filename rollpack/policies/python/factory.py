"""The function that `py:MODULE:FACTORY` names, with its arguments."""

import copy
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from rollpack.common import global_generators
from rollpack.common.user_modules import import_module
from rollpack.errors import InputError, one_line, require, suggestion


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

    def surroundings(self) -> AbstractContextManager[Any]:
        """All of the policy's code runs inside this."""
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
