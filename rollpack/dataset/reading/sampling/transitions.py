"""Random transitions, with goals and priorities if they are asked for."""

from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling import data_loader
from rollpack.dataset.reading.sampling.base import Batch, Sampler, SamplerOptions, require_integer
from rollpack.dataset.reading.sampling.batch_columns import GOAL, POSITION, STEP, TRANSITION, Span, require_rewards
from rollpack.dataset.reading.sampling.choice import ItemChooser, integers_below
from rollpack.dataset.schema.layout import Layout
from rollpack.errors import InputError, require

UNIFORMS_PER_GOAL = 2

# Removing repeated nodes costs more than it saves in a small update.
_FEWEST_NODES_TO_DEDUPLICATE = 1024


class GoalRule(NamedTuple):
    """How a goal is chosen for each transition."""

    future: str  # It is "uniform" or "geometric".
    random_share: float
    gamma: float

    @classmethod
    def checked(cls, goals: str | None, random_goals: float, gamma: float) -> "GoalRule | None":
        require(goals in (None, "uniform", "geometric"), f"goals takes 'uniform' or 'geometric', not {goals!r}")
        require(0 <= random_goals <= 1, f"random_goals is a share from 0 to 1, not {random_goals}")
        require(goals or not random_goals, "random_goals needs goals='uniform' or goals='geometric'")
        return cls(goals, random_goals, gamma) if goals else None

    def draw(
        self, steps: Numbering, episodes: np.ndarray, timesteps: np.ndarray, uniforms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each goal's episode, and its position among that episode's T+1 observations."""
        for_kind, for_place = uniforms
        steps_left = steps.counts[episodes] - timesteps
        if self.future == "uniform":
            ahead = 1 + integers_below(steps_left, for_place)
        elif self.gamma == 1:
            ahead = steps_left
        else:
            with np.errstate(divide="ignore"):
                failures = np.floor(np.log1p(-for_place) / np.log(self.gamma))
            ahead = np.minimum(1 + failures, steps_left).astype(np.int64)
        # A goal from anywhere is the observation that follows a random step.
        other_episodes, other_timesteps = steps.locate(integers_below(steps.total, for_place))
        is_random = for_kind < self.random_share
        return np.where(is_random, other_episodes, episodes), np.where(
            is_random, other_timesteps + 1, timesteps + ahead
        )


class TransitionSampler(Sampler):
    """A sampler of random transitions, as `Dataset.sampler` returns it.

    By default a batch has `observations`, `actions`, `rewards`, `next_observations`, `terminations`, `truncations`,
    `episode_index` and `timestep`. `n_step` adds `discounts`. `goals` adds `goal_observations`, `goal_episode_index`
    and `goal_timestep`. Priorities add `index` and the importance `weights`. `history` adds `history_mask`.
    `action_horizon` adds `action_mask` and any `pixels`, and leaves out `next_observations` unless there is an
    `n_step`. A dataset without rewards gives no `rewards`.

    Attributes:
        beta: The exponent of the importance weights. It may be raised as training goes on.
    """

    def __init__(
        self,
        reader: ColumnReader,
        rows: np.ndarray,
        batch_size: int,
        by: str,
        allowed_steps: np.ndarray | None,
        priorities: bool | np.ndarray,
        alpha: float,
        beta: float,
        n_step: int,
        goals: GoalRule | None,
        span: Span,
        options: SamplerOptions,
    ) -> None:
        """Numbers the steps through the whole view. A "candidate" is a position among the allowed steps."""
        require_integer("n_step", n_step)
        if n_step > 1:
            require_rewards(reader, "n_step")
        if span.action_horizon is not None:
            require_integer("action_horizon", span.action_horizon)
        if span.history is not None:
            require_integer("history", span.history, least=0)
        default_columns = _default_columns(reader.layout, n_step, goals is not None, span)
        super().__init__(reader, rows, batch_size, default_columns, options, goals is not None, span)
        self._goals = goals
        self._n_step = n_step
        self._steps = Numbering(reader.lengths[rows])
        self._usable_steps = Numbering(self._columns.lengths)
        has_priorities = priorities is not False and priorities is not None
        # Steps are listed only for `where` and priorities, since a list of them all may be very large.
        self._numbering = self._usable_steps if allowed_steps is None and not has_priorities else self._steps
        unusable = self._steps.ends[self._usable_steps.counts < self._numbering.counts] - 1
        if len(unusable):
            wanted = np.arange(self._steps.total) if allowed_steps is None else allowed_steps
            allowed_steps = np.setdiff1d(wanted, unusable, assume_unique=True)
            require(len(allowed_steps), "where leaves no steps that have a next observation")
        self._allowed_steps = allowed_steps
        self._candidate_count = self._numbering.total if allowed_steps is None else len(allowed_steps)
        require(self._candidate_count, "where leaves no steps to sample")

        counts = self._numbering.counts if allowed_steps is None else self._steps.tally(allowed_steps)
        self._chooser = ItemChooser(counts, by, self._source_weights)
        if self._is_shuffled:
            self._make_passes_over("step", self._candidate_count, is_weighted=by == "episode" or has_priorities)

        self.beta = beta
        self._alpha = alpha
        self._tree: WeightTree | None = None
        if has_priorities:
            require(by == "step", "priorities cannot be combined with by='episode'")
            require(not self._source_weights, "priorities cannot be combined with source_weights")
            require(alpha >= 0 and beta >= 0, "alpha and beta cannot be negative")
            given = np.ones(self._steps.total) if priorities is True else np.asarray(priorities)
            require(
                given.shape == (self._steps.total,), f"priorities needs {self._steps.total} entries, one for each step"
            )
            self._priorities = _checked_priorities(given)
            of_candidates = self._priorities if allowed_steps is None else self._priorities[allowed_steps]
            self._tree = WeightTree(self._weights(of_candidates))
            self.one_at_a_time = True  # Each batch must see the latest priorities.

    @property
    def priorities(self) -> np.ndarray:
        """A copy of every step's priority. Pass it as `priorities` to a new sampler to resume."""
        require(self._tree, "This sampler has no priorities")
        return self._priorities.copy()

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """Sets the priorities of some steps, for the batches that follow.

        Args:
            index: The steps, as a batch's `index` column has them.
            priorities: A finite priority of 0 or more for each of them, as an array or a tensor.
        """
        if self._tree is None:
            raise InputError("This sampler has no priorities; make it with priorities=True.")
        steps = _as_array(index).ravel()
        given = _checked_priorities(_as_array(priorities).ravel())
        require(steps.shape == given.shape, "index and priorities differ in length")
        candidates = steps if self._allowed_steps is None else self._allowed_steps.searchsorted(steps)
        in_range = steps.dtype.kind in "iu" and ((candidates >= 0) & (candidates < self._candidate_count)).all()
        require(in_range and (self._steps_of(candidates) == steps).all(), "index names steps that are not sampled")
        self._priorities[steps] = given
        self._tree.update(candidates, self._weights(given))

    def __getitem__(self, index: int) -> Batch:
        if self._tree and data_loader.is_worker():
            raise InputError("Updates to priorities cannot reach a DataLoader's workers; use num_workers=0.")
        return super().__getitem__(index)

    def _weights(self, priorities: np.ndarray) -> np.ndarray:
        return np.where(priorities > 0, priorities**self._alpha, 0)

    def _steps_of(self, candidates: np.ndarray) -> np.ndarray:
        return candidates if self._allowed_steps is None else self._allowed_steps[candidates]

    def _draw(self, numbers: range) -> Batch:
        candidates = self._draw_candidates(numbers)
        steps = self._steps_of(candidates)
        episodes, timesteps = self._numbering.locate(steps)
        goals = None
        if self._goals:  # They have a stream of their own, so that asking for goals does not change the transitions.
            uniforms = self._uniforms(numbers, UNIFORMS_PER_GOAL, stream=1)[:, : len(steps)]
            goals = self._goals.draw(self._usable_steps, episodes, timesteps, uniforms)
        batch = self._columns.fill(episodes, timesteps, self._n_step, goals)
        if self._tree:
            batch["index"] = steps
            batch["weights"] = ((self._tree.least / self._tree.weights(candidates)) ** self.beta).astype(np.float32)
        return batch

    def _draw_candidates(self, numbers: range) -> np.ndarray:
        if self._is_shuffled:
            return self._items_of_pass(numbers)
        uniforms = self._uniforms(numbers, self._chooser.uniforms_per_item)
        if self._tree:
            require(self._tree.total > 0, "All priorities are zero")
            return self._tree.draw(uniforms[0])
        return self._chooser.draw(uniforms)


def _default_columns(layout: Layout, n_step: int, has_goals: bool, span: Span) -> list[str]:
    names = list(TRANSITION if span.has_next_states(n_step) else STEP)
    if n_step > 1:
        names.append("discounts")
    names += POSITION
    if has_goals:
        names += GOAL
    if span.action_horizon and layout.pixel_paths:
        names += [name.replace("observations", "pixels") for name in names if name.endswith("observations")]
    return names


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # It is a torch tensor.
        if values.is_floating_point():
            values = values.double()  # NumPy has no bfloat16.
        values = values.detach().cpu()
    return np.asarray(values)


def _checked_priorities(priorities: np.ndarray) -> np.ndarray:
    require((np.isfinite(priorities) & (priorities >= 0)).all(), "priorities must be finite and not negative")
    return priorities.astype(np.float64)


class WeightTree:
    """A binary tree with a weight at each leaf. A node holds the sum of its leaves, and their least positive weight.

    The tree lies in arrays: the root is node 1, and node i has the children 2i and 2i+1.
    """

    def __init__(self, weights: np.ndarray) -> None:
        self._depth = max(len(weights) - 1, 1).bit_length()
        self._first_leaf = 2**self._depth
        self._sums = np.zeros(2 * self._first_leaf)
        self._least = np.full(2 * self._first_leaf, np.inf)
        self.update(np.arange(len(weights)), weights)

    @property
    def total(self) -> float:
        return float(self._sums[1])

    @property
    def least(self) -> float:
        return float(self._least[1])

    def weights(self, items: np.ndarray) -> np.ndarray:
        return self._sums[self._first_leaf + items]

    def update(self, items: np.ndarray, weights: np.ndarray) -> None:
        """Sets the weights of some items. If an item is given several times, its last weight counts."""
        nodes, places_from_the_end = np.unique(self._first_leaf + items[::-1], return_index=True)
        weights = weights[::-1][places_from_the_end]
        self._sums[nodes] = weights
        self._least[nodes] = np.where(weights > 0, weights, np.inf)
        for _ in range(self._depth):
            nodes = nodes // 2
            if len(nodes) > _FEWEST_NODES_TO_DEDUPLICATE:
                nodes = nodes[np.diff(nodes, prepend=0) > 0]
            # Sums are recomputed rather than adjusted, so that rounding errors from earlier updates cannot build up.
            self._sums[nodes] = self._sums[2 * nodes] + self._sums[2 * nodes + 1]
            self._least[nodes] = np.minimum(self._least[2 * nodes], self._least[2 * nodes + 1])

    def draw(self, uniforms: np.ndarray) -> np.ndarray:
        """One item for each uniform number in [0, 1)."""
        remaining = uniforms * self.total
        nodes = np.ones(len(uniforms), np.int64)
        for _ in range(self._depth):
            left, right = 2 * nodes, 2 * nodes + 1
            left_sums = self._sums[left]
            # The second condition keeps a rounding error from leading into a branch without weight.
            go_right = (remaining >= left_sums) & (self._sums[right] > 0)
            remaining = np.where(go_right, remaining - left_sums, remaining)
            nodes = np.where(go_right, right, left)
        return nodes - self._first_leaf
