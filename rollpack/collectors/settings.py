"""A recipe's [env] and [record] tables. A family of tasks may add keys of its own to [env]."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, field_validator

from rollpack.collectors.vary_settings import Vary
from rollpack.common.settings import Arguments, Count, Settings
from rollpack.dataset.schema.layout import camera_path
from rollpack.envs.variation import Variation
from rollpack.envs.wrapping import WrapperName, Wrapping
from rollpack.errors import require

Side = Annotated[int, Field(ge=1, le=4096)]


class EnvKeys(Settings):
    """The keys of a recipe's [env] table that every task has. A family adds its own in a subclass.

    Every key must default to None, which means that the task or the policy decides. All families share one [env]
    table, so two that take the same key must inherit it from one class.
    """

    id: str | None = Field(
        None,
        description="A task's name, as `rollpack list` shows it, a Gymnasium id, `envpool/ID`, or a function that "
        "makes the environment, as `py:FILE.py:NAME`. Default: what the policy was trained on, or in a suite the "
        "task's name.",
    )
    max_episode_steps: Count | None = Field(
        None, description="Truncate episodes after this many agent steps. Default: the task's own limit."
    )
    clip_actions: bool | None = Field(None, description="Clip continuous actions to the action space. Default: true.")
    frame_skip: int | None = Field(
        None,
        ge=1,
        le=100,
        description="The number of frames in one agent step. Default: 1, but for Atari as in training, or else 4.",
    )
    frame_stack: int | None = Field(
        None,
        ge=1,
        le=64,
        description="The number of frames in one observation. Default: no stack, but for Atari as in training, or "
        "else 4.",
    )
    instruction: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=4096)] | None = Field(
        None,
        description="The task as a sentence, which each episode stores. Default: rollpack's own for Meta-World, the "
        "mission for BabyAI, and otherwise none.",
    )


class Wrapper(Settings):
    """A Gymnasium wrapper, with its arguments."""

    name: Annotated[str, AfterValidator(lambda text: str(WrapperName.parse(text.strip())))] = Field(
        description="MODULE:NAME, FILE.py:NAME, or the name of one of Gymnasium's wrappers."
    )
    kwargs: Arguments = Field({}, description="The wrapper's arguments, after the environment.")


def _wrapper_as_table(wrapper: Any) -> Any:
    return {"name": wrapper} if isinstance(wrapper, str) else wrapper


_WrapperOrName = Annotated[Wrapper, BeforeValidator(_wrapper_as_table, json_schema_input_type=str | Wrapper)]


class WrappingKeys(EnvKeys):
    """The [env] keys of a task that runs as a Gymnasium environment."""

    reuse: bool | None = Field(
        None,
        description="Vouch that one environment object can serve several episodes. Default: false, but true for "
        "MuJoCo and for Gymnasium's classic tasks as they come. Not for preprocessed Atari.",
    )
    wrappers: list[_WrapperOrName] | None = Field(
        None,
        description="Gymnasium wrappers, from the innermost outwards. Each is a name, or a table with `name` and "
        "`kwargs`. Collecting the recipe runs them. Not for preprocessed Atari.",
    )
    reset_options: Arguments | None = Field(
        None, description="A table that every `reset` gets as its `options`. Not for preprocessed Atari."
    )
    stop_on: str | None = Field(
        None,
        min_length=1,
        description="An info key, such as `success`, that terminates the episode when it is true. Not for "
        "preprocessed Atari.",
    )
    vary: Vary | None = Field(
        None, description="Values that each episode draws from its seed, and stores. Not for preprocessed Atari."
    )


class GymnasiumKeys(WrappingKeys):
    """The [env] keys of a task that `gymnasium.make` makes."""

    kwargs: dict[str, Any] | None = Field(
        None,
        description="A table of arguments for `gymnasium.make`, for EnvPool or for your function. Its numbers must be "
        "finite. Not for preprocessed Atari or a custom Sample Factory environment.",
    )


def wrapping_of(env: EnvKeys) -> Wrapping:
    if not isinstance(env, WrappingKeys):
        return Wrapping(frame_skip=env.frame_skip or 1)
    wrappers = tuple((WrapperName.parse(wrapper.name), wrapper.kwargs) for wrapper in env.wrappers or ())
    return Wrapping(wrappers, env.reset_options or None, env.stop_on, env.frame_skip or 1)


def variation_of(env: EnvKeys) -> Variation:
    """The keys of `env.vary`. It refuses one that the recipe also fixes."""
    if not isinstance(env, WrappingKeys) or env.vary is None:
        return Variation({})
    for table in ("kwargs", "reset_options"):
        clash = env.vary.clash_with(table, getattr(env, table, None) or {})
        require(clash is None, str(clash))
    return env.vary.variation()


def _as_pair(size: Any) -> Any:
    return [size, size] if isinstance(size, int) else size


class Pixels(Settings):
    """The size, the cameras and the detail of the pictures to store."""

    size: Annotated[
        Annotated[list[Side], Field(min_length=2, max_length=2)] | None,
        BeforeValidator(_as_pair, json_schema_input_type=int | list[int]),
    ] = Field(
        None,
        description="The pictures' height and width in pixels, or one number for both. Default: the screen's, or 64 "
        "for MuJoCo.",
    )
    camera: str | int | list[str | int] | None = Field(
        None,
        description="MuJoCo: the name or number of one of the model's cameras, or a list of them. A list makes "
        "`pixels` a dict by camera, and turns Meta-World's `corner` cameras upright. Default: `track`, or "
        "`behindGripper` for Meta-World. Shadows and reflections are drawn only in DeepMind Control.",
    )
    detail: Literal["fast", "full"] = Field(
        "fast",
        description="MuJoCo: `fast` leaves out the triangles that are too small to show, and `full` draws all that "
        "MuJoCo's own settings give. DeepMind Control always draws them all. A dataset that grows keeps its own.",
    )

    @field_validator("camera")
    @classmethod
    def _require_distinct(cls, camera: Any) -> Any:
        if isinstance(camera, list) and not 0 < len(camera) == len(set(map(str, camera))):
            raise ValueError("should list at least one camera, and each only once")
        return camera

    @property
    def camera_by_path(self) -> dict[str, str | int | None]:
        """The camera that fills each column."""
        if isinstance(self.camera, list):
            return {camera_path(camera): camera for camera in self.camera}
        return {"pixels": self.camera}


def _pixels_as_table(pixels: Any) -> Any:
    """Reads `pixels = true` as a table with all of its defaults."""
    if isinstance(pixels, bool):
        return {} if pixels else None
    return pixels


class RecordSettings(Settings):
    """The columns to store besides the usual ones."""

    distribution: bool = Field(
        False, description="Store the network's logits, or its means and log standard deviations."
    )
    values: bool = Field(False, description="Store the critic's output.")
    rnn_state: bool = Field(False, description="Store the recurrent state that each action was chosen from.")
    sim_state: bool = Field(
        False,
        description="Store the positions and velocities of anything that runs on MuJoCo, or the Atari console's RAM.",
    )
    infos: bool | list[str] = Field(
        False, description="Store the environment's info keys. Write `true` for all of them, or a list of keys."
    )
    pixels: Annotated[Pixels | None, BeforeValidator(_pixels_as_table, json_schema_input_type=bool | Pixels)] = Field(
        None,
        description="Store a lossless RGB picture of every state. Write `true`, or set `pixels.size` or "
        "`pixels.camera`. Default: no pictures.",
    )
    float64: bool = Field(
        False, description="Store float64 observations, rewards and infos as they are, instead of as float32."
    )

    @property
    def policy_extras(self) -> frozenset[str]:
        """The columns that it asks of the policy, as opposed to the simulator."""
        return frozenset(name for name in ("distribution", "values", "rnn_state") if getattr(self, name))

    @property
    def float_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.float64 else np.float32)
