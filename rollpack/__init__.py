"""Turn trained policies into offline RL and imitation datasets. The names here are the whole public surface."""

from rollpack.api import collect, load, make_env
from rollpack.errors import CollectionError, DatasetError, InputError, RollpackError
from rollpack.version import __version__

__all__ = [
    "CollectionError",
    "DatasetError",
    "InputError",
    "RollpackError",
    "__version__",
    "collect",
    "load",
    "make_env",
]
