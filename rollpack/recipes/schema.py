"""The keys of a recipe, and which of them make up its identity.

A `Recipe` describes one dataset, and has a `Source` for each policy. `Task` and `RecipeFile` are the looser forms that
people write, which request.py turns into recipes. A source's keys are defined in source_keys.py, and the [env] and
[record] tables in collectors/, beside the code that uses them. The manual's reference of keys is made from the
descriptions, so they are written for users.
"""

import hashlib
import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from rollpack.collectors.registry import EnvSettings
from rollpack.collectors.settings import RecordSettings
from rollpack.common.settings import Arguments, Lowercase, Settings, changed, validate
from rollpack.common.user_modules import module_name
from rollpack.dataset.schema import local_paths
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import SOURCE_NAME, Provenance
from rollpack.envs.wrapping import WrapperName
from rollpack.errors import InputError
from rollpack.recipes.source_keys import SHA256, PolicyKeys, Sha256, Source, teacher_of

MOST_LANES = 4096

Name = Annotated[str, StringConstraints(pattern=SOURCE_NAME)]
PathHash = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{16}$")]
FileName = Annotated[str, StringConstraints(pattern=r"^[^/.]+(/[^/.]+)*\.[^/]+$")]


class RunSettings(Settings):
    """How the work is done. These keys are no part of the identity, so they may change between runs."""

    workers: int | None = Field(
        None,
        ge=1,
        le=4096,
        description="The number of processes. Default: one for each usable core, and twice as many with a GPU.",
    )
    lanes: int | None = Field(
        None,
        ge=1,
        le=MOST_LANES,
        description="How many episodes each worker runs side by side. Default: 256 on MuJoCo's fast path and for "
        "Gymnasium's classic tasks, 16 for Atari, 4 for Meta-World, 8 for other environments with images, and "
        "otherwise 32. It is at most 32 for a plain Python policy, and with `record.pixels`.",
    )
    device: Annotated[Literal["cpu", "cuda", "auto"], Lowercase] = Field(
        "cpu", description="Where networks run. `auto` takes a GPU if there is one."
    )
    compression: Annotated[Literal["gzip", "zstd"], Lowercase] = Field(
        "gzip", description="How to compress new shards. `zstd` is smaller, and every HDF5 tool reads `gzip`."
    )
    executor: Annotated[Literal["local", "slurm", "ray"], Lowercase] = Field(
        "local", description="Run on this machine, or on a cluster as the table `[slurm]` or `[ray]` says."
    )
    shard_mb: float = Field(
        64.0, gt=0, le=1024, description="A worker writes a shard once its finished episodes take this many MiB."
    )
    shard_seconds: float = Field(
        55.0, gt=0, description="A worker also writes a shard once a finished episode has waited this many seconds."
    )
    timeout_seconds: float = Field(
        300.0, gt=0, description="The job fails if a single reset or step takes more than this many seconds."
    )


class SlurmSettings(Settings):
    """What to ask of Slurm, when `run.executor` is `slurm`. Each dataset gets one job array."""

    jobs: int = Field(1, ge=1, le=10_000, description="How many jobs share each dataset.")
    partition: str | None = Field(None, description="As for `sbatch`. Default: the cluster's.")
    account: str | None = Field(None, description="As for `sbatch`. Default: the cluster's.")
    minutes: int = Field(240, ge=1, description="Each job's time limit, in minutes. A job that reaches it is requeued.")
    cpus: int = Field(8, ge=1, description="The CPUs of each job. It runs a worker on every one.")
    gpus: int = Field(0, ge=0, description="The GPUs of each job.")
    memory_gb: float | None = Field(None, gt=0, description="The memory of each job, in GiB. Default: the cluster's.")
    requeues: int = Field(20, ge=0, description="How often a job may run out of time and go on.")
    setup: list[str] = Field([], description="Shell lines that each job runs first, such as `module load cuda`.")
    options: dict[str, str | int | bool] = Field(
        {},
        description='More `sbatch` options, without their dashes, such as `constraint = "a100"`. Each overrides the '
        "option that rollpack would pass. `true` gives a switch, and `false` leaves it out.",
    )
    wait: bool = Field(
        True, description="Wait for the jobs and show their progress. They go on without the command either way."
    )


class RaySettings(Settings):
    """What to ask of a running Ray cluster, when `run.executor` is `ray`."""

    jobs: int = Field(1, ge=1, le=10_000, description="How many Ray tasks share a dataset.")
    cpus: int = Field(1, ge=1, description="The CPUs of each task. It runs a worker on every one.")
    gpus: float = Field(0.0, ge=0, description='The GPUs of each task. `device = "cuda"` is refused if it is 0.')
    retries: int = Field(3, ge=0, description="How often a task that loses its node starts again.")
    address: str = Field("auto", description="The address of the cluster to join. `auto` finds one that is running.")


def _whole_digest(text: str | None) -> str | None:
    if text is not None and not re.fullmatch(SHA256, text):
        raise ValueError("should be all 64 hexadecimal digits of a digest, as `rollpack info` shows it")
    return text


class Recipe(Settings):
    """The recipe of one dataset."""

    seed: int = Field(
        0,
        ge=0,
        lt=2**63,
        description="The seed that every episode's own seeds follow from. Another seed gives other episodes.",
    )
    imports: list[str] = Field(
        [],
        description="Modules or `.py` files that register custom environments or models. Collecting the recipe runs "
        "them.",
    )
    expected_return: float | None = Field(None, description="A return to show beside the measured one.")
    expected_digest: Annotated[str | None, Lowercase, AfterValidator(_whole_digest)] = Field(
        None,
        description="The digest that the finished dataset must have. It needs `episodes` or `steps`, and is not "
        "checked if a flag changes the data. In a suite, it goes in each task's table.",
    )
    env: EnvSettings = Field(EnvSettings.model_construct(), description="The environment, and how it is set up.")
    record: RecordSettings = Field(
        RecordSettings.model_construct(), description="What to store beyond the usual columns."
    )
    run: RunSettings = Field(RunSettings.model_construct(), description="How the work is done.")
    slurm: SlurmSettings = Field(SlurmSettings.model_construct(), description="What to ask of Slurm.")
    ray: RaySettings = Field(RaySettings.model_construct(), description="What to ask of Ray.")
    sources: dict[Name, Source] = Field(
        {},
        description="A table for each named source, whose episodes make up the dataset. Without it, there is one "
        "source, named `default`. In a mixture, a `random` source "
        "takes neither its way of exploring nor the keys of a network from the top.",
    )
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
        """The recipe as a TOML file has it. Keys that cannot change an episode are left out at their defaults."""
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
        # Each draw has a key of its own, so that a message can say which of them differs.
        draws = self.env.vary.by_name() if self.env.vary else {}
        env["vary"] = list(draws) or None
        env |= {f"vary.{name}": draw.model_dump(exclude_none=True) for name, draw in draws.items()}
        keys |= {f"env.{key}": value for key, value in local_paths.comparable({"env": env}, self.paths)["env"].items()}
        keys |= {f"record.{key}": value for key, value in self.record.model_dump().items()}
        if self.record.pixels:  # It has a key of its own, so that a message shows its value.
            keys["record.pixels.detail"] = keys["record.pixels"].pop("detail")
        for name, source in self.sources.items():
            keys |= {f"sources.{name}.{key}": value for key, value in source.identity_keys(self.paths).items()}
        return keys

    @property
    def all_policies(self) -> dict[str, PolicyKeys]:
        """The keys of each source's policy and of each teacher, by what messages call them."""
        teachers = {teacher_of(name): source.teacher for name, source in self.sources.items() if source.teacher}
        return {**self.sources, **teachers}

    def without_additions_to(self, earlier: "Recipe") -> "Recipe":
        """The recipe without the sources that it has gained since an earlier one, and without their code."""
        if not self.sources.keys() > earlier.sources.keys():
            return self
        code = {name: sha256 for name, sha256 in self.code.items() if name in earlier.code}
        return changed(self, sources={name: self.sources[name] for name in earlier.sources}, code=code)

    def with_detail_of(self, earlier: "Recipe | None") -> Self:
        """The recipe with the detail of an earlier one's pictures, unless it has chosen its own."""
        ours, theirs = self.record.pixels, earlier.record.pixels if earlier else None
        if ours is None or theirs is None or "detail" in ours.model_fields_set:
            return self
        return changed(self, record=changed(self.record, pixels=changed(ours, detail=theirs.detail)))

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

    @model_validator(mode="after")
    def _require_storable_env_kwargs(self) -> "Task":
        # The key's own type allows more, since the environment of an imported dataset may have null in its arguments.
        for name, value in (self.env.kwargs or {}).items():
            try:
                TypeAdapter(Arguments).validate_python({name: value})
            except ValidationError:
                raise ValueError(
                    f"env.kwargs.{name} should hold only finite numbers, text, true, false, lists and tables, not "
                    f"{value!r:.80}. For infinity, write a large number such as 1e30"
                ) from None
        return self


def _as_named_tables(tasks: Any) -> Any:
    is_list_of_names = isinstance(tasks, list) and all(isinstance(name, str) for name in tasks)
    return {name: {} for name in tasks} if is_list_of_names else tasks


class RecipeFile(Task):
    """A recipe's TOML file. It describes one dataset, or with `tasks` a suite of them."""

    tasks: Annotated[
        dict[Name, Task], BeforeValidator(_as_named_tables, json_schema_input_type=dict[Name, Task] | list[Name])
    ] = Field(
        {},
        description="Makes a suite, with a dataset for each task. Write a list of names, or a table for each task "
        "that overrides the rest of the recipe. The task's name replaces `{name}` in `policy`, `kwargs`, `files`, "
        "`env.id`, `env.kwargs`, `env.reset_options`, `env.vary` and the arguments of wrappers.",
    )


def json_schema() -> dict[str, Any]:
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **RecipeFile.model_json_schema()}
