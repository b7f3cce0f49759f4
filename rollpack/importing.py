"""Makes a dataset of what arrives from elsewhere. A thin file takes a job, and any other format takes its reader."""

import logging
from pathlib import Path

from rollpack.common import hub
from rollpack.common.settings import validate
from rollpack.dataset.storage.manifest import read_manifest
from rollpack.dataset.storage.opening import open_dataset, suite_members
from rollpack.errors import RefusedError, abridged, require
from rollpack.formats.importing import ImportOptions, import_foreign
from rollpack.jobs.collecting import TaskResult, make_task_folders, noting_failure
from rollpack.jobs.folder import require_fit_for_suite
from rollpack.jobs.replaying import expand
from rollpack.recipes.paths import absolute_import
from rollpack.recipes.schema import RunSettings
from rollpack.replay.thin.file import check_checksums, is_thin, read_thin
from rollpack.run.progress import ShowProgress, show_nothing

log = logging.getLogger(__name__)


def import_path(
    path: Path, output: Path, options: ImportOptions, workers: int | None, show: ShowProgress
) -> list[TaskResult]:
    """Imports each task at the path. A single dataset is the task "". In a thin file, one failure stops no other."""
    hub_reference = str(path) if str(path).startswith("hf:") and not path.exists() else ""
    if hub_reference:
        path = _downloaded(hub_reference)
    if is_thin(path):
        return _expand_all(path, output, options, workers, show)
    import_foreign(path, output.absolute(), options, hub_reference)
    folders = {member.name: member for member in suite_members(output)} or {"": output}
    return [TaskResult(task, None, folder, open_dataset(folder)) for task, folder in folders.items()]


def _downloaded(reference: str) -> Path:
    from rollpack.formats.hub.download import download  # Its import is slow, and a local dataset does not need it.

    path = download(reference, for_import=True)
    repository, task, _ = hub.parse(reference)
    is_whole = not task or not is_thin(path)
    require(is_whole, f"{repository} holds a thin file, which is imported whole. Leave out /{task}")
    return path


def _expand_all(
    path: Path, output: Path, options: ImportOptions, workers: int | None, show: ShowProgress
) -> list[TaskResult]:
    is_described = options.env or options.max_episode_steps or options.authors or options.license
    require(
        not is_described,
        "A thin file has its own recipe, so --env, --max-episode-steps, --author and --license do not apply",
    )
    chosen = {"workers": workers, "compression": options.compression}
    run = validate(RunSettings, {key: value for key, value in chosen.items() if value is not None})
    imports = [absolute_import(reference, Path.cwd()) for reference in options.imports]
    check_checksums(path)
    datasets = read_thin(path)
    results = [
        TaskResult(task, thin.stored.provenance.expected_return, output / task) for task, thin in datasets.items()
    ]
    is_suite = "" not in datasets
    if is_suite:
        require_fit_for_suite(output, datasets)
        make_task_folders(results)
    for result in results:
        with noting_failure(result, carry_on=is_suite):
            thin = datasets[result.name]
            result.dataset, result.work_done = expand(thin, result.folder, run, imports, options.trust, show)
    return results


def expanded_in_cache(path: Path, reference: str) -> Path:
    """The folder of the dataset that a downloaded thin file stands for. It is expanded only the first time."""
    repository, task, _ = hub.parse(reference)
    datasets = read_thin(path)
    if not task:
        require(
            "" in datasets, f"{repository} holds several datasets. Give one, such as hf:{repository}/{min(datasets)}"
        )
    require(task in datasets, f"{repository} has no task {task}. It has {abridged(datasets) or 'a single dataset'}")
    stored = datasets[task].stored
    # Joins and selections name a source after its folder, so that has a name which means something.
    folder = (
        path.parent.with_name(f"{path.parent.name}.expanded")
        / stored.digest[:16]
        / (task or repository.partition("/")[2])
    )

    def is_expanded() -> bool:
        manifest = read_manifest(folder)
        return manifest is not None and manifest.complete and manifest.digest == stored.digest

    if is_expanded():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    from filelock import FileLock  # Its import is slow, and only a dataset from the Hub needs it.

    # The ranks of a training job all load at once. One of them expands the file, and the others wait.
    with FileLock(folder.parent / ".lock"):
        if not is_expanded():
            log.warning("%s is a thin file. It is now expanded, once, into %s.", reference, folder)
            try:
                expand(datasets[task], folder, RunSettings.model_construct(), (), False, show_nothing)
            except RefusedError as error:
                raise RefusedError(f"{error} `load` cannot do that, so run `rollpack import` on {path}.") from error
    return folder
