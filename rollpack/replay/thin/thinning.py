"""Writes a thin file."""

import logging
import zipfile
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from rollpack.collectors.base import with_probes
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.layout import Column, is_pixels
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import files
from rollpack.dataset.storage.card import new_card, updated_card
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import seed_of
from rollpack.dataset.storage.manifest import read_manifest
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.envs.mujoco.poses import POSE_PATHS, data_of, pose_probes
from rollpack.errors import InputError, require
from rollpack.recipes.schema import RunSettings
from rollpack.replay.differences import EpisodeColumns
from rollpack.replay.environment import RecordedEnvironment
from rollpack.replay.groups import replay_groups, require_all_collected
from rollpack.replay.plan import ReplayPlan, is_from_the_simulator
from rollpack.replay.thin.expanding import resolve_expansion
from rollpack.replay.thin.file import ThinDataset, ThinWriter, read_thin
from rollpack.replay.verifying import faults_of_replays
from rollpack.run.ids import ListedIds
from rollpack.run.runner import Runner
from rollpack.run.sinks import Sink

log = logging.getLogger(__name__)

_BLOCK_BYTES = 2**22
# An export has no flag for this, and someone's own environment may not be able to run in two processes.
_WORKERS = 1


def require_thinnable(dataset: StoredDataset) -> None:
    if dataset.not_reproducible:
        reason = "A thin file is expanded by replay, and this dataset is marked as not reproducible."
        raise InputError(f"{reason} {dataset.not_reproducible}")
    require_all_collected(dataset)
    replay_groups(dataset, ColumnReader.of(dataset))


def write_thin(datasets: dict[str, StoredDataset], path: Path, imports: Sequence[str], trust: bool) -> None:
    """Writes the file at a temporary path. `datasets` go by task, and a single one is the task ""."""
    with zipfile.ZipFile(path, "x") as archive:
        writer = ThinWriter(archive, list(datasets))
        for number, dataset in enumerate(datasets.values()):
            with Runner(_WORKERS) as runner:
                _add_dataset(writer, runner, path, number, dataset, imports, trust)
    for thin in read_thin(path).values():
        _try_expanding(thin, imports, trust)


def _add_dataset(
    writer: ThinWriter,
    runner: Runner,
    path: Path,
    number: int,
    dataset: StoredDataset,
    imports: Sequence[str],
    trust: bool,
) -> None:
    reader, columns = ColumnReader.of(dataset), dataset.layout.columns
    poses = None
    if any("mujoco" in made_with for made_with in dataset.versions):
        copied = {path: column for path, column in columns.items() if not is_pixels(path)}
        poses = _PoseReplay(dataset, reader, imports, trust) if dataset.layout.pixel_paths else None
    else:
        copied = {path: column for path, column in columns.items() if not is_from_the_simulator(path, column)}
        if any(spec.continuous for spec in dataset.layout.observation_specs.values()):
            log.warning(
                "%s computes with floats, which another machine may round otherwise. The thin file would then refuse "
                "to expand there, so keep the dataset too.",
                dataset.provenance.env_name,
            )
    kept = copied | (poses.columns if poses else {})

    table = dataset.episodes.copy()
    sizes = table["length"] * sum(column.row_bytes for column in kept.values())
    _, table["shard"] = np.unique((np.cumsum(sizes) - sizes) // _BLOCK_BYTES, return_inverse=True)
    for block, rows in enumerate(np.split(np.arange(len(table)), np.flatnonzero(np.diff(table["shard"])) + 1)):
        arrays = {
            path: np.concatenate([piece for row in rows for piece in reader.blocks_for_copying(path, row)])
            for path in copied
        }
        arrays |= poses.of(rows, runner) if poses else {}
        writer.add_block(number, block, arrays, [reader.metadata(row) for row in rows])
    described = replace(dataset, episodes=table)
    writer.add_description(
        ThinDataset(path, number, described, kept, _versions_by_source(dataset), _owners_card(dataset))
    )


class _PoseReplay:
    """Gets the poses that each stored picture shows, by a replay that draws nothing."""

    def __init__(self, dataset: StoredDataset, reader: ColumnReader, imports: Sequence[str], trust: bool) -> None:
        self._plans: list[tuple[ReplayPlan, list[str]]] = []
        self.columns: dict[str, Column] = {}
        for group in replay_groups(dataset, reader):
            environment = RecordedEnvironment.of(group.provenance, imports, trust)
            collector = environment.collector()
            require(group.fits(collector), "The environment's spaces are no longer the stored ones")
            seeds = [0]
            vary = environment.recipe.env.vary
            if vary and vary.kwargs:  # Each episode's arguments may give another model.
                rows = np.concatenate([source.rows for source in group.sources.values()])
                seeds = [seed_of(episode) or 0 for episode in reader.table[rows]]
            with closing(collector.simulator(1)) as simulator:
                for seed in seeds:
                    simulator.reset(0, seed)
                    backend = simulator.backend(0)
                    require(data_of(backend), f"The pictures of {collector.env.id} cannot be drawn again")
                    probes = pose_probes(backend)
                    columns = {path: probe.column for path, probe in probes.items()}
                    require(
                        self.columns in ({}, columns),
                        "These episodes show different MuJoCo models, with other numbers of parts. Save the episodes "
                        "of each model as a dataset, and thin each by itself",
                    )
                    self.columns = columns
            layout = (
                group.layout_for(collector).without([*dataset.layout.pixel_paths, "sim_state"]).with_columns(columns)
            )
            for name, source in group.sources.items():
                plan = ReplayPlan(environment.recipe, name, layout, with_probes(collector, probes), source)
                self._plans.append((plan, group.changes(collector)))

    def of(self, rows: np.ndarray, runner: Runner) -> Arrays:
        """The pose columns of these episodes, one after the other."""
        by_row: dict[int, Arrays] = {}
        for plan, changes in self._plans:
            ids = plan.original.ids[np.isin(plan.original.rows, rows)].tolist()
            for episode_id, fault, poses in runner.run(plan, ListedIds(ids, afresh=True), _PoseSink()) if ids else ():
                if fault:
                    since = f" Since it was collected, {'; '.join(changes)}." if changes else ""
                    raise InputError(
                        f"Thinning pictures takes a replay, in which {plan.original.name_of(episode_id)} {fault}."
                        f"{since} Thin the dataset on a machine like the one that collected it."
                    )
                by_row[plan.original.row_of(episode_id)] = poses
        return {path: np.concatenate([by_row[row][path] for row in rows.tolist()]) for path in POSE_PATHS}


class _PoseSink(Sink):
    """Gives each episode's id, how its replay differs if it does, and its poses."""

    def take(self, episode: EncodedEpisode) -> tuple[int, str | None, Arrays]:
        again = EpisodeColumns.made(episode, self.plan.layout, self.plan.recipe.run.compression)
        return episode.id, self.plan.fault_of(episode), {path: again.whole(path) for path in POSE_PATHS}


def _versions_by_source(dataset: StoredDataset) -> dict[str, dict[str, str]]:
    """Those that made each source's first episode."""
    found = {}
    for ancestor in dataset.ancestors:
        for name in ancestor.sources:
            first_shard = dataset.shards[dataset.episodes_of(name)["shard"][0]]
            is_selection = bool(dataset.provenance.ancestors)
            found[name] = ancestor.versions[0] if is_selection else first_shard.read_metadata().versions
    return found


def _owners_card(dataset: StoredDataset) -> str | None:
    """The dataset's card, if it says more than expanding would write anyway, such as a licence."""
    folder = dataset.shards[0].folder
    manifest, path = read_manifest(folder), files.inside(folder, files.CARD)
    is_its_own = manifest is not None and manifest.header.identity == dataset.header.identity
    # The facts in it are written afresh, since a stored card may hold the paths of its owner's machine.
    card = updated_card(path.read_text("utf-8", "surrogateescape") if is_its_own and path.is_file() else "", dataset)
    return None if card == new_card(dataset) else card


def _try_expanding(thin: ThinDataset, imports: Sequence[str], trust: bool) -> None:
    """Makes the file's episodes from it, so that one which cannot be expanded is never written.

    Where rollpack vouches for the task, the shortest episode of each source stands for them all.
    """
    replay = resolve_expansion(thin, RunSettings.model_construct(), imports, trust)
    lengths = thin.stored.episodes["length"]
    ids_by_plan = []
    for group, resolved in zip(replay.groups, replay.resolved, strict=True):
        for name, source in group.sources.items():
            plan = cast(ReplayPlan, resolved.plans[name])
            is_vouched_for = plan.is_known_to_repeat and not group.provenance.imports
            ids = source.ids[[lengths[source.rows].argmin()]] if is_vouched_for else source.ids
            ids_by_plan.append((plan, ids.tolist()))
    faults = faults_of_replays(ids_by_plan, _WORKERS)
    if faults:
        raise InputError(f"This dataset cannot be thinned. In a trial, {faults[0]}.")
