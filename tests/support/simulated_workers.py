"""Plays a command through with make-believe workers, but with the real ids and the real sharing of workers."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from rollpack.run.ids import MissingIds
from rollpack.run.sharing import Demand, Sharing


class Costs(NamedTuple):
    """What a worker spends on one source, in seconds."""

    set_up: float
    new_lane: float  # It is paid when a lane is first used.
    step: float  # A step of all running lanes costs this, and `step_of_a_lane` for each of them.
    step_of_a_lane: float

    def of_a_step(self, lanes: int) -> float:
        return self.step + lanes * self.step_of_a_lane


class SimulatedSource(Demand):
    def __init__(self, planner: MissingIds, lanes: int, costs: Costs, length_of: Callable[[int], int]) -> None:
        super().__init__(planner, lanes)
        self.costs = costs
        self.length_of = length_of


class SimulatedTask(NamedTuple):
    sources: list[SimulatedSource]
    seconds_to_prepare: float = 0.0


class Outcome(NamedTuple):
    seconds: float
    busy_share: float  # The workers were at work for this share of their time.
    steps: int  # It includes those that lay past a budget.


@dataclass
class _Stint:
    source: SimulatedSource
    running: dict[int, int] = field(default_factory=dict)  # It has the steps of each id.
    finished: list[tuple[int, int]] = field(default_factory=list)
    lanes_used: int = 0


def simulate(tasks: Sequence[SimulatedTask], workers: int, update_seconds: float) -> Outcome:
    """A worker reports when one of its episodes ends, and otherwise after `update_seconds`."""
    return _Simulation(tasks, workers, update_seconds).run()


class _Simulation:
    def __init__(self, tasks: Sequence[SimulatedTask], workers: int, update_seconds: float) -> None:
        self._waiting = deque(tasks)
        self._is_preparing = False
        self._update_seconds = update_seconds
        self._sharing = Sharing(workers)
        self._sharing.sources_to_come = sum(len(task.sources) for task in tasks)
        self._stints: dict[int, _Stint] = {}
        self._numbers = itertools.count()
        self._events: list[tuple[float, int]] = []  # It is a heap of times, each with a stint's or a task's number.
        self._now = 0.0
        self._busy_seconds = 0.0
        self._steps = 0

    def run(self) -> Outcome:
        while self._waiting or not all(demand.ids.done for demand in self._sharing.demands):
            self._fill_slots()
            self._prepare_a_task_if_needed()
            self._now, number = heapq.heappop(self._events)
            if number in self._stints:
                self._report(number, self._stints[number])
            else:
                self._submit(self._waiting.popleft())
        # What the workers would have done after the end does not count.
        is_at_work = {number for number, stint in self._stints.items() if stint.running or not stint.lanes_used}
        self._busy_seconds -= sum(time - self._now for time, number in self._events if number in is_at_work)
        return Outcome(self._now, self._busy_seconds / (self._now * self._sharing.size), self._steps)

    def _prepare_a_task_if_needed(self) -> None:
        sharing = self._sharing
        is_needed = not sharing.has_work_in_store if sharing.size > 1 else not sharing.demands
        if self._waiting and is_needed and not self._is_preparing:
            self._is_preparing = True
            heapq.heappush(self._events, (self._now + self._waiting[0].seconds_to_prepare, next(self._numbers)))

    def _submit(self, task: SimulatedTask) -> None:
        self._is_preparing = False
        self._sharing.demands += task.sources
        self._sharing.sources_to_come -= len(task.sources)

    def _fill_slots(self) -> None:
        while len(self._stints) < self._sharing.size and (demand := self._sharing.vacancy()):
            source, number = cast(SimulatedSource, demand), next(self._numbers)
            self._stints[number] = _Stint(source)
            self._sharing.join(source, number)
            self._work_for(number, source.costs.set_up)

    def _report(self, number: int, stint: _Stint) -> None:
        source, planner = stint.source, stint.source.ids
        planner.update(number, stint.finished, stint.running)
        stint.finished = []
        ids = self._sharing.grant(source, number, source.lanes - len(stint.running), is_idle=not stint.running)
        if ids is None:
            del self._stints[number]
            self._sharing.leave(source, number)
            if planner.done and not source.workers:
                self._sharing.demands.remove(source)
            return
        held = stint.running | dict.fromkeys(ids, 0)
        stint.running = {key: steps for key, steps in held.items() if key < planner.first_unwanted_id}
        if stint.running:
            self._work_for(number, self._step_until_the_next_report(stint))
        else:
            heapq.heappush(self._events, (self._now + self._update_seconds, number))

    def _step_until_the_next_report(self, stint: _Stint) -> float:
        """Gives the seconds that this takes."""
        source, lanes = stint.source, len(stint.running)
        step_seconds = source.costs.of_a_step(lanes)
        to_the_first_end = min(source.length_of(key) - steps for key, steps in stint.running.items())
        steps = max(1, min(to_the_first_end, int(self._update_seconds / step_seconds)))
        self._steps += steps * lanes
        for key in list(stint.running):
            stint.running[key] += steps
            if stint.running[key] == source.length_of(key):
                stint.finished.append((key, stint.running.pop(key)))
        new_lanes = max(lanes - stint.lanes_used, 0)
        stint.lanes_used += new_lanes
        return steps * step_seconds + new_lanes * source.costs.new_lane

    def _work_for(self, number: int, seconds: float) -> None:
        self._busy_seconds += seconds
        heapq.heappush(self._events, (self._now + seconds, number))
