"""The keys of one source of a recipe: its policy, its teacher, its budget, and which of its episodes it keeps."""

import math
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from rollpack.common import trees
from rollpack.common.settings import Arguments, Count, Lowercase, Settings, changed
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.compatibility import without_retired_keys
from rollpack.dataset.schema.layout import GAVE_UP
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import SUCCEEDED
from rollpack.policies import references
from rollpack.policies.base import Exploration, OutputKind

# rollpack fills in these keys of a policy. They tie it to one checkpoint, whatever a trainer saves later.
PIN_KEYS = ("checkpoint_file", "checkpoint_sha256", "config_sha256", "training_return", "revision")
# These keys of a policy decide its actions.
_IDENTITY_KEYS = (
    "checkpoint_sha256",
    "config_sha256",
    "deterministic",
    "epsilon",
    "noise",
    "temperature",
    "tile",
    "tf32",
    "outputs",
    "output_names",
    "chunk",
)

SHA256 = r"^[0-9a-f]{64}$"
Sha256 = Annotated[str, StringConstraints(pattern=SHA256)]


class PolicyKeys(Settings):
    """One policy, and how it explores."""

    policy: str | None = Field(
        None,
        min_length=1,
        description="A checkpoint or an experiment's folder, `hf:OWNER/REPO[@REVISION]`, `py:MODULE:FACTORY`, "
        "`demo:pong`, `demo:hopper`, `expert` or `random`.",
    )
    checkpoint: str | None = Field(
        None,
        description="`latest`, `best`, a file, or `milestones`. The last makes a source of each milestone or snapshot "
        "of training, and those share the budget equally. Default: `latest`.",
    )
    policy_index: int = Field(0, ge=0, description="Which policy to use, where training made a population of them.")
    outputs: Annotated[OutputKind | None, Lowercase] = Field(
        None,
        description="What the numbers of an ONNX model or a `Network` mean. Default: what its outputs' names, last "
        "layer and values show.",
    )
    output_names: list[str] | None = Field(
        None,
        description="Which outputs of an ONNX model or a `Network` to use, in order. Default: those whose names and "
        "sizes fit.",
    )
    chunk: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="For a policy that gives several actions at once: how many of them are taken before it is called "
        "again.",
    )
    vec_normalize: bool | None = Field(
        None,
        description="Whether a Stable-Baselines3 agent's observations went through VecNormalize. Default: what its "
        "files show.",
    )
    kwargs: Arguments | None = Field(
        None,
        description="Arguments for a `py:` factory, after the two spaces. A text that names one of `files` becomes "
        "the path of that file.",
    )
    files: list[str] | None = Field(
        None,
        description="The files that a `py:` factory loads, each a path or `hf:OWNER/REPO/FILE`. The dataset pins "
        "their hash and keeps a copy.",
    )
    deterministic: bool = Field(False, description="Take the likeliest action, or the mean, instead of sampling one.")
    epsilon: float = Field(0.0, ge=0, le=1, description="The chance, at each step, of taking a random action instead.")
    noise: float = Field(
        0.0,
        ge=0,
        description="The standard deviation of Gaussian noise that is added to continuous actions, after any tanh and "
        "before clipping.",
    )
    temperature: float = Field(
        1.0,
        gt=0,
        description="Above 1, sampled actions vary more. It divides logits, and multiplies standard deviations. It "
        "cannot be used with `deterministic`.",
    )
    tile: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="The batch size at which the network always runs. The last bits of its results can depend on it. "
        "Default: 128, or 16 for images on a CPU.",
    )
    tf32: bool = Field(
        False,
        description="Let a GPU multiply in TF32, which is faster and less exact. It cannot be used with `portable`.",
    )
    portable: bool | None = Field(
        None,
        description="Make the policy give the same bits on any processor. It covers Sample Factory's built-in "
        "architectures, ONNX models and `random`. Default: false.",
    )
    checkpoint_file: str | None = Field(None, description="Filled in: the file that `checkpoint` turned out to be.")
    checkpoint_sha256: Sha256 | None = Field(None, description="Filled in: the hash that the weights must have.")
    config_sha256: Sha256 | None = Field(None, description="Filled in: the hash that the network's settings must have.")
    training_return: float | None = Field(None, description="Filled in: the policy's score in training.")
    revision: str | None = Field(None, description="Filled in: the commit of a Hub repository.")

    _without_retired_keys = model_validator(mode="before")(without_retired_keys)

    @model_validator(mode="after")
    def _refuse_conflict(self) -> Self:
        if self.conflict:
            raise ValueError(self.conflict)
        return self

    @property
    def conflict(self) -> str | None:
        """Why the keys cannot be used together, if they cannot. Merging two valid tables can bring that about."""
        if self.deterministic and self.temperature != 1:
            return "temperature has no effect on deterministic actions; remove one of the two"
        if self.portable and self.tf32:
            return "tf32 has no effect on portable arithmetic; remove one of the two"
        return None

    def kwargs_with(self, stand_ins: list[str]) -> dict[str, Any]:
        """The `kwargs`, with each text that names one of the `files` replaced by the stand-in in the same position."""
        by_file = dict(zip(self.files or [], stand_ins, strict=True))

        def replaced(value: Any) -> Any:
            return by_file.get(value, value) if isinstance(value, str) else value

        return dict(trees.map_document(replaced, self.kwargs or {}))

    @property
    def exploration(self) -> Exploration:
        return Exploration(self.deterministic, self.epsilon, self.noise, self.temperature)

    def policy_identity(self, paths: Mapping[str, str]) -> dict[str, Any]:
        """The keys that decide its actions. `paths` is the recipe's table of that name."""
        positions = [f"files[{position}]" for position in range(len(self.files or []))]
        return {
            **{key: getattr(self, key) for key in _IDENTITY_KEYS},
            "portable": bool(self.portable),
            "kwargs": local_paths.comparable(self.kwargs_with(positions), paths) or None,
        }


class Limits(Settings):
    """What an episode must be like to be kept. The limits are inclusive."""

    min_return: float | None = Field(None, description="The lowest return to keep.")
    max_return: float | None = Field(None, description="The highest return to keep.")
    min_length: int | None = Field(None, ge=0, description="The fewest steps that an episode may have.")
    max_length: int | None = Field(None, ge=1, description="The most steps that an episode may have.")
    successful: bool | None = Field(None, description="True keeps the episodes that succeed, and false the others.")
    gave_up: bool | None = Field(
        None,
        description="False keeps the episodes in which the policy does not give up, and true the others. Default: "
        "false for BabyAI's expert.",
    )

    @property
    def contradict_each_other(self) -> bool:
        ranges = (self.min_return, self.max_return), (self.min_length, self.max_length)
        return any(low is not None and high is not None and low > high for low, high in ranges)

    def are_met_by(self, episode: EncodedEpisode) -> bool:
        gave_up = GAVE_UP in episode.arrays and bool(episode.arrays[GAVE_UP][-1])
        return (
            _lies_within(episode.score, self.min_return, self.max_return)
            and _lies_within(episode.length, self.min_length, self.max_length)
            and self.successful in (None, episode.success == SUCCEEDED)
            and self.gave_up in (None, gave_up)
        )


def _lies_within(value: float, low: float | None, high: float | None) -> bool:
    return (-math.inf if low is None else low) <= value <= (math.inf if high is None else high)


def _as_all_or_limits(keep: Any) -> Any:
    """Checks `keep` here, so that an error is about the one form that the user has meant."""
    name = keep.strip().lower() if isinstance(keep, str) else None
    if name == "all":
        return name
    if name != "success" and not isinstance(keep, dict):
        raise ValueError("should be all, success, or a table such as { min_return = 100 }")
    return Limits.model_validate({"successful": True} if name else keep)


def _teacher_as_table(teacher: Any) -> Any:
    if teacher is False:
        return None
    return {"policy": teacher} if isinstance(teacher, str) else teacher


class Source(PolicyKeys):
    """One policy, how it explores, and how much of the dataset it is to make.

    At the top of a recipe, each of these keys is the default for every source.
    """

    episodes: Count | None = Field(
        None,
        description='Collect this many episodes, such as 100 or "10k". Default: 10, unless `steps` is set. With both, '
        "the first that is reached ends the source.",
    )
    steps: Count | None = Field(
        None,
        description='Collect whole episodes until they have at least this many agent steps, such as "500k". '
        "Overriding `episodes` or `steps` replaces both.",
    )
    keep: Annotated[
        Literal["all"] | Limits | None,
        BeforeValidator(_as_all_or_limits, json_schema_input_type=Literal["all", "success"] | Limits),
    ] = Field(
        None,
        description="Store only the episodes that succeed, or that meet a table of limits. The budget then counts "
        "those. Default: `all`, but BabyAI's expert leaves out the episodes in which it gives up.",
    )
    max_attempts: Count | None = Field(
        None,
        description="With `keep`, the job fails once it has tried this many episodes. Default: 1,000, and 100 more for "
        "each that it has kept.",
    )
    teacher: Annotated[
        PolicyKeys | None, BeforeValidator(_teacher_as_table, json_schema_input_type=str | Literal[False] | PolicyKeys)
    ] = Field(
        None,
        description="A second policy, whose action at each step is stored in `infos/teacher_actions`. Write its name, "
        "or a table of the keys from `policy` to `portable`. It is `deterministic` by default. `false` means none.",
    )
    teacher_share: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The chance, at each step, that the teacher's action is the one taken. Default: 0.",
    )
    target_return: float | None = Field(
        None,
        description="Find the `noise`, or for discrete actions the `epsilon`, that gives this mean return, before "
        "`keep` is applied.",
    )
    target_sha256: Sha256 | None = Field(
        None, description="Filled in: a hash of all that the search for `target_return` has depended on."
    )

    @property
    def budget(self) -> Budget:
        return Budget(self.episodes, self.steps)

    @property
    def has_budget(self) -> bool:
        return self.episodes is not None or self.steps is not None

    @property
    def limits(self) -> Limits | None:
        """What `keep` asks of an episode, or None if it asks nothing."""
        return self.keep if isinstance(self.keep, Limits) and self.keep.model_dump(exclude_none=True) else None

    @property
    def policies(self) -> list[PolicyKeys]:
        """Its own policy, and its teacher if it has one."""
        return [self, self.teacher] if self.teacher else [self]

    def with_each_policy(self, change: Callable[[Any], Any]) -> Self:
        """The source after `change` has been applied to its own keys, and to its teacher's."""
        source: Self = change(self)
        return changed(source, teacher=change(self.teacher)) if self.teacher else source

    @property
    def runs_users_code(self) -> bool:
        return any(references.is_code(str(keys.policy)) for keys in self.policies)

    @property
    def is_portable(self) -> bool:
        return all(keys.portable for keys in self.policies)

    def identity_keys(self, paths: Mapping[str, str]) -> dict[str, Any]:
        """The keys that decide its episodes, by dotted name. `paths` is the recipe's table of that name."""
        limits = self.limits
        of_teacher = self.teacher.policy_identity(paths) if self.teacher else {}
        return {
            **self.policy_identity(paths),
            "keep": limits.model_dump(exclude_none=True) if limits else "all",
            "target_return": self.target_return,
            # Those that have no hash, such as `expert`, are told apart by name.
            "teacher": self.teacher and ("a policy" if self.teacher.checkpoint_sha256 else self.teacher.policy),
            "teacher_share": self.teacher_share or 0,
            **{f"teacher.{key}": value for key, value in of_teacher.items()},
        }


def teacher_of(source_name: str) -> str:
    """What a source's teacher is called, in messages and among a recipe's policies."""
    return f"{source_name}'s teacher"
