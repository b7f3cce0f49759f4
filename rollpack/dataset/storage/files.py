"""The names in a dataset's folder, and writes that happen whole or not at all."""

import errno
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollpack.errors import InputError, RefusedError, require

MANIFEST = "manifest.json"
INDEX = "index.h5"
RECIPE = "recipe.toml"
CARD = "README.md"
SHARDS = "shards"
POLICIES = "policies"
DAMAGED = "damaged"
LOGS = "logs"

_TEMPORARY = re.compile(r"\.rollpack-[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER_SECONDS = 3600


def check_plain_name(name: str, folder: Path) -> None:
    """Refuses a name that could lead out of the folder."""
    if name in ("", ".", "..") or any(letter in name for letter in "/\\\0"):
        raise RefusedError(
            f"{folder} refers to {name!r:.100}, which is outside it. rollpack will not open this dataset."
        )


def inside(folder: Path, *parts: str) -> Path:
    """A path under `folder`. Names from a manifest and symbolic links cannot lead it elsewhere."""
    path = folder
    for part in parts:
        check_plain_name(part, folder)
        path = path / part
        if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder)):
            raise RefusedError(f"{path} is a link that leads out of the dataset. Replace it with a copy.")
    return path


def shard_names(folder: Path) -> list[str]:
    try:
        names = os.listdir(inside(folder, SHARDS))
    except (FileNotFoundError, NotADirectoryError):
        return []
    return sorted(name for name in names if name.endswith(".h5") and not name.startswith("."))


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes | memoryview, *, exclusive: bool = False) -> None:
    """With `exclusive`, raises FileExistsError where another writer came first."""
    temporary = path.with_name(f".rollpack-{secrets.token_hex(8)}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _create_exclusively(temporary, path)
        else:
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink()
    _sync_folder(path.parent)


def write_if_changed(path: Path, content: bytes | memoryview) -> None:
    unchanged = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == bytes(content)
    if not unchanged:
        write_atomically(path, content)


def _create_exclusively(temporary: Path, path: Path) -> None:
    try:
        os.link(temporary, path)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK):
            raise
        # This file system has no hard links. Claim the name with an empty file, which readers wait to see filled.
        path.open("xb").close()
        temporary.replace(path)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Some network file systems cannot sync a folder.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


def remove_abandoned(folder: Path) -> None:
    """Deletes the temporary files that killed writers left behind. Recent ones stay, as their writer may be alive."""
    for parent in (folder, inside(folder, SHARDS)):
        for path in parent.iterdir():
            with suppress(FileNotFoundError):
                if is_temporary(path.name) and time.time() - path.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()


def require_vacant(target: Path) -> None:
    """Refuses a target that exists, unless it is an empty folder."""
    vacant = not target.exists() or (target.is_dir() and not any(target.iterdir()))
    require(vacant, f"{target} exists. Remove it, or choose another")


@contextmanager
def appearing_whole(target: Path) -> Iterator[Path]:
    """A path to write a file or folder at, which takes the place of `target` only if all goes well."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(".tmp", ".rollpack-", target.parent))
    except OSError as error:
        raise InputError(f"Cannot write in {target.parent}: {error.strerror}.") from error
    try:
        yield scratch / target.name
        (scratch / target.name).replace(target)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
