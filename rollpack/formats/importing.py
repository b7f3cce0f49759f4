"""Imports a dataset of another format, or a folder of them as a suite. The result appears whole or not at all."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.common.user_modules import split_env_id
from rollpack.dataset.storage import files, publishing
from rollpack.dataset.storage.codec import COMPRESSION_FILTERS
from rollpack.dataset.storage.opening import is_dataset
from rollpack.errors import InputError, blaming_input, require
from rollpack.formats.foreign.episodes import ForeignDataset
from rollpack.formats.foreign.writing import Importer
from rollpack.formats.registry import FORMATS, all_formats
from rollpack.replay.environment import RecordedEnvironment

# TensorFlow Datasets keeps a dataset this far down, in NAME/CONFIG/VERSION.
_DEEPEST_SEARCH = 3


@dataclass(frozen=True)
class ImportOptions:
    """What the user says about a dataset. It wins over what the source says."""

    env: str | None = None
    max_episode_steps: int | None = None
    authors: Sequence[str] = ()
    license: str | None = None
    imports: Sequence[str] = ()
    trust: bool = False
    compression: str | None = None


def import_foreign(path: Path, target: Path, options: ImportOptions, hub_reference: str = "") -> None:
    require(path.exists(), f"{path} does not exist")
    require(not is_dataset(path), f"{path} is a rollpack dataset already. `rollpack select` can copy it")
    found = _find_all(path, depth=0)
    if not found and path.is_file():
        with path.open("rb") as file:
            refuse_lfs_pointer(file.read(100), path)
    others = ", ".join(name for name in FORMATS if name != "thin")
    require(found, f"{path} is neither a thin file nor a dataset of a format that rollpack knows ({others})")
    if hub_reference:
        for dataset in found.values():
            description = f"{dataset.origin.description} It was downloaded from {hub_reference}."
            dataset.origin = replace(dataset.origin, description=description)
    if len(found) == 1:
        write_foreign(next(iter(found.values())), target, options)
        return
    require(not options.env, f"{path} holds {len(found)} datasets, and --env is for one. Import each by its own path")
    publishing.require_vacant(target)
    with publishing.appearing_whole(target) as folder:
        for task, dataset in found.items():
            _prepared(dataset, options).write(folder / task)


def write_foreign(dataset: ForeignDataset, target: Path, options: ImportOptions) -> None:
    publishing.require_vacant(target)
    prepared = _prepared(dataset, options)
    with publishing.appearing_whole(target) as folder:
        prepared.write(folder)


def _find_all(path: Path, depth: int) -> dict[str, ForeignDataset]:
    """The datasets at or under a path, by the name that each would have in a suite."""
    with blaming_input(f"Cannot read {path}"):
        dataset = next(filter(None, (each.find(path) for each in all_formats())), None)
    if dataset:
        return {"": dataset}
    if not path.is_dir() or is_dataset(path) or depth == _DEEPEST_SEARCH:
        return {}
    found: dict[str, ForeignDataset] = {}
    for name in files.visible_names(path):
        inner = _find_all(path / name, depth + 1)
        stem = name if (path / name).is_dir() else Path(name).stem
        for inner_name, each in inner.items():
            task = stem if len(inner) == 1 else f"{stem}-{inner_name}"
            require(
                task not in found, f"Two datasets in {path} would both be called {task}. Import each by its own path"
            )
            found[task] = each
    return found


def _prepared(dataset: ForeignDataset, options: ImportOptions) -> Importer:
    compression = (options.compression or "gzip").lower()
    require(compression in COMPRESSION_FILTERS, f"compression takes gzip or zstd, not {options.compression}")
    limit = options.max_episode_steps
    require(
        limit is None or (isinstance(limit, int) and limit > 0), f"max_episode_steps must be at least 1, not {limit}"
    )
    origin = dataset.origin
    origin = replace(origin, authors=list(options.authors) or origin.authors, license=options.license or origin.license)

    module, given_id = split_env_id(options.env or "")
    imports = [*options.imports, module] if module else list(options.imports)
    is_another_env = bool(given_id) and given_id != dataset.env_id
    env_id = given_id or dataset.env_id
    table = {} if is_another_env else dict(origin.environment)
    table |= {key: value for key, value in (("id", env_id), ("max_episode_steps", limit)) if value}
    origin = replace(origin, environment=table, imports=imports or ([] if is_another_env else origin.imports))
    if is_another_env:
        origin = replace(origin, minari_env_spec="")

    # The environment is made only if the user has named it, or if it can say what the source does not.
    collector = None
    if given_id:
        collector = RecordedEnvironment.of_origin(origin, imports, options.trust).collector()
    elif env_id and dataset.observation_space is None:
        with suppress(InputError):
            collector = RecordedEnvironment.of_origin(origin, imports, options.trust).collector()
    if collector:
        # Where a newer version runs in the place of a retired one, the data is still that of the retired one.
        task, has_version, _ = str(env_id).rpartition("-v")
        is_same_task = has_version and str(collector.env.id).startswith(f"{task}-v")
        env_id = env_id if is_same_task else collector.env.id
        meant_by_id = collector.env.model_dump(include={"max_episode_steps", "pipeline", "sticky_actions"})
        settled = {key: value for key, value in meant_by_id.items() if value}
        origin = replace(origin, environment=table | settled | {"id": env_id})
    return Importer(
        replace(dataset, origin=origin, env_id=env_id),
        compression,
        origin.environment.get("max_episode_steps"),
        collector.layout if collector else None,
        env_must_fit=bool(given_id),
    )
