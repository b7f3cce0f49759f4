"""Stands in for MuJoCo while a thin file is expanded, since its physics may round otherwise on this machine."""

from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Arrays
from rollpack.envs.base import Outcome, Simulator
from rollpack.envs.mujoco.poses import POSE_PATHS, set_poses
from rollpack.replay.plan import StoredSource, StoredSteps, is_from_the_simulator


class StoredSimulator:
    """Gives the stored rows, whatever the actions are. The real simulator only lends its scene, for pictures."""

    def __init__(self, original: StoredSource, lanes: int, scene: Simulator | None) -> None:
        reader = original.reader
        self._row_by_seed = dict(zip(reader.table["seed"][original.rows].tolist(), original.rows.tolist(), strict=True))
        columns = reader.layout.columns
        paths = [path for path, column in columns.items() if is_from_the_simulator(path, column) or path in POSE_PATHS]
        self._steps = StoredSteps(reader, paths)
        self._scene = scene
        self._observations = {
            path: np.zeros((lanes, *columns[path].shape), columns[path].dtype)
            for path in reader.layout.observation_specs
        }
        self.current_lane = np.zeros(1, np.int64)

    def reset(self, lane: int, seed: int) -> Arrays:
        first_rows = self._steps.begin(lane, self._row_by_seed[seed])
        if self._scene:
            self._scene.reset(lane, seed)  # Some tasks change their model for each episode.
            set_poses(self._scene.backend(lane), {path: first_rows.pop(path) for path in POSE_PATHS})
        for path, observations in self._observations.items():
            observations[lane] = first_rows[path]
        return first_rows

    def observe(self, lanes: np.ndarray) -> Arrays:
        return {path: observations[lanes] for path, observations in self._observations.items()}

    def step(self, lanes: np.ndarray, actions: Arrays) -> Outcome:
        columns = self._steps.advance(lanes)
        if self._scene:
            poses = {path: columns.pop(path) for path in POSE_PATHS}
            for row, lane in enumerate(lanes.tolist()):
                self.current_lane[0] = lane
                set_poses(self._scene.backend(lane), {path: rows[row] for path, rows in poses.items()})
        for path, observations in self._observations.items():
            observations[lanes] = columns[path]
        terminated, truncated = columns.pop("terminations"), columns.pop("truncations")
        return Outcome(columns, terminated, truncated)

    def backend(self, lane: int) -> Any:
        return self._scene.backend(lane) if self._scene else None

    def environment(self, lane: int) -> Any:
        return self._scene.environment(lane) if self._scene else None

    def close(self) -> None:
        if self._scene:
            self._scene.close()
