"""A wrapper for evaluating a model on observations like those that a dataset holds."""

from typing import Any

import gymnasium
import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.spaces import Space, Spec


class AsStored(gymnasium.ObservationWrapper[Any, Any, Any]):
    """Gives observations in the dtypes that a dataset holds them in."""

    def __init__(self, env: gymnasium.Env[Any, Any], space: Space) -> None:
        super().__init__(env)
        self._space = space
        self.observation_space = to_gymnasium(space)

    def observation(self, observation: Any) -> Any:
        def cast(keys: trees.Keys, spec: Spec) -> Any:
            array = np.array(trees.value_at(observation, keys), spec.dtype)
            # Gymnasium gives a Discrete value as a scalar, not as an array without axes.
            return array[()] if spec.kind == "Discrete" else array

        return trees.fold(self._space, cast)
