"""What all samplers share: a numbered stream of batches, which can be iterated or indexed."""

import copy
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self, TypeAlias, TypedDict

import numpy as np

from rollpack.common import trees
from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.reading.sampling import data_loader
from rollpack.dataset.reading.sampling.batch_columns import ONE_STEP, BatchColumns, RewardOptions, Span
from rollpack.dataset.reading.sampling.choice import SourceWeights
from rollpack.dataset.reading.sampling.shuffling import shuffled_items
from rollpack.errors import InputError, import_extra, require, suggestion

Batch: TypeAlias = dict[str, Any]

DEFAULT_GAMMA = 0.99

# Small batches are drawn many at a time, up to this size, which spreads the fixed cost of NumPy calls and transfers.
_DRAW_BYTES = 2**20
_DEVICE_DRAW_BYTES = 2**26
# Workers fetch ahead, so nothing shows where an endless epoch was left. The next one begins this many batches on.
_ENDLESS_EPOCH_BATCHES = 2**32


class SamplerOptions(TypedDict, total=False):
    """The keyword arguments that `Dataset.sampler`, `Dataset.windows` and `Dataset.episode_sampler` all take.

    Attributes:
        seed: The same seed gives the same batches, in every release. The default is 0.
        start: The number of the first batch. To resume training, pass an earlier sampler's `position`.
        batches: A loop over the sampler ends after this many batches, and the next loop goes on from there. By
            default a random sampler has no end.
        shuffled_pass: Gives each step, window or episode once, in a random order, and then ends the loop. The last
            batch may be smaller. Each further loop is a pass in a new order. With `batches`, a loop runs on from one
            pass into the next.
        rank: For distributed training. Rank r gets the batches r, r + `world_size` and so on. The default is 0.
        world_size: The number of ranks. The default is 1.
        columns: The columns of a batch. Besides stored ones, such as "infos/lives" or "variation/kwargs.g", they can
            be "source", "episode_index", "timestep", "is_first", "discounts", "returns_to_go" and "tail_discounts".
            With `previous_` in front, a stored column is read at the step before. "observations", "pixels" and
            "sim_state" also take `next_`, `final_` and `goal_`. With several cameras, "pixels" is a dict by camera,
            and "pixels/NAME" is one of them.
        device: Gives torch tensors on this device, in place of NumPy arrays.
        gamma: The discount. The default is 0.99.
        clip_rewards: Clips each reward to between -1 and 1.
        life_loss_terminal: Treats a lost Atari life as a termination, which also cuts returns short there.
        source_weights: A weight for each source, as in {"expert": 1, "medium": 3}. An item comes from a source with
            a chance in proportion to its weight, however large the source is. It cannot be combined with
            priorities, a `stride` or `shuffled_pass`.
    """

    seed: int
    start: int
    batches: int | None
    shuffled_pass: bool
    rank: int
    world_size: int
    columns: Sequence[str] | None
    device: Any
    gamma: float
    clip_rewards: bool
    life_loss_terminal: bool
    source_weights: Mapping[str, float] | None


def require_integer(name: str, value: Any, least: int = 1) -> None:
    fits = isinstance(value, int | np.integer) and value >= least
    require(fits, f"{name} must be an integer of at least {least}, not {value!r}")


class Sampler(ABC):
    """An iterator over batches, each of which is a dict of arrays.

    `sampler[i]` gives a batch of the present loop without moving on. Given to torch's DataLoader with
    `batch_size=None`, each epoch is one loop over the sampler.

    All ranks share one stream of batches, in which a batch depends on the seed and on its own number alone. A rank's
    batch at `position` is number `position * world_size + rank` of that stream.

    Attributes:
        batch_size: The number of items in a batch.
        one_at_a_time: Whether each batch is drawn only when it is asked for, rather than ahead with others.
    """

    one_at_a_time = False

    def __init__(
        self,
        reader: ColumnReader,
        rows: np.ndarray,
        batch_size: int,
        default_columns: Sequence[str],
        options: SamplerOptions,
        has_goals: bool = False,
        span: Span = ONE_STEP,
    ) -> None:
        for key in options:
            if key not in SamplerOptions.__annotations__:
                raise TypeError(f"Unknown option {key}.{suggestion(key, SamplerOptions.__annotations__)}")
        require(len(rows), "There are no episodes to sample")
        self._seed = options.get("seed", 0)
        start = options.get("start", 0)
        self._batches_per_loop = options.get("batches")
        self._is_shuffled = options.get("shuffled_pass", False)
        self._rank = options.get("rank", 0)
        self._world_size = options.get("world_size", 1)
        require_integer("batch_size", batch_size)
        require_integer("world_size", self._world_size)
        require_integer("seed", self._seed, least=0)
        require_integer("start", start, least=0)
        require_integer("rank", self._rank, least=0)
        require_integer("batches", self._batches_per_loop or 0, least=0)
        require(self._is_shuffled in (True, False), f"shuffled_pass takes True or False, not {self._is_shuffled!r}")
        require(self._rank < self._world_size, f"rank must be below world_size, {self._world_size}")
        reward_options = RewardOptions(
            gamma=options.get("gamma", DEFAULT_GAMMA),
            clip_rewards=options.get("clip_rewards", False),
            life_loss_terminal=options.get("life_loss_terminal", False),
        )
        names = options.get("columns")
        if not names:
            names = [name for name in default_columns if name != "rewards" or reader.layout.has_rewards]
        self._columns = BatchColumns(reader, rows, names, reward_options, has_goals, span)
        weights = options.get("source_weights")
        self._source_weights: SourceWeights | None = None
        if weights is not None:
            self._source_weights = SourceWeights(weights, reader.source_names, reader.table["source"][rows])
        self._device = options.get("device")
        if self._device is not None:
            torch = _torch()
            wants_gpu = torch.device(self._device).type == "cuda"
            require(not wants_gpu or torch.cuda.is_available(), "torch sees no GPU for device=")
        self.batch_size = int(batch_size)
        # It holds `_start`, `position` and whether a DataLoader has begun an epoch. Its workers come to share it.
        self._cursor: Any = [start, start, False]
        self._drawn_ahead: dict[int, Batch] = {}
        self._batches_per_draw = 1
        self._loop_has_ended = False
        # These count for all ranks together. They stay 0 for a random stream, which has no end.
        self._items_in_a_pass = self._batches_in_a_pass = 0

    @property
    def position(self) -> int:
        """The position of the next batch. Pass it as `start` to a new sampler to resume."""
        return int(self._cursor[1])

    @position.setter
    def position(self, position: int) -> None:
        self._cursor[1] = position

    @property
    def _start(self) -> int:
        """The position at which the present loop began."""
        return int(self._cursor[0])

    @abstractmethod
    def _draw(self, numbers: range) -> Batch:
        """These batches of the shared stream, one after the other in each array."""

    def _make_passes_over(self, item: str, item_count: int, is_weighted: bool) -> None:
        """Has each loop give every item once. `is_weighted` says whether the sampler's own arguments favour some."""
        option = "shuffled_pass" if self._is_shuffled else "a stride"
        require(
            not (is_weighted or self._source_weights),
            f"With {option} each {item} comes once, so by, priorities and source_weights cannot make any likelier",
        )
        self._items_in_a_pass = item_count
        self._batches_in_a_pass = batches = divide_rounding_up(item_count, self.batch_size)
        require(
            not self._is_shuffled or batches >= self._world_size,
            f"A pass has too few batches for {self._world_size} ranks: {batches}. Use a smaller batch_size",
        )

    def _items_of_pass(self, numbers: range) -> np.ndarray:
        """The items of these batches, which all lie in one pass."""
        pass_number = numbers.start // self._batches_in_a_pass
        numbers_in_pass = np.array(numbers) % self._batches_in_a_pass
        places = (numbers_in_pass[:, None] * self.batch_size + np.arange(self.batch_size)).ravel()
        places = places[places < self._items_in_a_pass]
        return shuffled_items(places, self._items_in_a_pass, self._seed, pass_number) if self._is_shuffled else places

    def _uniforms(self, numbers: range, per_item: int, stream: int = 0) -> np.ndarray:
        """The uniform numbers in [0, 1) for these batches, in an array of shape (per_item, items).

        They come from PCG64's raw output, because NumPy promises never to change that, and it can skip ahead. Each
        `stream` has numbers of its own.
        """
        generator = np.random.PCG64(np.random.SeedSequence(self._seed, spawn_key=[stream] if stream else []))
        per_batch = self.batch_size * per_item
        generator.advance(numbers.start * per_batch)
        if numbers.step == 1:
            raw = generator.random_raw(len(numbers) * per_batch)
        else:
            pieces = []
            for _ in numbers:
                pieces.append(generator.random_raw(per_batch))
                generator.advance((numbers.step - 1) * per_batch)
            raw = np.concatenate(pieces)
        top_53_bits = raw >> np.uint64(11)
        return (top_53_bits * 2.0**-53).reshape(-1, per_item).T

    def _end_of_pass(self, position: int) -> int:
        """Where this position's pass ends. Shuffled passes differ, so positions count on through all of them."""
        batches = self._batches_in_a_pass
        if not batches:
            return sys.maxsize
        earlier_passes = (position * self._world_size + self._rank) // batches if self._is_shuffled else 0
        return len(range(self._rank, (earlier_passes + 1) * batches, self._world_size))

    @property
    def _end_of_loop(self) -> int:
        start = self._start
        if self._batches_per_loop is None:
            return self._end_of_pass(start)
        end = start + self._batches_per_loop
        return end if self._is_shuffled else min(end, self._end_of_pass(start))

    def _draw_from(self, position: int, count: int) -> Batch:
        """This rank's next `count` batches as one, on the device if there is one."""
        first = int(position) * self._world_size + self._rank
        drawn = self._draw(range(first, first + count * self._world_size, self._world_size))
        if not self.one_at_a_time:
            budget = _DRAW_BYTES if self._device is None else _DEVICE_DRAW_BYTES
            drawn_bytes = sum(array.nbytes for array in trees.leaves(drawn))
            self._batches_per_draw = max(1, budget * count // drawn_bytes)
        return drawn if self._device is None else trees.map_leaves(self._to_device, drawn)

    def _to_device(self, array: np.ndarray) -> Any:
        """An array as a tensor on the device. Text stays in NumPy, since torch has no tensors of it."""
        return array if array.dtype.kind == "U" else _torch().from_numpy(array).to(self._device)

    def _begin_loop(self) -> None:
        """Begins a loop, which goes on with new batches or starts another pass."""
        if self.position >= self._end_of_pass(self.position):
            self.position = 0
        self._cursor[0] = self.position

    def __iter__(self) -> Self:
        # A loop may have taken its last batch without asking for another, as `zip` and `islice` do.
        if self._loop_has_ended or self.position >= self._end_of_loop > self._start:
            self._begin_loop()
            self._loop_has_ended = False
        return self

    def __next__(self) -> Batch:
        position, end = self.position, self._end_of_loop
        if position >= end:
            self._loop_has_ended = True
            raise StopIteration
        if position not in self._drawn_ahead:
            count = min(self._batches_per_draw, end - position, self._end_of_pass(position) - position)
            batches = _split(self._draw_from(position, count), count, self.batch_size)
            self._drawn_ahead = dict(enumerate(batches, position))
        self.position = position + 1
        return self._drawn_ahead.pop(position)

    def __len__(self) -> int:
        caller = data_loader.caller_in_torch()
        if caller:
            self._cursor = data_loader.shared_with_workers(self._cursor)
        if caller == "__iter__":  # The loader is about to list the indices of an epoch.
            self._begin_loop()
            self._cursor[2] = True
            self._loop_has_ended = True  # This loop is the loader's, so a plain one would begin the next.
        return max(self._end_of_loop - self._start, 0)

    def __getitem__(self, index: int) -> Batch:
        """Gives one batch of the present loop. This moves `position` only when a DataLoader asks."""
        position = self._start + index
        if index < 0 or position >= self._end_of_loop:
            raise IndexError(f"There is no batch {index}.")
        if data_loader.caller_in_torch() and not data_loader.is_through_subset():
            require(
                bool(self._cursor[2]),
                "This DataLoader never asks the sampler for its length, so each epoch would repeat the first. Give it "
                "the sampler itself, and mix datasets with join. For fixed batches, use torch's Subset",
            )
            self.position = self._start_of_next_epoch(fetched=position)
        return self._draw_from(position, 1)

    def _start_of_next_epoch(self, fetched: int) -> int:
        """The position at which a DataLoader goes on. All workers find the same, so they need no lock."""
        if self._end_of_loop < sys.maxsize:
            return self._end_of_loop
        return self._start + _ENDLESS_EPOCH_BATCHES if data_loader.is_worker() else fetched + 1

    def __getitems__(self, _indices: list[int]) -> list[Batch]:
        """Refuses a DataLoader that makes batches of its own. Its workers begin before they could share a cursor."""
        raise InputError("A sampler gives whole batches already. Pass batch_size=None to the DataLoader.")

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_drawn_ahead": {}, "_cursor": copy.copy(self._cursor)}


def _torch() -> Any:
    return import_extra("torch", "torch", "device=")


def _split(drawn: Batch, count: int, batch_size: int) -> list[Batch]:
    """Cuts one large batch into `count` batches, whose arrays are views of it."""
    slices = [slice(index * batch_size, (index + 1) * batch_size) for index in range(count)]
    return trees.unzip(trees.map_leaves(lambda array: [array[rows] for rows in slices], drawn), count)
