"""Makes a dataset by replay, on all cores and resumably: a copy with other columns, or what a thin file stands for."""

import hashlib
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from rollpack.dataset.reading import selection
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.header import Header
from rollpack.dataset.storage import episode_table, publishing
from rollpack.dataset.storage.card import write_card
from rollpack.dataset.storage.opening import is_dataset, open_dataset
from rollpack.dataset.storage.scanner import Scrutiny
from rollpack.dataset.storage.shard import Shard
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import CollectionError, InputError
from rollpack.jobs.job import Job
from rollpack.jobs.local import run_alone
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.recipes.schema import RunSettings
from rollpack.replay.groups import Replay
from rollpack.replay.thin.expanding import resolve_expansion
from rollpack.replay.thin.file import ThinDataset
from rollpack.run.progress import Progress, ShowProgress


def run_replay(replay: Replay, folder: Path, show: ShowProgress) -> tuple[StoredDataset, list[Progress]]:
    """Fills the folder. Returns the dataset, and the work that it took."""
    if replay.original.provenance.ancestors:
        return _replay_selection(replay, folder.absolute(), show)
    [resolved] = replay.resolved
    job = _job_for(resolved, folder)
    if resolved.checks_every_episode:
        _require_no_other_episodes(job.scan(Scrutiny.CHECKSUMS), replay.original, folder)
    return run_alone(job, show), job.work_done


def expand(
    thin: ThinDataset, folder: Path, run: RunSettings, imports: Sequence[str], trust: bool, show: ShowProgress
) -> tuple[StoredDataset, list[Progress]]:
    if thin.stored.provenance.ancestors and is_dataset(folder) and open_dataset(folder).digest == thin.stored.digest:
        return open_dataset(folder), []
    dataset, work_done = run_replay(resolve_expansion(thin, run, imports, trust), folder, show)
    if dataset.digest != thin.stored.digest:
        raise CollectionError(f"{folder} has the digest {dataset.digest}, but {thin.path} is of {thin.stored.digest}.")
    if thin.card and work_done:
        write_card(folder, dataset, owners_card=thin.card)
    return dataset, work_done


def _job_for(resolved: ResolvedRecipe, folder: Path) -> Job:
    return Job(folder, lambda _recorded: resolved)


def _require_no_other_episodes(found: StoredDataset, wanted: StoredDataset, folder: Path) -> None:
    """Refuses episodes that the same recipe has made on another machine, with other last bits."""
    for name in found.header.source_names:
        ours, theirs = found.episodes_of(name), wanted.episodes_of(name)
        shared_ids, our_rows, their_rows = np.intersect1d(ours["id"], theirs["id"], return_indices=True)
        differing = shared_ids[ours["digest"][our_rows] != theirs["digest"][their_rows]]
        if len(differing):
            raise InputError(
                f"{folder} holds another episode {differing[0]} of source {name} than the thin file does. "
                "Choose another folder."
            )


def _replay_selection(replay: Replay, folder: Path, show: ShowProgress) -> tuple[StoredDataset, list[Progress]]:
    """Makes each group as a dataset of its own, in a side folder, and then saves them as one.

    A selection stores its episodes in a fixed order, and workers finish them in any. The side folders hold them
    meanwhile, and let an interrupted replay go on.
    """
    publishing.require_vacant(folder)
    identities = [replay.original.digest, *(resolved.header.identity for resolved in replay.resolved)]
    scratch = folder.with_name(
        f".{folder.name}.{hashlib.sha256(' '.join(identities).encode()).hexdigest()[:12]}.partial"
    )
    made, work_done = [], []
    for number, resolved in enumerate(replay.resolved):
        job = _job_for(resolved, scratch / str(number))
        made.append(run_alone(job, show))
        work_done += job.work_done
    selection.save(_assembled(replay, made), folder)
    with suppress(OSError):
        shutil.rmtree(scratch)
    return open_dataset(folder), work_done


def _assembled(replay: Replay, made: list[StoredDataset]) -> StoredDataset:
    """The new episodes, with the order, sources and ids that they have in the original."""
    original, layout = replay.original, replay.layout
    table = np.zeros_like(original.episodes)
    shards: list[Shard] = []
    for group, dataset in zip(replay.groups, made, strict=True):
        for name, source in group.sources.items():
            table[source.rows] = dataset.episodes_of(name)
            table["shard"][source.rows] += len(shards)
        shards += dataset.shards
        try:
            layout = layout.with_info_columns(
                {path: each for path, each in dataset.layout.columns.items() if each.mask}
            )
        except ValueError as error:
            raise CollectionError(f"Between the sources, {error}. List the keys to store in record.infos.") from error
    table["source"], table["id"] = original.episodes["source"], original.episodes["id"]
    names = original.header.source_names
    if any(dataset.layout.columns != layout.columns for dataset in made):
        table["digest"] = selection.episode_digests(ColumnReader(layout, shards, table, names, memory=0))
    header = Header(episode_table.digest_of(table, names), replay.provenance, layout)
    return StoredDataset(header, shards, original.versions, table, True, original.not_reproducible)
