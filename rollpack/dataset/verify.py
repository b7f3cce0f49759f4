"""Checks a whole dataset."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from rollpack.dataset import files
from rollpack.dataset.inventory import Depth, take_inventory
from rollpack.dataset.manifest import Catalog, publish
from rollpack.errors import abridged


@dataclass
class Verdict:
    catalog: Catalog  # of the sound shards
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def verify(folder: Path) -> Verdict:
    """Changes nothing, except to rebuild a lost manifest or index from sound shards."""
    inventory, manifest = take_inventory(folder)
    inventory.scan(Depth.CONTENT)
    catalog = inventory.catalog()
    verdict = Verdict(catalog)
    verdict.problems += [f"{files.SHARDS}/{name} {error.reason}" for name, error in inventory.damaged.items()]
    if differing := _differing_copies(inventory.all_episodes()):
        verdict.notes.append(
            f"Episodes {abridged(differing)} were made twice, with different results. The hardware, the libraries "
            "or an environment that ignores its seed can cause that. One copy of each counts."
        )
    if inventory.out_of_bounds:
        columns = abridged(sorted(inventory.out_of_bounds))
        verdict.notes.append(f"The environment gave {columns} outside the bounds of its own space.")
    if inventory.damaged:
        return verdict

    cached = manifest.catalog(folder) if manifest else None
    if cached is None:
        lost = files.INDEX if manifest else files.MANIFEST
        try:
            publish(folder, catalog)
            verdict.notes.append(f"{lost} was lost or damaged, and has been rebuilt from the shards.")
        except OSError as error:
            verdict.problems.append(f"{lost} is lost or damaged, and cannot be rebuilt: {error.strerror}")
    elif [shard.name for shard in cached.shards] == [shard.name for shard in catalog.shards]:
        same = (cached.digest, cached.complete, cached.header.layout) == (
            catalog.digest,
            catalog.complete,
            catalog.header.layout,
        )
        if not same or not np.array_equal(cached.episodes, catalog.episodes):
            verdict.problems.append(f"{files.MANIFEST} and {files.INDEX} do not describe the shards; delete them")
    elif cached.complete and cached.digest != catalog.digest:
        verdict.problems.append(f"with the shards that {files.MANIFEST} does not list, the digest is another")
    return verdict


def _differing_copies(episodes: np.ndarray) -> list[str]:
    ordered = episodes[np.lexsort((episodes["id"], episodes["source"]))]
    earlier, later = ordered[:-1], ordered[1:]
    twins = (earlier["id"] == later["id"]) & (earlier["source"] == later["source"])
    return [str(episode_id) for episode_id in np.unique(later["id"][twins & (earlier["digest"] != later["digest"])])]
