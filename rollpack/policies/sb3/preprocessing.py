"""Does to an observation what the wrappers did in training. What they remember becomes part of the network's state."""

import math
from dataclasses import dataclass
from typing import Any, cast

import gymnasium
import numpy as np
import torch
from stable_baselines3.common.preprocessing import is_image_space, is_image_space_channels_first

from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import InputError
from rollpack.policies.sb3.zoo import Normaliser


@dataclass(frozen=True)
class View:
    """What stands between one array of the observation and the agent, in order."""

    newest_frame_only: bool = False  # The array is a stack, of which only the last frame is wanted.
    kept_entries: int | None = None  # A vector is cut to this length, and then gets `zero_entries` zeros.
    zero_entries: int = 0
    horizon: int | None = None  # The time feature counts down from this episode length. None means no time feature.
    normaliser: Normaliser | None = None
    stack: int = 1


class Preprocessor:
    """Applies a `View`, and then puts an image's channels first.

    Its state is the step count if there is a time feature, followed by the earlier frames of the stack.
    """

    def __init__(self, spec: Spec, view: View, device: str) -> None:
        horizon, normaliser, stack = view.horizon, view.normaliser, view.stack
        if view.newest_frame_only:
            spec = _single_frame(spec)
        self.space = cast(Any, to_gymnasium(spec))  # This is the space that the agent sees.
        self.state_size = 0
        self._view = view
        self._normalises_stacks = False
        self._normaliser: list[torch.Tensor] | None = None
        self._history_shape: list[int] | None = None
        self._channels_last = False
        if spec.kind != "Box":
            return

        shape = [*spec.shape[:-1], spec.shape[-1]]
        if view.kept_entries:
            shape = [view.kept_entries + view.zero_entries]
        if horizon:
            shape[-1] += 1
            self.state_size += 1
        if normaliser:
            # VecNormalize may have been put around VecFrameStack, rather than inside it.
            self._normalises_stacks = stack > 1 and normaliser.mean.size == stack * math.prod(shape)
            if list(normaliser.mean.shape) != shape and not self._normalises_stacks:
                frames, remainder = divmod(normaliser.mean.size, math.prod(shape))
                may_be_stacked = frames > 1 and not remainder
                hint = f" If the agent stacked frames, set env.frame_stack={frames}." if may_be_stacked else ""
                raise InputError(
                    f"The normaliser is for observations of shape {list(normaliser.mean.shape)}, not {shape}. "
                    f"Check --env.{hint}"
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

    @property
    def changes_nothing(self) -> bool:
        return not self._channels_last and self._view.normaliser is None and self._view == View()

    def __call__(self, value: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """Returns what the agent sees, and the pieces of the next state."""
        next_state = []
        if self._view.newest_frame_only:
            value = value[:, -1]
        if self._view.kept_entries:
            value = torch.nn.functional.pad(value[:, : self._view.kept_entries], (0, self._view.zero_entries))
        if self._view.horizon:
            steps, state = state[:, :1], state[:, 1:]
            value = torch.cat([value.double(), 1 - steps.double() / self._view.horizon], dim=1)
            next_state.append(steps + 1)
        if not self._normalises_stacks:
            value = self._normalised(value)
        if self._history_shape:
            axis = self._stack_axis_in_batch
            frame_width = value.shape[axis]
            value = torch.cat([state.reshape(-1, *self._history_shape), value.float()], dim=axis)
            without_oldest_frame = value.narrow(axis, frame_width, value.shape[axis] - frame_width)
            next_state.append(without_oldest_frame.flatten(1))
        if self._normalises_stacks:
            value = self._normalised(value)
        if self._channels_last:
            value = value.permute(0, 3, 1, 2)
        return value, next_state

    def _normalised(self, value: torch.Tensor) -> torch.Tensor:
        if self._normaliser is None:
            return value
        mean, deviation, clip = self._normaliser
        return ((value - mean) / deviation).clamp(-clip, clip)


def _single_frame(stack: Spec) -> Spec:
    low, high = (bound[0] for bound in stack.bounds())
    is_one_choice = stack.kind == "MultiDiscrete" and len(stack.shape) == 1
    return Spec(stack.shape[1:], stack.dtype, low, high, "Discrete" if is_one_choice else stack.kind)
