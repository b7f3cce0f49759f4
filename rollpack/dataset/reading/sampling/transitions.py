"""Random transitions."""

import sys
from typing import Any

import numpy as np

from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.numbering import Numbering
from rollpack.dataset.reading.sampling.base import Batch, Sampler, SamplerOptions, integers_below, require_integer
from rollpack.dataset.reading.sampling.batch_columns import POSITION, TRANSITION
from rollpack.dataset.reading.sampling.priorities import WeightTree
from rollpack.errors import InputError, require


class TransitionSampler(Sampler):
    """What `Dataset.sampler` returns.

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
        options: SamplerOptions,
    ) -> None:
        """Steps are numbered through the whole view. A "candidate" is a position among the allowed steps."""
        require_integer("n_step", n_step)
        require(by in ("step", "episode"), f"by takes 'step' or 'episode', not {by!r}")
        default_columns = [*TRANSITION, "discounts", *POSITION] if n_step > 1 else [*TRANSITION, *POSITION]
        super().__init__(reader, rows, batch_size, default_columns, options)
        self._n_step = n_step
        self._steps = Numbering(reader.lengths[rows])
        self._allowed_steps = allowed_steps
        self._candidate_count = self._steps.total if allowed_steps is None else len(allowed_steps)
        require(self._candidate_count, "where leaves no steps to sample")

        self._candidates_by_episode: Numbering | None = None
        if by == "episode":
            counts = self._steps.counts if allowed_steps is None else np.bincount(self._steps.locate(allowed_steps)[0])
            self._candidates_by_episode = Numbering(counts[counts > 0])

        self.beta = beta
        self._alpha = alpha
        self._tree: WeightTree | None = None
        if priorities is not False and priorities is not None:
            require(by == "step", "priorities cannot be combined with by='episode'")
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
        if self._tree and _in_data_loader_worker():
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
        batch = self._columns.fill(episodes, timesteps, self._n_step)
        if self._tree:
            batch["index"] = steps
            batch["weights"] = ((self._tree.least / self._tree.weights(candidates)) ** self.beta).astype(np.float32)
        return batch

    def _draw_candidates(self, numbers: range) -> np.ndarray:
        by_episode = self._candidates_by_episode
        if by_episode:
            for_episode, for_step = self._uniforms(numbers, 2)
            episodes = integers_below(len(by_episode.counts), for_episode)
            return by_episode.starts[episodes] + integers_below(by_episode.counts[episodes], for_step)
        [uniforms] = self._uniforms(numbers, 1)
        if self._tree:
            require(self._tree.total > 0, "All priorities are zero")
            return self._tree.draw(uniforms)
        return integers_below(self._candidate_count, uniforms)


def _in_data_loader_worker() -> bool:
    torch_data = sys.modules.get("torch.utils.data")
    return torch_data is not None and torch_data.get_worker_info() is not None


def _as_array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # It is a torch tensor.
        if values.is_floating_point():
            values = values.double()  # NumPy has no bfloat16.
        values = values.detach().cpu()
    return np.asarray(values)


def _checked_priorities(priorities: np.ndarray) -> np.ndarray:
    require((np.isfinite(priorities) & (priorities >= 0)).all(), "priorities must be finite and not negative")
    return priorities.astype(np.float64)
