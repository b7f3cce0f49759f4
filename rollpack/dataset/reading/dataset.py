"""A dataset as a sequence of episodes, with cheap views and the ways to sample from it."""

import copy
import math
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Unpack, overload

import numpy as np

from rollpack.common import trees
from rollpack.common.paths import user_path
from rollpack.dataset.reading import column_names, joining, selection
from rollpack.dataset.reading.cache import CacheFolder
from rollpack.dataset.reading.column_names import as_list
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.draws import draws_of, matching
from rollpack.dataset.reading.episode import Episode, stored_episode
from rollpack.dataset.reading.run_steps import run_steps_of
from rollpack.dataset.reading.sampling import batch_columns
from rollpack.dataset.reading.sampling.base import DEFAULT_GAMMA, SamplerOptions
from rollpack.dataset.reading.sampling.choice import is_mask_of_integers, selected_steps
from rollpack.dataset.reading.sampling.streams import StreamSampler
from rollpack.dataset.reading.sampling.transitions import GoalRule, TransitionSampler
from rollpack.dataset.reading.sampling.windows import EpisodeSampler, WindowSampler, WindowShape
from rollpack.dataset.reading.statistics import Statistics, column_statistics
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import Provenance, with_shared_environment
from rollpack.dataset.schema.variation import VARIATION, plain_value
from rollpack.dataset.storage import episode_metadata, episode_table
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError, abridged, require, suggestion


class TaskLookups(NamedTuple):
    """The functions that need a simulator. A dataset is handed them, since this package may not import one."""

    make_env: Callable[[Provenance, Layout, Sequence[str], bool, dict[str, Any]], Any]
    reference_scores: Callable[[Provenance], Any]


class Dataset:
    """A sequence of episodes, as `rollpack.load` and `rollpack.collect` return it.

    `data[3]` gives an `Episode`, and a loop gives them all. A slice, a list of positions or a boolean mask gives a
    view, as do `select`, `filter`, `best`, `split` and `join`. A view is a `Dataset` too, and copies no episodes.
    `sampler`, `windows` and `episode_sampler` give batches for training.

    Attributes:
        path: The dataset's folder.
        complete: False if its collection was interrupted and has not been finished.
        recipe: The recipe that made it, as a dict with every default filled in. It is None for an import or a
            selection.
    """

    def __init__(
        self, folder: Path, stored: StoredDataset, memory: int | None, cache: CacheFolder | None, lookups: TaskLookups
    ) -> None:
        self.path = folder
        self.complete = stored.complete
        self.recipe = copy.deepcopy(stored.provenance.recipe)  # Other datasets may share the original.
        self._lookups = lookups
        self._reader = ColumnReader.of(stored, memory, cache)
        self._rows = np.arange(len(stored.episodes))  # These are the reader's episodes that this view has.
        self._column_tree = column_names.column_tree(stored.layout)
        self._selected_names: list[str] = []
        self._digest: str | None = stored.digest
        self._instructions: np.ndarray | None = None
        # A join has several provenances, and needs to know where each source lies to keep namesakes apart.
        self._provenances = stored.provenance.roots
        real_folder = folder.resolve()
        self._parents = [selection.ParentSource(real_folder, name, stored) for name in self.sources]

    def __repr__(self) -> str:
        state = "" if self.complete else ", unfinished"
        envs = ", ".join(dict.fromkeys(provenance.env_name for provenance in self._provenances))
        return f"<Dataset of {envs}: {len(self):,} episodes, {self.total_steps:,} steps{state}>"

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> Episode: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> "Dataset": ...
    def __getitem__(self, index: Any) -> "Episode | Dataset":
        """Gives the episode at an integer position, or a view for a slice, a list of positions or a boolean mask."""
        if isinstance(index, slice):
            return self._view(self._rows[index])
        if np.ndim(index) == 1:
            require(
                not is_mask_of_integers(np.asarray(index), len(self)),
                "A zero or a one for each episode could be a mask or positions. For a mask, use .astype(bool). "
                f"For positions, count from the end, by subtracting {len(self)}",
            )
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
        """The sum of the rewards of each episode. It raises `InputError` if the dataset has no rewards."""
        # A join has rewards only if all of its datasets do.
        for parent in self._parents:
            require(parent.dataset.layout.has_rewards, f"There are no returns, since {parent.folder} has no rewards")
        return self._reader.table["return"][self._rows]

    @property
    def variation(self) -> dict[str, np.ndarray]:
        """For each key of `env.vary`, such as "kwargs.g", an array of the value that each episode drew."""
        paths = self._column_tree.get(VARIATION, {})
        return {name: draws_of(self._reader, path, self._rows) for name, path in paths.items()}

    @property
    def instructions(self) -> np.ndarray:
        """An array of each episode's `instruction`. `data.instructions[batch["episode_index"]]` are a batch's."""
        if self._instructions is None:
            self._instructions = np.array([episode.instruction for episode in self], object)
            self._instructions.flags.writeable = False
        return self._instructions

    @property
    def run_steps(self) -> np.ndarray:
        """For each recorded episode, how many steps the run had taken when it ended. Others raise `InputError`."""
        return run_steps_of(self._reader, self._rows)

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
        """A SHA-256 of these episodes and their order. It covers their columns, but not their seeds or metadata."""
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
        successful: bool | None = None,
        variation: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Returns a view of the episodes that lie within all the limits. The limits are inclusive.

        Args:
            min_return: The lowest return to keep.
            max_return: The highest return to keep.
            min_length: The fewest steps that an episode may have.
            max_length: The most steps that an episode may have.
            source: The name of the source to keep, or several names.
            successful: True keeps the episodes that succeeded, and False keeps the others.
            variation: Limits on what `env.vary` drew, as in `{"kwargs.g": (5, 8)}`. For a number, a pair is its lowest
                and its highest value. For a text or a list, give one value to keep, or several. A file goes by its
                name or its path.
        """
        keep = (self.lengths >= min_length) & (self.lengths <= max_length)
        if (min_return, max_return) != (-math.inf, math.inf):
            keep &= (self.returns >= min_return) & (self.returns <= max_return)
        if source is not None:
            wanted = [self._source_position(name) for name in as_list(source)]
            keep &= np.isin(self._reader.table["source"][self._rows], wanted)
        for name, wanted_draw in (variation or {}).items():
            paths = self._column_tree.get(VARIATION, {})
            known = abridged(paths, 8) or "nothing"
            require(name in paths, f"{name} was not varied.{suggestion(name, paths)} These episodes vary {known}")
            # A value that only this view lacks is no mistake, so the whole dataset is searched.
            draws = draws_of(self._reader, paths[name], np.arange(len(self._reader.table)))
            keep &= matching(name, draws, wanted_draw)[self._rows]
        if successful is not None:
            keep &= self._succeeded(among=keep) == bool(successful)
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

    def join(self, *others: "Dataset", allow_repeats: bool = False) -> "Dataset":
        """Returns a view of these episodes and then the others', with the columns that all of them have.

        Where sources of different datasets share a name, each gets its folder's name in front, as in "hopper/default".

        Args:
            *others: Datasets or views with the same spaces as this one. Where floats differ in width, or a Box in its
                bounds, the join has the wider.
            allow_repeats: Allows an episode that two parts of the join both have. By default that is refused.
        """
        require(all(isinstance(other, Dataset) for other in others), "join takes datasets, as in a.join(b, c)")
        views = [self, *others]
        parents = {parent.place: parent for view in views for parent in view._parents}
        name_of = joining.distinct_names(set(parents))
        parts = [
            joining.JoinedPart(view.path, view._reader, view._rows, [name_of[each.place] for each in view._parents])
            for view in views
        ]
        reader = joining.joined_reader(parts)
        if others and not allow_repeats:
            joining.refuse_repeats(reader, parts)
        joined = self._view(np.arange(len(reader.table)))
        joined.complete = all(view.complete for view in views)
        joined._reader = reader
        joined._column_tree = column_names.pruned(self._column_tree, set(reader.layout.columns))
        joined._provenances = [provenance for view in views for provenance in view._provenances]
        joined._parents = sorted(parents.values(), key=lambda parent: name_of[parent.place])
        return joined

    def save(self, output: str | os.PathLike[str]) -> "Dataset":
        """Writes these episodes, in this order, as a dataset of their own, and returns that.

        Args:
            output: The new dataset's folder. It must not exist, or be empty.
        """
        folder = user_path(output).absolute()
        selection.save(self._as_selection(), folder)
        return Dataset(folder, open_dataset(folder), self._reader.memory, self._reader.cache, self._lookups)

    @property
    def specs(self) -> dict[str, Any]:
        """A `Spec` for each column, with the shape, dtype and bounds of one row. They are nested as episodes are."""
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
            if name not in batch_columns.NOT_STORED:
                _, stored_name = batch_columns.split_prefix(name)
                expected = column_names.subtree(specs, stored_name)
                if name.startswith("previous_"):  # At the start of an episode it is zero, whatever its bounds.
                    expected = trees.map_leaves(lambda spec: replace(spec, low=None, high=None), expected)
                column_names.check_values(expected, values, name)

    def observation_statistics(self) -> Statistics:
        """Returns the `mean`, `std`, `min` and `max` of the observations at which an action was taken."""
        require(len(self), "There are no episodes to take statistics of")
        layout = self._reader.layout
        by_path = {path: column_statistics(self._reader, path, self._rows) for path in layout.observation_specs}
        paths = column_names.column_tree(layout)["observations"]
        return Statistics(
            *trees.unzip(trees.map_leaves(lambda path: list(by_path[path]), paths), len(Statistics._fields))
        )

    def make_env(
        self, *, episode: Episode | None = None, imports: Sequence[str] = (), trust: bool = False, **kwargs: Any
    ) -> Any:
        """Returns the Gymnasium environment that the episodes came from, with the same preprocessing and dtypes.

        Under `env.vary`, each reset draws from its seed, as in collecting.

        Args:
            episode: One of these episodes. The environment then keeps its draws of `env.vary` through every reset,
                and a first reset without a seed begins as the episode did.
            imports: The modules that register a custom environment. A dataset cannot import one by itself.
            trust: Lets text in the recorded `env.kwargs`, which may name a file, reach the environment.
            **kwargs: Arguments for the environment, such as `render_mode` or another `max_episode_steps`. With
                `pixels=True`, each observation and `render()` give the very picture that `record.pixels` would
                store, and the usual observation is in `info["observation"]`. With a list of cameras, an observation
                is a dict by camera, and `render()` puts them side by side.
        """
        provenance = with_shared_environment(self._provenances) if episode is None else self._provenance_of(episode)
        if provenance is None:
            raise InputError("The joined datasets have different environments.")
        if episode is not None:
            kwargs["episode"] = episode
        elif kwargs.get("pixels"):
            drawings = [each.pixels_table for each in self._provenances if each.pixels_table is not None]
            is_one_way = all(drawing == drawings[0] for drawing in drawings)
            require(is_one_way, "The joined datasets differ in record.pixels. Pass episode= to choose one of them")
        return self._lookups.make_env(provenance, self._reader.layout, as_list(imports), trust, kwargs)

    def normalized_score(self, returns: Any) -> Any:
        """Puts returns on the task's usual scale, where 0 is random play and 100 is an expert or a human.

        Args:
            returns: One return, or an array of them.

        Raises:
            InputError: The task has no reference scores.
        """
        # NumPy would turn None into NaN.
        require(None not in np.ravel(returns).tolist(), "An episode that has no rewards has no score to normalise")
        names = abridged(dict.fromkeys(provenance.env_name for provenance in self._provenances))
        known = list(filter(None, map(self._lookups.reference_scores, self._provenances)))
        require(known, f"There are no reference scores for {names}")
        env_ids = {provenance.env_id for provenance in self._provenances}
        is_one_task = len(env_ids) == 1 and None not in env_ids
        require(is_one_task or len(known) == len(self._provenances), f"Not all of {names} have reference scores")
        is_one_scale = np.allclose([scores[:2] for scores in known], known[0][:2], rtol=1e-6)
        require(is_one_scale, f"The joined datasets of {names} have different reference scores")
        return known[0].normalise(np.asarray(returns, np.float64))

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
        goals: str | None = None,
        random_goals: float = 0.0,
        action_horizon: int | None = None,
        history: int | None = None,
        **options: Unpack[SamplerOptions],
    ) -> TransitionSampler:
        """Returns an iterator over batches of random transitions. Only `batches` or `shuffled_pass` ends it.

        Args:
            batch_size: The number of transitions in a batch.
            by: "step" draws all steps equally often. "episode" draws an episode, and then a step in it.
            where: Limits the steps to draw from. It is "first" or "last" for that step of each episode, indices or a
                mask over all steps, or a function that gives a mask for an episode.
            priorities: True, or an array with a priority for each step, turns on prioritised sampling.
            alpha: A step is drawn in proportion to its priority to this power.
            beta: The exponent of the importance weights.
            n_step: Sums up to this many discounted rewards, and moves `next_observations` on as far.
            goals: Adds a later observation of the same episode to each transition. With "uniform" all are equally
                likely, and with "geometric" each is `gamma` times as likely as the one before.
            random_goals: This share of the goals is drawn from all episodes instead.
            action_horizon: Gives this many actions from each step on, along a new second axis. Past the end of the
                episode, the last action is repeated and `action_mask` is false.
            history: Gives this many earlier `observations`, `pixels` and `sim_state` and then the step's own, along a
                new second axis. Before step 0, the first is repeated and `history_mask` is false.
            **options: Any of `SamplerOptions`, such as `seed`, `batches` and `columns`.
        """
        steps = selected_steps(where, self.lengths, self.__getitem__)
        span = batch_columns.Span(action_horizon, history)
        states = [name for name in self._selected_names if name.startswith(batch_columns.STATES)]
        also_wanted = []
        if action_horizon is not None:
            also_wanted += [f"next_{name}" for name in states if span.has_next_states(n_step)]
        elif "observations" in states:
            also_wanted.append("next_observations")
        if n_step != 1:
            also_wanted.append("discounts")
        goal_rule = GoalRule.checked(goals, random_goals, options.get("gamma", DEFAULT_GAMMA))
        if goal_rule:
            also_wanted += [f"goal_{name}" for name in (*states, *batch_columns.POSITION)]
        options = self._with_selected_columns(options, also_wanted)
        return TransitionSampler(
            self._reader, self._rows, batch_size, by, steps, priorities, alpha, beta, n_step, goal_rule, span, options
        )

    def windows(
        self,
        batch_size: int,
        *,
        length: int,
        stride: int | None = None,
        end: str = "drop",
        pad: str = "right",
        history: int = 0,
        frame_stride: int = 1,
        across_episodes: bool | str = False,
        final_rows: bool = False,
        by: str = "step",
        where: Callable[[Any], Any] | Sequence[int] | np.ndarray | str | None = None,
        **options: Unpack[SamplerOptions],
    ) -> WindowSampler:
        """Returns an iterator over batches of windows. A window is a run of steps, by default of one episode.

        Args:
            batch_size: The number of windows in a batch.
            length: The number of steps in a window.
            stride: Without it, windows are random and never run out. With it, there is one pass in order, with a
                window every so many steps.
            end: What to do at the end of an episode. "drop" leaves out windows that would pass it, and "tile"
                keeps them all. So does "pad", except that with a stride it keeps only the first. The batch's `mask`
                is false past the end.
            pad: "left" moves the steps of a window that passes the end to the right, so that the padding comes first.
            history: This many of a window's steps lie before its start. Before step 0 they are padding.
            frame_stride: A window takes only every so many steps. `length` and `history` count those that it takes.
            across_episodes: Lays the episodes end to end, in their order, and takes windows from that stream. Batches
                gain `is_first` and `next_observations`, and `end` and `history` apply to the stream's own ends. With
                "within_source", each source is a stream of its own.
            final_rows: In a stream, gives each final observation a row of its own, as Dreamer and RLDS do. Batches
                then have `is_last` and `is_terminal` in the place of `next_observations`.
            by: "step" draws all windows equally often. "episode" draws an episode, and then a window in it.
            where: Limits the steps at which a window may start. It takes what `sampler` takes.
            **options: Any of `SamplerOptions`.
        """
        shape = WindowShape(length, stride, end, pad, history, frame_stride, across_episodes, final_rows)
        steps = selected_steps(where, self.lengths, self.__getitem__)
        next_states = [f"next_{name}" for name in self._selected_names if name.startswith(batch_columns.STATES)]
        options = self._with_selected_columns(options, next_states if across_episodes and not final_rows else ())
        sampler_class = StreamSampler if across_episodes else WindowSampler
        return sampler_class(self._reader, self._rows, batch_size, shape, by, steps, options)

    def episode_sampler(
        self, batch_size: int, *, by: str = "episode", **options: Unpack[SamplerOptions]
    ) -> EpisodeSampler:
        """Returns an iterator over batches of random whole episodes, padded to the longest of their batch.

        Args:
            batch_size: The number of episodes in a batch.
            by: "episode" draws all episodes equally often. "step" draws them in proportion to their length.
            **options: Any of `SamplerOptions`.
        """
        return EpisodeSampler(self._reader, self._rows, batch_size, by, self._with_selected_columns(options))

    def _view(self, rows: np.ndarray) -> "Dataset":
        view = copy.copy(self)
        view._rows = rows
        view._digest = view._instructions = None
        return view

    def _as_selection(self) -> StoredDataset:
        return selection.as_selection(self._reader, self._rows, set(trees.leaves(self._column_tree)), self._parents)

    def _as_stored(self) -> StoredDataset:
        """What an export writes. That is the dataset itself, unless this is a view."""
        stored = self._parents[0].dataset
        is_whole = self._reader.table is stored.episodes and np.array_equal(self._rows, np.arange(len(stored.episodes)))
        return stored if is_whole and not self._selected_names else self._as_selection()

    def _provenance_of(self, episode: Episode) -> Provenance:
        """The provenance of the dataset in which an episode was first stored.

        Even with one provenance the episode is looked up, since a stranger's seed would give other draws here than its
        own. Its source cannot identify it, as a join may have renamed that.
        """
        require(isinstance(episode, Episode), f"episode must be an Episode, such as data[0], not {episode!r:.80}")
        require(episode.seed is not None, "This episode does not say what seed it began with")
        table = self._reader.table
        alike = table["length"] == episode.length
        has_score = self._reader.layout.has_rewards and episode.score is not None
        if has_score:
            alike &= table["return"] == episode.score
        for row in sorted(np.flatnonzero(alike).tolist(), key=lambda row: self._facts(row)["source"] != episode.source):
            began_alike = self._facts(row)["seed"] == episode.seed and self._has_draws(row, episode.variation)
            if began_alike and (has_score or self._has_actions(row, episode.actions)):
                parent = self._parents[table["source"][row]]
                return parent.dataset.provenance.root_of(parent.name)[0]
        raise InputError(f"{episode} is not an episode of this dataset.")

    def _has_draws(self, row: int, draws: Mapping[str, Any]) -> bool:
        stored = self._read(VARIATION, row) or {}
        return all(stored[name] == draws[name] for name in stored.keys() & draws.keys())

    def _has_actions(self, row: int, actions: Any) -> bool:
        """Whether an episode has these actions, as far as both were selected."""
        stored = self._read("actions", row)
        if stored is None or actions is None:
            return True
        ours, theirs = trees.leaves_by_keys(stored), trees.leaves_by_keys(actions)
        return all(np.array_equal(ours[keys], theirs[keys]) for keys in ours.keys() & theirs.keys())

    def _succeeded(self, among: np.ndarray) -> np.ndarray:
        """Whether each episode succeeded. It refuses unless that is known for those in the mask `among`."""
        success = self._reader.table["success"][self._rows]
        reported = np.isin(self._reader.table["success"], [episode_table.SUCCEEDED, episode_table.FAILED]).any()
        is_known = reported and not (success[among] == episode_table.UNKNOWN).any()
        advice = ". Filter them by their return instead" if self._reader.layout.has_rewards else ""
        require(is_known, f"These episodes do not say whether they succeeded{advice}")
        return success == episode_table.SUCCEEDED

    def _facts(self, row: int) -> dict[str, Any]:
        """The fields of an `Episode` that are not columns."""
        entry = self._reader.table[row]
        return {
            "source": self.sources[entry["source"]],
            "id": int(entry["id"]),
            "seed": episode_table.seed_of(entry),
            "length": int(entry["length"]),
            "score": float(entry["return"]) if self._reader.layout.has_rewards else None,
            "has_final_observation": not entry["lacks_final_observation"],
        }

    def _read(self, name: str, row: int) -> Any:
        """One field of an episode, or None for a column that is not stored or not selected."""
        if name == "metadata":
            return episode_metadata.decode(self._reader.metadata(row))
        if name not in self._column_tree:
            return None
        if name == VARIATION:
            paths = self._column_tree[name]
            return {key: plain_value(draws_of(self._reader, path, np.array([row]))[0]) for key, path in paths.items()}
        return trees.map_leaves(lambda path: self._reader.episode(path, row), self._column_tree[name])

    def _source_position(self, name: str) -> int:
        if name not in self.sources:
            raise InputError(f"There is no source {name}.{suggestion(name, self.sources)}")
        return self.sources.index(name)

    def _with_selected_columns(self, options: SamplerOptions, also_wanted: Sequence[str] = ()) -> SamplerOptions:
        if self._selected_names and not options.get("columns"):
            return {**options, "columns": [*self._selected_names, *also_wanted, *batch_columns.POSITION]}
        return options
