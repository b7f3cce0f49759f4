"""Labels a student's steps with a teacher's actions, and lets the teacher take a share of them."""

import numpy as np

from rollpack.common import global_generators
from rollpack.dataset.schema.layout import GAVE_UP, Column, Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import LaneError
from rollpack.policies.acting.randomness import EpisodeRandomNumbers
from rollpack.policies.base import Actor

_TEACHER_ACTED = "infos/teacher_acted"


def teacher_columns(layout: Layout) -> dict[str, Column]:
    """The columns that a teacher adds. They have masks, since a dataset's other sources may have no teacher."""
    forms = {_label_path(path): (spec.dtype, spec.shape) for path, spec in layout.action_specs.items()}
    columns = {}
    for path, (dtype, shape) in (forms | {_TEACHER_ACTED: (np.dtype(bool), ())}).items():
        mask = _mask_path(path)
        columns[path] = Column(dtype, shape, mask=mask, from_teacher=True)
        columns[mask] = Column(np.dtype(bool), mask=mask, from_teacher=True)
    return columns


class TaughtActor:
    """Asks a student and a teacher at every step. Each has its own memory and its own random numbers."""

    def __init__(self, student: Actor, teacher: Actor, share: float, layout: Layout, lanes: int) -> None:
        """`share` is the chance that the teacher's action is the one taken."""
        self._student = student
        self._teacher = teacher
        self._share = share
        self._columns = layout.columns
        self._action_paths = list(layout.action_specs)
        self._coins = EpisodeRandomNumbers(lanes, normal_count=0, uniform_count=1)

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._student.begin(lane, episode_id, noise_seed)
        self._teacher.begin(lane, episode_id, global_generators.derived_seed(noise_seed, "teacher"))
        self._coins.begin(lane, global_generators.derived_seed(noise_seed, "teacher's share"))

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        try:
            # The teacher gets a copy, since a policy in Python may change the arrays that it is given.
            advice = self._teacher.act(lanes, {path: values.copy() for path, values in observations.items()})
        except LaneError as error:
            raise LaneError(error.lane, f"in the table `teacher`, {error}") from error
        decision = self._student.act(lanes, observations)
        has_label = ~advice.pop(GAVE_UP, np.zeros(len(lanes), bool))
        for path in self._action_paths:
            label = _label_path(path)
            decision[label] = _rows_of(advice[path], has_label, otherwise=self._columns[label].nulls(len(lanes)))
            decision[_mask_path(label)] = has_label

        _, coins = self._coins.draw(lanes)
        takes_over = (coins[:, 0] < self._share) & has_label & np.logical_not(decision.get(GAVE_UP, False))
        if self._share:
            for path, values in advice.items():
                decision[path] = _rows_of(values, takes_over, otherwise=decision[path])
        if 0 < self._share < 1:  # The chance of an action under the mixture would need both whole distributions.
            decision["log_probs"] = np.full(len(lanes), np.nan)
        return decision | {_TEACHER_ACTED: takes_over, _mask_path(_TEACHER_ACTED): np.ones(len(lanes), bool)}


def _rows_of(values: np.ndarray, chosen: np.ndarray, otherwise: np.ndarray) -> np.ndarray:
    return np.where(chosen.reshape(-1, *[1] * (values.ndim - 1)), values, otherwise)


def _label_path(action_path: str) -> str:
    return f"infos/teacher_{action_path}"


def _mask_path(path: str) -> str:
    parent, _, name = path.rpartition("/")
    return f"{parent}/_{name}"
