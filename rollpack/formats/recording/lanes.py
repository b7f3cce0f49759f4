"""Makes episodes of the resets and steps of an environment's lanes, whichever way the lanes are reset."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np

from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import NO_SEED
from rollpack.dataset.storage.spool import DEFAULT_SPOOL_BYTES
from rollpack.formats.recording.packing import Packer
from rollpack.formats.recording.running_episode import RunningEpisode

# Steps are unpacked in blocks of this size, which fit in a processor's cache.
_BLOCK_BYTES = 2**18
# An episode that exceeds its memory keeps a file open, and thousands of lanes would run out of those.
_LEAST_BYTES_PER_LANE = 2**20


class Reset(NamedTuple):
    """The user has reset some lanes."""

    lanes: Sequence[int]
    observations: bytes  # As in a step, they are those of all lanes, as a `Packer` gives them.
    seed: int


class Ending(NamedTuple):
    """A step has ended a lane's episode."""

    lane: int
    terminated: bool
    truncated: bool
    # Only a lane that was reset within the step has this. The step's own observation then begins its next episode.
    final_observation: bytes | None


@dataclass(slots=True)
class Step:
    """All lanes have taken a step."""

    actions: bytes
    observations: bytes
    rewards: list[float]
    endings: Sequence[Ending]


class Gap(NamedTuple):
    """Nothing more can be seen of the running episodes."""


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
        memory = max(DEFAULT_SPOOL_BYTES // count, _LEAST_BYTES_PER_LANE)
        self._new_episode = lambda seed: RunningEpisode(layout, seed, compression, memory, spool_folder)
        self._actions = Packer(layout.action_space, "actions", count)
        self._observations = Packer(layout.observation_space, "observations", count)
        self._final_observation = Packer(layout.observation_space, "observations", None)
        self._observation_paths = list(layout.observation_specs)
        self._store = store
        self._count = count
        self._episodes, self._steps = start
        self._running: dict[int, RunningEpisode] = {}
        self._ended: set[int] = set()  # These lanes' next step is a reset, unless the user resets them first.
        self.step_bytes = count * sum(column.stacked_row_bytes for column in layout.columns.values())

    def handle(self, events: Iterable[Event]) -> None:
        steps: list[Step] = []
        for event in events:
            if isinstance(event, Step):
                steps.append(event)
                if len(steps) * self.step_bytes < _BLOCK_BYTES:
                    continue
            self._take_steps(steps)
            steps = []
            if isinstance(event, Reset):
                self._reset(event)
            elif isinstance(event, Gap):
                self._truncate(sorted(self._running))
                self._ended.clear()
        self._take_steps(steps)

    def _reset(self, reset: Reset) -> None:
        self._truncate(reset.lanes)
        observations = self._observations.unpack([reset.observations])
        for lane in reset.lanes:
            self._begin(lane, observations, 0, reset.seed)

    def _take_steps(self, steps: list[Step]) -> None:
        if not steps:
            return
        block = self._actions.unpack([step.actions for step in steps])
        block |= self._observations.unpack([step.observations for step in steps])
        block["rewards"] = np.array([step.rewards for step in steps], np.float64)
        first_rows = [0] * self._count  # Each lane's running episode has the block's rows from here on.
        for row, step in enumerate(steps):
            self._steps += self._count - len(self._ended)
            while self._ended:
                lane = self._ended.pop()
                self._begin(lane, block, row)
                first_rows[lane] = row + 1
            for lane, terminated, truncated, final_observation in step.endings:
                self._extend(lane, block, first_rows[lane], row + 1, final_observation)
                self._end(lane, terminated, truncated)
                if final_observation is None:
                    self._ended.add(lane)
                else:
                    self._begin(lane, block, row)
                    first_rows[lane] = row + 1
        for lane in self._running:
            self._extend(lane, block, first_rows[lane], len(steps))

    def _begin(self, lane: int, block: Arrays, row: int, seed: int = NO_SEED) -> None:
        self._running[lane] = self._new_episode(seed)
        self._running[lane].extend({path: block[path][row : row + 1, lane] for path in self._observation_paths})
        self._ended.discard(lane)

    def _extend(self, lane: int, block: Arrays, start: int, stop: int, final_observation: bytes | None = None) -> None:
        if lane not in self._running or start == stop:
            return
        columns = {path: rows[start:stop, lane] for path, rows in block.items()}
        if final_observation is not None:
            for path, final in self._final_observation.unpack([final_observation]).items():
                columns[path] = np.concatenate([columns[path][:-1], final[0]])
        self._running[lane].extend(columns)

    def _truncate(self, lanes: Iterable[int]) -> None:
        for lane in lanes:
            self._end(lane, terminated=False, truncated=True)

    def _end(self, lane: int, terminated: bool, truncated: bool) -> None:
        running = self._running.pop(lane, None)
        if running is None or not running.has_steps:
            return
        episode = running.finish(self._episodes, terminated, truncated)
        episode.metadata = episode_metadata.encode({episode_metadata.RUN_STEPS: self._steps})
        self._episodes += 1
        self._store(episode)
