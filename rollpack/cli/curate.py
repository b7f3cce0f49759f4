"""The commands `import` and `select`, which make a dataset from episodes that exist already."""

import math
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rollpack import api
from rollpack.cli import printing
from rollpack.cli.options import (
    compression_option,
    help_option,
    import_option,
    quieten_tensorflow,
    results_only_on_stdout,
    trust_option,
    workers_option,
)
from rollpack.common import trees
from rollpack.common.paths import user_path
from rollpack.errors import InputError, require, suggestion

if TYPE_CHECKING:
    from rollpack.dataset.reading.dataset import Dataset


@click.command("import", short_help="Make a dataset from a thin file, or from a dataset of another format.")
@click.argument("path", metavar="PATH")
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to put the dataset in.")
@click.option("--env", metavar="ID", help="The environment, where the source names none.")
@click.option(
    "--max-episode-steps",
    type=click.IntRange(1),
    metavar="N",
    help="The time limit, for a source that does not mark truncations. Default: the environment's.",
)
@click.option("--author", "authors", multiple=True, metavar="NAME", help="An author, for the card. May be repeated.")
@click.option("--license", metavar="NAME", help="The licence, for the card. Default: what the source says.")
@workers_option
@compression_option
@import_option
@trust_option
@help_option
def import_command(path: str, output: str, workers: int | None, **options: Any) -> None:
    """Make a dataset from a thin file, or from a dataset of Minari, D4RL, RLDS, JAT, OGBench, LeRobot or robomimic.

    PATH is a file, a folder, or hf:OWNER/NAME[/PATH][@REVISION] on the Hugging Face Hub.
    Its content shows which format it has. A folder that holds several datasets becomes a suite.
    A thin file is expanded by replay. If that is interrupted, the same command goes on from where it was.
    """
    started = time.monotonic()
    from rollpack.formats.importing import ImportOptions
    from rollpack.importing import import_path
    from rollpack.run.progress import ProgressDisplay

    quieten_tensorflow()
    with results_only_on_stdout():
        results = import_path(user_path(path), user_path(output), ImportOptions(**options), workers, ProgressDisplay())
    first = results[0]
    if first.dataset and not first.name:
        printing.print_summary(first.folder, first.dataset, printing.describe_work(first.work_done, started))
        printing.print_warnings(first.dataset, prefix="  ")
        return
    rows = [printing.TaskRow(result.name, result.dataset, result.expected_return, result.error) for result in results]
    printing.print_suite(rows)
    printing.print_notes_of_suite(rows)
    printing.print_warnings_of_suite(rows)
    printing.exit_if_any_failed(rows)


@click.command()
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="OUT", help="The folder to put the new dataset in.")
@click.option("--best", type=float, metavar="PERCENT", help="Of what the other flags leave, keep this share by return.")
@click.option("--min-return", type=float, default=-math.inf, metavar="R", help="Keep returns of at least R.")
@click.option("--max-return", type=float, default=math.inf, metavar="R", help="Keep returns of at most R.")
@click.option("--source", "sources", multiple=True, metavar="NAME", help="Keep this source. May be repeated.")
@click.option("--successful", is_flag=True, default=None, help="Keep the episodes that succeeded.")
@click.option("--allow-repeats", is_flag=True, help="Join datasets even if they have episodes in common.")
@help_option
def select(folders: tuple[str, ...], output: str, allow_repeats: bool, **criteria: Any) -> None:
    """Save some episodes of one or more datasets as a dataset of their own.

    Several datasets are joined, in the order given. A suite gives a suite, with each task selected by itself.
    Of an unfinished dataset, only the episodes before each source's first missing id are used.
    """
    from rollpack.dataset.storage import publishing
    from rollpack.dataset.storage.opening import open_dataset, suite_members

    target = user_path(output)
    members = suite_members(user_path(folders[0])) if len(folders) == 1 else []
    if not members:
        first, *others = map(api.load, folders)
        joined = first.join(*others, allow_repeats=allow_repeats)
        _chosen(joined, "The selection", **criteria).save(target)
        dataset = open_dataset(target)
        printing.print_summary(target, dataset)
        left_out = sorted({name for part in (first, *others) for name in _columns_of(part)} - _columns_of(joined))
        if left_out:
            names = printing.printable(", ".join(left_out))
            click.echo(f"  note: These columns are left out, since not all the datasets have them alike: {names}.")
        printing.print_warnings(dataset, prefix="  ")
        return
    publishing.require_vacant(target)
    views = {
        member.name: _chosen(api.load(member), f"The selection of {member.name}", **criteria) for member in members
    }
    with publishing.appearing_whole(target) as temporary:
        for task, view in views.items():
            view.save(Path(temporary, task))
    printing.print_suite([printing.TaskRow(task, open_dataset(target / task), None, None) for task in views])


def _columns_of(data: "Dataset") -> set[str]:
    return {"/".join(keys) for keys in trees.leaves_by_keys(data.specs, branches=(dict,))}


def _chosen(data: "Dataset", subject: str, best: float | None, sources: tuple[str, ...], **limits: Any) -> "Dataset":
    names = [name for wanted in sources for name in _sources_called(wanted, data.sources)]
    view = data.filter(source=names or None, **limits)
    require(len(data), f"{data.path} is unfinished, and lacks its first episodes. Finish it first")
    if not len(view):
        has_rewards = "rewards" in data.specs
        returns = f", whose returns range from {data.returns.min():g} to {data.returns.max():g}" if has_rewards else ""
        raise InputError(f"{subject} would have none of the {len(data):,} episodes{returns}.")
    return view if best is None else view.best(best)


def _sources_called(wanted: str, names: list[str]) -> list[str]:
    """The sources that a name stands for. In a join, "expert" means "a/expert" and "b/expert" alike."""
    found = [name for name in names if name == wanted or name.endswith(f"/{wanted}")]
    if not found:
        raise InputError(f"There is no source {wanted}.{suggestion(wanted, names)} There are: {', '.join(names)}.")
    return found
