"""The one rollout loop. It does no file I/O, and knows no family of tasks."""

import itertools
from collections.abc import Iterator

import numpy as np

from rollpack.collectors.recorder import Recorder
from rollpack.collectors.seeds import Ticket
from rollpack.dataset.writer import Recording
from rollpack.envs.base import Simulator
from rollpack.errors import CollectionError, LaneError, abridged, one_line
from rollpack.policies.base import Actor

IDLE = -1
_NO_LIMIT = 2**62


class Rollout:
    def __init__(
        self, simulator: Simulator, actor: Actor, recorder: Recorder, max_steps: int | None, trace: np.ndarray
    ) -> None:
        """`trace` gets the lane being worked on, then each lane's episode id. It may be memory that a parent reads."""
        self._simulator, self._actor, self._recorder = simulator, actor, recorder
        self._max_steps = max_steps or _NO_LIMIT
        trace[:] = IDLE
        self._trace, self._cursor, self._ids = trace, trace[:1], trace[1:]
        simulator.cursor = self._cursor
        self._steps = np.zeros(len(self._ids), np.int64)
        self._limits = np.zeros(len(self._ids), np.int64)
        self.lanes = np.zeros(0, np.intp)  # those with an episode under way
        self.simulated_steps = 0

    def step(self) -> list[Recording]:
        """Advances every running episode by one step, and returns those that have ended."""
        lanes, cursor = self.lanes, self._cursor
        try:
            cursor[0] = IDLE
            decision = self._actor.act(lanes, self._simulator.observe(lanes))
            outcome = self._simulator.step(lanes, decision)
            cursor[0] = IDLE
            self._recorder.record(lanes, decision | outcome.columns, outcome.infos)
            self._steps[lanes] = steps = self._steps[lanes] + 1
            truncated = outcome.truncated | (steps >= self._limits[lanes])
            finished = []
            for row in (outcome.terminated | truncated).nonzero()[0].tolist():
                cursor[0] = lane = int(lanes[row])
                finished.append(self._recorder.finish(lane, outcome.terminated[row], truncated[row]))
                self._assign(lane, IDLE)
        except Exception as error:
            raise self._blame(error) from error
        self.simulated_steps += len(lanes)
        return finished

    def start(self, ticket: Ticket) -> None:
        """Needs a free lane."""
        self._cursor[0] = lane = int(self._ids.argmin())
        self._assign(lane, ticket.id)
        self._steps[lane], self._limits[lane] = 0, min(ticket.limit or _NO_LIMIT, self._max_steps)
        try:
            self._recorder.begin(lane, ticket, self._simulator.reset(lane, ticket.env_seed))
            self._actor.begin(lane, ticket.noise_seed)
        except Exception as error:
            raise self._blame(error) from error

    @property
    def free_lanes(self) -> int:
        return len(self._ids) - len(self.lanes)

    def progress(self) -> dict[int, int]:
        """The steps that each running episode has taken, by id."""
        return dict(zip(self._ids[self.lanes].tolist(), self._steps[self.lanes].tolist(), strict=True))

    def cancel_from(self, first_unwanted_id: int) -> None:
        for lane in (self._ids >= first_unwanted_id).nonzero()[0].tolist():
            self._recorder.discard(lane)
            self._assign(lane, IDLE)

    def truncate_all(self) -> None:
        """Makes the next step the last of every running episode."""
        self._limits[:] = 0

    def close(self) -> None:
        self._simulator.close()

    def _assign(self, lane: int, episode_id: int) -> None:
        self._ids[lane] = episode_id
        self.lanes = (self._ids != IDLE).nonzero()[0]

    def _blame(self, error: Exception) -> CollectionError:
        if isinstance(error, LaneError):
            self._cursor[0] = error.lane
        lane = self._cursor[0]
        step = "" if lane == IDLE else f", step {self._steps[lane]}"
        return CollectionError(f"{describe_trace(self._trace)}{step}: {one_line(error)}")


def play(rollout: Rollout, tickets: Iterator[Ticket]) -> Iterator[list[Recording]]:
    """Keeps the lanes full until the tickets run out. Gives each step's finished episodes."""
    while True:
        for ticket in itertools.islice(tickets, rollout.free_lanes):
            rollout.start(ticket)
        if not len(rollout.lanes):
            return
        yield rollout.step()


def new_trace(lanes: int) -> np.ndarray:
    return np.zeros(lanes + 1, np.int64)


def describe_trace(trace: np.ndarray) -> str:
    """Which episode a rollout was working on."""
    lane, *ids = trace.tolist()
    suspects = [ids[lane]] if lane != IDLE and ids[lane] != IDLE else sorted(set(ids) - {IDLE})
    if len(suspects) > 1:
        return f"one of episodes {abridged(map(str, suspects), 8)}"
    return f"episode {suspects[0]}" if suspects else "no episode"
