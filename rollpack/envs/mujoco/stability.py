"""Stops with an error where a simulation is unstable. MuJoCo itself would only log a warning and reset it."""

import mujoco
import numpy as np

from rollpack.errors import LaneError

# MuJoCo counts its warnings by kind. These four kinds follow one another, in the order of the quantities below.
_FATAL_WARNINGS = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADCTRL) + 1)
_QUANTITIES = ("position", "velocity", "acceleration", "control")


def silence_mujoco() -> None:
    """Keeps MuJoCo from printing its warnings, and from leaving MUJOCO_LOG.TXT in the working folder."""
    if mujoco.get_mju_user_warning() is None:
        # Any builtin that takes a string will do. MuJoCo could still hold a Python function when the interpreter exits.
        mujoco.set_mju_user_warning(len)


class StabilityCheck:
    """Watches one simulation for the warnings that mean that MuJoCo has reset it."""

    def __init__(self, data: mujoco.MjData) -> None:
        self.data = data
        self._warning_counts = data.warning.number[_FATAL_WARNINGS]  # This is a view, which MuJoCo keeps up to date.

    @property
    def warnings(self) -> np.ndarray:
        """A view that is all zeros while the simulation is stable. It has no gaps, so it is quick to copy."""
        # Between two counts lies a warning's `lastinfo`, which is also zero until that warning has come.
        counts = self._warning_counts
        return np.lib.stride_tricks.as_strided(counts, (2 * len(counts) - 1,), (counts.itemsize,))

    def raise_if_unstable(self, lane: int) -> None:
        if np.count_nonzero(self._warning_counts):
            quantity = _QUANTITIES[int(self._warning_counts.argmax())]
            raise LaneError(lane, f"the MuJoCo simulation became unstable (a NaN, infinite or huge {quantity})")
