"""What the rollout loop asks of a simulator. tests/envs/test_conformance.py holds every simulator to it."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from rollpack.dataset.schema.spaces import Arrays

# This is the `lanes` argument for a simulator that has a single lane.
ONLY_LANE = np.zeros(1, np.intp)


class Outcome(NamedTuple):
    """One step's results, with a row for each lane that was stepped. The simulator never changes them afterwards."""

    columns: Arrays  # These are the observation after the step, the rewards, and whatever else is recorded.
    terminated: np.ndarray
    truncated: np.ndarray
    infos: list[dict[str, Any]] | None = None  # These are the environment's own, if they were asked for.
    success: np.ndarray | None = None  # This is each episode's `success` so far, as the episode table would have it.


class Simulator(Protocol):
    """Independent copies of an environment, called lanes. A lane never resets by itself."""

    # The simulator writes a lane's number into this one-element array before it steps that lane. The rollout loop
    # replaces the array with shared memory, so that after a crash or a hang the parent can name the episode.
    current_lane: np.ndarray

    def reset(self, lane: int, seed: int) -> Arrays:
        """Starts an episode that depends on `seed` alone. Returns the first row of each column that has T+1 rows."""

    def observe(self, lanes: np.ndarray) -> Arrays:
        """What a policy sees now, by column path, with a row for each lane. Stacked frames come as whole stacks."""

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        """Steps these lanes and no others, which are in ascending order.

        `actions` is all that the actor returned, with a row for each lane.
        """

    def backend(self, lane: int) -> Any:
        """The lane's emulator, MjData or environment, for probes to look at."""

    def environment(self, lane: int) -> Any:
        """The lane's Gymnasium environment, or its emulator, for a policy to look at. Ask again after each reset."""

    def close(self) -> None: ...


class SimulatorWrapper:
    """A base for a simulator that changes some of what another does, and passes the rest on to it."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator

    @property
    def current_lane(self) -> np.ndarray:
        return self._simulator.current_lane

    @current_lane.setter
    def current_lane(self, array: np.ndarray) -> None:
        self._simulator.current_lane = array

    def __getattr__(self, name: str) -> Any:
        return getattr(self._simulator, name)


def env_making_seconds(simulator: Simulator) -> float:
    """The time that a simulator has spent on replacing environment objects. One that keeps them need not count it."""
    return getattr(simulator, "env_making_seconds", 0.0)


def reset_info(simulator: Simulator) -> Any:
    """The info dict of a simulator's latest reset. One whose resets give none need not keep it."""
    return getattr(simulator, "reset_info", None)
