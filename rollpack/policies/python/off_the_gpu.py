"""Keeps a torch module off the GPU that it was saved from.

torch unpickles a tensor onto that GPU. Each worker would then open it, and hold hundreds of megabytes there.
"""

import functools
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import cloudpickle

_is_on = ContextVar("loading_onto_the_cpu", default=False)


@contextmanager
def loading_onto_the_cpu() -> Iterator[None]:
    """Has `torch.load` and `pickle` leave on the CPU whatever they would move to a GPU."""
    _register_with_torch()
    token = _is_on.set(True)
    try:
        yield
    finally:
        _is_on.reset(token)


@functools.cache
def _register_with_torch() -> None:
    import torch

    def restore(storage: Any, location: str) -> Any:
        return storage if _is_on.get() and location.startswith("cuda") else None

    # The lowest number is asked first, and torch's own begin at 10.
    torch.serialization.register_package(1, lambda _storage: None, restore)


class ArrivingOnTheCpu:
    """Its pickle is that of the value, with all tensors on the CPU. The value itself stays where it is."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return _load, (cloudpickle.dumps(self._value),)


def _load(pickled: bytes) -> Any:
    with loading_onto_the_cpu():
        return pickle.loads(pickled)
