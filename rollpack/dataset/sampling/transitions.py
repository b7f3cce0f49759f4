"""Random transitions."""

import sys
from typing import Any

import numpy as np

from rollpack.dataset.sampling.columns import POSITION, TRANSITION
from rollpack.dataset.sampling.priorities import WeightTree
from rollpack.dataset.sampling.stream import Batch, Population, Stream, StreamOptions, below, require_count
from rollpack.dataset.store import Store
from rollpack.errors import require


class TransitionSampler(Stream):
    def __init__(
        self,
        store: Store,
        rows: np.ndarray,
        batch_size: int,
        by: str,
        eligible: np.ndarray | None,
        priorities: bool | np.ndarray,
        alpha: float,
        beta: float,
        n_step: int,
        options: StreamOptions,
    ) -> None:
        """`eligible` limits it to these steps. They and the priorities are numbered through all steps of the view."""
        require_count("n_step", n_step)
        require(by in ("step", "episode"), f"by takes 'step' or 'episode', not {by!r}")
        super().__init__(store, rows, batch_size, [*TRANSITION, *["discounts"] * (n_step > 1), *POSITION], options)
        self._n_step, self._eligible, self._steps = n_step, eligible, Population(store.lengths[rows])
        self._size = self._steps.size if eligible is None else len(eligible)
        require(self._size, "where leaves no steps to sample")

        self._by_episode: Population | None = None
        if by == "episode":
            counts = self._steps.counts if eligible is None else np.bincount(self._steps.locate(eligible)[0])
            self._by_episode = Population(counts[counts > 0])

        self.beta = beta  # may be raised as training goes on
        self._alpha = alpha
        self._tree: WeightTree | None = None
        if priorities is not False and priorities is not None:
            require(by == "step", "priorities cannot be combined with by='episode'")
            require(alpha >= 0 and beta >= 0, "alpha and beta cannot be negative")
            given = np.ones(self._steps.size) if priorities is True else np.asarray(priorities)
            require(given.shape == (self._steps.size,), f"priorities needs {self._steps.size} entries, one a step")
            self._priorities = _checked(given)
            self._tree = WeightTree(self._weights(self._priorities if eligible is None else self._priorities[eligible]))
            self.one_at_a_time = True

    @property
    def priorities(self) -> np.ndarray:
        """A copy of every step's priority, to pass back in when resuming."""
        require(self._tree, "This sampler has no priorities")
        return self._priorities.copy()

    def update_priorities(self, index: Any, priorities: Any) -> None:
        """`index` is a batch's column of that name."""
        require(self._tree, "This sampler has no priorities; make it with priorities=True")
        assert self._tree is not None
        steps, given = _array(index).ravel(), _checked(_array(priorities).ravel())
        require(steps.shape == given.shape, "index and priorities differ in length")
        items = steps if self._eligible is None else self._eligible.searchsorted(steps)
        known = steps.dtype.kind in "iu" and ((items >= 0) & (items < self._size)).all()
        require(
            known and (self._eligible is None or (self._eligible[items] == steps).all()),
            "index names steps that are not sampled",
        )
        self._priorities[steps] = given
        self._tree.update(items, self._weights(given))

    def _weights(self, priorities: np.ndarray) -> np.ndarray:
        return np.where(priorities > 0, priorities**self._alpha, 0)

    def _draw(self, numbers: range) -> Batch:
        if self._by_episode:
            first, second = self._uniforms(numbers, 2)
            chosen = below(first, len(self._by_episode.counts))
            items = self._by_episode.starts[chosen] + below(second, self._by_episode.counts[chosen])
        elif self._tree:
            require(self._tree.total > 0, "All priorities are zero")
            items = self._tree.draw(self._uniforms(numbers, 1)[0])
        else:
            items = below(self._uniforms(numbers, 1)[0], self._size)
        steps = items if self._eligible is None else self._eligible[items]
        batch = self._columns.fill(*self._steps.locate(steps), self._n_step)
        if self._tree:
            batch["index"] = steps
            batch["weights"] = ((self._tree.least / self._tree.weights(items)) ** self.beta).astype(np.float32)
        return batch

    def __getitem__(self, index: int) -> Batch:
        in_worker = self._tree and _in_loader_worker()
        require(not in_worker, "Updates to priorities cannot reach a DataLoader's workers; use num_workers=0")
        return super().__getitem__(index)


def _in_loader_worker() -> bool:
    loading = sys.modules.get("torch.utils.data")
    return loading is not None and loading.get_worker_info() is not None


def _array(values: Any) -> np.ndarray:
    if hasattr(values, "detach"):  # a torch tensor, perhaps of a type that NumPy lacks
        values = (values.double() if values.is_floating_point() else values).detach().cpu()
    return np.asarray(values)


def _checked(priorities: np.ndarray) -> np.ndarray:
    require((np.isfinite(priorities) & (priorities >= 0)).all(), "priorities must be finite and not negative")
    return priorities.astype(np.float64)
