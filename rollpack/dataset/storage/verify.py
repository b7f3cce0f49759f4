"""Checks a whole dataset."""

from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rollpack.common.announcements import identities_at_work
from rollpack.dataset.storage import files
from rollpack.dataset.storage.manifest import write_manifest
from rollpack.dataset.storage.opening import require_header
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import abridged


@dataclass
class Verification:
    """What `verify` has found. A note is worth knowing, but is no fault."""

    dataset: StoredDataset  # It is made up of the sound shards alone.
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(folder: Path) -> Verification:
    """Checks every episode. It changes nothing, except to rebuild a lost or outdated manifest from sound shards."""
    header, manifest = require_header(folder)
    scanner = ShardScanner(folder, header, manifest)
    scanner.scan(Scrutiny.CONTENT)
    result = Verification(scanner.dataset())
    result.problems += [f"{files.SHARDS}/{name} {error.reason}" for name, error in scanner.damaged.items()]
    differing_ids = _ids_with_differing_copies(scanner.all_copies())
    if differing_ids:
        result.notes.append(
            f"Episodes {abridged(differing_ids)} were made twice, with different results. The hardware, the libraries "
            "or an environment that ignores its seed can cause that. One copy of each counts."
        )
    if scanner.out_of_bounds:
        columns = abridged(sorted(scanner.out_of_bounds))
        result.notes.append(f"The environment gave {columns} outside the bounds of its own space.")
    if scanner.damaged:
        return result

    if header.is_recording and identities_at_work(folder):
        result.notes.append("It is still being recorded.")
        return result
    listed = manifest.dataset(folder) if manifest else None
    if manifest and listed and header.is_recording and not manifest.lists_every_shard_in(folder):
        with suppress(OSError):  # It opens just as well with the manifest that it has.
            write_manifest(folder, result.dataset)
            result.notes.append(f"Its recording was cut short, so {files.MANIFEST} has been brought up to date.")
        return result
    if listed is not None:
        result.problems += _disagreements(listed, result.dataset)
        return result
    lost = files.INDEX if manifest else files.MANIFEST
    try:
        write_manifest(folder, result.dataset)
        result.notes.append(f"{lost} was lost or damaged, and has been rebuilt from the shards.")
    except OSError as error:
        result.problems.append(f"{lost} is lost or damaged, and cannot be rebuilt: {error.strerror}")
    return result


def _disagreements(listed: StoredDataset, found: StoredDataset) -> list[str]:
    """Compares the dataset that the manifest and index describe with the one that the shards hold."""
    if [shard.name for shard in listed.shards] == [shard.name for shard in found.shards]:
        if listed.not_reproducible != found.not_reproducible:
            return [f"{files.MANIFEST} does not say that the dataset is not reproducible; delete it"]
        same_summary = (listed.digest, listed.complete, listed.layout) == (found.digest, found.complete, found.layout)
        # Without rewards the returns are NaN, which does not equal itself, so the bytes are compared.
        same_episodes = listed.episodes.tobytes() == found.episodes.tobytes()
        if not same_summary or not same_episodes or not np.array_equal(listed.rejects, found.rejects):
            return [f"{files.MANIFEST} and {files.INDEX} do not describe the shards; delete them"]
    elif listed.complete and listed.digest != found.digest:
        return [f"there are shards that {files.MANIFEST} does not list, and they change the digest"]
    return []


def _ids_with_differing_copies(episodes: np.ndarray) -> list[str]:
    ordered = episodes[np.lexsort((episodes["id"], episodes["source"]))]
    earlier, later = ordered[:-1], ordered[1:]
    same_episode = (earlier["id"] == later["id"]) & (earlier["source"] == later["source"])
    differing = same_episode & (earlier["digest"] != later["digest"])
    return [str(episode_id) for episode_id in np.unique(later["id"][differing])]
