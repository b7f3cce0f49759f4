"""A recipe's [env] and [record] tables. A family of tasks may add keys of its own to [env]."""

from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from rollpack.common.settings import Arguments, Count, Settings
from rollpack.envs.wrapping import WrapperName, Wrapping

Side = Annotated[int, Field(ge=1, le=4096)]


class EnvKeys(Settings):
    """The keys of a recipe's [env] table that every task has. A family adds its own in a subclass.

    Every key must default to None, which means that the task or the policy decides. All families share one [env]
    table, so two that take the same key must inherit it from one class.
    """

    id: str | None = Field(None, description="A Sample Factory name or a Gymnasium id.")
    max_episode_steps: Count | None = Field(None, description="Truncate episodes after this many agent steps.")
    clip_actions: bool | None = Field(None, description="Clip continuous actions to the action space.")
    frame_skip: int | None = Field(None, ge=1, le=100, description="Repeat each action for this many frames.")
    frame_stack: int | None = Field(None, ge=1, le=64, description="The number of frames in one observation.")


class Wrapper(Settings):
    """A Gymnasium wrapper, with its arguments."""

    name: Annotated[str, AfterValidator(lambda text: str(WrapperName.parse(text.strip())))] = Field(
        description="MODULE:NAME, FILE.py:NAME, or the name of one of Gymnasium's wrappers."
    )
    kwargs: Arguments = Field({}, description="What it is given besides the environment.")


def _wrapper_as_table(wrapper: Any) -> Any:
    return {"name": wrapper} if isinstance(wrapper, str) else wrapper


_WrapperOrName = Annotated[Wrapper, BeforeValidator(_wrapper_as_table, json_schema_input_type=str | Wrapper)]


class WrappingKeys(EnvKeys):
    """The [env] keys of a task that runs as a Gymnasium environment."""

    reuse: bool | None = Field(None, description="Vouch that one environment object can serve several episodes.")
    wrappers: list[_WrapperOrName] | None = Field(
        None, description="Gymnasium wrappers, from the innermost outwards. Collecting the recipe runs them."
    )
    reset_options: Arguments | None = Field(None, description="The `options` of every reset.")
    stop_on: str | None = Field(None, min_length=1, description="An info key that terminates the episode when true.")


class GymnasiumKeys(WrappingKeys):
    """The [env] keys of a task that `gymnasium.make` makes."""

    kwargs: dict[str, Any] | None = Field(None, description="Arguments for gymnasium.make.")


def wrapping_of(env: EnvKeys) -> Wrapping:
    if not isinstance(env, WrappingKeys):
        return Wrapping(frame_skip=env.frame_skip or 1)
    wrappers = tuple((WrapperName.parse(wrapper.name), wrapper.kwargs) for wrapper in env.wrappers or ())
    return Wrapping(wrappers, env.reset_options or None, env.stop_on, env.frame_skip or 1)


def _as_pair(size: Any) -> Any:
    return [size, size] if isinstance(size, int) else size


class Pixels(Settings):
    """The size and the camera of the pictures to store."""

    size: Annotated[
        Annotated[list[Side], Field(min_length=2, max_length=2)] | None,
        BeforeValidator(_as_pair, json_schema_input_type=int | list[int]),
    ] = Field(None, description="Height and width, or one number for both. Default: the screen's, or 64 for MuJoCo.")
    camera: str | int | None = Field(None, description="MuJoCo: the name or number of one of the model's cameras.")


def _pixels_as_table(pixels: Any) -> Any:
    """Reads `pixels = true` as a table with all of its defaults."""
    if isinstance(pixels, bool):
        return {} if pixels else None
    return pixels


class RecordSettings(Settings):
    """The columns to store besides the usual ones."""

    distribution: bool = Field(False, description="Store the network's logits, or its means and log deviations.")
    values: bool = Field(False, description="Store the critic's output.")
    rnn_state: bool = Field(False, description="Store the recurrent state that each action was chosen from.")
    sim_state: bool = Field(False, description="Store MuJoCo's qpos and qvel, or the Atari console's RAM.")
    infos: bool | list[str] = Field(False, description="Store the environment's info keys: all, or those listed.")
    pixels: Annotated[Pixels | None, BeforeValidator(_pixels_as_table, json_schema_input_type=bool | Pixels)] = Field(
        None, description="Store a lossless RGB picture of every state: true, or a table."
    )
    float64: bool = Field(False, description="Keep float64 observations, rewards and infos as they are.")

    @property
    def policy_extras(self) -> frozenset[str]:
        """The columns that it asks of the policy, as opposed to the simulator."""
        return frozenset(name for name in ("distribution", "values", "rnn_state") if getattr(self, name))

    @property
    def float_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.float64 else np.float32)
