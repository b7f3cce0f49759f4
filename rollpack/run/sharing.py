"""Decides which source a free worker takes up, and when a worker moves on. It knows no processes and no clocks.

Sources are taken up in order. A worker is fastest with many lanes, so a source of a few long games gets only a few
workers, and the others go on to the next source. The last sources are spread more thinly, so that all cores end
together.
"""

import math
from collections.abc import Iterable

from rollpack.run.ids import Ids

# A worker is to spend on one source no more than this share of the time that the whole command still needs.
_LARGEST_SHARE_OF_THE_REST = 1 / 2


class Demand:
    """One source's need of workers."""

    def __init__(self, ids: Ids, lanes: int) -> None:
        self.ids = ids
        self.lanes = lanes
        self.workers_per_core = 1
        self.workers: set[int] = set()
        self.idle_workers: set[int] = set()  # These are among its workers, and hold no ids.
        self.has_begun = False
        self.is_cancelled = False


class Sharing:
    """Shares the workers of some cores among the demands."""

    def __init__(self, cores: int) -> None:
        self._cores = cores
        self.demands: list[Demand] = []
        self.sources_to_come = 0  # These belong to tasks that are not ready for workers yet.

    @property
    def size(self) -> int:
        """How many workers there may be."""
        return self._cores * max((demand.workers_per_core for demand in self.demands), default=1)

    @property
    def has_work_in_store(self) -> bool:
        """Whether a source is ready, and has had no worker so far."""
        # Another thread may empty the list at any moment, so it is read only once.
        return any(not demand.has_begun for demand in self.demands[-1:])

    def vacancy(self) -> Demand | None:
        """Where a free worker should go. Ids that are unlikely to be kept come after all others."""
        demand = self._first_vacancy(speculate=False)
        return demand or (None if self.sources_to_come else self._first_vacancy(speculate=True))

    def join(self, demand: Demand, worker: int) -> None:
        demand.has_begun = True
        demand.workers.add(worker)
        demand.idle_workers.add(worker)

    def grant(self, demand: Demand, worker: int, most: int, is_idle: bool) -> list[int] | None:
        """Up to `most` more ids for one of the demand's workers, or None if that worker is to leave it."""
        if demand.ids.done or demand.is_cancelled:
            return None
        workers = max(self._width(demand, self.demands.index(demand)), len(demand.workers))
        granted = demand.ids.grant(worker, most, workers, speculate=False)
        if is_idle and not granted:
            if self._first_vacancy(speculate=False):
                return None
            if not self.sources_to_come:
                granted = demand.ids.grant(worker, most, workers, speculate=True)
        if is_idle and not granted:
            demand.idle_workers.add(worker)
        else:
            demand.idle_workers.discard(worker)
        return granted

    def leave(self, demand: Demand, worker: int, unsaved_ids: Iterable[int] = ()) -> None:
        demand.ids.give_back(worker, unsaved_ids)
        demand.workers.discard(worker)
        demand.idle_workers.discard(worker)

    def _first_vacancy(self, speculate: bool) -> Demand | None:
        for position, demand in enumerate(self.demands):
            has_room = not demand.is_cancelled and len(demand.workers) < self._width(demand, position)
            if has_room and len(demand.idle_workers) < demand.ids.ids_on_offer(speculate):
                return demand
        return None

    def _width(self, demand: Demand, position: int) -> int:
        """How many workers should share a source."""
        with_half_of_their_lanes_filled = 2 * demand.ids.unfinished_ids() / demand.lanes
        sources_from_here = len(self.demands) - position + self.sources_to_come
        to_end_together = self.size / sources_from_here / _LARGEST_SHARE_OF_THE_REST
        return math.ceil(min(max(with_half_of_their_lanes_filled, to_end_together), self.size))
