"""What a family of tasks supplies. To add one, write a `TaskFamily` and list it in registry.py.

A `TaskFamily` knows its tasks by name. For one task it makes a `Collector`, which gives the rollout loop its parts.
"""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import gymnasium

from rollpack.collectors.settings import EnvKeys, Pixels, RecordSettings, wrapping_of
from rollpack.common.counting import divide_rounding_up
from rollpack.dataset.schema.layout import Layout
from rollpack.envs.base import Simulator
from rollpack.envs.probes import Probe
from rollpack.policies.base import Actor, PolicyActor, TrainingEnv

Keys = TypeVar("Keys", bound=EnvKeys)
# A function gets each episode's environment, after its reset.
Instruction = str | Callable[[Any], str] | None


class VectorFacts(NamedTuple):
    """What is known of a vector environment, whose lanes can only be stepped together."""

    size: int
    seeds_each_episode: bool  # If false, it can only be reset as a whole, and no episode can be made again.


class Collector(Protocol):
    """One task with its settings, which supplies the rollout loop's simulator and the dataset's columns.

    Its family makes it once, and it is then pickled for the workers.

    Attributes:
        layout: The spaces and columns, without those that a policy adds.
        lanes: How many lanes suit one CPU core.
        libraries: The packages whose versions can change an episode.
        assets: Other things that can change an episode, such as the hash of a ROM.
        indifferent_to: The entries of a shard's versions, such as "cpu", that cannot change an episode.
        frame_rate: How many steps make a second of the task's own time, or 0 if the task does not say.
        probes: What reads the columns `sim_state` and `pixels`, where those are recorded.
        known_to_repeat: If false, a few episodes are made twice before and after collecting, to see that they repeat.
        expert: What the policy `expert` stands for. It is called as any policy in Python is.
        instruction: The task as a sentence, unless `env.instruction` gives another.
        has_action_masks: Whether the environments have the method `action_masks`.
        may_report_success: If false, no episode ever says whether it has succeeded.
        vector: Only a vector environment has this.
    """

    layout: Layout
    lanes: int
    libraries: list[str]
    assets: dict[str, str]
    indifferent_to: frozenset[str]
    frame_rate: float
    probes: dict[str, Probe]
    known_to_repeat: bool
    expert: Callable[..., Any] | None
    instruction: Instruction
    has_action_masks: bool
    may_report_success: bool
    vector: VectorFacts | None

    @property
    def env(self) -> EnvKeys:
        """The [env] table, with every default that applies filled in."""

    def simulator(self, lanes: int) -> Simulator:
        """A new simulator with this many lanes. The caller adds the probes to it."""

    def actor(self, policy: PolicyActor, simulator: Any) -> Actor:
        """The policy's actor, wrapped in whatever the task does to its choices."""

    def make_env(self, pixels: bool = False, **kwargs: Any) -> gymnasium.Env[Any, Any]:
        """A Gymnasium environment that gives the very observations that the dataset stores, or else its `pixels`."""


class TaskList(NamedTuple):
    """A section of `rollpack list`."""

    title: str
    tasks: dict[str, str]  # Each name that `--env` takes has the Gymnasium id that it means.


class ReferenceScores(NamedTuple):
    """Published returns that normalise to 0 and to 100."""

    low: float
    high: float
    name: str
    explanation: str

    def normalise(self, score: float) -> float:
        return 100 * (score - self.low) / (self.high - self.low)


class GymnasiumSpec(NamedTuple):
    """How another library can make a dataset's environment with `gymnasium.make`."""

    id: str
    entry_point: str
    kwargs: dict[str, Any]


class TaskFamily(ABC, Generic[Keys]):
    """A kind of task, such as Atari, with all that is particular to it.

    A subclass needs `keys`, `claims` and `collector`, and the other methods have defaults. Every command that reads a
    recipe imports every family, so a family imports its simulator only when it makes a collector.
    """

    keys: type[Keys]  # These are the keys of [env] that its tasks take. Any other key is refused.
    known_to_repeat = False  # This is true only if it holds for all of the family's collectors.
    spec_covers_frames = False  # If true, `gymnasium_spec` also reproduces `frame_skip` and `frame_stack`.
    training_keys: tuple[str, ...] = ()  # All policies of one dataset must have been trained alike in these keys.

    @abstractmethod
    def claims(self, env: Keys) -> bool:
        """Whether `env.id`, as a user has typed it, is one of its tasks."""

    @abstractmethod
    def collector(self, env: Keys, record: RecordSettings, training: TrainingEnv) -> Collector:
        """Sets one task up, or raises InputError if the settings are unusable. `training` may supply defaults."""

    # The next four methods refine which tasks are its own.

    def require_known(self, env: Keys) -> None:
        """Raises UnknownEnvironmentError, for a family that claims more ids than it can make."""
        return None

    def require_as_named(self, env: Keys, training: TrainingEnv) -> None:
        """Raises InputError if collecting would run another task than the id means. An import may still name it."""
        return None

    def claims_for(self, env: Keys, training: TrainingEnv) -> bool:
        """The same as `claims`, for a family that also goes by how the policy was trained."""
        return self.claims(env)

    def claims_recorded(self, env: Keys) -> bool:
        """Whether a dataset with this recorded [env] table came from this family."""
        return self.claims(env)

    # The next three give its tasks' names.

    def canonical_name(self, name: str) -> str | None:
        """One spelling for each of its tasks, so that two names can be compared, or None for any other name."""
        task_list = self.task_list()
        return name if task_list and name in task_list.tasks else None

    def task_list(self) -> TaskList | None:
        """The family's section of `rollpack list`, if it has one."""
        return None

    def known_names(self) -> list[str]:
        """The names to choose from when suggesting one for a misspelt `--env`."""
        task_list = self.task_list()
        return list(task_list.tasks) if task_list else []

    # The rest serve reports, videos and exports.

    def reference_scores(self, env_id: str) -> ReferenceScores | None:
        """A task's published scores, or None if it has none or is of another family."""
        return None

    def makes_task_harder(self, env: Keys) -> bool:
        """Whether these settings explain a lower return than in training, as a short time limit does."""
        spec = gymnasium.registry.get(env.id or "")
        usual_limit = in_agent_steps(spec.max_episode_steps, env) if spec else None
        is_shorter = env.max_episode_steps is not None and env.max_episode_steps < (usual_limit or math.inf)
        return is_shorter or wrapping_of(env).stop_on is not None

    def advice_for_variety(self, env: Keys) -> str | None:
        """A sentence on which of its own keys would make episodes differ more."""
        return None

    def film_pixels(self, side: int) -> Pixels:
        """The camera and size to film an episode with. `side` is the size that the user would like."""
        return Pixels.model_construct()

    def frame_rate(self, env: Keys) -> float | None:
        """Its collector's `frame_rate`, if the family knows that without making a simulator."""
        return None

    def jat_name(self, env_id: str) -> str | None:
        """What the JAT dataset calls a task, or None if JAT lacks it or it is of another family."""
        return None

    def gymnasium_spec(self, env: Keys) -> GymnasiumSpec | None:
        """How a Minari export can make the environment again, with all of its keys. None says that it cannot.

        This must not make an environment itself, since the dataset may come from a stranger.
        """
        return None


def goes_in_rounds(collector: Collector) -> bool:
    return collector.vector is not None and not collector.vector.seeds_each_episode


def with_probes(collector: Collector, probes: dict[str, Probe]) -> Collector:
    """The same collector, with these probes in the place of its own."""
    changed = copy.copy(collector)
    changed.probes = probes
    return changed


def in_agent_steps(frames: int | None, env: EnvKeys) -> int | None:
    """Converts a time limit from the environment's frames to the agent's steps."""
    return None if frames is None else divide_rounding_up(frames, env.frame_skip or 1)


def registered_spec(env_id: str | None, kwargs: dict[str, Any]) -> GymnasiumSpec | None:
    """The spec of an environment that Gymnasium can import by itself, or None for any other."""
    spec = gymnasium.registry.get(env_id or "")
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    return GymnasiumSpec(spec.id, spec.entry_point, {**spec.kwargs, **kwargs})


def spec_through_module(module: str, env: Any) -> GymnasiumSpec:
    """The spec of an environment that a module registers. Given MODULE:ID, `gymnasium.make` imports it first."""
    kwargs = {"id": f"{module}:{env.id}", "max_episode_steps": env.max_episode_steps, **(env.kwargs or {})}
    return GymnasiumSpec(str(env.id), "gymnasium:make", kwargs)
