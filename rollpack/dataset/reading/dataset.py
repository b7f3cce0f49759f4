"""A dataset as a sequence of episodes, with cheap views and the ways to sample from it."""

import copy
import logging
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading import column_names
from rollpack.dataset.reading.column_names import as_list
from rollpack.dataset.reading.column_reader import ColumnReader, JoinedPart
from rollpack.dataset.reading.episode import Episode, stored_episode
from rollpack.dataset.reading.sampling import batch_columns
from rollpack.dataset.reading.sampling.base import SamplerOptions
from rollpack.dataset.reading.sampling.transitions import TransitionSampler
from rollpack.dataset.reading.sampling.windows import EpisodeSampler, WindowSampler
from rollpack.dataset.reading.statistics import Statistics, column_statistics
from rollpack.dataset.reading.step_selection import is_mask_of_integers, selected_steps
from rollpack.dataset.storage import episode_table
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, require, suggestion

log = logging.getLogger(__name__)


class _SourceOrigin(NamedTuple):
    folder: Path
    name: str


class Dataset:
    """A sequence of episodes, as `rollpack.load` and `rollpack.collect` return it.

    `data[3]` gives an `Episode`, and a loop gives them all. A slice, a list of positions or a boolean mask gives a
    view, as do `select`, `filter`, `best`, `split` and `join`. A view is a `Dataset` too, and copies no episodes.

    Attributes:
        path: The dataset's folder.
        complete: False if its collection was interrupted and has not been finished.
        recipe: The recipe that made it, as a dict with every default filled in.
    """

    def __init__(self, folder: Path, stored: StoredDataset, memory: int | None, env_maker: Callable[..., Any]) -> None:
        self.path = folder
        self.complete = stored.complete
        self.recipe = stored.provenance.recipe
        self._env_maker = env_maker
        self._reader = ColumnReader.of(stored, memory)
        self._rows = np.arange(len(stored.episodes))  # These are the reader's episodes that this view has.
        self._column_tree = column_names.column_tree(stored.layout)
        self._selected_names: list[str] = []
        self._digest: str | None = stored.digest
        # A join has several provenances, and needs the origin of each source to keep namesakes apart.
        self._provenances = [stored.provenance]
        self._source_origins = [_SourceOrigin(folder.resolve(), name) for name in self.sources]

    def __repr__(self) -> str:
        state = "" if self.complete else ", unfinished"
        envs = ", ".join(dict.fromkeys(provenance.env_name for provenance in self._provenances))
        return f"<Dataset of {envs}: {len(self):,} episodes, {self.total_steps:,} steps{state}>"

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "Episode | Dataset":
        """An integer gives an episode. A slice, positions or a boolean mask give a view."""
        if isinstance(index, slice):
            return self._view(self._rows[index])
        if np.ndim(index) == 1:
            if is_mask_of_integers(np.asarray(index), len(self)):
                log.warning("These zeros and ones are taken as positions. If they are a mask, use .astype(bool).")
            # NumPy takes an empty list for floats, which cannot index.
            return self._view(self._rows[np.asarray(index)] if len(index) else self._rows[:0])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no episode at {index}; the dataset has {len(self)}.")
        row = int(self._rows[index])
        # Damage is reported here, and not only when the first column is used.
        self._reader.shards[self._reader.table["shard"][row]].check_checksum()
        return stored_episode(self._facts(row), lambda name: self._read(name, row))

    def __iter__(self) -> Iterator[Episode]:
        return (self[position] for position in range(len(self)))

    @property
    def lengths(self) -> np.ndarray:
        """The number of steps of each episode."""
        return self._reader.lengths[self._rows]

    @property
    def returns(self) -> np.ndarray:
        """The sum of the rewards of each episode."""
        return self._reader.table["return"][self._rows]

    @property
    def total_steps(self) -> int:
        """The number of steps of all episodes together."""
        return int(self.lengths.sum())

    @property
    def sources(self) -> list[str]:
        """The names of the sources, sorted. A batch's `source` column holds positions in this list."""
        return self._reader.source_names

    @property
    def digest(self) -> str:
        """A SHA-256 of these episodes and their order. Two datasets with one digest hold the same data."""
        if self._digest is None:
            self._digest = episode_table.digest_of(self._reader.table[self._rows], self.sources)
        return self._digest

    def select(self, columns: Sequence[str]) -> "Dataset":
        """Returns a view whose episodes and batches have only some columns.

        Args:
            columns: Names such as "actions", "infos" or "infos/lives".
        """
        names = as_list(columns)
        paths = {path for name in names for path in trees.leaves(column_names.subtree(self._column_tree, name))}
        view = copy.copy(self)
        view._column_tree = column_names.pruned(self._column_tree, paths)
        view._selected_names = names
        return view

    def filter(
        self,
        *,
        min_return: float = -math.inf,
        max_return: float = math.inf,
        min_length: float = 0,
        max_length: float = math.inf,
        source: str | Sequence[str] | None = None,
    ) -> "Dataset":
        """Returns a view of the episodes that lie within all the limits. The limits are inclusive.

        Args:
            min_return: The lowest return to keep.
            max_return: The highest return to keep.
            min_length: The fewest steps that an episode may have.
            max_length: The most steps that an episode may have.
            source: The name of the source to keep, or several names.
        """
        returns, lengths = self.returns, self.lengths
        keep = (returns >= min_return) & (returns <= max_return) & (lengths >= min_length) & (lengths <= max_length)
        if source is not None:
            wanted = [self._source_position(name) for name in as_list(source)]
            keep &= np.isin(self._reader.table["source"][self._rows], wanted)
        return self[keep]

    def best(self, percent: float) -> "Dataset":
        """Returns a view of the episodes with the highest returns, in their present order.

        Args:
            percent: The share to keep, above 0 and at most 100. The count is rounded up, and of two equal episodes
                the earlier is kept.
        """
        require(0 < percent <= 100, f"percent must be above 0 and at most 100, not {percent}")
        # Rounding first keeps a result such as 7.000000000000001 from becoming 8.
        count = math.ceil(round(len(self) * percent / 100, 9))
        best_first = np.argsort(-self.returns, kind="stable")
        return self[np.sort(best_first[:count])]

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """Returns two views: a random share of the episodes, and the rest. Neither is empty.

        Args:
            fraction: The share of the episodes that goes to the first view, between 0 and 1.
            seed: The same seed gives the same split, in every release.
        """
        require(0 < fraction < 1, f"fraction must be between 0 and 1, not {fraction}")
        require(len(self) > 1, "A split needs at least two episodes")
        order = np.argsort(np.random.PCG64(seed).random_raw(len(self)), kind="stable")
        count = min(max(round(len(self) * fraction), 1), len(self) - 1)
        return self[np.sort(order[:count])], self[np.sort(order[count:])]

    def join(self, *others: "Dataset") -> "Dataset":
        """Returns a view of these episodes and then the others', with the columns that all of them have.

        Where sources of different datasets share a name, each gets its folder's name in front, as in "hopper/default".

        Args:
            others: Datasets or views with the same observation and action spaces as this one.
        """
        require(all(isinstance(other, Dataset) for other in others), "join takes datasets, as in a.join(b, c)")
        views = [self, *others]
        name_of = _distinct_names({origin for view in views for origin in view._source_origins})
        reader = ColumnReader.joined(
            [
                JoinedPart(view._reader, view._rows, [name_of[origin] for origin in view._source_origins])
                for view in views
            ]
        )
        joined = self._view(np.arange(len(reader.table)))
        joined.complete = all(view.complete for view in views)
        joined._reader = reader
        joined._column_tree = column_names.pruned(self._column_tree, set(reader.layout.columns))
        joined._provenances = [provenance for view in views for provenance in view._provenances]
        joined._source_origins = sorted(name_of, key=lambda origin: name_of[origin])
        return joined

    @property
    def specs(self) -> dict[str, Any]:
        """The `shape`, `dtype`, `low` and `high` of one row of every column, nested as episodes are."""
        clipped = all(provenance.actions_clipped for provenance in self._provenances)
        specs = column_names.column_specs(self._reader.layout, clipped)
        return trees.map_leaves(lambda path: specs[path], self._column_tree)

    def check(self, arrays: Mapping[str, Any]) -> None:
        """Raises ValueError unless each array has the shape, dtype and bounds of its column.

        Args:
            arrays: Arrays by column name, such as a batch. They may have any leading axes.
        """
        specs = self.specs
        for name, values in arrays.items():
            if name not in batch_columns.DERIVED and name not in batch_columns.ADDED_BY_SAMPLERS:
                stored_name = name.removeprefix("next_").removeprefix("final_")
                column_names.check_values(column_names.subtree(specs, stored_name), values, name)

    def observation_statistics(self) -> Statistics:
        """Returns `(mean, std, min, max)` over the observations at which an action was taken, in float64."""
        require(len(self), "There are no episodes to take statistics of")
        layout = self._reader.layout
        by_path = {path: column_statistics(self._reader, path, self._rows) for path in layout.observation_specs}
        paths = column_names.column_tree(layout)["observations"]
        return Statistics(
            *trees.unzip(trees.map_leaves(lambda path: list(by_path[path]), paths), len(Statistics._fields))
        )

    def make_env(self, *, imports: Sequence[str] = (), trust: bool = False, **kwargs: Any) -> Any:
        """Returns the Gymnasium environment that the episodes came from. It takes what `rollpack.make_env` takes."""
        first, *rest = self._provenances
        require(
            all(first.has_environment_of(other) for other in rest), "The joined datasets have different environments"
        )
        return self._env_maker(first, as_list(imports), trust, kwargs)

    def sampler(
        self,
        batch_size: int,
        *,
        by: str = "step",
        where: Callable[[Any], Any] | Sequence[int] | np.ndarray | str | None = None,
        priorities: bool | np.ndarray = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        n_step: int = 1,
        **options: Unpack[SamplerOptions],
    ) -> TransitionSampler:
        """Returns an iterator over batches of random transitions. It has no end unless `batches` is given.

        Args:
            batch_size: The number of transitions in a batch.
            by: "step" draws all steps equally often. "episode" draws an episode, and then a step in it.
            where: Limits the steps to draw from. It is "first" or "last" for that step of each episode, indices or a
                mask over all steps, or a function that gives a mask for an episode.
            priorities: True, or an array with a priority for each step, turns on prioritised sampling.
            alpha: A step is drawn in proportion to its priority to this power.
            beta: The exponent of the importance weights.
            n_step: Sums up to this many discounted rewards, and moves `next_observations` on as far.
            options: The options of every sampler, such as `seed`, `batches` and `columns`; see docs/training.md.
        """
        steps = selected_steps(where, self.lengths, self.__getitem__)
        also_wanted = []
        if "observations" in self._selected_names:
            also_wanted.append("next_observations")
        if n_step != 1:
            also_wanted.append("discounts")
        options = self._with_selected_columns(options, also_wanted)
        return TransitionSampler(
            self._reader, self._rows, batch_size, by, steps, priorities, alpha, beta, n_step, options
        )

    def windows(
        self,
        batch_size: int,
        *,
        length: int,
        stride: int | None = None,
        end: str = "drop",
        **options: Unpack[SamplerOptions],
    ) -> WindowSampler:
        """Returns an iterator over batches of windows. A window is a run of consecutive steps of one episode.

        Args:
            batch_size: The number of windows in a batch.
            length: The number of steps in a window.
            stride: Without it, windows are random and never run out. With it, there is one pass in order, with a
                window every so many steps.
            end: What to do at the end of an episode. "drop" leaves out windows that would pass it, "pad" keeps the
                first of those, and "tile" keeps them all. The batch's `mask` is false past the end.
            options: The options of every sampler; see docs/training.md.
        """
        options = self._with_selected_columns(options)
        return WindowSampler(self._reader, self._rows, batch_size, length, stride, end, options)

    def episode_sampler(
        self, batch_size: int, *, by: str = "episode", **options: Unpack[SamplerOptions]
    ) -> EpisodeSampler:
        """Returns an iterator over batches of random whole episodes, padded to the longest of their batch.

        Args:
            batch_size: The number of episodes in a batch.
            by: "episode" draws all episodes equally often. "step" draws them in proportion to their length.
            options: The options of every sampler; see docs/training.md.
        """
        return EpisodeSampler(self._reader, self._rows, batch_size, by, self._with_selected_columns(options))

    def _view(self, rows: np.ndarray) -> "Dataset":
        view = copy.copy(self)
        view._rows = rows
        view._digest = None
        return view

    def _facts(self, row: int) -> dict[str, Any]:
        """The fields of an `Episode` that are not columns."""
        entry = self._reader.table[row]
        return {
            "source": self.sources[entry["source"]],
            "id": int(entry["id"]),
            "seed": int(entry["seed"]),
            "length": int(entry["length"]),
            "score": float(entry["return"]),
        }

    def _read(self, name: str, row: int) -> Any:
        """It is None for a column that is not stored, or not selected."""
        if name not in self._column_tree:
            return None
        return trees.map_leaves(lambda path: self._reader.episode(path, row), self._column_tree[name])

    def _source_position(self, name: str) -> int:
        if name not in self.sources:
            raise InputError(f"There is no source {name}.{suggestion(name, self.sources)}")
        return self.sources.index(name)

    def _with_selected_columns(self, options: SamplerOptions, also_wanted: Sequence[str] = ()) -> SamplerOptions:
        if self._selected_names and not options.get("columns"):
            return {**options, "columns": [*self._selected_names, *also_wanted, *batch_columns.POSITION]}
        return options


def _distinct_names(origins: set[_SourceOrigin]) -> dict[_SourceOrigin, str]:
    """Sources that share a name but not a folder get as much of their paths as it takes to tell them apart."""
    names = {}
    for origin in origins:
        namesakes = [other.folder for other in origins if other.name == origin.name and other != origin]
        if not namesakes:
            names[origin] = origin.name
            continue
        depth = 1
        while any(folder.parts[-depth:] == origin.folder.parts[-depth:] for folder in namesakes):
            depth += 1
        names[origin] = "/".join([*origin.folder.parts[-depth:], origin.name])
    return names
