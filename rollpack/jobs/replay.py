"""Rebuilds a dataset's environment, and runs stored actions through it without the policy."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollpack.collectors import collector_for
from rollpack.collectors.base import Collector
from rollpack.collectors.infos import InfoRules
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.rollout import Rollout, new_trace
from rollpack.collectors.seeds import Ticket
from rollpack.dataset.chunks import Codec
from rollpack.dataset.layout import Column
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.spaces import Arrays
from rollpack.dataset.store import Store
from rollpack.dataset.writer import Recording
from rollpack.errors import InputError, RefusedError
from rollpack.jobs import machine
from rollpack.jobs.recipe import Recipe
from rollpack.jobs.trial import play
from rollpack.plugins import import_modules, split_spec
from rollpack.settings import validate

_FROM_SIMULATOR = ("observations", "rewards", "terminations", "truncations", "sim_state")
_COMPRESSION = "zstd"  # the quicker; nothing is stored


def recorded_collector(document: dict[str, Any], imports: Sequence[str], trust: bool) -> tuple[Recipe, Collector]:
    """A dataset may come from anyone, so it has no say in what is imported, or in which files are opened."""
    recipe = validate(Recipe, document, "the dataset's recipe")
    module, _, name = (recipe.env.id or "").rpartition(":")
    wanted = [split_spec(spec)[0] for spec in (*recipe.imports, *filter(None, [module]))]
    if not trust and any(isinstance(value, str) for value in _values(recipe.env.kwargs or {})):
        raise RefusedError(
            f"The dataset's env.kwargs, {recipe.env.kwargs!s:.200}, hold text that could name a file. If you trust them, "
            "pass --trust (trust=True in Python)."
        )
    import_modules(imports)
    try:
        return recipe, collector_for(recipe.env.model_copy(update={"id": name}), recipe.record, {})
    except InputError as error:
        if wanted and not imports:
            raise RefusedError(
                f"{name} needs the module {wanted[0]!s:.200}, and a dataset may not import one by itself. If you trust it, "
                "pass --import (imports= in Python)."
            ) from error
        raise


def _values(nest: Any) -> list[Any]:
    children = nest.values() if isinstance(nest, dict) else nest if isinstance(nest, list) else None
    return [nest] if children is None else [value for child in children for value in _values(child)]


class _Script:
    """An actor that repeats what was stored. Its "seed" is the episode's row in the store."""

    def __init__(self, store: Store, columns: list[str]) -> None:
        self._store, self._columns = store, columns
        self._episodes: dict[int, Arrays] = {}
        self._steps: dict[int, int] = {}

    def begin(self, lane: int, seed: int) -> None:
        self._episodes[lane], self._steps[lane] = {path: self._store.frames(path, seed) for path in self._columns}, 0

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        places = [(self._episodes[lane], self._steps[lane]) for lane in lanes.tolist()]
        self._steps.update({lane: self._steps[lane] + 1 for lane in lanes.tolist()})
        return {path: np.array([episode[path][step] for episode, step in places]) for path in self._columns}


@dataclass
class ReplayVerdict:
    episodes: int
    differences: list[str]  # one for each episode that differs
    changes: list[str]  # in versions, hardware and ROMs


def replay(catalog: Catalog, count: int | None, imports: Sequence[str] = (), trust: bool = False) -> ReplayVerdict:
    """Replays `count` episodes spread evenly over the dataset, or all."""
    recipe, collector = recorded_collector(catalog.header.recipe, imports, trust)
    store, layout = Store.of(catalog), catalog.header.layout
    current = machine.versions(collector.libraries) | collector.assets
    del current["device"]
    total = len(store.table)
    rows = np.unique(np.linspace(0, total - 1, min(count or total, total)).round().astype(int)).tolist()
    verdict = ReplayVerdict(len(rows), [], machine.differences(catalog.versions, current))
    if collector.layout.spaces_json() != layout.spaces_json():
        verdict.differences.append("the environment's spaces are no longer the stored ones")
    if verdict.differences or not rows:
        return verdict

    lanes = min(recipe.run.lanes or collector.lanes, collector.lanes, len(rows))
    simulator = collector.simulator(lanes)
    # What the simulator gives too, such as lives, replaces what the script says.
    scripted = [path for path, each in layout.columns.items() if not (each.mask or path.startswith(_FROM_SIMULATOR))]
    recorder = Recorder(
        layout, lanes, _COMPRESSION, InfoRules.of(recipe.record.infos, layout, recipe.record.float_dtype)
    )
    tickets = (_ticket(row, store.table[row]) for row in rows)
    rollout = Rollout(simulator, _Script(store, scripted), recorder, recipe.env.max_episode_steps, new_trace(lanes))
    found = {}
    with closing(rollout):
        for again in (each for finished in play(rollout, tickets) for each in finished):
            entry = store.table[again.id]
            if difference := again.digest.encode() != entry["digest"] and _first_difference(store, again):
                found[again.id] = f"episode {entry['id']} of source {store.sources[entry['source']]} {difference}"
    verdict.differences += [found[row] for row in sorted(found)]
    return verdict


def _ticket(row: int, entry: np.void) -> Ticket:
    return Ticket(row, int(entry["seed"]), row, int(entry["length"]))


def _first_difference(store: Store, again: Recording) -> str | None:
    firsts = []
    for path, column in store.layout.columns.items():
        stored, replayed = store.frames(path, again.id), _replayed(again, path, column)
        if path == "truncations" and not stored[-1] and again.length == len(stored):
            continue  # the replay itself ends an episode where its actions run out
        if column.mask and column.mask != path:
            absent = ~store.frames(column.mask, again.id)[: again.length]
            stored, replayed = (
                np.where(_spread(absent, each), column.nulls(1), each[: again.length]) for each in (stored, replayed)
            )
        stored = stored[: len(replayed)]
        same = (stored == replayed) | ((stored != stored) & (replayed != replayed))
        if not same.all():
            firsts.append((int(same.reshape(len(same), -1).all(axis=1).argmin()) - column.extra_row, path))
    if not firsts:
        new_keys = again.arrays.keys() - store.layout.columns.keys()
        return f"has the new column {min(new_keys)}" if new_keys else None
    step = min(firsts)[0]
    columns = ", ".join(path for first, path in firsts if first == step)
    return f"first differs {'at its reset' if step < 0 else f'at step {step}'}, in {columns}"


def _spread(flags: np.ndarray, over: np.ndarray) -> np.ndarray:
    return flags.reshape(-1, *[1] * (over.ndim - 1))


def _replayed(again: Recording, path: str, column: Column) -> np.ndarray:
    if not column.image_chunk:
        values = again.arrays.get(path)
        return values if values is not None and values.shape[1:] == column.shape else column.nulls(again.length)
    codec = Codec(_COMPRESSION, image=True)
    raw = b"".join(codec.decode(chunk, column.image_chunk * column.row_bytes) for chunk in again.images[path])
    return np.frombuffer(raw, column.dtype).reshape(-1, *column.shape)[: again.length + 1]
