"""Downloads a dataset for `rollpack.load("hf:...")` or `rollpack import hf:...`."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from rollpack.common import hub
from rollpack.dataset.storage import files
from rollpack.errors import InputError, RollpackError, abridged, require
from rollpack.formats.lerobot import listing as lerobot

log = logging.getLogger(__name__)

# A thin file has this name in its repository.
THIN_FILE = "episodes.thin"
_TIMEOUT_SECONDS = 30
# For each file that it has downloaded, the client keeps a note here. The note's first line is the commit.
_CLIENT_NOTES, _NOTE_SUFFIX = ".cache/huggingface/download", ".metadata"


def download(reference: str, for_import: bool = False) -> Path:
    """Returns the dataset's folder, or its thin file. The folder has plain files, so it can be moved or grown.

    An import that names no revision gets a LeRobot dataset as LeRobot does, at the tag of its format's version.
    """
    repository, task, revision = hub.parse(reference)
    client = hub.client()
    follows_tags = for_import and "@" not in reference
    name = repository if follows_tags else f"{repository}@{revision}"
    folder = Path(client.constants.HF_HOME, "rollpack", name.replace("/", "--"))
    try:
        with hub.explaining_errors(reference):
            commit = _commit_of(repository, revision)
            if follows_tags:
                commit = _commit_for_lerobot(repository, task, commit) or commit
    except InputError:  # The Hub has answered, and what was asked for is not there.
        raise
    except RollpackError as error:
        signs_of_a_copy = [folder / task / files.MANIFEST, folder / task / lerobot.INFO, folder / THIN_FILE]
        if not any(path.is_file() for path in signs_of_a_copy):
            raise
        if not client.constants.HF_HUB_OFFLINE:
            log.warning("%s The copy that was downloaded earlier is used, and may be out of date.", error)
    else:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # The ranks of a training job all load at once, and none may remove what another is downloading.
        with FileLock(f"{folder}.lock"), hub.explaining_errors(reference):
            _update(folder, repository, task, commit)
    if (folder / THIN_FILE).is_file():
        return folder / THIN_FILE
    require((folder / task).exists(), f"{repository} has no {'path' if for_import else 'task'} {task}")
    return folder / task


def _commit_of(repository: str, revision: str) -> str:
    client = hub.client()
    return hub.with_retries(
        lambda: client.dataset_info(repository, revision=revision, expand=["sha"], timeout=_TIMEOUT_SECONDS).sha
    )


def _commit_for_lerobot(repository: str, task: str, latest: str) -> str | None:
    """The commit of the newest version tag, if the repository has a LeRobot dataset and any such tag."""
    client = hub.client()
    info = f"{task}/{lerobot.INFO}".lstrip("/")
    if hub.with_retries(lambda: client.file_exists(repository, info, repo_type="dataset", revision=latest)):
        for version in lerobot.VERSIONS:
            with suppress(client.errors.RevisionNotFoundError):
                return _commit_of(repository, version)
    return None


def _update(folder: Path, repository: str, task: str, commit: str) -> None:
    """Gives the folder this commit's files of the task, or of the whole repository, and no other commit's."""

    def is_wanted(name: str) -> bool:
        return not task or name in (THIN_FILE, task) or name.startswith(f"{task}/")

    client = hub.client()
    listed = hub.with_retries(lambda: client.list_repo_files(repository, repo_type="dataset", revision=commit))
    wanted = set(filter(is_wanted, listed))
    # A shard's name has its checksum, so one of that name is the same shard in any commit.
    shards = {name for name in wanted if files.SHARD_NAME.fullmatch(Path(name).name)}
    for name, its_commit in _downloaded(folder).items():
        if is_wanted(name) and its_commit != commit and name not in shards:
            _remove(folder, name)
    patterns = [task, f"{task}/*", THIN_FILE] if task else None
    hub.with_retries(
        lambda: client.snapshot_download(
            repository, repo_type="dataset", revision=commit, local_dir=folder, allow_patterns=patterns
        ),
        progress=lambda: sum(len(names) for _, _, names in os.walk(folder)),
    )
    # If it loses the Hub at its first request, the client passes off whatever the folder holds as the result.
    missing = sorted(name for name in wanted if not (folder / name).is_file())
    if missing:
        raise RollpackError(f"The Hub did not send {abridged(missing, 2)} of {repository}. Try again.")


def _downloaded(folder: Path) -> dict[str, str]:
    """The commit of each file, by name. It leaves out files that the user has added, as by growing the dataset."""
    notes = folder / _CLIENT_NOTES
    return {
        note.relative_to(notes).as_posix().removesuffix(_NOTE_SUFFIX): note.read_text().partition("\n")[0]
        for note in notes.rglob(f"*{_NOTE_SUFFIX}")
    }


def _remove(folder: Path, name: str) -> None:
    (folder / name).unlink(missing_ok=True)
    (folder / _CLIENT_NOTES / f"{name}{_NOTE_SUFFIX}").unlink()
    with suppress(OSError):  # Only empty folders go. They would pass for a task, or for a dataset's shards.
        os.removedirs((folder / name).parent)
