"""What the rollout loop asks of a simulator."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rollpack.dataset.spaces import Arrays


class Outcome(NamedTuple):
    """One step's results, a row for each lane stepped. The arrays belong to the caller."""

    columns: Arrays  # by column path: the observation after the step, rewards and so on
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[dict[str, Any]] | None = None  # the environment's own, where asked for


class Simulator(Protocol):
    """Independent copies of an environment, called lanes. No lane resets by itself."""

    # Its one element is set to a lane before work on that lane, so that a crash or a hang can be traced to it.
    cursor: np.ndarray

    def reset(self, lane: int, seed: int) -> Arrays:
        """Starts an episode that depends on `seed` alone. Returns the first row of each column of T+1 rows."""

    def observe(self, lanes: np.ndarray) -> Arrays:
        """What a policy sees now, by column path."""

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        """`lanes` ascend, and `actions` has a row for each."""

    def subject(self, lane: int) -> Any:
        """The lane's emulator, MjData or environment, for probes to look at."""

    def close(self) -> None: ...
