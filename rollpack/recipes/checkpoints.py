"""Finds and reads the checkpoint that a source asks for."""

import filecmp
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from rollpack.errors import InputError, require
from rollpack.policies.formats import format_of_folder, read_checkpoint
from rollpack.policies.references import PolicyLocation
from rollpack.recipes.policy_files import Checkpoint
from rollpack.recipes.schema import Source

_READ_ATTEMPTS = 5


def read_chosen(location: PolicyLocation, source: Source) -> Checkpoint:
    """The checkpoint that the source's `checkpoint` and `policy_index` choose now."""
    attempts_left = _READ_ATTEMPTS
    while True:
        attempts_left -= 1
        name = _choose(location, source)
        path = location.fetch(name)
        try:
            return Checkpoint(name, path, read_checkpoint(path))
        except OSError as error:
            # A running trainer may delete a checkpoint between the listing and the read, so it is chosen again.
            if not (isinstance(error, FileNotFoundError) and attempts_left):
                raise InputError(f"Cannot read {path}: {error.strerror}. Choose another checkpoint.") from error


def read_pinned(location: PolicyLocation, source: Source) -> Checkpoint:
    """The checkpoint that has the source's `checkpoint_sha256`, whatever it is called now."""
    for name in _candidates(location, source):
        with suppress(OSError):
            path = location.fetch(name)
            checkpoint = Checkpoint(name, path, read_checkpoint(path))
            if checkpoint.sha256 == source.checkpoint_sha256:
                return checkpoint
    raise InputError(
        f"{location.name} no longer has the pinned checkpoint ({source.checkpoint_file or source.checkpoint_sha256}). "
        "Restore it, or collect from the present one into a new folder, without checkpoint_sha256."
    )


def _choose(location: PolicyLocation, source: Source) -> str:
    request = source.checkpoint
    if location.checkpoint:
        require(not request, f"{source.policy} is a checkpoint already. Remove --checkpoint, or give the experiment")
        return location.checkpoint
    if request and Path(request).is_absolute():
        require(not location.revision, f"{request} is a local file, but the policy is {location.name}")
        _refuse_namesake(location, Path(request))
        return request
    policy_index = source.policy_index if location.policy_index is None else location.policy_index
    files = location.files()
    return format_of_folder(files, location.name, request).choose(files, request, policy_index, location.name)


def _refuse_namesake(location: PolicyLocation, chosen: Path) -> None:
    """A name may stand both for a file in the working folder and for one of the policy's own."""
    typed = chosen.relative_to(Path.cwd()).parts if chosen.is_relative_to(Path.cwd()) else None
    namesakes = [
        location.fetch(file) for file in location.files() if typed and Path(file).parts[-len(typed) :] == typed
    ]
    if namesakes and chosen.is_file() and not any(filecmp.cmp(chosen, own, shallow=False) for own in namesakes):
        raise InputError(
            f"The checkpoint could be {chosen} or {namesakes[0]}, which differ. For the second, give its whole path. "
            "For the first, rename it."
        )


def _candidates(location: PolicyLocation, source: Source) -> Iterator[str]:
    """The likeliest comes first."""
    files = location.files()
    available = format_of_folder(files, location.name, source.checkpoint_file).checkpoints(files)
    if source.checkpoint_file in available:
        yield str(source.checkpoint_file)
    with suppress(InputError):
        yield _choose(location, source)
    # It may have been renamed. On the Hub the commit rules that out, and trying them all would download them all.
    if not location.revision:
        yield from available
