"""Uploads a dataset, a suite, a thin file or an export. It refuses a folder that might hold anything private."""

import logging
import posixpath
import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollpack.common import hub
from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage import files
from rollpack.dataset.storage.card import new_card, origin_passage, with_hub_metadata
from rollpack.dataset.storage.manifest import read_manifest
from rollpack.dataset.storage.opening import open_dataset, suite_members
from rollpack.dataset.storage.shard import Shard
from rollpack.errors import InputError, abridged, require
from rollpack.formats.hub.download import THIN_FILE
from rollpack.formats.registry import all_formats
from rollpack.replay.thin.file import ThinDataset, check_checksums, is_thin, read_thin

log = logging.getLogger(__name__)

# The Hub allows 10,000 entries in a folder. This leaves room for the 256 subfolders that further shards go into.
MOST_SHARDS_IN_A_FOLDER = 9000
# A larger commit risks a timeout, and many smaller ones would use up the commits that the Hub allows in an hour.
_FILES_PER_COMMIT = 1000

_READING_A_TASK = '`rollpack.load("hf:OWNER/NAME/TASK")` reads a task.'
_EXPANDING = (
    f"`{THIN_FILE}` leaves out what a replay can make again. `rollpack import {THIN_FILE} -o FOLDER` expands it, and "
    "`rollpack.load` does so by itself."
)


@dataclass
class Upload:
    """The files of one push, by their names in the repository."""

    data: dict[str, Path] = field(default_factory=dict)
    # These describe the data. They are uploaded after it, so that a manifest never lists a shard that is not there.
    descriptions: dict[str, Path] = field(default_factory=dict)
    card: str | None = None  # It is the text of the README.md, where the folder has none that the Hub can use.
    tag: str = ""  # The last commit gets this tag.
    is_export: bool = False

    def names(self) -> set[str]:
        added = {files.CARD} if self.card else set()
        return self.data.keys() | self.descriptions.keys() | added


def check_repository(repository: str) -> str:
    """Returns a repository's name as OWNER/NAME. It also checks that the Hub's client is installed."""
    reference = hub.parse(repository)
    require(not reference.task and "@" not in repository, f"{repository} is not of the form OWNER/NAME")
    hub.client()
    return reference.repository


def push(path: Path, repository: str, public: bool, replace: bool = False) -> str:
    """Uploads what the Hub lacks, and returns the repository's address."""
    repository = check_repository(repository)
    upload = _select_files(path)
    require(upload.is_export or not replace, "--replace is for exports. A dataset or a thin file may grow without it")
    _refuse_local_paths(path, upload)
    with hub.explaining_errors(repository):
        api = hub.client().HfApi()
        address = hub.with_retries(
            lambda: api.create_repo(repository, repo_type="dataset", private=not public, exist_ok=True)
        )
        is_private = hub.with_retries(lambda: api.dataset_info(repository, expand=["private"])).private
        if not public and not is_private:
            raise InputError(f"{repository} exists, and is public. Pass --public, or choose another name.")
        if public and is_private:
            log.warning("%s exists, and stays private in spite of --public. Change that in its settings.", repository)
        remote_names = hub.with_retries(lambda: api.list_repo_files(repository, repo_type="dataset"))
        conflicts = hub.with_retries(lambda: _conflicts(api, repository, remote_names, upload))
        if conflicts:
            raise InputError(f"{repository} holds other data ({abridged(conflicts, 2)}). Choose another name.")
        if upload.is_export and not replace:
            hub.with_retries(lambda: _refuse_changed_files(api, repository, upload.data))
        missing = list(_still_to_send(upload.data, remote_names).items())
        for start in range(0, len(missing), _FILES_PER_COMMIT):
            _upload(api, repository, dict(missing[start : start + _FILES_PER_COMMIT]), card=None)
        if upload.descriptions or upload.card:
            _upload(api, repository, upload.descriptions, upload.card)
        if upload.tag:
            hub.with_retries(lambda: _move_tag(api, repository, upload.tag))
    return str(address)


def _refuse_local_paths(path: Path, upload: Upload) -> None:
    """Refuses data whose stored recipe has local paths. They are in every shard, and a shard is never changed."""
    shards = [file for file in map(Path, upload.data) if file.parent.name == files.SHARDS]
    headers = [Shard(path / file.parent.parent, file.name).read_metadata().header for file in shards]
    remedy = "Push a copy, which `rollpack replay` or `rollpack select` makes without them"
    if THIN_FILE in upload.data:
        headers, remedy = [thin.stored.header for thin in read_thin(path).values()], "Expand it, and thin it again"
    for root in (root for header in headers for root in header.provenance.roots):
        require(
            not root.has_local_paths,
            f"The recipe in {path} has paths or settings of the machine that made it. {remedy}",
        )


def _still_to_send(data: dict[str, Path], remote_names: list[str]) -> dict[str, Path]:
    """The files that the Hub lacks. New shards go into subfolders where one folder may not hold them all."""
    crowds = Counter(posixpath.dirname(name) for name in {*data, *remote_names})
    present, to_send = set(remote_names), {}
    for name, path in data.items():
        folder, base_name = posixpath.split(name)
        subfolder = files.shard_subfolder(base_name)
        if subfolder is None:
            to_send[name] = path
            continue
        # A shard's name has its checksum, so one of that name is the same shard.
        in_subfolder = f"{folder}/{subfolder}/{base_name}"
        if name not in present and in_subfolder not in present:
            to_send[in_subfolder if crowds[folder] > MOST_SHARDS_IN_A_FOLDER else name] = path
    return to_send


def _upload(api: Any, repository: str, paths: dict[str, Path], card: str | None) -> None:
    """Commits these files. The client uploads whole folders, so it is given one of links to exactly these."""
    with tempfile.TemporaryDirectory() as staging:
        for name, path in paths.items():
            link = Path(staging, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())
        if card:
            Path(staging, files.CARD).write_bytes(card.encode("utf-8", "surrogateescape"))
        hub.with_retries(
            lambda: api.upload_folder(
                repo_id=repository, repo_type="dataset", folder_path=staging, commit_message="Upload with rollpack"
            )
        )


def _move_tag(api: Any, repository: str, tag: str) -> None:
    """Gives the tag to the newest commit. Until then, those who read by the tag see the whole of the earlier push."""
    if any(each.name == tag for each in api.list_repo_refs(repository, repo_type="dataset").tags):
        api.delete_tag(repository, tag=tag, repo_type="dataset")
    api.create_tag(repository, tag=tag, repo_type="dataset")


def _conflicts(api: Any, repository: str, remote_names: list[str], upload: Upload) -> list[str]:
    """The repository's files that a push would wrongly replace or be mixed with."""
    our_names = upload.names() | {".gitattributes"}
    manifests = {name: path for name, path in upload.descriptions.items() if name.endswith(files.MANIFEST)}

    def may_stay(name: str) -> bool:
        is_shard = name.startswith(f"{files.SHARDS}/")
        if files.MANIFEST in manifests:  # A dataset may have had other shards before.
            return is_shard
        if manifests:  # A suite may have other tasks, each in its folder.
            return "/" in name and not is_shard
        return False

    conflicts = [name for name in remote_names if name not in our_names and not may_stay(name)]
    with _downloading(api, repository) as theirs:
        for name in sorted(manifests.keys() & remote_names):
            if _identity_in(theirs(name)) != _identity_in(manifests[name]):
                conflicts.append(name)
        replaced = upload.data.keys() & remote_names
        if THIN_FILE in replaced and _episodes_in_thin(theirs(THIN_FILE)) - _episodes_in_thin(upload.data[THIN_FILE]):
            conflicts.append(THIN_FILE)
    return conflicts


def _refuse_changed_files(api: Any, repository: str, data: dict[str, Path]) -> None:
    """Any two exports of a format have the same file names, so only their content tells them apart."""
    with _downloading(api, repository) as theirs:
        for remote in api.list_repo_tree(repository, repo_type="dataset", recursive=True):
            if remote.path not in data or remote.path == files.CARD:
                continue
            # The Hub states the checksum only of a large file.
            checksum = remote.lfs.sha256 if remote.lfs else files.sha256_of(theirs(remote.path))
            if checksum != files.sha256_of(data[remote.path]):
                raise InputError(f"{repository} holds another {remote.path}. Pass --replace, or choose another name.")


@contextmanager
def _downloading(api: Any, repository: str) -> Iterator[Callable[[str], Path]]:
    """Yields a function that downloads a file of the repository into a temporary folder."""
    with tempfile.TemporaryDirectory() as scratch:
        yield lambda name: Path(api.hf_hub_download(repository, name, repo_type="dataset", local_dir=scratch))


def _identity_in(manifest: Path) -> Any:
    return read_json(manifest, MAX_MANIFEST_BYTES).get("identity")


def _episodes_in_thin(path: Path) -> set[tuple[str, bytes]]:
    """The task and the digest of each episode. A push replaces the whole file, so it must lose none of them."""
    return {(task, digest) for task, thin in read_thin(path).items() for digest in thin.stored.episodes["digest"]}


def _select_files(path: Path) -> Upload:
    """The files to upload of a dataset, a suite, a thin file or an export. Weights and logs stay behind."""
    require(path.exists(), f"{path} does not exist")
    upload = Upload()
    members = suite_members(path)
    if members:
        provenances = []
        for member in members:
            # In a suite from a stranger, such a link could lead to a dataset that was never meant to be shared.
            leads_out = not member.resolve().is_relative_to(path.resolve())
            require(not leads_out, f"{member} is a link that leads out of the suite. Push that task by its own path")
            provenances.append(_add_dataset(upload, member, prefix=f"{member.name}/"))
        upload.card = _card(_READING_A_TASK, provenances)
    elif (path / files.SHARDS).is_dir():
        provenance = _add_dataset(upload, path, prefix="")
        card = upload.descriptions.pop(files.CARD).read_bytes().decode("utf-8", "surrogateescape")
        upload.card = with_hub_metadata(card, [provenance])
    elif is_thin(path):
        check_checksums(path)
        upload.data = {THIN_FILE: path}
        upload.card = _card_of_thin(read_thin(path))
    else:
        upload = Upload(data=_files_of_export(path), is_export=True)
        upload.tag = _tag_for(upload.data.keys() - {files.CARD})
        if files.CARD not in upload.data:
            upload.card = _card("Made with `rollpack export`.", [])
    return upload


def _add_dataset(upload: Upload, folder: Path, prefix: str) -> Provenance:
    dataset = open_dataset(folder)
    require(dataset.complete, f"{folder} is unfinished. Finish it first")
    if dataset.header.is_recording:
        manifest = read_manifest(folder)
        require(
            manifest and manifest.lists_every_shard_in(folder),
            f"The recording in {folder} has not been closed. If its run has ended, `rollpack verify` finishes it",
        )
    for shard in dataset.shards:
        shard.check_checksum()
        upload.data[f"{prefix}{files.SHARDS}/{shard.name}"] = shard.path
    names = [files.CARD, files.INDEX, files.MANIFEST]
    if dataset.provenance.recipe is not None:
        names.insert(0, files.RECIPE)
    for name in names:
        require((folder / name).is_file(), f"{folder} has lost its {name}. Run the same `rollpack collect` again")
        upload.descriptions[prefix + name] = files.inside(folder, name)
    return dataset.provenance


def _files_of_export(path: Path) -> dict[str, Path]:
    root, candidates = (path.parent, [path]) if path.is_file() else (path, sorted(path.rglob("*")))
    found = {}
    for candidate in candidates:
        parts = candidate.relative_to(root).parts
        is_hidden = any(part.startswith(".") for part in parts)
        if candidate.is_file() and not is_hidden:
            found["/".join(parts)] = files.inside(root, *parts)
    patterns = [re.escape(files.CARD), *(each.file_pattern for each in all_formats())]
    strays = [name for name in found if not any(re.fullmatch(pattern, name) for pattern in patterns)]
    require(not strays, f"{path} is neither a dataset nor an export: it has {abridged(strays, 2)}")
    require(found.keys() - {files.CARD}, f"{path} is neither a dataset nor an export")
    return found


def _tag_for(names: set[str]) -> str:
    """The tag that the format of an export with these files asks for, if any."""
    matching = [each for each in all_formats() if all(re.fullmatch(each.file_pattern, name) for name in names)]
    return matching[0].hub_tag if matching else ""


def _card(text: str, provenances: list[Provenance]) -> str:
    paragraphs = ["# Episodes stored with rollpack", text, *filter(None, map(origin_passage, provenances))]
    return with_hub_metadata("\n\n".join(paragraphs) + "\n", provenances)


def _card_of_thin(datasets: dict[str, ThinDataset]) -> str:
    provenances = [thin.stored.provenance for thin in datasets.values()]
    if "" not in datasets:
        return _card(f"{_EXPANDING} {_READING_A_TASK}", provenances)
    card = datasets[""].card or new_card(datasets[""].stored)
    return with_hub_metadata(f"{card.rstrip()}\n\n## The thin file\n\n{_EXPANDING}\n", provenances)
