"""Writes foreign episodes as a dataset, which appears whole or not at all."""

import itertools
import re
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Space
from rollpack.dataset.storage import files
from rollpack.dataset.storage.ordered_writer import OrderedWriter
from rollpack.dataset.storage.spool import Spool
from rollpack.errors import InputError, blaming_input
from rollpack.formats.foreign import layouts
from rollpack.formats.foreign.conversion import Converter
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode, Notes, Reading, malformed
from rollpack.formats.foreign.layouts import Leeway, MisfitError
from rollpack.formats.foreign.rereading import Rereadable
from rollpack.formats.foreign.steps import Span, Steps, steps_of

_SOURCE_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,200}")
_Reader = Callable[[Reading], Iterable[ForeignEpisode]]


@dataclass(frozen=True)
class Import:
    """One foreign dataset, with all that is known of its environment."""

    dataset: ForeignDataset
    compression: str
    time_limit: int | None = None
    env_layout: Layout | None = None  # Its spaces are taken where the source states none, and where they fit.
    env_must_fit: bool = False

    def write(self, folder: Path) -> None:
        """The folder is a temporary one."""
        read = self.dataset.episodes
        if not self.dataset.can_be_read_again:
            read = Rereadable(self.dataset, folder.parent).episodes
        leeway = Leeway(masked_infos=self.dataset.masks_all_infos)
        while True:
            try:
                return self._write_with(read, leeway, folder)
            except _BeginAgain as again:
                leeway = again.leeway
                shutil.rmtree(folder)

    def _write_with(self, read: _Reader, leeway: Leeway, folder: Path) -> None:
        notes = Notes()
        episodes = self._checked_episodes(read, leeway, notes)
        first = next(episodes, None)
        if first is None:
            raise InputError(f"There are no episodes in {self.dataset.name}.")
        with self._naming(first[0], leeway):
            layout = self._layout_for(*first, leeway)
        converter = Converter(layout, leeway, self.compression, notes)
        # These counts and this identity stand in until the last episode has been seen.
        stand_in = self._header("", Counter([first[0].source]), layout, self.dataset.origin)
        writer = OrderedWriter(folder, stand_in, self.compression)
        counts: Counter[str] = Counter()
        for episode, steps in itertools.chain([first], episodes):
            with self._naming(episode, leeway):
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

    def _checked_episodes(self, read: _Reader, leeway: Leeway, notes: Notes) -> Iterator[tuple[ForeignEpisode, Steps]]:
        with blaming_input(f"Cannot read {self.dataset.name}"):
            episodes = iter(read(Reading(self.dataset.env_id, self.time_limit, notes)))
        while True:
            with blaming_input(f"Cannot read {self.dataset.name}"):
                episode = next(episodes, None)
            if episode is None:
                return
            with self._naming(episode, leeway):
                if not isinstance(episode.source, str) or not _SOURCE_NAME.fullmatch(episode.source):
                    raise ValueError(f"has the source {episode.source!r:.80}, which is not a short line of text")
                steps = steps_of(episode, notes)
            yield episode, steps

    def _layout_for(self, episode: ForeignEpisode, steps: Steps, leeway: Leeway) -> Layout:
        observations, actions = self.dataset.observation_space, self.dataset.action_space
        if self.env_layout:
            of_env = self._if_it_fits(self.env_layout.observation_space, "observations", steps.states)
            observations = observations or of_env
            of_env = self._if_it_fits(self.env_layout.action_space, "actions", steps.per_step)
            actions = actions or of_env
        return layouts.layout_for(
            layouts.space_for(episode.observations, observations, "observations", steps.states, leeway),
            layouts.space_for(episode.actions, actions, "actions", steps.per_step, leeway),
            steps,
            leeway,
        )

    def _if_it_fits(self, of_env: Space, root: str, spans: dict[str, Span]) -> Space | None:
        misfit = layouts.misfit_of(of_env, root, spans)
        if misfit and self.env_must_fit:
            raise InputError(f"{self.dataset.env_id} does not fit {self.dataset.name}, which {misfit}.")
        return None if misfit else of_env

    def _header(self, identity: str, counts: Counter[str], layout: Layout, origin: Origin) -> Header:
        return Header(identity, Provenance.without_recipe(counts, self.dataset.env_id, origin), layout)

    @contextmanager
    def _naming(self, episode: ForeignEpisode, leeway: Leeway) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except ValueError as error:
            if isinstance(error, MisfitError) and error.leeway != leeway:
                raise _BeginAgain(error.leeway) from None
            raise malformed(self.dataset.name, episode.name, error) from error


class _BeginAgain(Exception):
    def __init__(self, leeway: Leeway) -> None:
        super().__init__()
        self.leeway = leeway
