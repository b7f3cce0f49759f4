"""Rebuilds a dataset's environment, and runs stored actions through it without the policy."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollpack.collectors import collector_for
from rollpack.collectors.base import Collector
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.collectors.rollout import new_trace, play
from rollpack.collectors.seeds import Ticket
from rollpack.dataset.chunks import Codec
from rollpack.dataset.layout import Column
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.spaces import Arrays
from rollpack.dataset.store import Store
from rollpack.dataset.table import Budget
from rollpack.dataset.writer import Recording
from rollpack.envs.base import Simulator
from rollpack.envs.factories import find_spec
from rollpack.errors import InputError, RefusedError, RollpackError
from rollpack.jobs import machine
from rollpack.jobs.deadline import deadline
from rollpack.jobs.job import Assignment, Job
from rollpack.jobs.recipe import Recipe, RunSettings
from rollpack.plugins import import_modules, split_spec
from rollpack.settings import validate

log = logging.getLogger(__name__)

_FROM_SIMULATOR = ("observations", "rewards", "terminations", "truncations", "sim_state", "pixels")
_LONGEST_SPOT_CHECK = 5000


def recorded_collector(
    document: dict[str, Any], imports: Sequence[str], trust: bool, **record: Any
) -> tuple[Recipe, Collector]:
    """A dataset may come from anyone, so it has no say in what is imported, or in which files are opened.

    `record` overrides keys of that table.
    """
    recipe = validate(Recipe, {**document, "record": {**document.get("record", {}), **record}}, "the dataset's recipe")
    module, _, name = (recipe.env.id or "").rpartition(":")
    wanted = [split_spec(spec)[0] for spec in (*recipe.imports, *filter(None, [module]))]
    if not trust and any(isinstance(value, str) for value in _values(recipe.env.kwargs or {})):
        raise RefusedError(
            f"The dataset's env.kwargs, {recipe.env.kwargs!s:.200}, hold text that could name a file. If you trust "
            "them, pass --trust (trust=True in Python)."
        )
    import_modules(imports)
    try:
        if recipe.env.pipeline is None and recipe.env.sample_factory_config is None:
            find_spec(name)  # or an unregistered namesake of an Atari game would be taken for that game
        collector = collector_for(recipe.env.model_copy(update={"id": name}), recipe.record, {})
    except InputError as error:
        if wanted and not imports and str(error).startswith("Unknown environment"):
            raise RefusedError(
                f"{name} needs the module {wanted[0]!s:.200}, and a dataset may not import one by itself. If you trust "
                "it, pass --import (imports= in Python)."
            ) from error
        raise
    return recipe.model_copy(update={"imports": list(imports), "run": RunSettings.model_construct()}), collector


def _values(nest: Any) -> list[Any]:
    children = nest.values() if isinstance(nest, dict) else nest if isinstance(nest, list) else None
    return [nest] if children is None else [value for child in children for value in _values(child)]


class _Script:
    """An actor that repeats what was stored. Its "seed" is the episode's row in the store."""

    def __init__(self, store: Store) -> None:
        # What the simulator gives too, such as lives, replaces what the script says.
        columns = store.layout.columns
        self._columns = [path for path in columns if not (columns[path].mask or path.startswith(_FROM_SIMULATOR))]
        self._store = store
        self._steps: dict[int, Iterator[tuple[np.ndarray, ...]]] = {}

    def begin(self, lane: int, seed: int) -> None:
        self._steps[lane] = zip(*(self._store.frames(path, seed) for path in self._columns), strict=True)

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        rows = [next(self._steps[lane]) for lane in lanes.tolist()]
        return dict(zip(self._columns, map(np.array, zip(*rows, strict=True)), strict=True))


@dataclass(frozen=True)
class ReplayAssignment(Assignment):
    store: Store  # of the original
    first_row: int  # of this source's episodes in it
    ids: np.ndarray

    @property
    def budget(self) -> Budget:
        return Budget(episodes=len(self.ids))

    def actor(self, simulator: Simulator, lanes: int, device: str) -> _Script:
        return _Script(self.store)

    def _row(self, episode_id: int) -> int:
        return self.first_row + int(self.ids.searchsorted(episode_id))

    def ticket(self, episode_id: int) -> Ticket:
        entry = self.store.table[row := self._row(episode_id)]
        return Ticket(episode_id, int(entry["seed"]), row, int(entry["length"]))

    def objection(self, episode: Recording) -> str | None:
        """Where it first differs from the original, in the columns that both have."""
        row, store, ours = self._row(episode.id), self.store, self.header.layout.columns
        if episode.digest.encode() == store.table[row]["digest"]:
            return None
        firsts = []
        for path, column in store.layout.columns.items():
            if ours.get(path) != column:
                continue
            stored, replayed = store.frames(path, row), self._replayed(episode, path, column)
            if path == "truncations" and not stored[-1] and episode.length == len(stored):
                # A replay is cut where its actions run out, which is no difference if it terminated there.
                replayed[-1] &= not episode.arrays["terminations"][-1]
            stored = stored[: len(replayed)]
            same = ((stored == replayed) | ((stored != stored) & (replayed != replayed))).reshape(len(stored), -1)
            same = same.all(axis=1) | (column.mask not in ("", path) and ~store.frames(column.mask, row)[: len(same)])
            if not same.all():
                firsts.append((int(same.argmin()) - column.extra_row, path))
        if not firsts:
            return None
        step = min(firsts)[0]
        columns = ", ".join(path for first, path in firsts if first == step)
        return f"first differs {'at its reset' if step < 0 else f'at step {step}'}, in {columns}"

    def _replayed(self, episode: Recording, path: str, column: Column) -> np.ndarray:
        if not column.image_chunk:
            values = episode.arrays.get(path)
            fits = values is not None and values.shape[1:] == column.shape
            return np.array(values) if fits else column.nulls(episode.length)
        codec = Codec(self.recipe.run.compression, image=True)
        raw = b"".join(codec.decode(chunk, column.image_chunk * column.row_bytes) for chunk in episode.images[path])
        return np.frombuffer(raw, column.dtype).reshape(-1, *column.shape)[: episode.length + 1]


@dataclass(frozen=True)
class ReplayJob(Job):
    original: Catalog

    def assignment(self, name: str) -> ReplayAssignment:
        episodes = self.original.episodes
        rows = np.flatnonzero(episodes["source"] == self.header.sources.index(name))
        first = int(rows[0]) if len(rows) else 0
        store = Store.of(self.original)
        return ReplayAssignment(self.recipe, self.header, self.collector, name, store, first, episodes["id"][rows])

    def differences(self, rows: np.ndarray) -> list[str]:
        """Replays these rows of the original in this process. Gives a line for each that comes out otherwise."""
        found = []
        for index, name in enumerate(self.header.sources):
            chosen = self.original.episodes[rows]
            if not (ids := chosen["id"][chosen["source"] == index].tolist()):
                continue
            assignment = self.assignment(name)
            with closing(assignment.rollout(new_trace(min(assignment.lanes("cpu"), len(ids))), "cpu")) as rollout:
                episodes = (each for finished in play(rollout, map(assignment.ticket, ids)) for each in finished)
                objections = sorted((each.id, assignment.objection(each)) for each in episodes)
            found += [f"episode {episode_id} of source {name} {text}" for episode_id, text in objections if text]
        return found


@dataclass
class ReplayVerdict:
    episodes: int
    differences: list[str]  # one for each episode that differs
    changes: list[str]  # in versions, hardware and ROMs


def replay(catalog: Catalog, count: int | None, imports: Sequence[str] = (), trust: bool = False) -> ReplayVerdict:
    """Replays `count` episodes spread evenly over the dataset, or all."""
    recipe, collector = recorded_collector(catalog.header.recipe, imports, trust)
    current = machine.versions(collector.libraries) | collector.assets
    del current["device"]
    total = len(catalog.episodes)
    rows = np.unique(np.linspace(0, total - 1, min(count or total, total)).round().astype(int))
    if collector.layout.spaces_json() == catalog.header.layout.spaces_json():
        differences = ReplayJob(recipe, catalog.header, collector, {}, catalog).differences(rows)
    else:
        differences = ["the environment's spaces are no longer the stored ones"]
    return ReplayVerdict(len(rows), differences, machine.differences(catalog.versions, current))


def warn_if_unrepeatable(job: Job, catalog: Catalog) -> None:
    """rollpack vouches for Atari and MuJoCo. Any other environment may ignore its seed, so one episode is replayed."""
    lengths = catalog.episodes["length"]
    if type(job.collector) is not GymnasiumCollector or lengths.min() > _LONGEST_SPOT_CHECK:
        return
    row = np.flatnonzero(lengths <= min(np.median(lengths), _LONGEST_SPOT_CHECK))[-1:]
    try:
        with deadline(job.recipe.run.timeout_seconds):
            differences = ReplayJob(job.recipe, catalog.header, job.collector, {}, catalog).differences(row)
    except RollpackError as error:
        log.warning("A replay to check that %s repeats itself failed: %s.", job.recipe.env.id, error)
        return
    if differences:
        log.warning(
            "%s does not repeat itself from a seed and actions (%s), so this dataset cannot be made again.",
            job.recipe.env.id,
            differences[0],
        )
