"""Turn trained policies into offline RL and imitation datasets. The names here are the whole public surface."""

import importlib
from typing import TYPE_CHECKING, Any

from rollpack.api import collect, export, import_dataset, load, load_policy, make_env, record, write
from rollpack.errors import CollectionError, DatasetError, InputError, RollpackError
from rollpack.version import __version__

if TYPE_CHECKING:
    from rollpack.dataset.reading.dataset import Dataset
    from rollpack.dataset.reading.episode import Episode
    from rollpack.policies.python.network import Network

__all__ = [
    "CollectionError",
    "Dataset",
    "DatasetError",
    "Episode",
    "InputError",
    "Network",
    "RollpackError",
    "__version__",
    "collect",
    "export",
    "import_dataset",
    "load",
    "load_policy",
    "make_env",
    "record",
    "write",
]

# These are imported on first use, because they need NumPy, and `rollpack --help` should not wait for that.
_MODULE_OF = {
    "Dataset": "rollpack.dataset.reading.dataset",
    "Episode": "rollpack.dataset.reading.episode",
    "Network": "rollpack.policies.python.network",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'rollpack' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)
