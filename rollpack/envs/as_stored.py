"""A wrapper for evaluating on the observations that a dataset holds."""

from typing import Any

import gymnasium
import numpy as np

from rollpack.dataset import spaces
from rollpack.dataset.gym_spaces import to_gymnasium
from rollpack.dataset.spaces import Space, Spec


class AsStored(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Gives observations in the dtypes that a dataset holds them in."""

    def __init__(self, env: gymnasium.Env[Any, Any], space: Space) -> None:
        super().__init__(env)
        self._space = space
        self.observation_space = to_gymnasium(space)

    def observation(self, observation: Any) -> Any:
        flat = spaces.flatten(self._space, "", observation)

        def cast(path: str, spec: Spec) -> Any:
            array = np.array(flat[path], spec.dtype)
            return array[()] if spec.kind == "Discrete" else array

        return spaces.map_leaves(self._space, "", cast)
