"""Does to an observation what the wrappers did in training. What they remember becomes part of the network's state."""

import math
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import InputError
from rollpack.policies.sb3.zoo import Normaliser


class Preprocessor:
    """For one array of the observation. In order: the time feature, the normaliser, the frame stack, channels first.

    Its state is the step count if there is a time feature, followed by the earlier frames of the stack.
    """

    def __init__(self, spec: Spec, horizon: int | None, normaliser: Normaliser | None, stack: int, device: str) -> None:
        """`horizon` is the episode length that the time feature counts down from, or None for no time feature."""
        self.space = cast(Any, to_gymnasium(spec))  # This is the space that the agent sees.
        self.state_size = 0
        self._horizon = horizon
        self._normaliser: list[torch.Tensor] | None = None
        self._history_shape: list[int] | None = None
        self._channels_last = False
        if spec.kind != "Box":
            return

        shape = [*spec.shape[:-1], spec.shape[-1]]
        if horizon:
            shape[-1] += 1
            self.state_size += 1
        if normaliser:
            if list(normaliser.mean.shape) != shape:
                raise InputError(
                    f"The normaliser is for observations of shape {list(normaliser.mean.shape)}, not {shape}. "
                    "Check --env."
                )
            self._normaliser = [torch.tensor(part, dtype=torch.float64, device=device) for part in normaliser]
        is_image = is_image_space(self.space)
        channels_first = is_image and is_image_space_channels_first(self.space)
        self._channels_last = is_image and not channels_first
        stack_axis = 0 if channels_first else len(shape) - 1
        self._stack_axis_in_batch = stack_axis + 1
        if stack > 1:
            self._history_shape = list(shape)
            self._history_shape[stack_axis] *= stack - 1
            self.state_size += math.prod(self._history_shape)
            shape[stack_axis] *= stack
        if self._channels_last:
            shape = [shape[-1], *shape[:-1]]
        if is_image and not normaliser:
            self.space = gymnasium.spaces.Box(0, 255, shape, np.uint8)
        else:
            self.space = gymnasium.spaces.Box(-np.inf, np.inf, shape, np.float32)

    def __call__(self, value: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns what the agent sees, and the pieces of the next state."""
        next_state = []
        if self._horizon:
            steps, state = state[:, :1], state[:, 1:]
            value = torch.cat([value.double(), 1 - steps.double() / self._horizon], dim=1)
            next_state.append(steps + 1)
        if self._normaliser:
            mean, deviation, clip = self._normaliser
            value = ((value - mean) / deviation).clamp(-clip, clip)
        if self._history_shape:
            axis = self._stack_axis_in_batch
            frame_width = value.shape[axis]
            value = torch.cat([state.reshape(-1, *self._history_shape), value.float()], dim=axis)
            without_oldest_frame = value.narrow(axis, frame_width, value.shape[axis] - frame_width)
            next_state.append(without_oldest_frame.flatten(1))
        if self._channels_last:
            value = value.permute(0, 3, 1, 2)
        return value, next_state
