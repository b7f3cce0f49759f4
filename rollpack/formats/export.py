"""Exports a dataset or a suite. The export appears whole or not at all."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rollpack.dataset.storage import publishing
from rollpack.dataset.storage.opening import open_dataset, suite_members
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import require
from rollpack.formats.registry import format_named


def export(
    source: Path | StoredDataset,
    format_name: str,
    target: Path,
    imports: Sequence[str] = (),
    trust: bool = False,
    **options: Any,
) -> None:
    """Exports `source`, which is a dataset, or the folder of a dataset or a suite. An option of None is not given."""
    format_class = format_named(format_name)
    given = {option: value for option, value in options.items() if value is not None}
    for option in given:
        require(option in format_class.options, f"--{option} does not apply to --to {format_name}. Leave it out")
    export_format = format_class(imports, trust, **given)
    publishing.require_vacant(target)
    name = export_format.name_of(target)
    members = suite_members(source) if isinstance(source, Path) else []
    if export_format.suite_is_single_file if members else export_format.is_single_file:
        require(not target.is_dir(), f"{target} is a folder, and this export is a file. Give -o its name")
    if members:
        datasets = {member.name: _open_complete(member) for member in members}
        for task, dataset in datasets.items():
            _require_needed_rewards(format_name, dataset, f"the task {task}")
        export_format.check_suite(datasets, name)
        with publishing.appearing_whole(target) as temporary:
            export_format.write_suite(datasets, temporary, name)
        return
    dataset = _open_complete(source) if isinstance(source, Path) else source
    _require_needed_rewards(format_name, dataset, "this dataset")
    export_format.check(dataset, name)
    with publishing.appearing_whole(target) as temporary:
        export_format.write(dataset, temporary, name)


def _require_needed_rewards(format_name: str, dataset: StoredDataset, subject: str) -> None:
    require(
        dataset.layout.has_rewards or not format_named(format_name).needs_rewards,
        f"The format {format_name} needs rewards, and {subject} has no rewards. "
        "Export it with --to lerobot, robomimic, rlds or ogbench, which do without",
    )


def _open_complete(folder: Path) -> StoredDataset:
    """Opens a dataset, and refuses an unfinished one. Other formats have no way to mark it as such."""
    dataset = open_dataset(folder)
    require(dataset.complete, f"{folder} is unfinished. Finish it, or collect again with a budget that it has met")
    return dataset
