"""The hidden folder in which a run writes its result, before that takes its final name.

The run locks a file in the folder, and then writes its host's name there. The system unlocks the file when the run
ends, however it ends. So the next run can tell a rival from what a killed run has left behind.
"""

import fcntl
import hashlib
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from rollpack.common.signals import postponing_stop_signals
from rollpack.errors import InputError, require

_LOCK = ".rollpack-lock"


@contextmanager
def scratch_folder(parent: Path, target: Path) -> Iterator[Path]:
    """A new folder in `parent`, which is removed at the end. It refuses while another run is writing `target`."""
    prefix = f".rollpack-{hashlib.sha256(os.fsencode(target.resolve().name)).hexdigest()[:16]}-"
    with ExitStack() as stack:
        try:
            parent.mkdir(parents=True, exist_ok=True)
            for other in parent.glob(".rollpack-*-*.tmp"):
                has_our_target = other.name.startswith(prefix)
                with suppress(OSError):  # It may be another user's, or the file system may have no locks.
                    if _is_in_use(other):
                        require(not has_our_target, f"Another run is writing {target}. Choose another name")
                    # Some network file systems hide other machines' locks, so their other work is left alone.
                    elif has_our_target or (other / _LOCK).read_bytes() == _host():
                        _remove(other)
            scratch = Path(tempfile.mkdtemp(".tmp", prefix, parent))
            stack.callback(_remove, scratch)
            lock = stack.enter_context((scratch / _LOCK).open("xb", buffering=0))
        except OSError as error:
            raise InputError(f"Cannot write in {parent}: {error.strerror}.") from error
        with suppress(OSError):
            fcntl.flock(lock, fcntl.LOCK_EX)
            lock.write(_host())
        yield scratch


def _is_in_use(scratch: Path) -> bool:
    try:
        with (scratch / _LOCK).open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


def _host() -> bytes:
    return os.fsencode(socket.gethostname())


def _remove(scratch: Path) -> None:
    with postponing_stop_signals():
        shutil.rmtree(scratch, ignore_errors=True)
