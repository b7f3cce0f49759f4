"""A policy on the Hugging Face Hub. Only the files that are asked for are downloaded."""

import functools
import re
from pathlib import Path

from rollpack.common import hub
from rollpack.errors import InputError

_LISTING_TIMEOUT_SECONDS = 30
_FILE_REFERENCE = re.compile(r"(?P<repository>hf:[^/]+/[^/]+)/(?P<file>[^@]+)(?P<revision>@.+)?")


def fetch_file(reference: str) -> Path:
    match = _FILE_REFERENCE.fullmatch(reference)
    if match is None:
        raise InputError(f"{reference} is not of the form hf:OWNER/NAME/FILE or hf:OWNER/NAME/FILE@REVISION.")
    return HubLocation(match["repository"] + (match["revision"] or ""), None).fetch(match["file"])


class HubLocation:
    checkpoint: str | None = None
    policy_index: int | None = None

    def __init__(self, reference: str, revision: str | None) -> None:
        """`revision` is what a recipe has pinned. It wins over a revision in the reference."""
        self.name = reference
        self._client = hub.client()
        parsed = hub.parse(reference)
        self._repository = parsed.repository
        self.revision: str | None = revision or parsed.revision
        self._files: list[str] | None = None

    def files(self) -> list[str]:
        if self._files is None:
            with hub.explaining_errors(self.name):
                self._files = sorted(self._list())
        return self._files

    def fetch(self, file: str) -> Path:
        with hub.explaining_errors(self.name):
            download = functools.partial(self._client.hf_hub_download, self._repository, file, revision=self.revision)
            path = Path(hub.with_retries(download))
        # The cache keeps files in a folder named after their commit. Later files are taken from the same commit, so
        # that a push in the meantime cannot mix two versions.
        self.revision = path.parents[file.count("/")].name
        return path

    def _list(self) -> list[str]:
        # Unlike list_repo_files, this does not retry for half a minute where there is no network.
        ask = functools.partial(
            self._client.model_info, self._repository, revision=self.revision, timeout=_LISTING_TIMEOUT_SECONDS
        )
        try:
            info = ask()
        except Exception as error:
            if hub.is_refusal(error):
                raise
            cached = self._cached_files()
            if cached:
                return cached
            info = hub.with_retries(ask)
        return [sibling.rfilename for sibling in info.siblings]

    def _cached_files(self) -> list[str]:
        try:
            # Asking for no files in particular lets the client return a snapshot that has only some of them.
            found = self._client.snapshot_download(
                self._repository, revision=self.revision, local_files_only=True, allow_patterns=[]
            )
        except self._client.errors.LocalEntryNotFoundError:
            return []
        snapshot = Path(found)
        self.revision = snapshot.name
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
