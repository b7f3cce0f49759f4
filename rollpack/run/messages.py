"""What a pool and its workers say to each other.

A free worker sends `Listening`, and gets an `Assignment` to one source. From then on it sends a `WorkerUpdate` whenever
it has news or needs ids, and the pool answers each with a `PoolReply`. Its last update has `final` set, and gets no
answer. Unless it has failed or been terminated, it is then free again.
"""

from typing import Any, NamedTuple

from rollpack.common.device import Device
from rollpack.errors import RollpackError
from rollpack.run.sinks import Sink


class Listening:
    """Says that the worker is free and is reading, so sending it a large message will not block the pool."""


class Writing:
    """Says that the worker is busy with a large shard. This gets no answer."""


class Assignment(NamedTuple):
    """Gives a worker the plan and the sink of one source."""

    imports: list[str]
    pickled_plan: bytes  # It is unpickled only after the imports, since it may refer to what they define.
    sink: Sink
    device: Device
    lanes: int
    afresh: bool  # Each episode gets a new environment, even where the plan would reuse one.


class FinishedEpisode(NamedTuple):
    """What the pool learns of an episode."""

    id: int
    length: int
    score: float
    is_kept: bool  # It meets the limits of the source's `keep`.
    result: Any  # This is what the sink has said of it.


class WorkerUpdate(NamedTuple):
    """A worker's news, and its request for ids."""

    finished: list[FinishedEpisode]  # These have finished since its last update.
    running: dict[int, int]  # Each id that it still holds is here, with the steps that it has taken.
    unsaved_count: int = 0  # This many of its latest finished episodes are not on disk yet.
    wanted_ids: int = 0  # It could use this many more ids.
    simulated_steps: int = 0  # These three count from the start of the assignment, and are as in `Progress`.
    working_seconds: float = 0.0
    env_making_seconds: float = 0.0
    final: bool = False
    failure: RollpackError | None = None


class PoolReply(NamedTuple):
    """The ids that a worker is to start, and those that it is to drop."""

    ids: list[int]
    first_unwanted_id: int  # The worker drops this id and all above it, as they can no longer be within the budget.
    stop: bool = False
