"""Wrappers for evaluating a model on observations like those that a dataset holds."""

from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np

from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.envs.base import ONLY_LANE
from rollpack.envs.probes import Probe
from rollpack.envs.stacking import FrameStacks


class AsStored(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives observations in the dtypes that a dataset holds them in, and stacked as it stacks them."""

    def __init__(self, env: gymnasium.Env[Any, Any], layout: Layout) -> None:
        super().__init__(env)
        self._layout = layout
        self._stacks = FrameStacks(layout, lanes=1)
        self.observation_space = to_gymnasium(layout.observation_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        frames = self._frames_of(observation)
        self._stacks.begin(0, frames)
        return self._observation(frames), info

    def step(self, action: Any) -> Any:
        observation, *rest = self.env.step(action)
        frames = self._frames_of(observation)
        self._stacks.push(ONLY_LANE, frames)
        return self._observation(frames), *rest

    def _frames_of(self, observation: Any) -> Arrays:
        return spaces.flatten(self._layout.observation_space, "observations", observation)

    def _observation(self, frames: Arrays) -> Any:
        values = frames | {path: stacks[0] for path, stacks in self._stacks.of(ONLY_LANE).items()}

        def cast(path: str, spec: Spec) -> Any:
            if spec.kind == "Text":
                return values[path]
            array = np.array(values[path], spec.dtype)
            # Gymnasium gives a Discrete value as a scalar, not as an array without axes.
            return array[()] if spec.kind == "Discrete" else array

        return spaces.map_columns(self._layout.observation_space, "observations", cast)


class PixelsAsStored(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Observes the picture that `record.pixels` would store. The usual observation moves to info["observation"]."""

    def __init__(self, env: gymnasium.Env[Any, Any], camera: Probe, backend_of: Callable[[Any], Any]) -> None:
        super().__init__(env)
        self._camera = camera
        self._backend_of = backend_of  # This gives the part of an environment that the camera looks at.
        self.observation_space = gymnasium.spaces.Box(0, 255, camera.column.shape, np.uint8)

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self.render(), {**info, "observation": observation}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self.render(), reward, terminated, truncated, {**info, "observation": observation}

    def render(self) -> Any:
        return np.array(self._camera.read(self._backend_of(self.env)), np.uint8)
