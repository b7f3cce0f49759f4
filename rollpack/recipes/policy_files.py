"""A policy's files, and the copy that a dataset keeps so that it can be resumed after the originals are gone."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TypeAlias

from rollpack.dataset.storage import files, publishing
from rollpack.recipes.schema import Source

# This maps a path within a dataset, as a tuple of its parts, to that file's bytes.
KeptFiles: TypeAlias = dict[tuple[str, ...], bytes]


@dataclass(frozen=True)
class Checkpoint:
    name: str  # This is its path within the policy's folder or repository.
    path: Path
    content: bytes

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()


def files_to_keep(source: Source, checkpoint: Checkpoint, companions: dict[str, Path]) -> KeptFiles:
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


def find_kept_copy(dataset: Path, source: Source) -> tuple[Checkpoint, dict[str, Path]] | None:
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


def folder_in_dataset(source: Source) -> tuple[str, str]:
    return files.POLICIES, f"{source.checkpoint_sha256!s:.16}-{source.config_sha256!s:.8}"
