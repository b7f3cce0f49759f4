"""Turn trained policies into offline RL and imitation datasets. The names here are the whole public surface."""

import importlib
from typing import TYPE_CHECKING, Any

from rollpack.api import collect, load, make_env
from rollpack.errors import CollectionError, DatasetError, InputError, RollpackError
from rollpack.version import __version__

if TYPE_CHECKING:
    from rollpack.dataset.episode import Episode
    from rollpack.dataset.reader import Dataset

__all__ = [
    "CollectionError",
    "Dataset",
    "DatasetError",
    "Episode",
    "InputError",
    "RollpackError",
    "__version__",
    "collect",
    "load",
    "make_env",
]


def __getattr__(name: str) -> Any:
    """These two are for annotations, and would cost every command the import of NumPy."""
    if name not in ("Dataset", "Episode"):
        raise AttributeError(f"module 'rollpack' has no attribute {name!r}")
    return getattr(importlib.import_module("rollpack.dataset.reader"), name)
