"""Observations, rewards and endings of Gymnasium's MuJoCo tasks, for many lanes at once.

Sums are grouped, and their precision chosen, so that the results equal Gymnasium's to the bit.
"""

from abc import ABC, abstractmethod
from typing import ClassVar, TypeAlias

import mujoco
import numpy as np

from rollpack.dataset.schema.spaces import Arrays

Result: TypeAlias = tuple[np.ndarray, np.ndarray, np.ndarray]  # These are the observations, rewards and terminations.

# Gymnasium multiplies float32 scalars by Python floats. NumPy 1 does that in float64, and NumPy 2 in float32.
_SCALAR = type(np.float32(1) * 0.1)


def _join(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _sum_of_squares(values: np.ndarray) -> np.ndarray:
    return np.square(values).reshape(len(values), -1).sum(axis=1)


def _effort(weight: float, actions: np.ndarray) -> np.ndarray:
    return weight * _sum_of_squares(actions).astype(_SCALAR)


def _norm(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(_sum_of_squares(vectors))


def _between(low: float, values: np.ndarray, high: float) -> np.ndarray:
    return (low < values) & (values < high)


def _never(actions: np.ndarray) -> np.ndarray:
    return np.zeros(len(actions), bool)


class BatchedTask(ABC):
    """What one of Gymnasium's tasks computes after each step. Each subclass is named after its task."""

    fields: tuple[str, ...] = ("qpos", "qvel")  # The task reads these from MjData.
    model_fields: tuple[str, ...] = ()  # Where each lane has a model of its own, these come with them, from that.

    def __init__(self, model: mujoco.MjModel, frame_skip: int, version: int) -> None:
        self.model = model
        self.body_ids = {model.body(number).name: number for number in range(model.nbody)}
        self.v5 = version == 5
        self.dt = model.opt.timestep * frame_skip

    @abstractmethod
    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        """One step's results. `before` and `after` hold `fields`, with a row for each lane."""

    def speed(self, before: Arrays, after: Arrays) -> np.ndarray:
        return (after["qpos"][:, 0] - before["qpos"][:, 0]) / self.dt

    def survival(self, bonus: float, healthy: np.ndarray) -> np.ndarray | float:
        """The reward for staying healthy. Version 4 pays it on the fatal step too."""
        return np.where(healthy, bonus, 0.0) if self.v5 else bonus

    def offset(self, state: Arrays, body: str, other: str) -> np.ndarray:
        return state["xpos"][:, self.body_ids[body]] - state["xpos"][:, self.body_ids[other]]


class HalfCheetah(BatchedTask):
    skipped_positions: ClassVar[int] = 1
    effort_weight: ClassVar[float] = 0.1

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        observations = _join(after["qpos"][:, self.skipped_positions :], after["qvel"])
        return observations, self.speed(before, after) - _effort(self.effort_weight, actions), _never(actions)


class Swimmer(HalfCheetah):
    skipped_positions = 2
    effort_weight = 1e-4


class Walker2d(BatchedTask):
    def healthy(self, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        return _between(0.8, qpos[:, 1], 2.0) & (np.abs(qpos[:, 2]) < 1.0)

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        qpos, qvel = after["qpos"], after["qvel"]
        healthy = self.healthy(qpos, qvel)
        rewards = self.speed(before, after) + self.survival(1.0, healthy) - _effort(1e-3, actions)
        return _join(qpos[:, 1:], qvel.clip(-10, 10)), rewards, ~healthy


class Hopper(Walker2d):
    def healthy(self, qpos: np.ndarray, qvel: np.ndarray) -> np.ndarray:
        return (qpos[:, 1] > 0.7) & (np.abs(qpos[:, 2]) < 0.2) & (np.abs(_join(qpos[:, 2:], qvel)) < 100).all(axis=1)


class Ant(BatchedTask):
    def __init__(self, model: mujoco.MjModel, frame_skip: int, version: int) -> None:
        super().__init__(model, frame_skip, version)
        self.fields = ("qpos", "qvel", "xpos", "cfrc_ext") if self.v5 else ("qpos", "qvel", "xpos")
        self.torso = self.body_ids["torso"]

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        qpos = after["qpos"]
        parts = [qpos[:, 2:], after["qvel"]]
        healthy = (qpos[:, 2] >= 0.2) & (qpos[:, 2] <= 1.0)
        speed = (after["xpos"][:, self.torso, 0] - before["xpos"][:, self.torso, 0]) / self.dt
        costs = _effort(0.5, actions)
        if self.v5:
            forces = after["cfrc_ext"].clip(-1, 1)
            parts.append(forces[:, 1:])
            costs = costs + 5e-4 * _sum_of_squares(forces)
        return _join(*parts), speed + self.survival(1.0, healthy) - costs, ~healthy


class Humanoid(BatchedTask):
    fields = ("qpos", "qvel", "cinert", "cvel", "qfrc_actuator", "cfrc_ext", "xipos")
    model_fields = ("body_mass",)

    def centre(self, state: Arrays) -> np.ndarray:
        masses = state.get("body_mass", self.model.body_mass)
        return (masses[..., None] * state["xipos"]).sum(axis=1)[:, 0] / masses.sum(axis=-1)

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        # Version 5 leaves out the entries of the world body and of the free joint, which are always zero.
        first_body, first_joint = (1, 6) if self.v5 else (0, 0)
        observations = _join(
            after["qpos"][:, 2:],
            after["qvel"],
            after["cinert"][:, first_body:],
            after["cvel"][:, first_body:],
            after["qfrc_actuator"][:, first_joint:],
            after["cfrc_ext"][:, first_body:],
        )
        healthy = _between(1.0, after["qpos"][:, 2], 2.0)
        speed = (self.centre(after) - self.centre(before)) / self.dt
        costs = 0.1 * _sum_of_squares(actions.astype(np.float64))
        if self.v5:
            costs = costs + np.minimum(5e-7 * _sum_of_squares(after["cfrc_ext"]), 10)
        return observations, 1.25 * speed + self.survival(5.0, healthy) - costs, ~healthy


class InvertedPendulum(BatchedTask):
    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        upright = np.abs(after["qpos"][:, 1]) <= 0.2
        rewards = np.zeros(len(actions)) + self.survival(1.0, upright)
        return _join(after["qpos"], after["qvel"]), rewards, ~upright


class InvertedDoublePendulum(BatchedTask):
    fields = ("qpos", "qvel", "qfrc_constraint", "site_xpos")

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        qpos, qvel = after["qpos"], after["qvel"]
        angles = qpos[:, 1:].copy()
        constraints = after["qfrc_constraint"].clip(-10, 10)
        if self.v5:
            constraints = constraints[:, :1]
        across, _, height = after["site_xpos"][:, 0].T
        distance = 0.01 * across**2 + (height - 2) ** 2
        motion = 1e-3 * qvel[:, 1] ** 2 + 5e-3 * qvel[:, 2] ** 2
        observations = _join(qpos[:, :1], np.sin(angles), np.cos(angles), qvel.clip(-10, 10), constraints)
        return observations, self.survival(10.0, height > 1) - distance - motion, height <= 1


class Reacher(BatchedTask):
    fields = ("qpos", "qvel", "xpos")

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        angles = after["qpos"][:, :2].copy()
        gap = self.offset(after, "fingertip", "target")
        # Version 4 rewards the gap from before the step, and also observes its height.
        rewarded_gap = gap if self.v5 else self.offset(before, "fingertip", "target")
        observed_gap = gap[:, :2] if self.v5 else gap
        observations = _join(np.cos(angles), np.sin(angles), after["qpos"][:, 2:], after["qvel"][:, :2], observed_gap)
        return observations, -_norm(rewarded_gap) - _sum_of_squares(actions), _never(actions)


class Pusher(BatchedTask):
    fields = ("qpos", "qvel", "xpos")

    def evaluate(self, before: Arrays, after: Arrays, actions: np.ndarray) -> Result:
        rewarded_state = after if self.v5 else before
        to_goal = _norm(self.offset(rewarded_state, "object", "goal"))
        to_arm = _norm(self.offset(rewarded_state, "object", "tips_arm"))
        bodies = [self.body_ids[name] for name in ("tips_arm", "object", "goal")]
        observations = _join(after["qpos"][:, :7], after["qvel"][:, :7], after["xpos"][:, bodies])
        return observations, -to_goal - _effort(0.1, actions) - 0.5 * to_arm, _never(actions)


# HumanoidStandup is left out. It spends so long in `mj_step` that it would be less than 25% faster.
BATCHED_TASKS: dict[str, type[BatchedTask]] = {
    "Ant": Ant,
    "HalfCheetah": HalfCheetah,
    "Hopper": Hopper,
    "Humanoid": Humanoid,
    "InvertedDoublePendulum": InvertedDoublePendulum,
    "InvertedPendulum": InvertedPendulum,
    "Pusher": Pusher,
    "Reacher": Reacher,
    "Swimmer": Swimmer,
    "Walker2d": Walker2d,
}
