"""Decides which of a source's episode ids to start, and which can no longer be within the budget.

Ids are taken up in order. Under a budget of steps, an id is certainly past the budget once the ids before it have taken
enough steps between them, whether they have finished or not. Until that is known, the planner starts only as many ids
as it expects to keep, so that little work is thrown away.
"""

import heapq
import math
from collections.abc import Iterable, Mapping

from rollpack.dataset.schema.budget import Budget
from rollpack.jobs.parts import WHOLE, Part

# An episode is assumed to be this long while there is neither a time limit nor a finished episode to go by.
_ASSUMED_LENGTH = 1000


class Planner:
    def __init__(self, budget: Budget, stored: Mapping[int, int], time_limit: int | None, part: Part = WHOLE) -> None:
        """`stored` gives the lengths of the episodes that are on disk, by id."""
        share = part.share(budget)
        self._max_episodes = math.inf if share.episodes is None else share.episodes
        self._max_steps = math.inf if share.steps is None else share.steps
        self._stored = stored
        self._time_limit = time_limit
        self._part = part
        # Each id that has been taken up has an entry, in order: its length, or the least that its length can be.
        self._lengths: list[int] = []
        self.steps = 0  # This is the sum of those lengths.
        self._worker_of: dict[int, int] = {}  # It has each id that a worker holds and has not finished.
        self._returned_ids: list[int] = []  # These are to be handed out again. The list is a heap.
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

    @property
    def first_unwanted_id(self) -> int:
        return self._next_id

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
        """An estimate. It counts those that workers hold, and those that are expected to follow."""
        return len(self._worker_of) + self._ids_still_needed()

    def steps_left(self) -> float | None:
        """An estimate, or None while there is nothing to base one on."""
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

    def give_back(self, worker: int, unsealed_ids: Iterable[int]) -> None:
        """A worker has gone. Its running ids, and those that it had finished but not sealed, will be made again."""
        running_ids = [episode_id for episode_id, owner in self._worker_of.items() if owner == worker]
        for episode_id in running_ids:
            del self._worker_of[episode_id]
        still_wanted = [episode_id for episode_id in unsealed_ids if episode_id < self._next_id]
        self._returned_ids = sorted([*self._returned_ids, *running_ids, *still_wanted])
        self._backlog.pop(worker, None)
        self._running_steps.pop(worker, None)

    @property
    def _has_enough_ids(self) -> bool:
        return len(self._lengths) >= self._max_episodes or self.steps >= self._max_steps

    @property
    def _next_id(self) -> int:
        return self._part.number + self._part.of * len(self._lengths)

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
        """The episodes that finish first are the short ones. Adding the steps of running ones makes up for that."""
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
