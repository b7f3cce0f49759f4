"""Says which episode a rollout is working on, even after it has crashed or hung."""

import numpy as np

from rollpack.errors import abridged

# This stands for "no lane" and for "no episode".
IDLE = -1


class Trace:
    """One array of integers: the lane that is being worked on, and then each lane's episode id.

    In a worker, the array is memory that the parent process can read.
    """

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self.current_lane = array[:1]
        self.episode_ids = array[1:]

    @classmethod
    def for_lanes(cls, lanes: int) -> "Trace":
        return cls(np.full(1 + lanes, IDLE, np.int64))

    def of_first_lanes(self, lanes: int) -> "Trace":
        """A trace of fewer lanes, which shares this one's memory."""
        return Trace(self.array[: 1 + lanes])

    def describe(self) -> str:
        """Names the current lane's episode. While all lanes are being worked on together, it names all of theirs."""
        lane, *ids = self.array.tolist()
        if lane != IDLE and ids[lane] != IDLE:
            return f"episode {ids[lane]}"
        running = sorted(set(ids) - {IDLE})
        if len(running) > 1:
            return f"one of episodes {abridged(map(str, running), 8)}"
        return f"episode {running[0]}" if running else "no episode"
