"""Wrappers for evaluating a model on observations like those that a dataset holds."""

import copy
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

import gymnasium
import numpy as np

from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.layout import Layout, is_pixels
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
    """Observes the pictures that `record.pixels` would store. The usual observation moves to info["observation"]."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], probes: Mapping[str, Probe], backend_of: Callable[[Any], Any]
    ) -> None:
        super().__init__(env)
        self._cameras = {path: probe for path, probe in probes.items() if is_pixels(path)}
        self._backend_of = backend_of  # This gives the part of an environment that the cameras look at.
        box = gymnasium.spaces.Box(0, 255, next(iter(self._cameras.values())).column.shape, np.uint8)
        space = _as_observed({path: copy.deepcopy(box) for path in self._cameras})
        self.observation_space = gymnasium.spaces.Dict(space) if isinstance(space, dict) else space

    @property
    def render_mode(self) -> str:  # type: ignore[override]
        return "rgb_array"

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return _as_observed(self._pictures()), {**info, "observation": observation}

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return _as_observed(self._pictures()), reward, terminated, truncated, {**info, "observation": observation}

    def render(self) -> Any:
        """One picture, as video recorders expect. Those of several cameras stand side by side."""
        return np.hstack(list(self._pictures().values()))

    def _pictures(self) -> Arrays:
        backend = self._backend_of(self.env)
        return {path: np.array(camera.read(backend), np.uint8) for path, camera in self._cameras.items()}


def _as_observed(by_path: dict[str, Any]) -> Any:
    """The one camera's value, or for a list of cameras a dict by name, as an episode's `pixels` are."""
    if "pixels" in by_path:
        return by_path["pixels"]
    return {unquote(path.removeprefix("pixels/")): value for path, value in by_path.items()}
