"""Makes episodes of the resets and steps of an environment's lanes, whichever way the lanes are reset."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from rollpack.collectors.recorder import Recorder
from rollpack.collectors.seeds import EpisodeStart
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import NO_SEED


class Reset(NamedTuple):
    """Some lanes were reset by the user."""

    lanes: Sequence[int]
    observations: Arrays  # As in a step, each array has a row for every lane.
    seed: int


class Ending(NamedTuple):
    """A step has ended a lane's episode."""

    lane: int
    terminated: bool
    truncated: bool
    # This has one row, if the lane was reset within the step. The step's own observation then begins the next episode.
    final_observation: Arrays | None


class Step(NamedTuple):
    """All lanes have taken a step."""

    columns: Arrays  # These are the actions, and the rewards and observations that followed.
    endings: Sequence[Ending]


class Gap(NamedTuple):
    """Something has happened that was not seen, so no running episode can go on."""


Event: TypeAlias = Reset | Step | Gap


class Position(NamedTuple):
    """How far a recording has got."""

    episodes: int
    steps: int


class Lanes:
    """Follows each lane from one episode to the next, and gives each finished episode to `store`."""

    def __init__(
        self,
        layout: Layout,
        count: int,
        compression: str,
        spool_folder: Path,
        start: Position,
        store: Callable[[EncodedEpisode], None],
    ) -> None:
        # As in a replay, the values have already been given, so an infinite observation is stored as it is.
        self._recorder = Recorder(layout, count, compression, spool_folder=spool_folder, is_replay=True)
        self._store = store
        self._count = count
        self._episodes, self._steps = start
        self._observation_paths = list(layout.observation_specs)
        self._stacked_column = next((column for column in layout.columns.values() if column.stack), None)
        self._stacks: dict[int, np.ndarray] = {}  # If observations are stacks, this has each lane's latest.
        self._running = np.zeros(count, bool)
        self._has_stepped = np.zeros(count, bool)
        self._ended: set[int] = set()  # These lanes' next step is a reset, unless the user resets them first.

    def handle(self, event: Event) -> None:
        if isinstance(event, Step):
            self._step(event)
        elif isinstance(event, Reset):
            for lane in event.lanes:
                self._truncate(lane)
                self._begin(lane, event.observations, event.seed)
        else:
            self._ended.clear()
            for lane in range(self._count):
                self._truncate(lane)

    def _step(self, step: Step) -> None:
        lanes = self._running.nonzero()[0]
        if len(lanes):
            self._recorder.record(lanes, self._rows_of(lanes, step), None)
            self._has_stepped[lanes] = True
        self._steps += self._count - len(self._ended)
        for lane in list(self._ended):
            self._begin(lane, step.columns)
        for lane, terminated, truncated, final_observation in step.endings:
            self._end(lane, terminated, truncated)
            if final_observation is None:
                self._ended.add(lane)
            else:
                self._begin(lane, step.columns)

    def _rows_of(self, lanes: np.ndarray, step: Step) -> Arrays:
        """What a step adds to the episodes of these lanes."""
        columns = dict(step.columns)
        finals = {ending.lane: ending.final_observation for ending in step.endings if ending.final_observation}
        for path in self._observation_paths if finals else ():
            columns[path] = columns[path].copy()
            for lane, final in finals.items():
                columns[path][lane] = final[path][0]
        if len(lanes) < self._count:
            columns = {path: rows[lanes] for path, rows in columns.items()}
        if self._stacked_column:
            for lane, stack in zip(lanes.tolist(), columns["observations"], strict=True):
                self._note_stack(lane, stack, older_frames=self._stacks[lane][1:])
            columns["observations"] = columns["observations"][:, -1]
        return columns

    def _begin(self, lane: int, columns: Arrays, seed: int = NO_SEED) -> None:
        first_rows = {path: columns[path][lane, ...].copy() for path in self._observation_paths}
        if self._stacked_column:
            stack = first_rows["observations"]
            padding = stack[-1] if self._stacked_column.stack_padding == "repeat" else np.zeros_like(stack[-1])
            self._note_stack(lane, stack, older_frames=np.broadcast_to(padding, stack[1:].shape))
            first_rows["observations"] = stack[-1]
        # Episodes are numbered as they end, so the id is set then.
        self._recorder.begin(lane, EpisodeStart(id=0, env_seed=seed, noise_seed=0), first_rows)
        self._running[lane] = True
        self._ended.discard(lane)

    def _note_stack(self, lane: int, stack: np.ndarray, older_frames: np.ndarray) -> None:
        """Only a stack's newest frame is stored, so the others must be those that a reader will put before it."""
        if stack[:-1].tobytes() != older_frames.tobytes():
            raise ValueError(
                "a stack of frames does not follow from the one before. The environment under the wrapper that "
                "stacks them must give a new array at each step"
            )
        self._stacks[lane] = stack

    def _truncate(self, lane: int) -> None:
        self._end(lane, terminated=False, truncated=True)

    def _end(self, lane: int, terminated: bool, truncated: bool) -> None:
        has_steps = self._has_stepped[lane]
        self._running[lane] = self._has_stepped[lane] = False
        if not has_steps:
            self._recorder.discard(lane)
            return
        episode = self._recorder.finish(lane, terminated, truncated)
        episode.id = self._episodes
        episode.metadata = episode_metadata.encode({episode_metadata.RUN_STEPS: self._steps})
        self._episodes += 1
        self._store(episode)
