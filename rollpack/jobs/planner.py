"""Decides which of a source's ids to start, and which can no longer count.

Under a budget of steps, an id is certain to be past the cut once the ids before it have taken enough steps, finished
or not. Until then the planner starts only as many as it expects to keep.
"""

import heapq
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rollpack.dataset.table import Budget

_ASSUMED_LENGTH = 1000  # without a time limit or a finished episode to go by


class Part(NamedTuple):
    """The ids that equal `number` modulo `of`."""

    number: int = 0
    of: int = 1

    def share(self, budget: Budget) -> Budget:
        episodes = None if budget.episodes is None else len(range(self.number, budget.episodes, self.of))
        return Budget(episodes, None if budget.steps is None else -(-budget.steps // self.of))


WHOLE = Part()


class Planner:
    def __init__(self, budget: Budget, stored: Mapping[int, int], max_length: int | None, part: Part = WHOLE) -> None:
        """`stored` gives the lengths of the episodes that are on disk, by id."""
        episodes, steps = part.share(budget)
        self._max_episodes = math.inf if episodes is None else episodes
        self._max_steps = math.inf if steps is None else steps
        self._stored, self._max_length, self._part = stored, max_length, part
        self._lengths: list[int] = []  # for each id taken up so far: its length, or the least that it can be
        self.steps = 0  # their sum
        self._open: dict[int, int] = {}  # the worker that has each unfinished id
        self._returned: list[int] = []  # ids to hand out again
        self._ahead: dict[int, float] = {}  # the steps that each worker is expected to have before it
        self._running_steps: dict[int, int] = {}
        self._seen_episodes, self._seen_steps = len(stored), sum(stored.values())
        self._skip_stored()

    @property
    def done(self) -> bool:
        return self._satisfied and not self._open and not self._returned

    @property
    def finished(self) -> int:
        return len(self._lengths) - len(self._open) - len(self._returned)

    @property
    def first_unwanted_id(self) -> int:
        return self._next_id

    def most_workers(self) -> float:
        """How many could be kept busy."""
        return len(self._returned) + min(self._max_episodes - len(self._lengths), max(self._max_steps - self.steps, 0))

    def steps_left(self) -> float | None:
        """An estimate, or None while there is nothing to base one on."""
        if not self._seen_episodes:
            return None if self._max_steps == math.inf else max(self._max_steps - self.steps, 0)
        return sum(self._ahead.values()) + self._unstarted() * self._mean_length()

    def update(self, worker: int, finished: Iterable[tuple[int, int]], running: Mapping[int, int]) -> None:
        """Takes a worker's newly finished ids with their lengths, and the steps of each id that it still holds."""
        for episode_id, length in finished:
            self._seen_episodes += 1
            self._seen_steps += length
            self._raise_length(episode_id, length)
            self._open.pop(episode_id, None)
        for episode_id, steps in running.items():
            self._raise_length(episode_id, steps + 1)
        self._drop_past_cut()
        self._running_steps[worker] = sum(running.values())
        mean, limit = self._mean_length(), self._max_length or math.inf
        # An episode that has outlived the mean is given a little longer.
        self._ahead[worker] = sum(
            min(max(mean - steps, mean / 4), limit - steps) for each, steps in running.items() if each in self._open
        )

    def grant(self, worker: int, most: int, workers: int) -> list[int]:
        """Up to `most` ids, but no more than the worker's share of what is left, so that all end together."""
        mean, unstarted = self._mean_length(), self._unstarted()
        share = (sum(self._ahead.values()) + unstarted * mean) / workers
        granted: list[int] = []
        ahead = self._ahead.get(worker, 0)
        while len(granted) < most and (self._returned or not self._satisfied):
            # An idle core costs no time to use, so it gets an id that might be kept, however unlikely that is.
            if len(granted) >= unstarted and (ahead or self._all_reach_the_limit()):
                break
            if ahead and ahead + mean / 2 > share:
                break
            granted.append(heapq.heappop(self._returned) if self._returned else self._take_up())
            self._open[granted[-1]] = worker
            ahead += mean
            self._drop_past_cut()
        self._ahead[worker] = ahead
        return [episode_id for episode_id in granted if episode_id in self._open]

    def give_back(self, worker: int, unsealed: Iterable[int]) -> None:
        """A worker has gone. Its running ids, and those that it had finished but not sealed, are made again."""
        running = [episode_id for episode_id, owner in self._open.items() if owner == worker]
        for episode_id in running:
            del self._open[episode_id]
        self._returned = sorted([*self._returned, *running, *(each for each in unsealed if each < self._next_id)])
        self._ahead.pop(worker, None)
        self._running_steps.pop(worker, None)

    @property
    def _satisfied(self) -> bool:
        return len(self._lengths) >= self._max_episodes or self.steps >= self._max_steps

    @property
    def _next_id(self) -> int:
        return self._part.number + self._part.of * len(self._lengths)

    def _take_up(self) -> int:
        episode_id = self._next_id
        self._lengths.append(1)
        self.steps += 1
        self._skip_stored()
        return episode_id

    def _skip_stored(self) -> None:
        while not self._satisfied and (length := self._stored.get(self._next_id)):
            self._lengths.append(length)
            self.steps += length

    def _raise_length(self, episode_id: int, length: int) -> None:
        position = episode_id // self._part.of
        if position < len(self._lengths) and length > self._lengths[position]:
            self.steps += length - self._lengths[position]
            self._lengths[position] = length

    def _drop_past_cut(self) -> None:
        while self._lengths and self.steps - self._lengths[-1] >= self._max_steps:
            self.steps -= self._lengths.pop()
            self._open.pop(self._next_id, None)
            if self._returned:
                self._returned = sorted(each for each in self._returned if each < self._next_id)

    def _mean_length(self) -> float:
        """Running episodes add their steps but not their number, since those that finish first are the short ones."""
        running = sum(self._running_steps.values())
        if self._seen_episodes:
            return min((self._seen_steps + running) / self._seen_episodes, self._max_length or math.inf)
        return self._max_length or max(_ASSUMED_LENGTH, running)

    def _all_reach_the_limit(self) -> bool:
        return self._seen_episodes > 0 and self._seen_steps == self._seen_episodes * (self._max_length or 0)

    def _unstarted(self) -> float:
        """How many more ids are expected to be needed."""
        mean = self._mean_length()
        shortfall = self._max_steps - self.steps - sum(self._ahead.values()) - len(self._returned) * mean
        return len(self._returned) + min(self._max_episodes - len(self._lengths), max(shortfall / mean, 0))
