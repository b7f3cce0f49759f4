"""The names in a dataset's folder, and writes that happen whole or not at all."""

import errno
import hashlib
import os
import re
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rollpack.common.signals import postponing_stop_signals
from rollpack.dataset.storage.scratch import scratch_folder
from rollpack.errors import InputError, RefusedError, RollpackError, require

MANIFEST = "manifest.json"
INDEX = "index.h5"
RECIPE = "recipe.toml"
CARD = "README.md"
SHARDS = "shards"
POLICIES = "policies"
DAMAGED = "damaged"
LOGS = "logs"
# A shard's name begins with its lowest episode id, or with this if it marks the dataset as not reproducible.
MARK_PREFIX = "not-reproducible"
SHARD_NAME = re.compile(rf"(\d+|{MARK_PREFIX})-(?P<sha256>[0-9a-f]{{64}})\.h5")
# Where a folder may not hold them all, as on the Hub, a shard lies in one that is named after its checksum's start.
_SHARD_SUBFOLDER = re.compile(r"[0-9a-f]{2}")

# Operating systems and file servers leave these in folders, as other tools leave names that begin with a dot.
_CLUTTER = {"lost+found", "desktop.ini", "thumbs.db", "__macosx", "@eadir", "$recycle.bin", "icon\r"}

_TEMPORARY = re.compile(r"\.rollpack-[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER_SECONDS = 3600


def check_plain_name(name: str, folder: Path) -> None:
    """Refuses a name that could lead out of the folder."""
    if name in ("", ".", "..") or any(letter in name for letter in "/\\\0"):
        raise RefusedError(
            f"{folder} refers to {name!r:.100}, which is outside it. rollpack will not open this dataset."
        )


def inside(folder: Path, *parts: str) -> Path:
    """A path under `folder`. Names from a manifest and symbolic links cannot lead it to anyone's other files."""
    path = folder
    for depth, part in enumerate(parts):
        check_plain_name(part, folder)
        path = path / part
        if path.is_symlink() and not _may_follow(path, folder, parts[depth:]):
            raise RefusedError(f"{path} is a link that leads out of the dataset. Replace it with a copy.")
    return path


def _may_follow(link: Path, folder: Path, remaining_parts: tuple[str, ...]) -> bool:
    """`remaining_parts` begin with the link's own name."""
    target, real_folder = Path(os.path.realpath(link)), Path(os.path.realpath(folder))
    if target.is_relative_to(real_folder) or _is_blob_of_hub_snapshot(target, real_folder):
        return True
    # The shards may lie on another disk. Only files that are named as shards are reached there, and never the
    # shards that lie in another dataset's folder.
    is_for_shards = link == folder / SHARDS and all(
        SHARD_NAME.fullmatch(part) or _SHARD_SUBFOLDER.fullmatch(part) for part in remaining_parts[1:]
    )
    return is_for_shards and not (target.name == SHARDS and (target.parent / MANIFEST).exists())


def _is_blob_of_hub_snapshot(target: Path, folder: Path) -> bool:
    """In the Hugging Face cache, each file of REPOSITORY/snapshots/COMMIT is a link into a folder called blobs."""
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith(("datasets--", "models--")):
            return any(target.is_relative_to(owner / "blobs") for owner in (repository, repository.parent))
    return False


def visible_names(folder: Path) -> list[str]:
    """What a user would say that the folder holds."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _CLUTTER)


def shard_names(folder: Path) -> list[str]:
    shards = inside(folder, SHARDS)
    if shards.is_symlink() and not shards.exists():
        raise InputError(f"{shards} is a link to {os.readlink(shards)}, which is not there. Is its disk mounted?")
    try:
        entries = visible_names(shards)
    except (FileNotFoundError, NotADirectoryError):
        return []
    names = {name for name in entries if name.endswith(".h5")}
    for subfolder in filter(_SHARD_SUBFOLDER.fullmatch, entries):
        with suppress(NotADirectoryError):
            found = os.listdir(inside(folder, SHARDS, subfolder))
            names.update(name for name in found if shard_subfolder(name) == subfolder)
    return sorted(names)


def shard_subfolder(name: str) -> str | None:
    named = SHARD_NAME.fullmatch(name)
    return named["sha256"][:2] if named else None


def shard_path(folder: Path, name: str) -> Path:
    path, subfolder = inside(folder, SHARDS, name), shard_subfolder(name)
    if subfolder is None or path.exists():
        return path
    in_subfolder = inside(folder, SHARDS, subfolder, name)
    return in_subfolder if in_subfolder.exists() else path


def is_mark(shard_name: str) -> bool:
    return shard_name.startswith(MARK_PREFIX)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_atomically(path: Path, content: bytes | memoryview, *, exclusive: bool = False) -> None:
    """With `exclusive`, raises FileExistsError where another writer came first."""
    with temporary_file_in(path.parent) as temporary:
        with temporary.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if exclusive:
            _create_exclusively(temporary, path)
        else:
            temporary.replace(path)


@contextmanager
def temporary_file_in(folder: Path) -> Iterator[Path]:
    """A name to write a file at, and then rename it from. Whatever still has that name at the end is removed."""
    temporary = folder / f".rollpack-{secrets.token_hex(8)}.tmp"
    try:
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()
    _sync_folder(folder)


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
    """Refuses a target that exists, unless it is an empty folder or a link to one."""
    vacant = not os.path.lexists(target) or (target.is_dir() and not visible_names(target))
    require(vacant, f"{target} exists. Remove it, or choose another")


@contextmanager
def appearing_whole(target: Path, *, replace: bool = False) -> Iterator[Path]:
    """A path to write a file or folder at, which becomes `target` only if all goes well.

    A target that is no longer vacant by then is refused, unless it is a file and `replace` is given.
    """
    target = target.absolute()
    # An empty folder is filled, and not replaced. It may be a link, a mount point or a shell's working folder.
    is_filled = target.is_dir() and not replace
    with scratch_folder(target if is_filled else target.parent, target) as scratch:
        written = scratch / target.name
        try:
            yield written
            with postponing_stop_signals():
                if replace:
                    written.replace(target)
                else:
                    _publish(written, target)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise RollpackError(f"Cannot write {target}: {reason}. Nothing was left behind.") from error


def _publish(written: Path, target: Path) -> None:
    try:
        if written.is_dir() and target.is_dir() and not visible_names(target):
            # A manifest comes last, so that it never lists what is not there yet.
            for path in sorted(written.iterdir(), key=lambda path: (path.is_file(), path.name == MANIFEST)):
                _move_without_replacing(path, target / path.name)
        else:
            _move_without_replacing(written, target)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        raise InputError(f"{target} has been made by someone else meanwhile, and is kept. Choose another.") from error


def _move_without_replacing(path: Path, target: Path) -> None:
    if path.is_dir():
        path.rename(target)  # This fails if the target is a file, or has anything in it.
    else:
        _create_exclusively(path, target)
