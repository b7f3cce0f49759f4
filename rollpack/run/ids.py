"""Which episode ids a run makes: those that a budget still lacks, those to try for `keep`, or those of a list."""

import heapq
import math
import re
import time
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.budget import Budget
from rollpack.errors import InputError

# An episode is assumed to be this long while there is neither a time limit nor a finished episode to go by.
_ASSUMED_LENGTH = 1000
_ABOVE_EVERY_ID = 2**62
# Without `max_attempts`, a source may try this many episodes, and this many more for each that it keeps.
_FIRST_ATTEMPTS = 1000
_ATTEMPTS_PER_KEPT = 100


class Part(NamedTuple):
    """The share of a dataset's ids that one job of several makes. Part 1 of 3 has the ids 1, 4, 7 and so on."""

    number: int = 0
    of: int = 1

    def share(self, budget: Budget) -> Budget:
        episodes = None if budget.episodes is None else len(range(self.number, budget.episodes, self.of))
        steps = None if budget.steps is None else divide_rounding_up(budget.steps, self.of)
        return Budget(episodes, steps)


WHOLE = Part()


def parse_part(text: str | None) -> Part | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--part takes I/N with I from 0 to N-1, as in 0/4, not {text}.")
    return Part(int(match[1]), int(match[2]))


class _IdsOfABudget:
    """One part's ids, as they are taken up in order until its share of a budget is met."""

    def __init__(self, budget: Budget, part: Part) -> None:
        share = part.share(budget)
        self._max_episodes = math.inf if share.episodes is None else share.episodes
        self._max_steps = math.inf if share.steps is None else share.steps
        self._part = part
        self._lengths: list[int] = []  # Each id that has been taken up has an entry, in order.
        self._worker_of: dict[int, int] = {}  # It has each id that a worker holds and has not finished.
        self._returned_ids: list[int] = []  # These are to be handed out again. The list is a heap.

    @property
    def first_unwanted_id(self) -> int:
        return self._next_id

    def give_back(self, worker: int, unsaved_ids: Iterable[int]) -> None:
        """Takes back the ids of a worker that has gone: those that were running, and those finished but not saved."""
        running_ids = [episode_id for episode_id, owner in self._worker_of.items() if owner == worker]
        for episode_id in running_ids:
            del self._worker_of[episode_id]
        still_wanted = [episode_id for episode_id in unsaved_ids if episode_id < self._next_id]
        self._returned_ids = sorted([*self._returned_ids, *running_ids, *still_wanted])

    @property
    def _next_id(self) -> int:
        return self._part.number + self._part.of * len(self._lengths)


class MissingIds(_IdsOfABudget):
    """The ids that one source's budget still lacks, as workers take them up and finish them.

    Ids are taken up in order. Under a budget of steps, an id is certainly past the budget once the ids before it have
    taken enough steps between them, whether they have finished or not. Until that is known, only as many ids are
    started as are expected to be kept, so that little work is thrown away.
    """

    def __init__(self, budget: Budget, stored: Mapping[int, int], time_limit: int | None, part: Part = WHOLE) -> None:
        """`stored` gives the lengths of the episodes that are on disk, by id."""
        super().__init__(budget, part)
        self._stored = stored
        self._time_limit = time_limit
        self.steps = 0  # This is the sum of `_lengths`, where an unfinished id has the least that its length can be.
        self._backlog: dict[int, float] = {}  # Each worker is expected to need this many more steps for its ids.
        self._running_steps: dict[int, int] = {}  # Each worker's unfinished episodes have taken this many steps.
        self._known_episodes = len(stored)  # These two count every episode whose final length is known.
        self._known_steps = sum(stored.values())
        self._skip_stored()

    @property
    def done(self) -> bool:
        return self._has_enough_ids and not self._worker_of and not self._returned_ids

    @property
    def finished(self) -> int:
        """How many episodes within the budget are finished."""
        return len(self._lengths) - len(self._worker_of) - len(self._returned_ids)

    @property
    def has_seen_an_end(self) -> bool:
        """Whether any episode is stored or finished."""
        return self._known_episodes > 0

    def most_workers(self) -> float:
        """How many workers could be given an id each, if every episode lasted one step."""
        episodes_left = self._max_episodes - len(self._lengths)
        steps_left = max(self._max_steps - self.steps, 0)
        return len(self._returned_ids) + min(episodes_left, steps_left)

    def ids_on_offer(self, speculate: bool) -> float:
        """How many idle workers would be granted an id each."""
        if speculate and not self._all_reach_the_time_limit():
            return self.most_workers()
        return math.ceil(self._ids_still_needed())

    def unfinished_ids(self) -> float:
        """How many ids workers hold, or are expected to be given."""
        return len(self._worker_of) + self._ids_still_needed()

    def steps_left(self) -> float | None:
        """An estimate of the steps still to be taken, or None while there is nothing to base one on."""
        if self._known_episodes:
            return sum(self._backlog.values()) + self._ids_still_needed() * self._mean_length()
        return None if self._max_steps == math.inf else max(self._max_steps - self.steps, 0)

    def update(self, worker: int, finished: Iterable[tuple[int, int]], running: Mapping[int, int]) -> None:
        """Takes a worker's newly finished ids with their lengths, and the steps of each id that it still holds."""
        for episode_id, length in finished:
            self._known_episodes += 1
            self._known_steps += length
            self._note_length_at_least(episode_id, length)
            self._worker_of.pop(episode_id, None)
        for episode_id, steps in running.items():
            self._note_length_at_least(episode_id, steps + 1)
        self._drop_ids_past_budget()
        self._running_steps[worker] = sum(running.values())

        mean, time_limit = self._mean_length(), self._time_limit or math.inf
        self._backlog[worker] = 0
        for episode_id, steps in running.items():
            if episode_id in self._worker_of:
                # An episode that has outlived the mean is still expected to go on for a while.
                expected_steps = max(mean - steps, mean / 4)
                self._backlog[worker] += min(expected_steps, time_limit - steps)

    def grant(self, worker: int, most: int, workers: int, speculate: bool = True) -> list[int]:
        """Up to `most` ids, but no more than the worker's share of what is left, so that all workers end together.

        With `speculate`, an idle worker gets an id even if that is unlikely to be kept.
        """
        mean, needed = self._mean_length(), self._ids_still_needed()
        fair_share = (sum(self._backlog.values()) + needed * mean) / workers
        backlog = self._backlog.get(worker, 0)
        granted: list[int] = []
        while len(granted) < most and (self._returned_ids or not self._has_enough_ids):
            is_busy = backlog > 0
            # If every episode runs to the time limit, the estimate is exact and one more id would certainly be wasted.
            if len(granted) >= needed and (is_busy or not speculate or self._all_reach_the_time_limit()):
                break
            if is_busy and backlog + mean / 2 > fair_share:
                break
            episode_id = heapq.heappop(self._returned_ids) if self._returned_ids else self._take_up_next_id()
            granted.append(episode_id)
            self._worker_of[episode_id] = worker
            backlog += mean
            self._drop_ids_past_budget()
        self._backlog[worker] = backlog
        return [episode_id for episode_id in granted if episode_id in self._worker_of]

    def give_back(self, worker: int, unsaved_ids: Iterable[int]) -> None:
        super().give_back(worker, unsaved_ids)
        self._backlog.pop(worker, None)
        self._running_steps.pop(worker, None)

    @property
    def _has_enough_ids(self) -> bool:
        return len(self._lengths) >= self._max_episodes or self.steps >= self._max_steps

    def _take_up_next_id(self) -> int:
        episode_id = self._next_id
        self._lengths.append(1)
        self.steps += 1
        self._skip_stored()
        return episode_id

    def _skip_stored(self) -> None:
        while not self._has_enough_ids and self._next_id in self._stored:
            length = self._stored[self._next_id]
            self._lengths.append(length)
            self.steps += length

    def _note_length_at_least(self, episode_id: int, length: int) -> None:
        position = episode_id // self._part.of
        if position < len(self._lengths) and length > self._lengths[position]:
            self.steps += length - self._lengths[position]
            self._lengths[position] = length

    def _drop_ids_past_budget(self) -> None:
        """Drops the highest id for as long as the others have enough steps without it."""
        while self._lengths and self.steps - self._lengths[-1] >= self._max_steps:
            self.steps -= self._lengths.pop()
            dropped_id = self._next_id
            self._worker_of.pop(dropped_id, None)
            if self._returned_ids:
                self._returned_ids = sorted(number for number in self._returned_ids if number < dropped_id)

    def _mean_length(self) -> float:
        """The expected length. Short episodes finish first, so the steps of running ones are added."""
        running_steps = sum(self._running_steps.values())
        if self._known_episodes:
            return min((self._known_steps + running_steps) / self._known_episodes, self._time_limit or math.inf)
        return self._time_limit or max(_ASSUMED_LENGTH, running_steps)

    def _all_reach_the_time_limit(self) -> bool:
        return self._known_episodes > 0 and self._known_steps == self._known_episodes * (self._time_limit or 0)

    def _ids_still_needed(self) -> float:
        """How many more ids are expected to be handed out."""
        mean = self._mean_length()
        expected_steps = self.steps + sum(self._backlog.values()) + len(self._returned_ids) * mean
        for_steps = max((self._max_steps - expected_steps) / mean, 0)
        for_episodes = self._max_episodes - len(self._lengths)
        return len(self._returned_ids) + min(for_episodes, for_steps)


class IdsToTry(_IdsOfABudget):
    """The ids that a source with `keep` has yet to try. Its methods mean what those of `MissingIds` do.

    Only a finished episode can count towards the budget, and a reject counts as one of length 0. An id is certainly
    past the budget once enough of those before it are kept.
    """

    def __init__(
        self,
        budget: Budget,
        known: Mapping[int, int],
        to_store: Collection[int] = (),
        max_attempts: int | None = None,
        part: Part = WHOLE,
    ) -> None:
        """`known` has the lengths of earlier attempts, by id. Those in `to_store` are to be made again."""
        super().__init__(budget, part)
        self._max_attempts = part.share(Budget(max_attempts)).episodes
        self._known = known
        self._to_store = to_store
        self._undecided: set[int] = set()  # These have been taken up, and have never ended.
        self._kept = 0
        self._kept_steps = 0  # This is the sum of `_lengths`, where an id has 0 unless it is kept.
        self._unstored: dict[int, int] = {}  # Those of `to_store` that count as kept are here, until they are made.
        self._unstored_steps = 0
        self._skip_known()

    @property
    def done(self) -> bool:
        return not self._room() and not self._worker_of and not self._returned_ids

    @property
    def has_given_up(self) -> bool:
        return self.done and not self._is_enough(self._kept, self._kept_steps)

    @property
    def finished(self) -> int:
        return self._kept - len(self._unstored)

    @property
    def steps(self) -> int:
        return self._kept_steps - self._unstored_steps

    @property
    def has_seen_an_end(self) -> bool:
        return len(self._undecided) < len(self._lengths)

    def most_workers(self) -> float:
        return len(self._returned_ids) + self._room()

    def ids_on_offer(self, speculate: bool) -> float:
        return self.most_workers() if speculate else self._ids_still_needed()

    def unfinished_ids(self) -> float:
        return len(self._worker_of) + self._ids_still_needed()

    def steps_left(self) -> float | None:
        """An estimate of the steps that are still to be kept."""
        if not self._kept:
            return None
        return self._episodes_lacking() * self._kept_steps / self._kept + self._unstored_steps

    def update(self, worker: int, finished: Iterable[tuple[int, int]], running: Mapping[int, int]) -> None:
        for episode_id, length in finished:
            if episode_id < self._next_id:
                self._settle(episode_id, length)
        self._drop_ids_past_budget()
        self._skip_known()

    def grant(self, worker: int, most: int, workers: int, speculate: bool = True) -> list[int]:
        held = sum(owner == worker for owner in self._worker_of.values())
        fair_share = math.ceil(self.unfinished_ids() / workers) - held
        count = min(self._ids_still_needed(), max(fair_share, 0 if held else 1))
        if speculate and not held:
            count = max(count, 1)
        granted: list[int] = []
        while len(granted) < min(count, most) and (self._returned_ids or self._room()):
            granted.append(heapq.heappop(self._returned_ids) if self._returned_ids else self._take_up_next_id())
            self._worker_of[granted[-1]] = worker
        return granted

    def _is_enough(self, episodes: int, steps: int) -> bool:
        return episodes >= self._max_episodes or steps >= self._max_steps

    def _room(self) -> int:
        """How many new ids may be taken up now."""
        if self._is_enough(self._kept, self._kept_steps):
            return 0
        usual_limit = _FIRST_ATTEMPTS + _ATTEMPTS_PER_KEPT * self._kept
        return max((usual_limit if self._max_attempts is None else self._max_attempts) - len(self._lengths), 0)

    def _episodes_lacking(self) -> float:
        mean_length = self._kept_steps / self._kept if self._kept else _ASSUMED_LENGTH
        return max(min(self._max_episodes - self._kept, (self._max_steps - self._kept_steps) / mean_length), 0)

    def _ids_still_needed(self) -> int:
        # Episodes that are still running count as kept, so that a run of early failures does not start far too many.
        kept_share = (self._kept + len(self._undecided) + 1) / (len(self._lengths) + 1)
        new_ids = math.ceil(self._episodes_lacking() / kept_share) - len(self._undecided)
        return len(self._returned_ids) + min(max(new_ids, 0), self._room())

    def _take_up_next_id(self) -> int:
        episode_id = self._next_id
        self._undecided.add(episode_id)
        self._lengths.append(0)
        self._skip_known()
        return episode_id

    def _skip_known(self) -> None:
        while not self._is_enough(self._kept, self._kept_steps) and self._next_id in self._known:
            episode_id = self._next_id
            self._lengths.append(0)
            self._settle(episode_id, self._known[episode_id])
            if episode_id in self._to_store:
                self._unstored[episode_id] = self._known[episode_id]
                self._unstored_steps += self._known[episode_id]
                heapq.heappush(self._returned_ids, episode_id)

    def _settle(self, episode_id: int, length: int) -> None:
        """Notes that nothing is left to do for an id."""
        self._undecided.discard(episode_id)
        self._worker_of.pop(episode_id, None)
        self._unstored_steps -= self._unstored.pop(episode_id, 0)
        position = episode_id // self._part.of
        self._kept += bool(length) - bool(self._lengths[position])
        self._kept_steps += length - self._lengths[position]
        self._lengths[position] = length

    def _drop_ids_past_budget(self) -> None:
        """Drops the highest id for as long as the others are enough without it."""
        count_before = len(self._lengths)
        while self._lengths and self._is_enough(
            self._kept - bool(self._lengths[-1]), self._kept_steps - self._lengths[-1]
        ):
            self._settle(self._next_id - self._part.of, length=0)
            self._lengths.pop()
        if len(self._lengths) < count_before:
            self._returned_ids = sorted(number for number in self._returned_ids if number < self._next_id)


class ListedIds:
    """Given ids, in their order. Its methods mean what those of `MissingIds` do.

    A worker gets one round of them at a time, which it starts together and finishes before the next.
    """

    first_unwanted_id = _ABOVE_EVERY_ID
    has_seen_an_end = True  # A list is not watched for endless episodes.

    def __init__(
        self, ids: Iterable[int], lanes: int | None = None, afresh: bool = False, seconds: float = math.inf
    ) -> None:
        """A round has at most `lanes` ids. With `afresh`, it has new environments, even where they could be reused.

        Once two episodes have ended and `seconds` have passed since the first step, no further round begins.
        """
        self._waiting = deque(ids)
        self.lanes = lanes or len(self._waiting)
        self.afresh = afresh
        self._seconds = seconds
        self._deadline: float | None = None
        self._held: dict[int, list[int]] = {}  # These go by worker.
        self.finished = 0
        self.steps = 0

    @property
    def done(self) -> bool:
        return not self.unfinished_ids()

    def most_workers(self) -> int:
        return len(self._waiting)

    def ids_on_offer(self, speculate: bool) -> int:
        return len(self._waiting)

    def unfinished_ids(self) -> int:
        return len(self._waiting) + sum(map(len, self._held.values()))

    def steps_left(self) -> None:
        return None

    def update(self, worker: int, finished: Iterable[tuple[int, int]], running: Mapping[int, int]) -> None:
        for episode_id, length in finished:
            self._held[worker].remove(episode_id)
            self.finished += 1
            self.steps += length
        if self._deadline is None and (self.steps or any(running.values())):
            self._deadline = time.monotonic() + self._seconds
        if self._deadline is not None and self.finished >= 2 and time.monotonic() >= self._deadline:
            self._waiting.clear()

    def grant(self, worker: int, most: int, workers: int, speculate: bool = True) -> list[int]:
        if self._held.get(worker):
            return []
        # Rounds get smaller towards the end, so that all workers end together. Very small ones would be slow.
        fair_share = divide_rounding_up(max(len(self._waiting), self.lanes // 4), workers)
        count = min(self.lanes, most, fair_share, len(self._waiting))
        self._held[worker] = [self._waiting.popleft() for _ in range(count)]
        return list(self._held[worker])

    def give_back(self, worker: int, unsaved_ids: Iterable[int]) -> None:
        self._waiting.extendleft(reversed([*unsaved_ids, *self._held.pop(worker, [])]))


Ids: TypeAlias = MissingIds | IdsToTry | ListedIds
