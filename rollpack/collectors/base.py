"""What the rollout loop needs in order to run one task."""

import copy
from collections.abc import Callable
from typing import Annotated, Any, Protocol

import gymnasium
from pydantic import AfterValidator, BeforeValidator, Field

from rollpack.common.settings import Arguments, Count, Settings
from rollpack.dataset.schema.layout import Layout
from rollpack.envs.base import Simulator
from rollpack.envs.probes import Probe
from rollpack.envs.shaping import Shaping, WrapperName
from rollpack.policies.base import Actor, PolicyActor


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
    name: Annotated[str, AfterValidator(lambda text: str(WrapperName.parse(text.strip())))] = Field(
        description="MODULE:NAME, FILE.py:NAME, or the name of one of Gymnasium's wrappers."
    )
    kwargs: Arguments = Field({}, description="What it is given besides the environment.")


def _as_table(wrapper: Any) -> Any:
    return {"name": wrapper} if isinstance(wrapper, str) else wrapper


class WrappingKeys(EnvKeys):
    """For a family whose tasks run as Gymnasium environments."""

    reuse: bool | None = Field(None, description="Vouch that one environment object can serve several episodes.")
    wrappers: list[Annotated[Wrapper, BeforeValidator(_as_table, json_schema_input_type=str | Wrapper)]] | None = Field(
        None, description="Gymnasium wrappers, from the innermost outwards. Collecting the recipe runs them."
    )
    reset_options: Arguments | None = Field(None, description="The `options` of every reset.")
    stop_on: str | None = Field(None, min_length=1, description="An info key that terminates the episode when true.")


def shaping_of(env: EnvKeys) -> Shaping:
    if not isinstance(env, WrappingKeys):
        return Shaping(frame_skip=env.frame_skip or 1)
    wrappers = tuple((WrapperName.parse(wrapper.name), wrapper.kwargs) for wrapper in env.wrappers or ())
    return Shaping(wrappers, env.reset_options or None, env.stop_on, env.frame_skip or 1)


class Collector(Protocol):
    """One task with its settings. Its family makes it once, and it is then pickled for the workers."""

    layout: Layout  # It lacks the columns that a policy adds.
    lanes: int  # This many lanes suit one CPU core.
    libraries: list[str]  # The versions of these packages can change an episode.
    assets: dict[str, str]  # These are other things that can change an episode, such as the hash of a ROM.
    indifferent_to: frozenset[str]  # These entries of a shard's versions, such as "cpu", cannot change an episode.
    playback_rate: float  # A video that shows this many steps a second runs at natural speed.
    probes: dict[str, Probe]  # They read the columns `sim_state` and `pixels`, where those are recorded.
    known_to_repeat: bool  # If false, episodes are made twice before and after collecting, to see that they repeat.
    expert: Callable[..., Any] | None  # The policy `expert` stands for this. It is called as any policy in Python is.
    has_action_masks: bool  # Its environments have the method `action_masks`.

    @property
    def env(self) -> EnvKeys:
        """The [env] table, with every default that applies filled in."""

    def simulator(self, lanes: int) -> Simulator:
        """The caller adds the probes to it."""

    def actor(self, policy: PolicyActor, simulator: Any) -> Actor:
        """The policy's actor, wrapped in whatever the task does to its choices."""

    def make_env(self, pixels: bool = False, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """A Gymnasium environment that gives the very observations that the dataset stores, or else its `pixels`."""


def with_probes(collector: Collector, probes: dict[str, Probe]) -> Collector:
    """The same collector, with these probes in the place of its own."""
    changed = copy.copy(collector)
    changed.probes = probes
    return changed
