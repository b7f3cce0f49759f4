"""What the rollout loop needs in order to run one task."""

from typing import Any, Protocol

import gymnasium
from pydantic import Field

from rollpack.common.settings import Count, Settings
from rollpack.dataset.schema.layout import Layout
from rollpack.envs.base import Simulator
from rollpack.envs.probes import Probe
from rollpack.policies.base import Actor, PolicyActor


class EnvKeys(Settings):
    """The keys of a recipe's [env] table that every task has. A family adds its own in a subclass.

    Every key must default to None, which means that the task or the policy decides. All families share one [env]
    table, so two that take the same key must inherit it from one class.
    """

    id: str | None = Field(None, description="A Sample Factory name or a Gymnasium id.")
    max_episode_steps: Count | None = Field(None, description="Truncate episodes after this many agent steps.")
    clip_actions: bool | None = Field(None, description="Clip continuous actions to the action space.")


class ReuseKeys(EnvKeys):
    """For a family whose tasks run as Gymnasium environments."""

    reuse: bool | None = Field(None, description="Vouch that one environment object can serve several episodes.")


class Collector(Protocol):
    """One task with its settings. Its family makes it once, and it is then pickled for the workers."""

    layout: Layout  # It lacks the columns that a policy adds.
    lanes: int  # This many lanes suit one CPU core.
    libraries: list[str]  # The versions of these packages can change an episode.
    assets: dict[str, str]  # These are other things that can change an episode, such as the hash of a ROM.
    playback_rate: float  # A video that shows this many steps a second runs at natural speed.
    probes: dict[str, Probe]  # They read the columns `sim_state` and `pixels`, where those are recorded.
    known_to_repeat: bool  # If false, episodes are made twice before and after collecting, to see that they repeat.

    @property
    def env(self) -> EnvKeys:
        """The [env] table, with every default that applies filled in."""

    def simulator(self, lanes: int) -> Simulator:
        """The caller adds the probes to it."""

    def actor(self, policy: PolicyActor, simulator: Any) -> Actor:
        """The policy's actor, wrapped in whatever the task does to its choices."""

    def make_env(self, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """A Gymnasium environment that gives the very observations that the dataset stores."""
