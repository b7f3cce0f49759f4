"""Finds the checkpoint that a source asks for, among the originals or in the copy that a dataset keeps.

With that copy, a dataset can be resumed after the originals are gone.
"""

import filecmp
import hashlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from rollpack.common.device import CPU, Device
from rollpack.dataset.storage import files, publishing
from rollpack.errors import InputError, require
from rollpack.policies.base import Policy
from rollpack.policies.formats import format_of_folder, read_checkpoint
from rollpack.policies.references import PolicyLocation
from rollpack.recipes.source_keys import PolicyKeys

_READ_ATTEMPTS = 5

# This maps a path within a dataset, as a tuple of its parts, to that file's bytes.
KeptFiles: TypeAlias = dict[tuple[str, ...], bytes]


@dataclass(frozen=True)
class PolicyAccess:
    """What loading a policy may use beyond the recipe. All of it comes from the caller, and never from a file."""

    datasets: tuple[Path, ...] = ()  # These folders may keep a copy of the weights.
    trust: bool = False  # If true, code in a policy's files may run.
    policy_object: Any = None  # A policy called "object:NAME" stands for this.
    device: Callable[[], Device] = lambda: CPU  # It gives where networks will run, and starts that if need be.


@dataclass(frozen=True)
class LoadedSource:
    """The policy of a source or of its teacher, loaded, and the files that the dataset is to keep of it."""

    source: PolicyKeys  # Its pins are filled in.
    policy: Policy
    files_to_keep: KeptFiles = field(default_factory=dict)
    uses_the_device: bool = False  # The policy has turned out to be a network that a GPU can run.


@dataclass(frozen=True)
class Checkpoint:
    """A file of weights, read into memory so that a running trainer cannot change it after it is hashed."""

    name: str  # This is its path within the policy's folder or repository.
    path: Path
    content: bytes

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def read_chosen(location: PolicyLocation, source: PolicyKeys) -> Checkpoint:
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


def read_pinned(location: PolicyLocation, source: PolicyKeys) -> Checkpoint:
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


def _choose(location: PolicyLocation, source: PolicyKeys) -> str:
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
    """Refuses a name that stands both for a file in the working folder and for another among the policy's own."""
    typed = chosen.relative_to(Path.cwd()).parts if chosen.is_relative_to(Path.cwd()) else None
    namesakes = [
        location.fetch(file) for file in location.files() if typed and Path(file).parts[-len(typed) :] == typed
    ]
    if namesakes and chosen.is_file() and not any(filecmp.cmp(chosen, own, shallow=False) for own in namesakes):
        raise InputError(
            f"The checkpoint could be {chosen} or {namesakes[0]}, which differ. For the second, give its whole path. "
            "For the first, rename it."
        )


def _candidates(location: PolicyLocation, source: PolicyKeys) -> Iterator[str]:
    """The files that may be the pinned checkpoint, with the likeliest first."""
    files = location.files()
    available = format_of_folder(files, location.name, source.checkpoint_file).checkpoints(files)
    if source.checkpoint_file in available:
        yield str(source.checkpoint_file)
    with suppress(InputError):
        yield _choose(location, source)
    # It may have been renamed. On the Hub the commit rules that out, and trying them all would download them all.
    if not location.revision:
        yield from available


def files_to_keep(source: PolicyKeys, checkpoint: Checkpoint, companions: dict[str, Path]) -> KeptFiles:
    folder = folder_in_dataset(source)
    kept: KeptFiles = {(*folder, name): path.read_bytes() for name, path in companions.items()}
    # The checkpoint is written last, so that a copy which has it is whole.
    kept[(*folder, checkpoint.path.name)] = checkpoint.content
    return kept


def write_kept_files(dataset: Path, kept: KeptFiles) -> None:
    for parts, content in kept.items():
        path = files.inside(dataset, *parts)
        path.parent.mkdir(parents=True, exist_ok=True)
        publishing.write_if_changed(path, content)


def read_kept_files(dataset: Path) -> KeptFiles:
    """All of a dataset's copies, to hand on to another dataset."""
    found = [path.relative_to(dataset).parts for path in dataset.glob(f"{files.POLICIES}/*/**/*") if path.is_file()]
    return {parts: files.inside(dataset, *parts).read_bytes() for parts in found}


def find_kept_copy(dataset: Path, source: PolicyKeys) -> tuple[Checkpoint, dict[str, Path]] | None:
    """The dataset's copy of the pinned checkpoint, with its companions. Raises OSError if there is no such folder."""
    folder = folder_in_dataset(source)
    paths = {path.name: files.inside(dataset, *folder, path.name) for path in files.inside(dataset, *folder).iterdir()}
    name = source.checkpoint_file or ""
    path = paths.pop(Path(name).name, None)
    if path is None or not path.is_file():
        return None
    checkpoint = Checkpoint(name, path, path.read_bytes())
    if checkpoint.sha256 != source.checkpoint_sha256:
        return None
    return checkpoint, {name: path for name, path in paths.items() if not publishing.is_temporary(name)}


def folder_in_dataset(source: PolicyKeys) -> tuple[str, str]:
    return files.POLICIES, f"{source.checkpoint_sha256!s:.16}-{source.config_sha256!s:.8}"
