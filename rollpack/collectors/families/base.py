"""What rollpack asks of a family of tasks."""

import math
from abc import ABC, abstractmethod
from typing import Any, Generic, NamedTuple, TypeVar

import gymnasium

from rollpack.collectors.base import Collector, EnvKeys, shaping_of
from rollpack.collectors.record_settings import Pixels, RecordSettings
from rollpack.common.counting import divide_rounding_up
from rollpack.policies.base import TrainingEnv

Keys = TypeVar("Keys", bound=EnvKeys)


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
    """A subclass needs `keys`, `claims` and `collector`. The other methods have defaults.

    Every command that reads a recipe imports every family. So a family imports its simulator only in `collector`.
    """

    keys: type[Keys]  # These are the keys of [env] that its tasks take. Any other key is refused.
    known_to_repeat = False  # It is true only if that holds for its collectors.
    spec_covers_frames = False  # If true, `gymnasium_spec` also reproduces `frame_skip` and `frame_stack`.
    training_keys: tuple[str, ...] = ()  # All policies of one dataset must have been trained alike in these keys.

    @abstractmethod
    def claims(self, env: Keys) -> bool:
        """Whether `env.id`, as a user has typed it, is one of its tasks."""

    @abstractmethod
    def collector(self, env: Keys, record: RecordSettings, training: TrainingEnv) -> Collector:
        """Raises InputError where the settings cannot be used. `training` may supply defaults for `env`."""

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

    def canonical_name(self, name: str) -> str | None:
        """One spelling for each of its tasks, so that two names can be compared. It is None for any other name."""
        task_list = self.task_list()
        return name if task_list and name in task_list.tasks else None

    def task_list(self) -> TaskList | None:
        return None

    def known_names(self) -> list[str]:
        """The names to choose from when suggesting one for a misspelt `--env`."""
        task_list = self.task_list()
        return list(task_list.tasks) if task_list else []

    def reference_scores(self, env_id: str) -> ReferenceScores | None:
        """It is None for a task without published scores, or of another family."""
        return None

    def makes_task_harder(self, env: Keys) -> bool:
        """Whether these settings explain a lower return than in training, as a short time limit does."""
        spec = gymnasium.registry.get(env.id or "")
        usual_limit = in_agent_steps(spec.max_episode_steps, env) if spec else None
        is_shorter = env.max_episode_steps is not None and env.max_episode_steps < (usual_limit or math.inf)
        return is_shorter or shaping_of(env).stop_on is not None

    def advice_for_variety(self, env: Keys) -> str | None:
        """A sentence on which of its own keys would make episodes differ more."""
        return None

    def film_pixels(self, side: int) -> Pixels:
        """The camera and size to film an episode with. `side` is the size that the user would like."""
        return Pixels.model_construct()

    def jat_name(self, env_id: str) -> str | None:
        """What the JAT dataset calls this task. It is None for a task that JAT lacks, or of another family."""
        return None

    def gymnasium_spec(self, env: Keys) -> GymnasiumSpec | None:
        """How a Minari export can make the environment again, with all of its keys. None says that it cannot.

        This must not make an environment itself, since the dataset may come from a stranger.
        """
        return None


def in_agent_steps(frames: int | None, env: EnvKeys) -> int | None:
    return None if frames is None else divide_rounding_up(frames, env.frame_skip or 1)


def registered_spec(env_id: str | None, kwargs: dict[str, Any]) -> GymnasiumSpec | None:
    """For an environment that Gymnasium can import by itself."""
    spec = gymnasium.registry.get(env_id or "")
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    return GymnasiumSpec(spec.id, spec.entry_point, {**spec.kwargs, **kwargs})


def spec_through_module(module: str, env: Any) -> GymnasiumSpec:
    """For an environment that a module registers. Given MODULE:ID, `gymnasium.make` imports that module first."""
    kwargs = {"id": f"{module}:{env.id}", "max_episode_steps": env.max_episode_steps, **(env.kwargs or {})}
    return GymnasiumSpec(str(env.id), "gymnasium:make", kwargs)
