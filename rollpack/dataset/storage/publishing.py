"""Makes a file or a folder appear whole or not at all, even if the process is killed or the machine fails.

Everything is written under a temporary name, and `publish` then syncs and renames it. A file in one of rollpack's own
folders needs no more than that. A result that the user has named, such as an export, goes through `appearing_whole`,
which also keeps out a rival run and clears up after a killed one.
"""

import errno
import hashlib
import os
import re
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rollpack.common.announcements import announced, announcements_in, identities_at_work
from rollpack.common.signals import postponing_stop_signals
from rollpack.dataset.storage import files
from rollpack.errors import InputError, RollpackError, require

_TEMPORARY = re.compile(r"\.rollpack-[0-9a-f]{16}\.tmp")
_ABANDONED_AFTER_SECONDS = 3600


def publish(written: Path, target: Path, *, replace: bool = True) -> None:
    """Syncs a file or a folder to disk, and then gives it its final name.

    Without `replace`, it raises OSError if the target has anything in it. A folder may then fill an empty one.
    """
    for path in [written, *written.rglob("*")]:
        _sync(path)
    if replace:
        written.replace(target)
    elif written.is_dir() and target.is_dir() and not files.visible_names(target):
        with postponing_stop_signals():
            # A manifest comes last, so that it never lists what is not there yet.
            for path in sorted(written.iterdir(), key=lambda path: (path.is_file(), path.name == files.MANIFEST)):
                _move_without_replacing(path, target / path.name)
        _sync(target)
    else:
        _move_without_replacing(written, target)
    _sync(target.parent)


def _move_without_replacing(path: Path, target: Path) -> None:
    if path.is_dir():
        path.rename(target)  # This fails if the target is a file, or has anything in it.
        return
    try:
        os.link(path, target)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EMLINK):
            raise
        # This file system has no hard links. Claim the name with an empty file, which readers wait to see filled.
        target.open("xb").close()
        path.replace(target)


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise


@contextmanager
def temporary_file_in(folder: Path, prefix: str = ".rollpack-") -> Iterator[Path]:
    """Gives a name to write a file at, and to publish it from. Whatever still has that name at the end is removed."""
    temporary = folder / f"{prefix}{secrets.token_hex(8)}.tmp"
    try:
        yield temporary
    finally:
        with suppress(OSError):
            temporary.unlink()


def write_file(path: Path, content: bytes | memoryview, *, replace: bool = True) -> None:
    """Publishes these bytes. Without `replace`, it raises FileExistsError where another writer came first."""
    with temporary_file_in(path.parent) as temporary:
        temporary.write_bytes(content)
        publish(temporary, path, replace=replace)


def write_if_changed(path: Path, content: bytes | memoryview) -> None:
    unchanged = path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == bytes(content)
    if not unchanged:
        write_file(path, content)


def is_temporary(name: str) -> bool:
    return _TEMPORARY.fullmatch(name) is not None


def remove_abandoned(folder: Path) -> None:
    """Deletes the temporary files that killed writers left in a dataset. Recent ones may have a live writer."""
    for parent in (folder, files.inside(folder, files.SHARDS)):
        for path in parent.iterdir():
            with suppress(FileNotFoundError):
                if is_temporary(path.name) and time.time() - path.lstat().st_mtime > _ABANDONED_AFTER_SECONDS:
                    path.unlink()


def require_vacant(target: Path) -> None:
    """Refuses a target that exists, unless it is an empty folder or a link to one."""
    vacant = not os.path.lexists(target) or (target.is_dir() and not files.visible_names(target))
    require(vacant, f"{target} exists. Remove it, or choose another")


@contextmanager
def appearing_whole(target: Path, *, replace: bool = False) -> Iterator[Path]:
    """Gives a path to write a file or folder at, which becomes `target` only if all goes well.

    A target that is no longer vacant by then is refused, unless it is a file and `replace` is given.
    """
    target = target.absolute()
    # An empty folder is filled, and not replaced. It may be a link, a mount point or a shell's working folder.
    is_filled = target.is_dir() and not replace
    with _announced_in_scratch_folder(target if is_filled else target.parent, target) as announcement:
        written = announcement.parent / target.name
        try:
            yield written
            # While this run was suspended, a rival may have taken it for killed, and removed some of its work.
            require(announcement.exists(), f"Another run has taken over {target}. Choose another name")
            _publish_unless_taken(written, target, replace)
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else str(error)
            raise RollpackError(f"Cannot write {target}: {reason}. Nothing was left behind.") from error


def _publish_unless_taken(written: Path, target: Path, replace: bool) -> None:
    try:
        publish(written, target, replace=replace)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
            raise
        raise InputError(f"{target} has been made by someone else meanwhile, and is kept. Choose another.") from error


@contextmanager
def _announced_in_scratch_folder(parent: Path, target: Path) -> Iterator[Path]:
    """Makes a hidden folder in `parent`, which is removed at the end, and gives this run's announcement in it."""
    identity = hashlib.sha256(os.fsencode(target.resolve().name)).hexdigest()
    prefix = f".rollpack-{identity[:16]}-"
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for other in parent.glob(".rollpack-*-*.tmp"):
                with suppress(OSError):  # The folder may be another user's.
                    if other.name.startswith(prefix):
                        advice = "Choose another name. If that run was killed, try again in a minute"
                        require(not identities_at_work(other), f"Another run is writing {target}. {advice}")
                        _remove(other)
                    # Work on another target is in nobody's way, so it is removed only if its run has surely ended.
                    elif any(run.is_silent and run.has_lost_its_process for run in announcements_in(other)):
                        _remove(other)
            scratch = Path(tempfile.mkdtemp(".tmp", prefix, parent))
            stack.callback(_remove, scratch)
            announcement = stack.enter_context(announced(scratch, identity))
        except OSError as error:
            raise InputError(f"Cannot write in {parent}: {error.strerror}.") from error
        yield announcement


def _remove(scratch: Path) -> None:
    with postponing_stop_signals():
        shutil.rmtree(scratch, ignore_errors=True)
