"""The keys of a recipe, and which of them make up its identity."""

import hashlib
import json
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StringConstraints, model_validator

from rollpack.collectors.base import RecordSettings
from rollpack.dataset.table import Budget
from rollpack.envs.settings import EnvSettings
from rollpack.policies.base import Exploration
from rollpack.settings import Count, Lowercase, Settings

DEFAULT_SOURCE = "default"

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$")]
Sha256 = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]


class Source(Settings):
    policy: str | None = Field(None, min_length=1, description="An experiment, a zip, hf:…, py:…, demo:… or random.")
    checkpoint: str | None = Field(None, description="latest, best, milestones (all of them) or a file.")
    policy_index: int = Field(0, ge=0, description="Which policy of a population.")
    episodes: Count | None = Field(None, description="Keep ids 0 to N-1.")
    steps: Count | None = Field(None, description="Keep the shortest run of ids from 0 with at least N steps.")
    deterministic: bool = Field(False, description="Take the likeliest action, or the mean, rather than a sample.")
    epsilon: float = Field(0.0, ge=0, le=1, description="Chance of a random action.")
    noise: float = Field(0.0, ge=0, description="Deviation of Gaussian noise added to continuous actions.")
    temperature: float = Field(1.0, gt=0, description="Divides logits, and multiplies deviations.")
    tile: int | None = Field(None, ge=1, le=4096, description="Rows that the network takes at once.")
    tf32: bool = Field(False, description="Let a GPU multiply in TF32, which is faster and less exact.")
    checkpoint_file: str | None = Field(None, description="Filled in: the file that `checkpoint` turned out to be.")
    checkpoint_sha256: Sha256 | None = Field(None, description="Pins the checkpoint.")
    config_sha256: Sha256 | None = Field(None, description="Pins the settings of the network.")
    training_return: float | None = Field(None, description="Filled in: the best score that training had seen.")
    revision: str | None = Field(None, description="Pins the commit of a Hub repository.")

    @model_validator(mode="after")
    def _temperature_needs_sampling(self) -> "Source":
        if self.deterministic and self.temperature != 1:
            raise ValueError("temperature has no effect on deterministic actions; remove one of the two")
        return self

    @property
    def budget(self) -> Budget:
        return Budget(self.episodes, self.steps)

    @property
    def exploration(self) -> Exploration:
        return Exploration(self.deterministic, self.epsilon, self.noise, self.temperature)


PINS = ("checkpoint_file", "checkpoint_sha256", "config_sha256", "training_return", "revision")
_SOURCE_IDENTITY = ("checkpoint_sha256", "config_sha256", *vars(Exploration()), "tile", "tf32")


class RunSettings(Settings):
    workers: int | None = Field(None, ge=1, le=4096, description="Processes; by default, one for each usable core.")
    lanes: int | None = Field(None, ge=1, le=4096, description="Episodes that a worker runs side by side.")
    device: Annotated[Literal["cpu", "cuda", "auto"], Lowercase] = Field("cpu", description="Where networks run.")
    compression: Annotated[Literal["gzip", "zstd"], Lowercase] = Field("gzip", description="The filter of new shards.")
    executor: Annotated[Literal["local", "slurm", "ray"], Lowercase] = Field("local", description="What runs the job.")
    shard_mb: float = Field(64.0, gt=0, le=1024, description="Seal a shard when its episodes take this much memory.")
    shard_seconds: float = Field(55.0, gt=0, description="Seal a shard when its first episode is this old.")
    timeout_seconds: float = Field(300.0, gt=0, description="Give up on a single reset or step after this long.")


class SlurmSettings(Settings):
    jobs: int = Field(1, ge=1, le=10_000, description="The size of a dataset's job array.")
    partition: str | None = None
    account: str | None = None
    minutes: int = Field(240, ge=1, description="Each job's time limit. A job that reaches it is requeued.")
    cpus: int = Field(8, ge=1, description="For each job, which runs a worker on each.")
    gpus: int = Field(0, ge=0, description="For each job.")
    memory_gb: float | None = Field(None, gt=0, description="For each job.")
    requeues: int = Field(20, ge=0, description="How often a job may run out of time and go on.")
    setup: list[str] = Field([], description="Shell lines that each job runs first.")
    options: dict[str, str | int | bool] = Field({}, description="More sbatch options, without their dashes.")
    wait: bool = Field(True, description="Wait for the jobs. They go on without this process either way.")


class RaySettings(Settings):
    jobs: int = Field(1, ge=1, le=10_000, description="How many Ray tasks share a dataset.")
    cpus: int = Field(1, ge=1, description="For each task, which runs a worker on each.")
    gpus: float = Field(0.0, ge=0, description="For each task.")
    retries: int = Field(3, ge=0, description="How often a task that loses its node starts again.")
    address: str = Field("auto", description="The cluster to join.")


class Recipe(Settings):
    """One dataset's."""

    seed: int = Field(0, ge=0, lt=2**63)
    imports: list[str] = Field([], description="Modules that register custom environments or models.")
    expected_return: float | None = Field(None, description="Shown beside the measured return.")
    env: EnvSettings = EnvSettings.model_construct()
    record: RecordSettings = RecordSettings.model_construct()
    run: RunSettings = RunSettings.model_construct()
    slurm: SlurmSettings = SlurmSettings.model_construct()
    ray: RaySettings = RaySettings.model_construct()
    sources: dict[Name, Source] = Field({}, description="Named policies, whose episodes make up the dataset.")

    def document(self) -> dict[str, Any]:
        """As recipe.toml has it: the identity in full, and the logistics that are not at their defaults."""
        logistics = {"imports", "run", "slurm", "ray"}
        document = self.model_dump(exclude_none=True, exclude=logistics)
        chosen = self.model_dump(exclude_none=True, exclude_defaults=True, include=logistics)
        return document | {key: value for key, value in chosen.items() if value}

    def identity(self) -> dict[str, Any]:
        """The keys that decide the episodes, by dotted name."""
        keys: dict[str, Any] = {"seed": self.seed, "sources": sorted(self.sources)}
        for table in ("env", "record"):
            keys |= {f"{table}.{key}": value for key, value in getattr(self, table).model_dump().items()}
        for name, source in self.sources.items():
            keys |= {f"sources.{name}.{key}": getattr(source, key) for key in _SOURCE_IDENTITY}
        return keys

    def identity_hash(self) -> str:
        return hashlib.sha256(json.dumps(self.identity(), sort_keys=True, default=str).encode()).hexdigest()


class Task(Recipe, Source):
    """As written by hand: a source's keys may stand at the top, as defaults for all sources."""


def _named_tables(tasks: Any) -> Any:
    listed = isinstance(tasks, list) and all(isinstance(name, str) for name in tasks)
    return {name: {} for name in tasks} if listed else tasks


class RecipeFile(Task):
    tasks: Annotated[
        dict[Name, Task], BeforeValidator(_named_tables, json_schema_input_type=dict[Name, Task] | list[Name])
    ] = Field({}, description="Makes a suite: a dataset for each task, whose table overrides the rest of the recipe.")


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **RecipeFile.model_json_schema()}
