"""Paths as users give them."""

import os
from pathlib import Path
from typing import TypeAlias

from rollpack.errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]


def user_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise InputError("A folder's name cannot be empty.")
    return Path(os.path.expanduser(path))
