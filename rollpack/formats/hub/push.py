"""Uploads a dataset, a suite, a thin file or an export."""

import logging
import posixpath
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from rollpack.common import hub
from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.storage import files
from rollpack.dataset.storage.shard import Shard
from rollpack.errors import InputError, abridged, require
from rollpack.formats.hub.download import THIN_FILE
from rollpack.formats.hub.selection import Upload, select_files
from rollpack.replay.thin.file import read_thin

log = logging.getLogger(__name__)

# The Hub allows 10,000 entries in a folder. This leaves room for the 256 subfolders that further shards go into.
MOST_SHARDS_IN_A_FOLDER = 9000
# A larger commit risks a timeout, and many smaller ones would use up the commits that the Hub allows in an hour.
_FILES_PER_COMMIT = 1000


def check_repository(repository: str) -> str:
    """Returns it as OWNER/NAME. It also checks that the Hub's client is installed."""
    reference = hub.parse(repository)
    require(not reference.task and "@" not in repository, f"{repository} is not of the form OWNER/NAME")
    hub.client()
    return reference.repository


def push(path: Path, repository: str, public: bool) -> str:
    """Returns the repository's address. Run again, it sends only what the Hub lacks."""
    repository = check_repository(repository)
    upload = select_files(path)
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
        missing = list(_still_to_send(upload.data, remote_names).items())
        for start in range(0, len(missing), _FILES_PER_COMMIT):
            _upload(api, repository, dict(missing[start : start + _FILES_PER_COMMIT]), card=None)
        if upload.descriptions or upload.card:
            _upload(api, repository, upload.descriptions, upload.card)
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
    """Shards go into subfolders where one folder may not hold them all. Those that are there already stay in place."""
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
    """The client uploads whole folders, so it is given one of links to exactly these files."""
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
    with tempfile.TemporaryDirectory() as scratch:
        for name in sorted(manifests.keys() & remote_names):
            theirs = Path(api.hf_hub_download(repository, name, repo_type="dataset", local_dir=scratch))
            if _identity_in(theirs) != _identity_in(manifests[name]):
                conflicts.append(name)
        if THIN_FILE in upload.data and THIN_FILE in remote_names:
            theirs = Path(api.hf_hub_download(repository, THIN_FILE, repo_type="dataset", local_dir=scratch))
            if not _episodes_in_thin(theirs) <= _episodes_in_thin(upload.data[THIN_FILE]):
                conflicts.append(THIN_FILE)
    return conflicts


def _identity_in(manifest: Path) -> Any:
    return read_json(manifest, MAX_MANIFEST_BYTES).get("identity")


def _episodes_in_thin(path: Path) -> set[tuple[str, bytes]]:
    """A push replaces the whole file, so it must lose none of these."""
    return {(task, digest) for task, thin in read_thin(path).items() for digest in thin.stored.episodes["digest"]}
