"""MuJoCo answers an unstable simulation by logging a warning and resetting it. rollpack stops instead."""

import mujoco
import numpy as np

from rollpack.errors import LaneError

_FATAL = slice(int(mujoco.mjtWarning.mjWARN_BADQPOS), int(mujoco.mjtWarning.mjWARN_BADCTRL) + 1)
_QUANTITIES = ("position", "velocity", "acceleration", "control")


def silence_mujoco() -> None:
    """Without a handler, it prints warnings and drops MUJOCO_LOG.TXT in the working folder."""
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(len)  # a builtin, as a Python function can outlive the interpreter here


class Physics:
    def __init__(self, data: mujoco.MjData) -> None:
        self.data = data
        self.fault_counts = data.warning.number[_FATAL]  # a live view

    def check(self, lane: int) -> None:
        if np.count_nonzero(self.fault_counts):
            quantity = _QUANTITIES[int(self.fault_counts.argmax())]
            raise LaneError(lane, f"the MuJoCo simulation became unstable (a NaN, infinite or huge {quantity})")
