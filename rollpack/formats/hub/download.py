"""Downloads a dataset for `rollpack.load("hf:...")`."""

import logging
import os
from pathlib import Path

from rollpack.common import hub
from rollpack.dataset.storage import files
from rollpack.errors import RollpackError, require

log = logging.getLogger(__name__)

# A thin file has this name in its repository.
THIN_FILE = "episodes.thin"
_TIMEOUT_SECONDS = 30


def download(reference: str) -> Path:
    """Returns the dataset's folder, or its thin file. The folder has plain files, so it can be moved or grown."""
    repository, task, revision = hub.parse(reference)
    client = hub.client()
    folder = Path(client.constants.HF_HOME, "rollpack", f"{repository}@{revision}".replace("/", "--"))
    try:
        with hub.explaining_errors(reference):
            commit = hub.with_retries(
                lambda: client.dataset_info(repository, revision=revision, expand=["sha"], timeout=_TIMEOUT_SECONDS).sha
            )
    except RollpackError as error:
        if not _has_files(folder / task) and not (folder / THIN_FILE).is_file():
            raise
        if not client.constants.HF_HUB_OFFLINE:
            log.warning("%s The copy that was downloaded earlier is used, and may be out of date.", error)
    else:
        patterns = [f"{task}/*", THIN_FILE] if task else None
        with hub.explaining_errors(reference):
            hub.with_retries(
                lambda: client.snapshot_download(
                    repository, repo_type="dataset", revision=commit, local_dir=folder, allow_patterns=patterns
                ),
                progress=lambda: sum(len(names) for _, _, names in os.walk(folder)),
            )
    if (folder / THIN_FILE).is_file():
        return folder / THIN_FILE
    require((folder / task).is_dir(), f"{repository} has no task {task}")
    return folder / task


def _has_files(folder: Path) -> bool:
    """The client keeps notes of its own in a hidden folder."""
    return folder.is_dir() and bool(files.visible_names(folder))
