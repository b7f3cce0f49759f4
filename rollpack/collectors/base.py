"""What a family of tasks supplies to the rollout loop, and what a recipe may ask to have recorded."""

from collections.abc import Collection
from typing import Annotated, Any, Protocol

import gymnasium
import numpy as np
from pydantic import BeforeValidator, Field

from rollpack.dataset.layout import Layout
from rollpack.envs.base import Simulator
from rollpack.envs.probes import Probe
from rollpack.envs.settings import EnvSettings
from rollpack.errors import InputError
from rollpack.policies.base import Actor, PolicyActor
from rollpack.settings import Settings

Side = Annotated[int, Field(ge=1, le=4096)]


def _square(size: Any) -> Any:
    return [size, size] if isinstance(size, int) else size


class Pixels(Settings):
    size: Annotated[
        Annotated[list[Side], Field(min_length=2, max_length=2)] | None,
        BeforeValidator(_square, json_schema_input_type=int | list[int]),
    ] = Field(None, description="Height and width, or one number for both. Default: the screen's, or 64 for MuJoCo.")
    camera: str | None = Field(None, description="MuJoCo: a camera of the model. Default: `track`, if it has one.")


def _switch(pixels: Any) -> Any:
    return {} if pixels is True else None if pixels is False else pixels


class RecordSettings(Settings):
    distribution: bool = Field(False, description="Store the network's logits, or its means and log deviations.")
    values: bool = Field(False, description="Store the critic's output.")
    rnn_state: bool = Field(False, description="Store the recurrent state that each action was chosen from.")
    sim_state: bool = Field(False, description="Store MuJoCo's qpos and qvel, or the Atari console's RAM.")
    infos: bool | list[str] = Field(False, description="Store the environment's info keys: all, or those listed.")
    pixels: Annotated[Pixels | None, BeforeValidator(_switch, json_schema_input_type=bool | Pixels)] = Field(
        None, description="Store a lossless RGB picture of every state: true, or a table."
    )
    float64: bool = Field(False, description="Keep float64 observations, rewards and infos as they are.")

    @property
    def policy_extras(self) -> frozenset[str]:
        return frozenset(name for name in ("distribution", "values", "rnn_state") if getattr(self, name))

    @property
    def float_dtype(self) -> np.dtype:
        return np.dtype(np.float64 if self.float64 else np.float32)


class Collector(Protocol):
    """Made once, then pickled for the workers."""

    env: EnvSettings  # with every default that applies filled in
    layout: Layout  # without the columns that a policy adds
    lanes: int  # how many suit one CPU core
    libraries: list[str]  # the packages whose versions can change an episode
    assets: dict[str, str]  # what else can, such as the hash of a ROM
    steps_per_second: float  # of simulated time
    probes: dict[str, Probe]  # for the columns `sim_state` and `pixels`, where they are recorded

    def simulator(self, lanes: int) -> Simulator:
        """Without the probes."""

    def actor(self, policy: PolicyActor, simulator: Any) -> Actor:
        """The policy, with whatever the task does to its choices."""

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]: ...


def refuse_other_keys(env: EnvSettings, accepted: Collection[str]) -> None:
    for key in env.model_dump(exclude_none=True):
        if key not in ("id", "max_episode_steps", "clip_actions", *accepted):
            raise InputError(f"env.{key} does not apply to {env.id}. Remove it.")
