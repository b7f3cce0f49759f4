"""The rollout loop, which makes every episode. It knows no files and no task. Start reading at `Rollout.step`."""

import itertools
from collections.abc import Iterator

import numpy as np

from rollpack.collectors.base import Instruction
from rollpack.collectors.recorder import Recorder
from rollpack.collectors.seeds import EpisodeStart
from rollpack.collectors.trace import IDLE, Trace
from rollpack.common import global_generators
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import UNKNOWN
from rollpack.envs.base import Outcome, Simulator, env_making_seconds, reset_info
from rollpack.errors import CollectionError, LaneError, one_line
from rollpack.policies.base import Actor

_NO_LIMIT = 2**62


class Rollout:
    """Runs several episodes side by side, each on a lane of its own.

    The actor chooses actions, the simulator takes them, and the recorder gathers the steps into episodes. The trace
    has each lane's episode id, and says which lane is being worked on, so that a fault can be blamed on its episode.

    If the actor calls its network only every `chunk` steps, episodes start a whole number of chunks apart. One call
    then serves all lanes. This saves time, and changes no episode.
    """

    def __init__(
        self,
        simulator: Simulator,
        actor: Actor,
        recorder: Recorder,
        max_steps: int | None,
        trace: Trace,
        chunk: int = 1,
        instruction: Instruction = None,
    ) -> None:
        self._simulator = simulator
        self._actor = actor
        self._recorder = recorder
        self._max_steps = max_steps or _NO_LIMIT
        self._trace = trace
        self._chunk = chunk
        self._instruction = instruction
        simulator.current_lane = trace.current_lane
        self._clock = _StepClock(len(trace.episode_ids))
        self._generator_watch = global_generators.Watch()
        self._starts: dict[int, EpisodeStart] = {}
        self._running_lanes = np.zeros(0, np.intp)
        self.simulated_steps = 0

    def step(self) -> list[EncodedEpisode]:
        """Advances every running episode by one step, and returns those that have ended."""
        lanes, current_lane = self._running_lanes, self._trace.current_lane
        try:
            current_lane[0] = IDLE
            observations = self._simulator.observe(lanes)
            decision = self._actor.act(lanes, observations)
            outcome = self._simulator.step(lanes, decision)
            current_lane[0] = IDLE  # The simulator has left it at the last lane that it stepped.
            self._recorder.record(lanes, decision | outcome.columns, outcome.infos)
            self.simulated_steps += len(lanes)

            outcome = self._clock.tick(lanes, outcome)
            ended_rows = (outcome.terminated | outcome.truncated).nonzero()[0]
            return self._finish(lanes, outcome, ended_rows) if len(ended_rows) else []
        except Exception as error:
            raise self._naming_the_episode(error) from error

    def start(self, episode: EpisodeStart) -> None:
        """Starts an episode on the first free lane. There must be one."""
        lane = int(self._trace.episode_ids.argmin())  # IDLE is below every id.
        self._assign(lane, episode.id)
        self._starts[lane] = episode
        self._clock.limits[lane] = min(episode.max_steps or _NO_LIMIT, self._max_steps)
        try:
            self._begin(lane)
        except Exception as error:
            raise self._naming_the_episode(error) from error

    def play(self, starts: Iterator[EpisodeStart]) -> Iterator[list[EncodedEpisode]]:
        """Keeps the lanes full until `starts` runs out. Yields after each step, with the episodes that it finished.

        It is for a short trial in the calling process. A worker calls `start` and `step` itself.
        """
        while True:
            for episode in itertools.islice(starts, self.free_lanes):
                self.start(episode)
            if self.is_idle:
                return
            yield self.step()

    @property
    def free_lanes(self) -> int:
        """How many episodes can start now. None can while the running ones are in the middle of a chunk."""
        if self._chunk > 1 and not self.is_idle and self._clock.steps_of(self._running_lanes[0]) % self._chunk:
            return 0
        return len(self._trace.episode_ids) - len(self._running_lanes)

    @property
    def is_idle(self) -> bool:
        return not len(self._running_lanes)

    @property
    def env_making_seconds(self) -> float:
        return env_making_seconds(self._simulator)

    def steps_by_episode(self) -> dict[int, int]:
        """How many steps each running episode has taken, by id. Each will have at least these when it ends."""
        try:
            if self._generator_watch.has_seen_new_use():
                self._restart_all()
        except Exception as error:
            raise self._naming_the_episode(error) from error
        lanes = self._running_lanes
        return dict(zip(self._trace.episode_ids[lanes].tolist(), self._clock.steps_of(lanes).tolist(), strict=True))

    def cancel_from(self, first_unwanted_id: int) -> None:
        """Drops the running episodes that have this id or a higher one."""
        for lane in np.flatnonzero(self._trace.episode_ids >= first_unwanted_id).tolist():
            self._recorder.discard(lane)
            self._assign(lane, IDLE)

    def truncate_all(self) -> None:
        """Ends every running episode at its next step."""
        self._clock.expire_all()

    def close(self) -> None:
        self._simulator.close()

    def _begin(self, lane: int) -> None:
        episode = self._starts[lane]
        self._trace.current_lane[0] = lane
        self._clock.begin(lane)
        first_rows = self._simulator.reset(lane, episode.env_seed)
        instruction = self._instruction
        if callable(instruction):
            instruction = instruction(self._simulator.environment(lane))
        self._recorder.begin(lane, episode, first_rows, reset_info(self._simulator), instruction)
        self._actor.begin(lane, episode.id, episode.noise_seed)

    def _finish(self, lanes: np.ndarray, outcome: Outcome, ended_rows: np.ndarray) -> list[EncodedEpisode]:
        if self._generator_watch.has_seen_new_use():
            self._restart_all()
            return []
        finished = []
        for row in ended_rows.tolist():
            self._trace.current_lane[0] = lane = int(lanes[row])
            success = UNKNOWN if outcome.success is None else int(outcome.success[row])
            finished.append(self._recorder.finish(lane, outcome.terminated[row], outcome.truncated[row], success))
            self._assign(lane, IDLE)
        return finished

    def _restart_all(self) -> None:
        """Begins the running episodes again, after something has drawn from a global generator such as `np.random`.

        They shared that generator until now, and from here on each has its own state of it. See global_generators.py.
        """
        for lane in self._running_lanes.tolist():
            self._recorder.discard(lane)
            self._begin(lane)

    def _assign(self, lane: int, episode_id: int) -> None:
        self._trace.episode_ids[lane] = episode_id
        self._running_lanes = (self._trace.episode_ids != IDLE).nonzero()[0]

    def _naming_the_episode(self, error: Exception) -> CollectionError:
        if isinstance(error, LaneError):
            self._trace.current_lane[0] = error.lane
        lane = self._trace.current_lane[0]
        step = "" if lane == IDLE else f", step {self._clock.steps_of(lane)}"
        return CollectionError(f"{self._trace.describe()}{step}: {one_line(error)}")


class _StepClock:
    """Counts the steps of each lane's episode, and truncates it at its limit.

    All running lanes step together. So one integer counts for all of them, and most steps touch no array.
    """

    def __init__(self, lanes: int) -> None:
        self.limits = np.zeros(lanes, np.int64)
        self._now = 0
        self._began_at = np.zeros(lanes, np.int64)
        self._next_deadline = _NO_LIMIT  # No episode reaches its limit before then.

    def begin(self, lane: int) -> None:
        """Counts from zero on a lane whose limit has been set."""
        self._began_at[lane] = self._now
        self._next_deadline = min(self._next_deadline, self._now + self.limits.item(lane))

    def tick(self, lanes: np.ndarray, outcome: Outcome) -> Outcome:
        """Counts a step, and returns its outcome with the episodes that are at their limits truncated."""
        self._now += 1
        if self._now < self._next_deadline:
            return outcome
        deadlines = self._began_at[lanes] + self.limits[lanes]
        self._next_deadline = int(deadlines.min())
        return outcome._replace(truncated=outcome.truncated | (deadlines <= self._now))

    def steps_of(self, lanes: np.ndarray) -> np.ndarray:
        return self._now - self._began_at[lanes]

    def expire_all(self) -> None:
        self.limits[:] = 0
        self._next_deadline = 0
