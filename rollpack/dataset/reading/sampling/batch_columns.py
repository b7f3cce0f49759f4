"""Fills a batch's columns, stored and derived, for given steps of given episodes."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rollpack.common import trees
from rollpack.dataset.reading import column_names
from rollpack.dataset.reading.cache import DerivedColumn
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.episode_table import is_open_ended
from rollpack.errors import require

TRANSITION = ("observations", "actions", "rewards", "next_observations", "terminations", "truncations")
STEP = tuple(name for name in TRANSITION if name != "next_observations")
POSITION = ("episode_index", "timestep")
_GOAL_POSITION = ("goal_episode_index", "goal_timestep")
GOAL = ("goal_observations", *_GOAL_POSITION)
STATES = ("observations", "pixels", "sim_state")
DERIVED = (*POSITION, *_GOAL_POSITION, "source", "is_first", "discounts", "returns_to_go", "tail_discounts")
# The samplers that have these columns always add them, whether they are asked for or not.
ADDED_BY_SAMPLERS = ("mask", "index", "weights")
# The same goes for the masks of a `Span`. A history's mask has the prefix of the columns that it describes.
SPAN_MASKS = ("action_mask", "history_mask", "previous_history_mask", "next_history_mask", "final_history_mask")
END_MARKS = ("is_last", "is_terminal")  # Windows with `final_rows` have these.
NOT_STORED = (*DERIVED, *ADDED_BY_SAMPLERS, *SPAN_MASKS, *END_MARKS)

# These depend on `n_step` and on the reward options, so they are not simply read.
_OUTCOME = ("rewards", "terminations", "truncations", "discounts")
_FROM_REWARDS = ("rewards", "previous_rewards", "returns_to_go")
_FROM_WHOLE_EPISODES = ("returns_to_go", "tail_discounts")
# A prefix says when a column is read: at the step, before or after it, at the end of the episode, or at the goal.
_AT_STEP, _PREVIOUS, _NEXT, _FINAL, _AT_GOAL = "", "previous_", "next_", "final_", "goal_"
# A policy may be trained on these infos in place of the actions, so they come in the same chunks.
_INFOS_OF_ACTIONS = ("raw_actions", "teacher_actions", "teacher_acted")
_FLAG, _NUMBER = np.dtype(bool), np.dtype(np.float32)


class RewardOptions(NamedTuple):
    """The options of a sampler that change its rewards, discounts and terminations."""

    gamma: float
    clip_rewards: bool
    life_loss_terminal: bool


class Span(NamedTuple):
    """How far around its step an item of a batch reaches. None stands for the step alone, without an axis of time.

    Outside the episode, the nearest row is repeated and the mask is false.
    """

    action_horizon: int | None = None
    history: int | None = None

    def has_next_states(self, n_step: int) -> bool:
        """Whether a default batch has them. Imitation needs none, and imports often lack one for their last step."""
        return self.action_horizon is None or n_step != 1


ONE_STEP = Span()


def split_prefix(name: str) -> tuple[str, str]:
    """When a column of a batch is read, and the name of the stored column that it is read from."""
    prefix = next((prefix for prefix in (_PREVIOUS, _NEXT, _FINAL, _AT_GOAL) if name.startswith(prefix)), _AT_STEP)
    return prefix, name.removeprefix(prefix)


def require_rewards(reader: ColumnReader, what: str) -> None:
    require(reader.layout.has_rewards, f"{what} needs rewards, and this dataset has no rewards")


def _holds_actions(path: str) -> bool:
    """Whether `action_horizon` applies to a column. The mask of an info goes with that info."""
    root, *keys = path.split("/")
    return root == "actions" or (root == "infos" and keys[0].removeprefix("_") in _INFOS_OF_ACTIONS)


class BatchColumns:
    """Fills the columns of a sampler's batches.

    Attributes:
        lengths: How many steps of each episode of the view a batch may have. That leaves out a last step for which
            these columns would need a final observation that is missing.
    """

    def __init__(
        self,
        reader: ColumnReader,
        rows: np.ndarray,
        names: Sequence[str],
        options: RewardOptions,
        has_goals: bool,
        span: Span,
    ) -> None:
        """Plans how to fill the columns `names`, for the reader's episodes `rows`."""
        require(0 <= options.gamma <= 1, f"gamma must be from 0 to 1, not {options.gamma}")
        if options.life_loss_terminal:
            require("infos/lives" in reader.layout.columns, "life_loss_terminal needs infos/lives")
        if options.clip_rewards:
            require_rewards(reader, "clip_rewards")
        self._reader = reader
        self._rows = rows
        self._options = options
        self._span = span
        names = column_names.as_list(names)
        self._names = [name for name in names if name not in ADDED_BY_SAMPLERS and name not in SPAN_MASKS]
        self._stored: dict[str, tuple[str, Any]] = {}  # Each name that is simply read has a prefix and a column tree.
        self._prefixes_by_path: dict[str, list[str]] = {}
        tree = column_names.column_tree(reader.layout)
        for name in self._names:
            require(has_goals or not name.startswith(_AT_GOAL), f"{name} needs a sampler of transitions with goals=")
            if name in _FROM_REWARDS:
                require_rewards(reader, f"The column {name}")
            if name not in DERIVED and name not in _OUTCOME:
                self._plan_reading(name, tree)
        self._prefixes = {prefix for prefix, _ in self._stored.values()}
        states = {path for path in self._prefixes_by_path if reader.layout.columns[path].extra_row}
        self._paths_with_history = states if span.history is not None else set()
        self._paths_in_chunks = set(filter(_holds_actions, self._prefixes_by_path)) if span.action_horizon else set()
        self._masks = self._masks_of_span()
        for name in set(names).intersection(SPAN_MASKS):
            needs = "action_horizon=" if name == "action_mask" else "history=, and a column that it describes"
            require(name in self._masks, f"{name} needs a sampler of transitions with {needs}")
        self.lengths = reader.lengths[rows] - self._lacks_what_is_read(has_goals)
        require(self.lengths.any(), "No step of these episodes has a next observation. Leave it out of the columns")

        # Columns are held now, not on first use, so that a DataLoader's workers share them and need not warn.
        outcomes = [path for path in ("rewards", "terminations", "truncations") if path in reader.layout.columns]
        paths = [*self._prefixes_by_path, *outcomes]
        computed = [name for name in self._names if name in _FROM_WHOLE_EPISODES]
        if options.life_loss_terminal:
            paths.append("infos/lives")
            computed.append("terminations")
        reader.prepare_for_sampling(paths, [self._from_whole_episodes(name) for name in computed])

    def only(self, names: Sequence[str]) -> "BatchColumns":
        """Fills other columns of the same episodes, under the same options."""
        return BatchColumns(self._reader, self._rows, names, self._options, False, self._span)

    def _plan_reading(self, name: str, tree: dict[str, Any]) -> None:
        prefix, stored_name = split_prefix(name)
        branch = column_names.subtree(tree, stored_name, ["next_observations", *DERIVED])
        self._stored[name] = prefix, branch
        for path in trees.leaves(branch):
            is_state = self._reader.layout.columns[path].extra_row
            require(prefix in (_AT_STEP, _PREVIOUS) or is_state, f"Only a state has a {name}")
            prefixes = self._prefixes_by_path.setdefault(path, [])
            if prefix not in prefixes:
                prefixes.append(prefix)

    def _masks_of_span(self) -> list[str]:
        prefixes = {prefix for path in self._paths_with_history for prefix in self._prefixes_by_path[path]}
        masks = [f"{prefix}history_mask" for prefix in sorted(prefixes - {_AT_GOAL})]
        return ["action_mask", *masks] if self._span.action_horizon else masks

    def _lacks_what_is_read(self, has_goals: bool) -> np.ndarray:
        """For each episode, whether its last step must stay out of batches."""
        episodes = self._reader.table[["lacks_final_observation", "terminated"]][self._rows]
        require(
            _FINAL not in self._prefixes or not is_open_ended(episodes).any(),
            "Some of these episodes were truncated and have no final observation. Leave out the columns that begin "
            "with final_, or sample from data[[episode.has_final_observation for episode in data]]",
        )
        if has_goals:  # Under another goal, a terminal step is bootstrapped from too.
            return episodes["lacks_final_observation"]
        return is_open_ended(episodes) & (_NEXT in self._prefixes)

    def fill(
        self, episodes: np.ndarray, steps: np.ndarray, n_step: int = 1, goals: tuple[np.ndarray, ...] | None = None
    ) -> dict[str, Any]:
        """Gives the columns at these steps of these episodes.

        `episodes` are positions in the view, in an array that broadcasts to the shape of `steps`.

        `goals` has an episode and a timestep for each step.
        """
        rows = self._rows[episodes]
        if n_step == 1:
            values, next_steps = self._outcome_of_one_step(rows, steps), steps + 1
        else:
            values, next_steps = self._outcome_of_several_steps(rows, steps, self.lengths[episodes], n_step)
        if goals:
            values |= dict(zip(_GOAL_POSITION, goals, strict=True))
        values |= self._read_stored(rows, steps, next_steps, goals)
        names = self._names + self._masks
        return {name: values[name] if name in values else self._derived(name, episodes, steps) for name in names}

    def _read_stored(
        self, rows: np.ndarray, steps: np.ndarray, next_steps: np.ndarray, goals: tuple[np.ndarray, ...] | None
    ) -> dict[str, Any]:
        """The columns that are simply read, and the masks of their span."""
        steps_for = {_AT_STEP: steps, _NEXT: next_steps}
        if _FINAL in self._prefixes:
            steps_for[_FINAL] = np.broadcast_to(self._reader.lengths[rows], steps.shape)
        if _PREVIOUS in self._prefixes:
            steps_for[_PREVIOUS] = steps - 1
        masks = {}
        if self._span.action_horizon:
            ahead = steps[:, None] + np.arange(self._span.action_horizon)
            # These are the reader's lengths, since a last action is real even where the final observation is missing.
            chunk_steps = np.minimum(ahead, self._reader.lengths[rows, None] - 1)
            masks["action_mask"] = ahead == chunk_steps
        if self._span.history is not None:
            history_for = {key: at[:, None] + np.arange(-self._span.history, 1) for key, at in steps_for.items()}
            masks |= {f"{prefix}history_mask": history >= 0 for prefix, history in history_for.items()}

        arrays: dict[str, dict[str, np.ndarray]] = defaultdict(dict)
        for path, prefixes in self._prefixes_by_path.items():
            if goals and _AT_GOAL in prefixes:
                arrays[_AT_GOAL][path] = self._reader.gather(path, self._rows[goals[0]], goals[1])
            if path in self._paths_in_chunks and _AT_STEP in prefixes:
                arrays[_AT_STEP][path] = self._reader.gather(path, rows[:, None], chunk_steps)
            # One call reads the others, so that rows which they share are decoded once.
            nearby = [prefix for prefix in prefixes if path not in arrays[prefix]]
            if not nearby:
                continue
            its_rows, wanted = (rows[:, None], history_for) if path in self._paths_with_history else (rows, steps_for)
            gathered = self._reader.gather(path, its_rows, np.maximum([wanted[prefix] for prefix in nearby], 0))
            for prefix, array in zip(nearby, gathered, strict=True):
                arrays[prefix][path] = array
        for path, array in arrays[_PREVIOUS].items():
            array[steps == 0] = np.zeros((), array.dtype)
            arrays[_PREVIOUS][path] = self._clipped(array) if path == "rewards" else array
        stored = {name: trees.map_leaves(arrays[prefix].get, branch) for name, (prefix, branch) in self._stored.items()}
        return stored | masks

    def _outcome_of_one_step(self, rows: np.ndarray, steps: np.ndarray) -> dict[str, Any]:
        values: dict[str, Any] = {}
        if "rewards" in self._names:
            values["rewards"] = self._clipped(self._reader.gather("rewards", rows, steps))
        if "terminations" in self._names or "discounts" in self._names:
            values["terminations"] = self._terminations(rows, steps)
        if "truncations" in self._names:
            values["truncations"] = self._reader.gather("truncations", rows, steps)
        if "discounts" in self._names:
            values["discounts"] = np.where(values["terminations"], 0, self._options.gamma).astype(_NUMBER)
        return values

    def _outcome_of_several_steps(
        self, rows: np.ndarray, steps: np.ndarray, lengths: np.ndarray, n_step: int
    ) -> tuple[dict[str, Any], np.ndarray]:
        """The n-step columns, and the steps reached. It stops early at a termination or at the end of the episode."""
        gamma = self._options.gamma
        ahead = steps[:, None] + np.arange(n_step)
        last_steps = lengths[:, None] - 1
        readable = np.minimum(ahead, last_steps)
        terminal = self._terminations(rows[:, None], readable)
        earlier_terminations = terminal.cumsum(axis=1) - terminal
        taken = (ahead <= last_steps) & (earlier_terminations == 0)
        steps_taken = taken.sum(axis=1)
        terminated = (terminal & taken).any(axis=1)
        rewards = self._clipped(self._reader.gather("rewards", rows[:, None], readable))
        values = {
            "rewards": (rewards * taken * gamma ** np.arange(n_step)).sum(axis=1).astype(rewards.dtype),
            "terminations": terminated,
            "truncations": self._reader.gather("truncations", rows, steps + steps_taken - 1),
            "discounts": np.where(terminated, 0, float(gamma) ** steps_taken).astype(_NUMBER),
        }
        return values, steps + steps_taken

    def _derived(self, name: str, episodes: np.ndarray, steps: np.ndarray) -> np.ndarray:
        rows = self._rows[episodes]
        if name in _FROM_WHOLE_EPISODES:
            return self._reader.gather_derived(self._from_whole_episodes(name), rows, steps)
        if name == "is_first":
            return steps == 0
        if name == "episode_index":
            values = episodes
        elif name == "timestep":
            values = steps
        else:
            values = self._reader.table["source"][rows]
        return np.broadcast_to(values, steps.shape).astype(np.int64)

    def _from_whole_episodes(self, name: str) -> DerivedColumn:
        """A column that is computed an episode at a time. Terminations are one only where lost lives count."""
        if name == "terminations":
            return DerivedColumn(name, "life_loss_terminal", _FLAG, self._episode_terminations)
        gamma, clip_rewards, life_loss_terminal = self._options
        options = f"{float(gamma)}, {bool(clip_rewards)}, {bool(life_loss_terminal)}"
        compute = self._returns_to_go if name == "returns_to_go" else self._tail_discounts
        return DerivedColumn(name, options, _NUMBER, compute)

    def _whole_episode(self, path: str, row: int) -> np.ndarray:
        self._reader.hold(path)  # A spawned worker holds nothing at first.
        return self._reader.episode(path, row)

    def _clipped(self, rewards: np.ndarray) -> np.ndarray:
        return rewards.clip(-1, 1) if self._options.clip_rewards else rewards

    def _terminations(self, rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
        if self._options.life_loss_terminal:
            return self._reader.gather_derived(self._from_whole_episodes("terminations"), rows, steps)
        return self._reader.gather("terminations", rows, steps)

    def _episode_terminations(self, row: int) -> np.ndarray:
        terminations = self._whole_episode("terminations", row)
        if self._options.life_loss_terminal:
            lives = self._whole_episode("infos/lives", row)
            terminations[1:] |= (lives[1:] < lives[:-1]) & (lives[1:] > 0)
        return terminations

    def _episode_discounts(self, row: int) -> np.ndarray:
        return np.where(self._episode_terminations(row), 0, float(self._options.gamma))

    def _returns_to_go(self, row: int) -> np.ndarray:
        """For each step, the discounted rewards from there to the next termination or to the end."""
        rewards = self._clipped(self._whole_episode("rewards", row)).tolist()
        discounts = self._episode_discounts(row).tolist()
        total = 0.0
        totals_from_the_end = []
        for reward, discount in zip(reversed(rewards), reversed(discounts), strict=True):
            total = reward + discount * total
            totals_from_the_end.append(total)
        return np.array(totals_from_the_end)[::-1]

    def _tail_discounts(self, row: int) -> np.ndarray:
        """For each step, the weight of the rewards that a truncation has cut off."""
        return self._episode_discounts(row)[::-1].cumprod()[::-1]
