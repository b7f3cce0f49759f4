"""What a family of tasks supplies to the rollout loop, and what a recipe may ask to have recorded."""

from collections.abc import Collection
from typing import Any, Protocol

import gymnasium
import numpy as np
from pydantic import Field

from rollpack.dataset.layout import Layout
from rollpack.envs.base import Simulator
from rollpack.envs.settings import EnvSettings
from rollpack.errors import InputError
from rollpack.policies.base import Actor, PolicyActor
from rollpack.settings import Settings


class RecordSettings(Settings):
    distribution: bool = Field(False, description="Store the network's logits, or its means and log deviations.")
    values: bool = Field(False, description="Store the critic's output.")
    rnn_state: bool = Field(False, description="Store the recurrent state that each action was chosen from.")
    sim_state: bool = Field(False, description="Store MuJoCo's qpos and qvel, or the Atari console's RAM.")
    infos: bool | list[str] = Field(False, description="Store the environment's info keys: all, or those listed.")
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
    assets: dict[str, str]  # hashes of the files that can

    def simulator(self, lanes: int) -> Simulator: ...

    def actor(self, policy: PolicyActor, simulator: Any) -> Actor:
        """The policy, with whatever the task does to its choices."""

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]: ...


def refuse_other_keys(env: EnvSettings, accepted: Collection[str]) -> None:
    for key in env.model_dump(exclude_none=True):
        if key not in ("id", "max_episode_steps", "clip_actions", *accepted):
            raise InputError(f"env.{key} does not apply to {env.id}. Remove it.")
