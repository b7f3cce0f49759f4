"""What all samplers share: a numbered stream of batches, and their delivery."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self, TypeAlias, TypedDict

import numpy as np

from rollpack.dataset.sampling.columns import BatchColumns, RewardRules
from rollpack.dataset.store import Store
from rollpack.dataset.trees import map_tree, paths
from rollpack.errors import import_extra, require, suggestion

Batch: TypeAlias = dict[str, Any]

_DRAW_BYTES, _DEVICE_DRAW_BYTES = 2**20, 2**26


class StreamOptions(TypedDict, total=False):
    seed: int
    start: int  # the position to begin at
    batches: int | None  # how many a loop over it takes
    rank: int
    world_size: int
    columns: Sequence[str] | None
    device: Any  # gives torch tensors there
    gamma: float
    clip_rewards: bool
    life_loss_terminal: bool


def require_count(name: str, value: Any, least: int = 1) -> None:
    require(
        isinstance(value, int | np.integer) and value >= least,
        f"{name} must be an integer of at least {least}, not {value!r}",
    )


class Population:
    """Items that are numbered through the episodes in turn."""

    def __init__(self, counts: np.ndarray) -> None:
        self.counts, self._ends = counts, np.cumsum(counts)
        self.starts, self.size = self._ends - counts, int(counts.sum())

    def locate(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each item's episode, and its number within it."""
        episodes = self._ends.searchsorted(items, side="right")
        return episodes, items - self.starts[episodes]


def below(uniforms: np.ndarray, limits: Any) -> np.ndarray:
    return (uniforms * limits).astype(np.int64)


class Stream(ABC):
    """An iterator, and also a sequence, which is all that torch's DataLoader needs of a dataset.

    Batch `position` of rank r is batch `position * world_size + r` of one global stream, and that depends on the
    seed and its own number alone.
    """

    one_at_a_time = False  # whether batches cannot be drawn together, and ahead of need

    def __init__(
        self, store: Store, rows: np.ndarray, batch_size: int, default_columns: Sequence[str], options: StreamOptions
    ) -> None:
        for key in options.keys() - StreamOptions.__annotations__.keys():
            raise TypeError(f"Unknown option {key}.{suggestion(key, StreamOptions.__annotations__)}")
        require(len(rows), "There are no episodes to sample")
        self._seed, self._start, self._limit = options.get("seed", 0), options.get("start", 0), options.get("batches")
        self._rank, self._world_size = options.get("rank", 0), options.get("world_size", 1)
        require_count("batch_size", batch_size)
        require_count("world_size", self._world_size)
        for name, value in (
            ("seed", self._seed),
            ("start", self._start),
            ("rank", self._rank),
            ("batches", self._limit or 0),
        ):
            require_count(name, value, least=0)
        require(self._rank < self._world_size, f"rank must be below world_size, {self._world_size}")
        rules = RewardRules(
            options.get("gamma", 0.99), options.get("clip_rewards", False), options.get("life_loss_terminal", False)
        )
        self._columns = BatchColumns(store, rows, options.get("columns") or default_columns, rules)
        self._device = options.get("device")
        if self._device is not None:
            torch = import_extra("torch", "torch", "device=")
            require(
                torch.device(self._device).type != "cuda" or torch.cuda.is_available(), "torch sees no GPU for device="
            )
        self.batch_size = int(batch_size)
        self.position = self._start  # of the next batch; pass it as `start` to resume
        self._ahead: dict[int, Batch] = {}
        self._batches_per_draw, self._looped = 1, False

    @abstractmethod
    def _draw(self, numbers: range) -> Batch:
        """These batches of the global stream, one after the other in each array."""

    def _global_batches(self) -> int | None:
        """How many batches a pass has; None for a random stream."""
        return None

    def _uniforms(self, numbers: range, per_item: int) -> np.ndarray:
        """Shaped (per_item, items). PCG64's raw output is fixed for good, and it can skip ahead."""
        generator, size = np.random.PCG64(self._seed), self.batch_size * per_item
        generator.advance(numbers.start * size)
        if numbers.step == 1:
            raw = generator.random_raw(len(numbers) * size)
        else:
            pieces = []
            for _ in numbers:
                pieces.append(generator.random_raw(size))
                generator.advance((numbers.step - 1) * size)
            raw = np.concatenate(pieces)
        return ((raw >> np.uint64(11)) * 2.0**-53).reshape(-1, per_item).T

    @property
    def _end(self) -> int:
        total = self._global_batches()
        return sys.maxsize if total is None else len(range(self._rank, total, self._world_size))

    @property
    def _stop(self) -> int:
        return self._end if self._limit is None else min(self._end, self._start + self._limit)

    def _deliver(self, position: int, count: int) -> Batch:
        first = int(position) * self._world_size + self._rank
        drawn: Batch = self._draw(range(first, first + count * self._world_size, self._world_size))
        if not self.one_at_a_time:
            budget = _DRAW_BYTES if self._device is None else _DEVICE_DRAW_BYTES
            self._batches_per_draw = max(1, budget * count // sum(array.nbytes for array in paths(drawn)))
        return drawn if self._device is None else map_tree(self._tensor, drawn)

    def _tensor(self, array: np.ndarray) -> Any:
        return array if array.dtype.kind == "U" else sys.modules["torch"].from_numpy(array).to(self._device)

    def __iter__(self) -> Self:
        """After a loop has ended, the next goes on with new batches, or begins another pass."""
        if self._looped:
            self._start = self.position = self.position if self.position < self._end else 0
            self._looped = False
        return self

    def __next__(self) -> Batch:
        if self.position >= self._stop:
            self._looped = True
            raise StopIteration
        if self.position not in self._ahead:
            count = min(self._batches_per_draw, self._stop - self.position)
            drawn, size = self._deliver(self.position, count), self.batch_size
            self._ahead = {self.position + k: _slice(drawn, k * size, (k + 1) * size) for k in range(count)}
        self.position += 1
        return self._ahead.pop(self.position - 1)

    def __len__(self) -> int:
        return max(self._stop - self._start, 0)

    def __getitem__(self, index: int) -> Batch:
        """The batch at position `start + index`."""
        if not 0 <= index < len(self):
            raise IndexError(f"There is no batch {index}.")
        return self._deliver(self._start + index, 1)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_ahead": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if self._device is not None:
            import_extra("torch", "torch", "device=")


def _slice(tree: Any, start: int, stop: int) -> Any:
    if type(tree) is dict:
        return {key: _slice(child, start, stop) for key, child in tree.items()}
    return tuple(_slice(child, start, stop) for child in tree) if type(tree) is tuple else tree[start:stop]
