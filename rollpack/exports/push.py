"""Datasets to and from the Hugging Face Hub."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from rollpack import hub
from rollpack.dataset import files
from rollpack.dataset.inventory import open_catalog, suite_members
from rollpack.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.errors import InputError, abridged, require

_COMMIT_FILES, _COMMIT_BYTES = 100, 2**32
_OF_AN_EXPORT = re.compile(
    r"README\.md|[^/]+\.(hdf5|h5)|namespace_metadata\.json|([^/]+/)?"
    r"(data/(main_data\.hdf5|metadata\.json)|[^/]+\.parquet|dataset_info\.json|features\.json|[^/]+\.tfrecord-[^/]+)"
)


def check_repository(repository: str) -> str:
    name, task, _ = hub.parse(repository)
    require(not task and "@" not in repository, f"{repository} is not of the form OWNER/NAME")
    hub.client()
    return name


def push(path: Path, repository: str, public: bool) -> str:
    """Returns its address. Run again, it sends only what the Hub lacks."""
    repository, client = check_repository(repository), hub.client()
    data, descriptions = _contents(path)
    with hub.explained(repository):
        api = client.HfApi()
        address = api.create_repo(repository, repo_type="dataset", private=not public, exist_ok=True)
        there = api.dataset_info(repository)
        if not public and not there.private:
            raise InputError(f"{repository} exists, and is public. Pass --public, or choose another name.")
        if others := _other_data(api, repository, [each.rfilename for each in there.siblings], data | descriptions):
            raise InputError(f"{repository} holds other data ({abridged(others, 2)}). Choose another name.")
        # The manifest goes last, so that it never lists a shard that is not there yet.
        for batch in (*_batches(data), *filter(None, [descriptions])):
            operations = [
                client.CommitOperationAdd(name, content if isinstance(content, bytes) else str(content))
                for name, content in batch.items()
            ]
            api.create_commit(repository, operations, commit_message="Upload with rollpack", repo_type="dataset")
    return str(address)


def _other_data(api: Any, repository: str, remote: list[str], ours: Mapping[str, Path | bytes]) -> list[str]:
    """The files that a push would wrongly replace or be mixed with. A dataset may grow, and a suite gain tasks."""
    manifests = {name: each for name, each in ours.items() if name.endswith(files.MANIFEST) and isinstance(each, Path)}
    of_datasets = re.compile(r"shards/.*" if files.MANIFEST in manifests else r"(?!shards/)[^/]+/.*")
    others = [name for name in remote if name not in ours and name != ".gitattributes"]
    others = [name for name in others if not (manifests and of_datasets.fullmatch(name))]
    with tempfile.TemporaryDirectory() as scratch:
        for name in sorted(manifests.keys() & remote):
            theirs = Path(api.hf_hub_download(repository, name, repo_type="dataset", local_dir=scratch))
            if len({read_json(path, MAX_MANIFEST_BYTES).get("identity") for path in (theirs, manifests[name])}) > 1:
                others.append(name)
    return others


def _contents(path: Path) -> tuple[dict[str, Path], dict[str, Path | bytes]]:
    """By name in the repository: the bulk, and the files that describe it. Weights and logs stay behind."""
    require(path.exists(), f"{path} does not exist")
    members = suite_members(path) or ([path] if (path / files.SHARDS).is_dir() else [])
    data: dict[str, Path] = {}
    descriptions: dict[str, Path | bytes] = {}
    for member in members:
        catalog, prefix = open_catalog(member), "" if member == path else f"{member.name}/"
        require(catalog.complete, f"{member} is unfinished. Finish it first")
        for shard in catalog.shards:
            shard.check_checksum()
            data[f"{prefix}{files.SHARDS}/{shard.name}"] = shard.path
        for name in (files.RECIPE, files.CARD, files.INDEX, files.MANIFEST):
            require((member / name).is_file(), f"{member} has lost its {name}. Run the same `rollpack collect` again")
            descriptions[prefix + name] = files.inside(member, name)
    if not members:
        found = [path] if path.is_file() else sorted(each for each in path.rglob("*") if each.is_file())
        root = path.parent if path.is_file() else path
        parts = [each.relative_to(root).parts for each in found]
        data = {"/".join(each): files.inside(root, *each) for each in parts if not any(p.startswith(".") for p in each)}
        strays = [name for name in data if not _OF_AN_EXPORT.fullmatch(name)]
        require(not strays, f"{path} is neither a dataset nor an export: it has {abridged(strays, 2)}")
        require(data.keys() - {files.CARD}, f"{path} is neither a dataset nor an export")
    if files.CARD not in data and files.CARD not in descriptions:
        reading = '`rollpack.load("hf:OWNER/NAME/TASK")` reads a task.' if members else "Made with `rollpack export`."
        descriptions[files.CARD] = f"# Episodes collected with rollpack\n\n{reading}\n".encode()
    return data, descriptions


def _batches(data: dict[str, Path]) -> Iterator[dict[str, Path | bytes]]:
    batch: dict[str, Path | bytes] = {}
    size = 0
    for name, path in data.items():
        batch[name], size = path, size + path.stat().st_size
        if len(batch) == _COMMIT_FILES or size >= _COMMIT_BYTES:
            yield batch
            batch, size = {}, 0
    if batch:
        yield batch


def download(reference: str) -> Path:
    """Into a folder of plain files, since a dataset may not hold the links that the Hub's own cache is made of."""
    (repository, task, revision), client = hub.parse(reference), hub.client()
    folder = Path(client.constants.HF_HOME, "rollpack", f"{repository}@{revision}".replace("/", "--"))
    with hub.explained(reference):
        patterns = [f"{task}/*"] if task else None
        client.snapshot_download(
            repository, repo_type="dataset", revision=revision, local_dir=folder, allow_patterns=patterns
        )
    require((folder / task).is_dir(), f"{repository} has no task {task}")
    return folder / task
