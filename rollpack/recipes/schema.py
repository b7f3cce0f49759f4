"""The keys of a recipe, and which of them make up its identity.

The [env] and [record] tables are defined in collectors/, beside the code that uses them.
"""

import hashlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from rollpack.collectors.families.registry import EnvSettings
from rollpack.collectors.record_settings import RecordSettings
from rollpack.common import trees
from rollpack.common.settings import Arguments, Count, Lowercase, Settings, validate
from rollpack.common.user_modules import module_name
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.compatibility import without_retired_keys
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import SOURCE_NAME, Provenance
from rollpack.envs.shaping import WrapperName
from rollpack.errors import InputError
from rollpack.policies.base import Exploration, OutputKind

# rollpack fills in these keys of a source. They tie it to one checkpoint, whatever a trainer saves later.
PIN_KEYS = ("checkpoint_file", "checkpoint_sha256", "config_sha256", "training_return", "revision")
# These keys of a source decide its episodes.
_SOURCE_IDENTITY_KEYS = (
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
)

MOST_LANES = 4096

Name = Annotated[str, StringConstraints(pattern=SOURCE_NAME)]
_SHA256 = r"^[0-9a-f]{64}$"
Sha256 = Annotated[str, StringConstraints(pattern=_SHA256)]
PathHash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
FileName = Annotated[str, StringConstraints(pattern=r"^[^/.]+(/[^/.]+)*\.[^/]+$")]


class Source(Settings):
    """One policy, how it explores, and how much of the dataset it is to make."""

    policy: str | None = Field(
        None, min_length=1, description="A file or folder, hf:…, py:…, demo:…, expert or random."
    )
    checkpoint: str | None = Field(None, description="latest, best, a file, or milestones for one source from each.")
    policy_index: int = Field(0, ge=0, description="Which policy to use, where training made a population of them.")
    outputs: Annotated[OutputKind | None, Lowercase] = Field(None, description="What an ONNX model or a Network gives.")
    output_names: list[str] | None = Field(None, description="The outputs of an ONNX model or a Network to use.")
    vec_normalize: bool | None = Field(None, description="Whether VecNormalize scaled an agent's observations.")
    kwargs: Arguments | None = Field(None, description="Arguments for a py: factory.")
    files: list[str] | None = Field(None, description="Files that a py: factory loads. They are hashed and kept.")
    episodes: Count | None = Field(None, description="Collect this many episodes.")
    steps: Count | None = Field(None, description="Collect whole episodes until they have at least this many steps.")
    deterministic: bool = Field(False, description="Take the likeliest action, or the mean, rather than a sample.")
    epsilon: float = Field(0.0, ge=0, le=1, description="The chance of taking a random action at each step.")
    noise: float = Field(0.0, ge=0, description="The standard deviation of noise that is added to continuous actions.")
    temperature: float = Field(1.0, gt=0, description="Divides logits and multiplies standard deviations.")
    tile: int | None = Field(None, ge=1, le=4096, description="The batch size at which the network runs.")
    tf32: bool = Field(False, description="Let a GPU multiply in TF32, which is faster and less exact.")
    portable: bool | None = Field(None, description="Use arithmetic that gives the same bits on any processor.")
    checkpoint_file: str | None = Field(None, description="Filled in: the file that `checkpoint` turned out to be.")
    checkpoint_sha256: Sha256 | None = Field(None, description="Filled in: the hash that the checkpoint must have.")
    config_sha256: Sha256 | None = Field(None, description="Filled in: the hash of the network's settings.")
    training_return: float | None = Field(None, description="Filled in: the best score that training had seen.")
    revision: str | None = Field(None, description="Filled in: the commit of a Hub repository.")

    _without_retired_keys = model_validator(mode="before")(without_retired_keys)

    @model_validator(mode="after")
    def _refuse_conflict(self) -> "Source":
        if self.conflict:
            raise ValueError(self.conflict)
        return self

    @property
    def conflict(self) -> str | None:
        """Why its keys cannot be used together. Merging two valid tables can bring that about."""
        if self.deterministic and self.temperature != 1:
            return "temperature has no effect on deterministic actions; remove one of the two"
        if self.portable and self.tf32:
            return "tf32 has no effect on portable arithmetic; remove one of the two"
        return None

    @property
    def budget(self) -> Budget:
        return Budget(self.episodes, self.steps)

    @property
    def has_budget(self) -> bool:
        return self.episodes is not None or self.steps is not None

    def kwargs_with(self, stand_ins: list[str]) -> dict[str, Any]:
        """Its `kwargs`, with each text that names one of its `files` replaced by the stand-in in the same position."""
        by_file = dict(zip(self.files or [], stand_ins, strict=True))

        def replaced(value: Any) -> Any:
            return by_file.get(value, value) if isinstance(value, str) else value

        return dict(trees.map_document(replaced, self.kwargs or {}))

    @property
    def exploration(self) -> Exploration:
        return Exploration(self.deterministic, self.epsilon, self.noise, self.temperature)


class RunSettings(Settings):
    workers: int | None = Field(None, ge=1, le=4096, description="Processes; by default, one for each usable core.")
    lanes: int | None = Field(None, ge=1, le=MOST_LANES, description="Episodes that a worker runs side by side.")
    device: Annotated[Literal["cpu", "cuda", "auto"], Lowercase] = Field("cpu", description="Where networks run.")
    compression: Annotated[Literal["gzip", "zstd"], Lowercase] = Field(
        "gzip", description="How to compress new shards."
    )
    executor: Annotated[Literal["local", "slurm", "ray"], Lowercase] = Field("local", description="What runs the job.")
    shard_mb: float = Field(64.0, gt=0, le=1024, description="Write a shard once its episodes take this much memory.")
    shard_seconds: float = Field(55.0, gt=0, description="Write a shard once its first episode has waited this long.")
    timeout_seconds: float = Field(300.0, gt=0, description="Give up on a single reset or step after this long.")


class SlurmSettings(Settings):
    jobs: int = Field(1, ge=1, le=10_000, description="The size of a dataset's job array.")
    partition: str | None = None
    account: str | None = None
    minutes: int = Field(240, ge=1, description="Each job's time limit. A job that reaches it is requeued.")
    cpus: int = Field(8, ge=1, description="The CPUs of each job. It runs a worker on every one.")
    gpus: int = Field(0, ge=0, description="The GPUs of each job.")
    memory_gb: float | None = Field(None, gt=0, description="The memory of each job.")
    requeues: int = Field(20, ge=0, description="How often a job may run out of time and go on.")
    setup: list[str] = Field([], description="Shell lines that each job runs first.")
    options: dict[str, str | int | bool] = Field({}, description="More sbatch options, without their dashes.")
    wait: bool = Field(True, description="Wait for the jobs. They go on without this process either way.")


class RaySettings(Settings):
    jobs: int = Field(1, ge=1, le=10_000, description="How many Ray tasks share a dataset.")
    cpus: int = Field(1, ge=1, description="The CPUs of each task. It runs a worker on every one.")
    gpus: float = Field(0.0, ge=0, description="The GPUs of each task.")
    retries: int = Field(3, ge=0, description="How often a task that loses its node starts again.")
    address: str = Field("auto", description="The cluster to join.")


def _whole_digest(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(_SHA256, text):
        raise ValueError("should be all 64 hexadecimal digits of a digest, as `rollpack info` shows it")
    return text


class Recipe(Settings):
    """The recipe of one dataset."""

    seed: int = Field(0, ge=0, lt=2**63, description="The seed that every episode's own seeds follow from.")
    imports: list[str] = Field([], description="Modules that register custom environments or models.")
    expected_return: float | None = Field(None, description="A return to show beside the measured one.")
    expected_digest: Annotated[str | None, Lowercase, AfterValidator(_whole_digest)] = Field(
        None, description="The digest that the finished dataset must have."
    )
    env: EnvSettings = EnvSettings.model_construct()
    record: RecordSettings = RecordSettings.model_construct()
    run: RunSettings = RunSettings.model_construct()
    slurm: SlurmSettings = SlurmSettings.model_construct()
    ray: RaySettings = RaySettings.model_construct()
    sources: dict[Name, Source] = Field({}, description="Named policies, whose episodes make up the dataset.")
    code: dict[FileName, Sha256] = Field({}, description="Filled in: the hash of each of your files that it runs.")
    paths: dict[str, PathHash] = Field({}, description="Filled in: a hash of the path that each short one stands for.")

    @classmethod
    def recorded(cls, provenance: Provenance, origin: str = "the dataset") -> "Recipe":
        """The recipe that a stored dataset was made with. `origin` names the dataset in messages."""
        if provenance.recipe is None:
            raise InputError(f"This needs a recipe, and {origin} has none: rollpack did not collect it.")
        return validate(Recipe, provenance.recipe, f"the recipe recorded in {origin}")

    def header(self, layout: Layout) -> Header:
        """What the shards and the manifest of its dataset will say."""
        return Header(self.identity_hash(), Provenance.from_recipe(local_paths.shareable(self.document())), layout)

    def document(self) -> dict[str, Any]:
        """As a TOML file has it. Settings that cannot change an episode appear only where they are not the default."""
        optional = {"imports", "run", "slurm", "ray", "code", "paths"}
        # A dataset does not record the digest that was expected of it, which would be wrong as soon as it grew.
        always = self.model_dump(exclude_none=True, exclude={*optional, "expected_digest"})
        chosen = self.model_dump(exclude_none=True, exclude_defaults=True, include=optional)
        return always | {key: value for key, value in chosen.items() if value}

    def identity(self) -> dict[str, Any]:
        """The keys that decide the episodes, by dotted name."""
        keys: dict[str, Any] = {"seed": self.seed, "sources": sorted(self.sources)}
        keys |= {"code": self.code} if self.code else {}
        env = self.env.model_dump(exclude={"reuse"})
        # Code may move. What matters is its content.
        env["wrappers"] = [_without_folder(wrapper) for wrapper in env["wrappers"] or []] or None
        keys |= {f"env.{key}": value for key, value in local_paths.comparable({"env": env}, self.paths)["env"].items()}
        keys |= {f"record.{key}": value for key, value in self.record.model_dump().items()}
        for name, source in self.sources.items():
            keys |= {f"sources.{name}.{key}": getattr(source, key) for key in _SOURCE_IDENTITY_KEYS}
            keys[f"sources.{name}.portable"] = bool(source.portable)
            positions = [f"files[{position}]" for position in range(len(source.files or []))]
            keys[f"sources.{name}.kwargs"] = local_paths.comparable(source.kwargs_with(positions), self.paths) or None
        return keys

    def identity_differences(self, other: "Recipe", our_place: str, their_place: str) -> list[str]:
        """Each key that differs, with both values. The places say in words where each recipe is from."""
        ours = self.identity()
        return [
            f"{key} ({ours[key]!s:.40} {our_place}, {value!s:.40} {their_place})"
            for key, value in other.identity().items()
            if key in ours and ours[key] != value
        ]

    def identity_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.identity(), sort_keys=True, default=str).encode()).hexdigest()

    @property
    def cluster(self) -> SlurmSettings | RaySettings | None:
        """The table of the executor that `run.executor` names. The local one has none."""
        return None if self.run.executor == "local" else getattr(self, self.run.executor)


def _without_folder(wrapper: dict[str, Any]) -> dict[str, Any]:
    module, attribute = WrapperName.parse(wrapper["name"])
    return wrapper | {"name": f"{module_name(module)}:{attribute}"}


class Task(Recipe, Source):
    """One dataset's recipe as people write it. A source's keys may stand at the top, as defaults for all sources."""


def _as_named_tables(tasks: Any) -> Any:
    is_list_of_names = isinstance(tasks, list) and all(isinstance(name, str) for name in tasks)
    return {name: {} for name in tasks} if is_list_of_names else tasks


class RecipeFile(Task):
    tasks: Annotated[
        dict[Name, Task], BeforeValidator(_as_named_tables, json_schema_input_type=dict[Name, Task] | list[Name])
    ] = Field({}, description="Makes a suite: a dataset for each task, whose table overrides the rest of the recipe.")


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **RecipeFile.model_json_schema()}
