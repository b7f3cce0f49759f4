"""Uploads a dataset, a suite or an export."""

import tempfile
from pathlib import Path
from typing import Any

from rollpack.common import hub
from rollpack.common.documents import MAX_MANIFEST_BYTES, read_json
from rollpack.dataset.storage import files
from rollpack.errors import InputError, abridged, require
from rollpack.formats.hub.selection import Upload, select_files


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
    with hub.explaining_errors(repository):
        api = hub.client().HfApi()
        address = api.create_repo(repository, repo_type="dataset", private=not public, exist_ok=True)
        existing = api.dataset_info(repository)
        if not public and not existing.private:
            raise InputError(f"{repository} exists, and is public. Pass --public, or choose another name.")
        conflicts = _conflicts(api, repository, [sibling.rfilename for sibling in existing.siblings], upload)
        if conflicts:
            raise InputError(f"{repository} holds other data ({abridged(conflicts, 2)}). Choose another name.")
        _upload(api, repository, upload.data, card=None)
        if upload.descriptions or upload.card:
            _upload(api, repository, upload.descriptions, upload.card)
    return str(address)


def _upload(api: Any, repository: str, paths: dict[str, Path], card: str | None) -> None:
    """The client uploads whole folders, so it is given one of links to exactly these files."""
    with tempfile.TemporaryDirectory() as staging:
        for name, path in paths.items():
            link = Path(staging, name)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.absolute())
        if card:
            Path(staging, files.CARD).write_text(card)
        api.upload_folder(
            repo_id=repository, repo_type="dataset", folder_path=staging, commit_message="Upload with rollpack"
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
    return conflicts


def _identity_in(manifest: Path) -> Any:
    return read_json(manifest, MAX_MANIFEST_BYTES).get("identity")
