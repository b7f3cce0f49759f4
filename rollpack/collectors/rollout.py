"""The one rollout loop. It knows no files, and no family of tasks."""

import itertools
from collections.abc import Iterator

import numpy as np

from rollpack.collectors.recorder import Recorder
from rollpack.collectors.seeds import EpisodeStart
from rollpack.collectors.trace import IDLE, Trace
from rollpack.common import global_generators
from rollpack.dataset.schema.layout import GAVE_UP
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import UNKNOWN
from rollpack.envs.base import Simulator, env_making_seconds, reset_info
from rollpack.errors import CollectionError, LaneError, one_line
from rollpack.policies.base import Actor

_NO_LIMIT = 2**62


class _EpisodeError(CollectionError):
    """Its message names the episode already."""


class Rollout:
    def __init__(
        self, simulator: Simulator, actor: Actor, recorder: Recorder, max_steps: int | None, trace: Trace
    ) -> None:
        self._simulator = simulator
        self._actor = actor
        self._recorder = recorder
        self._max_steps = max_steps or _NO_LIMIT
        self._trace = trace
        self._episode_ids = trace.episode_ids
        simulator.current_lane = trace.current_lane
        # All running lanes step together. So one clock counts their steps, and no array has to at every step.
        self._clock = 0
        self._began_at = np.zeros(len(self._episode_ids), np.int64)
        self._step_limits = np.zeros(len(self._episode_ids), np.int64)
        self._no_limit_before = _NO_LIMIT  # No episode reaches its limit until the clock shows this.
        self._starts: dict[int, EpisodeStart] = {}
        self._generator_watch = global_generators.Watch()
        self.running_lanes = np.zeros(0, np.intp)
        self.simulated_steps = 0

    def step(self) -> list[EncodedEpisode]:
        """Advances every running episode by one step, and returns those that have ended."""
        lanes, current_lane = self.running_lanes, self._trace.current_lane
        finished = []
        try:
            current_lane[0] = IDLE
            decision = self._actor.act(lanes, self._simulator.observe(lanes))
            outcome = self._simulator.step(lanes, decision)
            current_lane[0] = IDLE
            self._recorder.record(lanes, decision | outcome.columns, outcome.infos)
            self._clock += 1
            truncated = outcome.truncated
            if self._clock >= self._no_limit_before:
                truncated = truncated | self._are_at_their_limits(lanes)
            if GAVE_UP in decision:
                truncated = truncated | decision[GAVE_UP]
            ended_rows = (outcome.terminated | truncated).nonzero()[0].tolist()
            if ended_rows and self._restart_if_a_generator_came_into_use():
                return []
            for row in ended_rows:
                current_lane[0] = lane = int(lanes[row])
                success = UNKNOWN if outcome.success is None else int(outcome.success[row])
                finished.append(self._recorder.finish(lane, outcome.terminated[row], truncated[row], success))
                self._assign(lane, IDLE)
        except _EpisodeError:
            raise
        except Exception as error:
            raise self._naming_the_episode(error) from error
        self.simulated_steps += len(lanes)
        return finished

    def start(self, episode: EpisodeStart) -> None:
        """Starts an episode on the first free lane. There must be one."""
        lane = int(self._episode_ids.argmin())  # IDLE is below every id.
        self._assign(lane, episode.id)
        self._starts[lane] = episode
        self._step_limits[lane] = min(episode.max_steps or _NO_LIMIT, self._max_steps)
        self._begin(lane)

    def play(self, starts: Iterator[EpisodeStart]) -> Iterator[list[EncodedEpisode]]:
        """Keeps the lanes full until `starts` runs out. Yields after each step, with the episodes that it finished."""
        while True:
            for episode in itertools.islice(starts, self.free_lanes):
                self.start(episode)
            if self.is_idle:
                return
            yield self.step()

    @property
    def free_lanes(self) -> int:
        return len(self._episode_ids) - len(self.running_lanes)

    @property
    def is_idle(self) -> bool:
        return not len(self.running_lanes)

    @property
    def env_making_seconds(self) -> float:
        return env_making_seconds(self._simulator)

    def steps_by_episode(self) -> dict[int, int]:
        """How many steps each running episode has taken, by id.

        Episodes that have to begin again do so first, so that each will have at least these steps when it ends.
        """
        self._restart_if_a_generator_came_into_use()
        lanes = self.running_lanes
        return dict(zip(self._episode_ids[lanes].tolist(), (self._clock - self._began_at[lanes]).tolist(), strict=True))

    def cancel_from(self, first_unwanted_id: int) -> None:
        for lane in np.flatnonzero(self._episode_ids >= first_unwanted_id).tolist():
            self._recorder.discard(lane)
            self._assign(lane, IDLE)

    def truncate_all(self) -> None:
        """Ends every running episode at its next step."""
        self._step_limits[:] = 0
        self._no_limit_before = 0

    def close(self) -> None:
        self._simulator.close()

    def _are_at_their_limits(self, lanes: np.ndarray) -> np.ndarray:
        ends = self._began_at[lanes] + self._step_limits[lanes]
        self._no_limit_before = int(ends.min())
        return ends <= self._clock

    def _begin(self, lane: int) -> None:
        episode = self._starts[lane]
        self._trace.current_lane[0] = lane
        self._began_at[lane] = self._clock
        self._no_limit_before = min(self._no_limit_before, self._clock + self._step_limits.item(lane))
        try:
            first_rows = self._simulator.reset(lane, episode.env_seed)
            self._recorder.begin(lane, episode, first_rows, reset_info(self._simulator))
            self._actor.begin(lane, episode.id, episode.noise_seed)
        except Exception as error:
            raise self._naming_the_episode(error) from error

    def _restart_if_a_generator_came_into_use(self) -> bool:
        """When a global generator comes into use, the running episodes begin again with their own states of it."""
        if not self._generator_watch.has_seen_new_use():
            return False
        for lane in self.running_lanes.tolist():
            self._recorder.discard(lane)
            self._begin(lane)
        return True

    def _assign(self, lane: int, episode_id: int) -> None:
        self._episode_ids[lane] = episode_id
        self.running_lanes = (self._episode_ids != IDLE).nonzero()[0]

    def _naming_the_episode(self, error: Exception) -> CollectionError:
        if isinstance(error, LaneError):
            self._trace.current_lane[0] = error.lane
        lane = self._trace.current_lane[0]
        step = "" if lane == IDLE else f", step {self._clock - self._began_at[lane]}"
        return _EpisodeError(f"{self._trace.describe()}{step}: {one_line(error)}")
