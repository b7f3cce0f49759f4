"""What a pool and its workers say to each other.

A free worker sends `Listening`, and gets an `Assignment` to one source. From then on it sends a `WorkerUpdate` whenever
it has news or needs ids, and the pool answers each with a `PoolReply`. Its last update has `final` set, and gets no
answer. Unless it has failed or been terminated, it is then free again.
"""

from pathlib import Path
from typing import NamedTuple

from rollpack.common.device import Device
from rollpack.errors import RollpackError


class Listening:
    """The worker is free and is reading, so sending it a large message will not block the pool."""


class Writing:
    """The worker is busy with a large shard. This gets no answer."""


class Assignment(NamedTuple):
    imports: list[str]
    pickled_maker: bytes  # It is unpickled only after the imports, since it may refer to what they define.
    pickled_header: bytes
    folder: Path
    device: Device


class FinishedEpisode(NamedTuple):
    id: int
    length: int
    score: float


class WorkerUpdate(NamedTuple):
    finished: list[FinishedEpisode]  # These have finished since its last update.
    running: dict[int, int]  # Each id that it still holds is here, with the steps that it has taken.
    sealed_count: int  # This many of its finished episodes are on disk, since the assignment began.
    simulated_steps: int  # This also counts since then.
    wanted_ids: int  # It could use this many more ids.
    working_seconds: float = 0.0  # These two do so too, and are as in `Progress`.
    env_making_seconds: float = 0.0
    final: bool = False
    failure: RollpackError | None = None


class PoolReply(NamedTuple):
    ids: list[int]
    first_unwanted_id: int  # The worker drops this id and all above it, as they can no longer be within the budget.
    stop: bool = False
