"""Downloads a dataset for `rollpack.load("hf:...")`."""

from pathlib import Path

from rollpack.common import hub
from rollpack.errors import require


def download(reference: str) -> Path:
    """It goes into a folder of plain files, so that it can be moved or grown like any other dataset."""
    repository, task, revision = hub.parse(reference)
    client = hub.client()
    folder = Path(client.constants.HF_HOME, "rollpack", f"{repository}@{revision}".replace("/", "--"))
    patterns = [f"{task}/*"] if task else None
    with hub.explaining_errors(reference):
        client.snapshot_download(
            repository, repo_type="dataset", revision=revision, local_dir=folder, allow_patterns=patterns
        )
    require((folder / task).is_dir(), f"{repository} has no task {task}")
    return folder / task
