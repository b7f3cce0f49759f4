"""Writes foreign episodes as a dataset. If a later episode needs a wider layout than the first, it begins again."""

import itertools
import json
import pickle
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import zstandard

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Space
from rollpack.dataset.storage import episode_metadata, files
from rollpack.dataset.storage.ordered_writer import OrderedWriter
from rollpack.dataset.storage.spool import Spool, SpooledBytes
from rollpack.errors import InputError, blaming_input
from rollpack.formats.foreign import layouts
from rollpack.formats.foreign.checking import CheckedEpisode, RowSpan, checked_episode
from rollpack.formats.foreign.conversion import EpisodeConverter
from rollpack.formats.foreign.episodes import (
    ForeignDataset,
    ForeignEpisode,
    Notes,
    ReadContext,
    malformed,
    naming_faults,
)
from rollpack.formats.foreign.layouts import NeedsWideningError, Widening
from rollpack.formats.foreign.rows import as_rows

_SOURCE_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,200}")
_Reader = Callable[[ReadContext], Iterable[ForeignEpisode]]

_NOT_ARRAYS = ("name", "source", "seed", "metadata", "has_final_observation", "variation")


@dataclass(frozen=True)
class Importer:
    """One foreign dataset, with all that is known of its environment."""

    dataset: ForeignDataset
    compression: str
    time_limit: int | None = None
    env_layout: Layout | None = None  # Its spaces are taken where the source states none, and where they fit.
    env_must_fit: bool = False

    def write(self, folder: Path) -> None:
        """Writes the dataset in a temporary folder."""
        read = self.dataset.episodes
        if not self.dataset.can_be_read_again:
            read = _RereadableEpisodes(self.dataset, folder.parent).episodes
        widening = Widening(masked_infos=self.dataset.masks_all_infos)
        while True:
            try:
                return self._write_with(read, widening, folder)
            except _BeginAgain as again:
                widening = again.widening
                shutil.rmtree(folder)

    def _write_with(self, read: _Reader, widening: Widening, folder: Path) -> None:
        notes = Notes()
        episodes = self._checked_episodes(read, widening, notes)
        first = next(episodes, None)
        if first is None:
            raise InputError(f"There are no episodes in {self.dataset.name}.")
        with self._naming(first[0], widening):
            layout = self._layout_for(*first, widening)
        converter = EpisodeConverter(layout, widening, self.compression, notes)
        # These counts and this identity stand in until the last episode has been seen.
        stand_in = self._header("", Counter([first[0].source]), layout, self.dataset.origin)
        writer = OrderedWriter(folder, stand_in, self.compression)
        counts: Counter[str] = Counter()
        for episode, steps in itertools.chain([first], episodes):
            with self._naming(episode, widening):
                spool = Spool(folder=folder / files.SHARDS)
                encoded = converter.encode(steps, counts[episode.source], episode.seed, spool)
                try:
                    writer.add(episode.source, encoded)
                except ValueError as error:
                    raise ValueError(f"does not fit the episodes before it: {error}") from error
            counts[episode.source] += 1
        for path in converter.discrete_ranges:
            notes.add(f"The source does not say how many {path} there are, so their space ends at the highest it has.")
        layout = layouts.with_discrete_sizes(layout, converter.discrete_ranges)
        all_notes = [*self.dataset.origin.notes, *notes.sentences()]
        origin = replace(
            self.dataset.origin,
            notes=all_notes,
            actions_in_bounds=converter.actions_in_bounds,
            lacks_final_observations=converter.lacks_final_observations,
        )
        writer.finish(self._header(writer.digest, counts, layout, origin))

    def _checked_episodes(
        self, read: _Reader, widening: Widening, notes: Notes
    ) -> Iterator[tuple[ForeignEpisode, CheckedEpisode]]:
        with blaming_input(f"Cannot read {self.dataset.name}"):
            episodes = iter(read(ReadContext(self.dataset.env_id, self.time_limit, notes)))
        while True:
            with blaming_input(f"Cannot read {self.dataset.name}"):
                episode = next(episodes, None)
            if episode is None:
                return
            with self._naming(episode, widening):
                if not isinstance(episode.source, str) or not _SOURCE_NAME.fullmatch(episode.source):
                    raise ValueError(f"has the source {episode.source!r:.80}, which is not a short line of text")
                steps = checked_episode(episode, notes)
            yield episode, steps

    def _layout_for(self, episode: ForeignEpisode, steps: CheckedEpisode, widening: Widening) -> Layout:
        observations, actions = self.dataset.observation_space, self.dataset.action_space
        if self.env_layout:
            of_env = self._if_it_fits(self.env_layout.observation_space, "observations", steps.states)
            observations = observations or of_env
            of_env = self._if_it_fits(self.env_layout.action_space, "actions", steps.per_step)
            actions = actions or of_env
        return layouts.layout_for(
            layouts.space_for(episode.observations, observations, "observations", steps.states, widening),
            layouts.space_for(episode.actions, actions, "actions", steps.per_step, widening),
            steps,
            widening,
        )

    def _if_it_fits(self, of_env: Space, root: str, spans: dict[str, RowSpan]) -> Space | None:
        misfit = layouts.misfit_of(of_env, root, spans)
        if misfit and self.env_must_fit:
            raise InputError(f"{self.dataset.env_id} does not fit {self.dataset.name}, which {misfit}.")
        return None if misfit else of_env

    def _header(self, identity: str, counts: Counter[str], layout: Layout, origin: Origin) -> Header:
        return Header(identity, Provenance.without_recipe(counts, self.dataset.env_id, origin), layout)

    @contextmanager
    def _naming(self, episode: ForeignEpisode, widening: Widening) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except ValueError as error:
            if isinstance(error, NeedsWideningError) and error.widening != widening:
                raise _BeginAgain(error.widening) from None
            raise malformed(self.dataset.name, episode.name, error) from error


class _BeginAgain(Exception):
    """An episode needs a wider layout, so the import starts over."""

    def __init__(self, widening: Widening) -> None:
        super().__init__()
        self.widening = widening


class _RereadableEpisodes:
    """Keeps a compressed copy of each episode that it has handed out. Most wait in a temporary file in `folder`."""

    def __init__(self, dataset: ForeignDataset, folder: Path) -> None:
        self._dataset = dataset
        self._copies = SpooledBytes(Spool(folder=folder))
        self._unread: Iterator[ForeignEpisode] | None = None

    def episodes(self, context: ReadContext) -> Iterator[ForeignEpisode]:
        """Yields all the episodes, from the first."""
        if self._unread is None:
            self._unread = iter(self._dataset.episodes(context))
        for copy in self._copies:
            yield pickle.loads(zstandard.decompress(copy))
        for given in self._unread:
            with naming_faults(self._dataset.name, given.name):
                episode = _as_plain_data(given)
            # The result is copied, because it keeps all the memory that was set aside for the worst case.
            self._copies.append(memoryview(zstandard.compress(pickle.dumps(episode, 5), 1)).tobytes())
            yield episode


def _as_plain_data(episode: ForeignEpisode) -> ForeignEpisode:
    """The episode as plain arrays. A caller's own objects, such as arrays in an open file, may not pickle."""

    def arrays_of(name: str, tree: Any) -> Any:
        # Only a space nests in tuples. Anywhere else, a tuple holds the steps.
        branches = (dict, tuple) if name in ("observations", "actions") else (dict,)
        return trees.fold(
            tree, lambda keys, values: as_rows(values, spaces.column_path(name, keys))[:], branches=branches
        )

    arrays = {
        name: arrays_of(name, tree)
        for name, tree in vars(episode).items()
        if name not in _NOT_ARRAYS and tree is not None
    }
    return replace(episode, **arrays, metadata=json.loads(episode_metadata.encode(episode.metadata) or "{}"))
