"""Random transitions."""

from typing import Any

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling import data_loader
from rollpack.dataset.reading.sampling.base import Batch, Sampler, SamplerOptions, require_integer
from rollpack.dataset.reading.sampling.batch_columns import GOAL, POSITION, TRANSITION
from rollpack.dataset.reading.sampling.choice import Choice
from rollpack.dataset.reading.sampling.goals import UNIFORMS_PER_GOAL, GoalRule
from rollpack.dataset.reading.sampling.priorities import WeightTree
from rollpack.errors import InputError, require


class TransitionSampler(Sampler):
    """A sampler of random transitions, as `Dataset.sampler` returns it.

    By default a batch has `observations`, `actions`, `rewards`, `next_observations`, `terminations`, `truncations`,
    `episode_index` and `timestep`. `n_step` adds `discounts`. `goals` adds `goal_observations`, `goal_episode_index`
    and `goal_timestep`. Priorities add `index` and the importance `weights`.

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
        options: SamplerOptions,
    ) -> None:
        """Steps are numbered through the whole view. A "candidate" is a position among the allowed steps."""
        require_integer("n_step", n_step)
        default_columns = [*TRANSITION, "discounts", *POSITION] if n_step > 1 else [*TRANSITION, *POSITION]
        if goals:
            default_columns += GOAL
        super().__init__(reader, rows, batch_size, default_columns, options, has_goals=goals is not None)
        self._goals = goals
        self._n_step = n_step
        self._steps = Numbering(reader.lengths[rows])
        self._usable_steps = Numbering(self._columns.lengths)
        unusable = self._steps.ends[self._usable_steps.counts < self._steps.counts] - 1
        if len(unusable):
            wanted = np.arange(self._steps.total) if allowed_steps is None else allowed_steps
            allowed_steps = np.setdiff1d(wanted, unusable, assume_unique=True)
            require(len(allowed_steps), "where leaves no steps that have a next observation")
        self._allowed_steps = allowed_steps
        self._candidate_count = self._steps.total if allowed_steps is None else len(allowed_steps)
        require(self._candidate_count, "where leaves no steps to sample")

        counts = self._steps.counts if allowed_steps is None else self._steps.tally(allowed_steps)
        self._choice = Choice(counts, by, self._source_weights)

        self.beta = beta
        self._alpha = alpha
        self._tree: WeightTree | None = None
        if priorities is not False and priorities is not None:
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
        episodes, timesteps = self._steps.locate(steps)
        goals = None
        if self._goals:  # They have a stream of their own, so that asking for goals does not change the transitions.
            uniforms = self._uniforms(numbers, UNIFORMS_PER_GOAL, stream=1)
            goals = self._goals.draw(self._usable_steps, episodes, timesteps, uniforms)
        batch = self._columns.fill(episodes, timesteps, self._n_step, goals)
        if self._tree:
            batch["index"] = steps
            batch["weights"] = ((self._tree.least / self._tree.weights(candidates)) ** self.beta).astype(np.float32)
        return batch

    def _draw_candidates(self, numbers: range) -> np.ndarray:
        uniforms = self._uniforms(numbers, self._choice.uniforms_per_item)
        if self._tree:
            require(self._tree.total > 0, "All priorities are zero")
            return self._tree.draw(uniforms[0])
        return self._choice.draw(uniforms)


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # It is a torch tensor.
        if values.is_floating_point():
            values = values.double()  # NumPy has no bfloat16.
        values = values.detach().cpu()
    return np.asarray(values)


def _checked_priorities(priorities: np.ndarray) -> np.ndarray:
    require((np.isfinite(priorities) & (priorities >= 0)).all(), "priorities must be finite and not negative")
    return priorities.astype(np.float64)
