"""A dataset as a sequence of episodes, with cheap views and the ways to sample from it."""

import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack, overload

import numpy as np

from rollpack.dataset import table, trees
from rollpack.dataset.episode import COLUMN_FIELDS, Episode
from rollpack.dataset.manifest import Catalog
from rollpack.dataset.sampling.columns import BOOKKEEPING, DERIVED, POSITION
from rollpack.dataset.sampling.stream import StreamOptions
from rollpack.dataset.sampling.transitions import TransitionSampler
from rollpack.dataset.sampling.windows import EpisodeSampler, WindowSampler
from rollpack.dataset.statistics import Statistics, column_statistics
from rollpack.dataset.store import Store
from rollpack.errors import InputError, require, suggestion


class Dataset:
    """Returned by `rollpack.load`. Slices, filters and splits are views, which share its files and its memory."""

    def __init__(self, folder: Path, catalog: Catalog, memory: int, env_maker: Callable[..., Any]) -> None:
        self.path, self.complete, self.recipe = folder, catalog.complete, catalog.header.recipe
        self._envs = [self.recipe["env"]]
        self._store, self._env_maker = Store.of(catalog, memory), env_maker
        self._rows = np.arange(len(catalog.episodes))
        self._tree = trees.column_tree(self._store.layout)
        self._digest: str | None = catalog.digest
        self._origins = [(folder.resolve(), name) for name in self.sources]
        self._selected: list[str] = []

    def _view(self, rows: np.ndarray) -> "Dataset":
        view = copy.copy(self)
        view._rows, view._digest = rows, None
        return view

    def __repr__(self) -> str:
        state = "" if self.complete else ", unfinished"
        envs = ", ".join(dict.fromkeys(env["id"] for env in self._envs))
        return f"<Dataset of {envs}: {len(self):,} episodes, {self.total_steps:,} steps{state}>"

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "Episode | Dataset":
        """An integer reads an episode. A slice, positions or a boolean mask give a view."""
        if isinstance(index, slice):
            return self._view(self._rows[index])
        if np.ndim(index) == 1:
            return self._view(self._rows[np.asarray(index) if len(index) else slice(0)])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no episode at {index}; the dataset has {len(self)}.")
        row = int(self._rows[index])
        columns = {name: self._read(name, row) for name in COLUMN_FIELDS if name in self._tree}
        return Episode(**self._facts(row), **columns)

    def __iter__(self) -> Iterator[Episode]:
        return (self[position] for position in range(len(self)))

    def _facts(self, row: int) -> dict[str, Any]:
        source, episode_id, seed, length, score = self._store.table[["source", "id", "seed", "length", "return"]][
            row
        ].item()
        return {"source": self.sources[source], "id": episode_id, "seed": seed, "length": length, "score": score}

    def _read(self, name: str, row: int) -> Any:
        return trees.map_tree(lambda path: self._store.episode(path, row), self._tree[name])

    @property
    def lengths(self) -> np.ndarray:
        return self._store.lengths[self._rows]

    @property
    def returns(self) -> np.ndarray:
        return self._store.table["return"][self._rows]

    @property
    def total_steps(self) -> int:
        return int(self.lengths.sum())

    @property
    def sources(self) -> list[str]:
        """A batch's `source` column holds positions in this list."""
        return self._store.sources

    @property
    def digest(self) -> str:
        self._digest = self._digest or table.digest_of(self._store.table[self._rows], self.sources)
        return self._digest

    def select(self, columns: Sequence[str]) -> "Dataset":
        """A view whose episodes and batches have only these columns, such as `actions` or `infos/lives`."""
        view = copy.copy(self)
        wanted = {path for name in as_names(columns) for path in trees.paths(trees.subtree(self._tree, name))}
        view._tree, view._selected = trees.pruned(self._tree, wanted), as_names(columns)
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
        """The episodes within these inclusive limits."""
        returns, lengths = self.returns, self.lengths
        keep = (returns >= min_return) & (returns <= max_return) & (lengths >= min_length) & (lengths <= max_length)
        if source is not None:
            for name in set(as_names(source)) - set(self.sources):
                raise InputError(f"There is no source {name}.{suggestion(name, self.sources)}")
            keep &= np.isin(self._store.table["source"][self._rows], [self.sources.index(n) for n in as_names(source)])
        return self[keep]

    def best(self, percent: float) -> "Dataset":
        """The top share of episodes by return, rounded up, in their present order. Ties go to the earlier."""
        require(0 < percent <= 100, f"percent must be above 0 and at most 100, not {percent}")
        count = math.ceil(round(len(self) * percent / 100, 9))
        return self[np.sort(np.argsort(-self.returns, kind="stable")[:count])]

    def split(self, fraction: float, seed: int = 0) -> tuple["Dataset", "Dataset"]:
        """A random `fraction` of the episodes, and the rest."""
        require(0 < fraction < 1, f"fraction must be between 0 and 1, not {fraction}")
        order = np.argsort(np.random.PCG64(seed).random_raw(len(self)), kind="stable")
        require(len(self) > 1, "A split needs at least two episodes")
        count = min(max(round(len(self) * fraction), 1), len(self) - 1)
        return self[np.sort(order[:count])], self[np.sort(order[count:])]

    def join(self, *others: "Dataset") -> "Dataset":
        """These episodes and then the others', with the columns that all of them have."""
        parts = [self, *others]
        require(all(isinstance(part, Dataset) for part in others), "join takes datasets, as in a.join(b, c)")
        names = _distinct_names({origin for part in parts for origin in part._origins})
        store = Store.joined([(part._store, part._rows, [names[each] for each in part._origins]) for part in parts])
        joined = self._view(np.arange(len(store.table)))
        joined._origins = sorted(names, key=names.__getitem__)
        joined._store, joined.complete = store, all(part.complete for part in parts)
        joined._tree = trees.pruned(self._tree, set(store.layout.columns))
        joined._envs = [env for part in parts for env in part._envs]
        return joined

    @property
    def specs(self) -> dict[str, Any]:
        """Shape, dtype and bounds of one row of every column, nested as episodes are."""
        specs = trees.column_specs(self._store.layout, all(env.get("clip_actions") for env in self._envs))
        return trees.map_tree(specs.__getitem__, self._tree)

    def check(self, arrays: Mapping[str, Any]) -> None:
        """Raises ValueError unless each named column, with any leading axes, fits its spec."""
        specs = self.specs
        for name in [name for name in arrays if name not in (*DERIVED, *BOOKKEEPING)]:
            trees.check_tree(
                trees.subtree(specs, name.removeprefix("next_").removeprefix("final_")), arrays[name], name
            )

    def observation_statistics(self) -> Statistics:
        """Mean, standard deviation, minimum and maximum, over the observations that an action was taken at."""
        require(len(self), "There are no episodes to take statistics of")
        tree = trees.column_tree(self._store.layout)["observations"]
        by_path = {path: column_statistics(self._store, path, self._rows) for path in trees.paths(tree)}
        return Statistics(*(trees.map_tree(lambda path, k=k: by_path[path][k], tree) for k in range(4)))  # type: ignore[misc]

    def make_env(self, *, imports: Sequence[str] = (), trust: bool = False, **kwargs: Any) -> Any:
        """The environment that the episodes came from. See `rollpack.make_env`."""
        require(all(env == self._envs[0] for env in self._envs), "The joined datasets have different environments")
        return self._env_maker(self.recipe, as_names(imports), trust, kwargs)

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
        **options: Unpack[StreamOptions],
    ) -> TransitionSampler:
        """Random transitions, without end. docs/training.md describes the options."""
        eligible = self._eligible_steps(where)
        following = ["next_observations"] * ("observations" in self._selected) + ["discounts"] * (n_step != 1)
        options = self._with_selection(options, following)
        return TransitionSampler(
            self._store, self._rows, batch_size, by, eligible, priorities, alpha, beta, n_step, options
        )

    def windows(
        self,
        batch_size: int,
        *,
        length: int,
        stride: int | None = None,
        end: str = "drop",
        **options: Unpack[StreamOptions],
    ) -> WindowSampler:
        """Runs of `length` steps within an episode: random ones without end or, given a stride, one pass in order."""
        return WindowSampler(self._store, self._rows, batch_size, length, stride, end, self._with_selection(options))

    def episode_sampler(
        self, batch_size: int, *, by: str = "episode", **options: Unpack[StreamOptions]
    ) -> EpisodeSampler:
        """Random whole episodes, padded to the longest of their batch. With `by="step"`, weighted by length."""
        return EpisodeSampler(self._store, self._rows, batch_size, by, self._with_selection(options))

    def _with_selection(self, options: StreamOptions, more: Sequence[str] = ()) -> StreamOptions:
        if self._selected and not options.get("columns"):
            return {**options, "columns": [*self._selected, *more, *POSITION]}
        return options

    def _eligible_steps(self, where: Any) -> np.ndarray | None:
        """As ascending positions among all steps of the view."""
        ends = np.cumsum(self.lengths)
        if where is None:
            return None
        if isinstance(where, str):
            require(where in ("first", "last"), f"where takes 'first', 'last', indices or a function, not {where!r}")
            return ends - self.lengths if where == "first" else ends - 1
        if callable(where):
            found = []
            for row, end, length in zip(self._rows.tolist(), ends, self.lengths, strict=True):
                mask = np.asarray(where(_LazyEpisode(self, row)))
                require(
                    mask.shape == (length,) and mask.dtype == bool, f"where must give {length} booleans, one a step"
                )
                found.append(end - length + np.flatnonzero(mask))
            return np.concatenate(found) if found else ends
        steps = np.asarray(where)
        if steps.dtype == bool:
            require(steps.shape == (self.total_steps,), f"A mask for where needs {self.total_steps} entries")
            return np.flatnonzero(steps)
        require(steps.size, "where leaves no steps to sample")
        in_range = steps.dtype.kind in "iu" and steps.min() >= 0 and steps.max() < self.total_steps
        require(in_range, f"The indices in where must be integers from 0 to {self.total_steps - 1}")
        return np.unique(steps).astype(np.int64)


class _LazyEpisode:
    """Reads only the columns that a condition looks at."""

    def __init__(self, data: Dataset, row: int) -> None:
        self._data, self._row = data, row
        self.__dict__.update(data._facts(row))

    def __len__(self) -> int:
        return int(self.__dict__["length"])

    def __getattr__(self, name: str) -> Any:
        if name not in self._data._tree:
            raise AttributeError(name)
        return self.__dict__.setdefault(name, self._data._read(name, self._row))


def _distinct_names(origins: set[tuple[Path, str]]) -> dict[tuple[Path, str], str]:
    """Sources that share a name but not a dataset get as much of their paths as tells them apart."""
    names = {}
    for folder, name in origins:
        rivals = [other for other, theirs in origins if theirs == name and other != folder]
        depth = next(n for n in itertools.count(1) if all(folder.parts[-n:] != other.parts[-n:] for other in rivals))
        names[folder, name] = "/".join([*folder.parts[-depth:], name]) if rivals else name
    return names


def as_names(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)
