"""Sorts a dataset's episodes by the recipe that made them. Only a selection can have more than one recipe."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import numpy as np

from rollpack.collectors.base import Collector
from rollpack.common import versions
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.layout import Layout, camera_path
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.replay.plan import EpisodeReader, StoredSource


@dataclass(frozen=True)
class ReplayGroup:
    """Episodes of one recipe. Those of a selection are numbered afresh, as if that recipe had made just them."""

    provenance: Provenance
    made_with: list[dict[str, str]]
    sources: dict[str, StoredSource]  # They go by the names that the recipe gives them.
    layout: Layout  # It is that of the whole dataset.
    is_selection: bool

    def fits(self, collector: Collector) -> bool:
        """Whether the environment has the stored spaces. A selection may have fewer observations, or wider ones."""
        ours, theirs = self.layout, collector.layout
        if not self.is_selection:
            return theirs.has_spaces_of(ours)
        observations_fit = all(
            ours.columns[path].widened_for(theirs.columns.get(path)) for path in ours.observation_specs
        )
        return observations_fit and spaces.widened(ours.action_space, theirs.action_space) is not None

    def changes(self, collector: Collector) -> list[str]:
        """The versions, hardware and ROMs that are not as they were."""
        now = versions.current(collector.libraries) | collector.assets
        del now["device"]  # No network runs in a replay.
        return versions.changes(self.made_with, now)

    def layout_for(self, collector: Collector) -> Layout:
        """The stored columns, in the dtypes that collecting gave them. A join may have widened those since."""
        own = collector.layout.columns
        # A join may also have left out the rewards, which a replay always records.
        columns = {"rewards": own["rewards"]} | self.layout.columns
        return self.layout.with_columns(
            {path: own[path] for path in columns if columns[path].widened_for(own.get(path))}
        )


@dataclass(frozen=True)
class Replay:
    """All that it takes to make a dataset by replaying another."""

    original: StoredDataset
    groups: list[ReplayGroup]
    resolved: list[ResolvedRecipe]  # There is one for each group.
    provenance: Provenance  # These two are those of the result, where that is a selection.
    layout: Layout


def replay_groups(dataset: StoredDataset, reader: EpisodeReader) -> list[ReplayGroup]:
    """Episodes that rollpack did not collect are in no group. Raises InputError if there are no others."""
    groups = []
    is_selection = bool(dataset.provenance.ancestors)
    for names, provenance, made_with, _ in dataset.ancestors:
        if provenance.recipe is None:
            continue
        sources = {}
        for name, first_name in names.items():
            rows = dataset.rows_of(name)
            ids = np.arange(len(rows)) if is_selection else dataset.episodes["id"][rows]
            sources[first_name] = StoredSource(reader, name, rows, ids)
        if is_selection:
            provenance = Provenance.from_recipe(_recipe_of_just(sources, dataset.layout, provenance.recipe))
        groups.append(ReplayGroup(provenance, made_with, sources, dataset.layout, is_selection))
    if not groups:
        raise InputError("This needs a recipe, and the dataset has none: rollpack did not collect it.")
    return groups


def require_all_collected(dataset: StoredDataset) -> None:
    for ancestor in dataset.provenance.ancestors:
        if ancestor.provenance.recipe is None:
            source = next(iter(ancestor.sources))
            raise InputError(f"This needs a recipe, and source {source} has none: rollpack did not collect it.")
    if dataset.provenance.ancestors and not dataset.layout.has_rewards:
        raise InputError("This needs rewards, which a join has left out. Select from the dataset that was collected.")


def _recipe_of_just(sources: dict[str, StoredSource], layout: Layout, recipe: dict[str, Any]) -> dict[str, Any]:
    """The recipe with only these sources, and with only the columns that the selection has kept."""
    tables = {}
    for name, source in sources.items():
        table = {key: value for key, value in recipe["sources"][name].items() if key not in Budget._fields}
        tables[name] = table | {"episodes": len(source.rows)}
    record = dict(recipe.get("record", {}))
    cameras = record.get("pixels", {}).get("camera")
    if isinstance(cameras, list):
        record["pixels"] = record["pixels"] | {
            "camera": [each for each in cameras if camera_path(each) in layout.columns]
        }
    if not layout.pixel_paths:
        record.pop("pixels", None)
    for key in ("sim_state", "distribution", "values", "rnn_state"):
        if key not in layout.columns and f"infos/{key}" not in layout.columns:
            record.pop(key, None)
    info_paths = [path for path, column in layout.columns.items() if column.is_info_key and column.is_masked(path)]
    record["infos"] = _info_keys(info_paths) or False
    return recipe | {"sources": tables, "record": record}


def _info_keys(paths: Sequence[str]) -> list[str]:
    """The info keys of these columns. One may have been stored with env_ in front, so it is listed both ways."""
    names = {unquote(path.split("/")[1]) for path in paths}
    return sorted(names | {name.removeprefix("env_") for name in names})
