"""rollpack info, rollpack verify"""

import contextlib
import json
import sys
from pathlib import Path
from typing import Any

import click

from rollpack.api import user_path
from rollpack.cli import output as out
from rollpack.cli.options import help_option, import_option, trust_option
from rollpack.errors import InputError, RollpackError

_MOST_DIFFERENCES = 10


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="For scripts. A suite gives an object for each task.")
@help_option
def info(folder: str, as_json: bool) -> None:
    """Summarise a dataset or a suite."""
    from rollpack.dataset.inventory import open_catalog, suite_members

    path = user_path(folder)
    if not (members := suite_members(path)):
        catalog = open_catalog(path)
        click.echo(json.dumps(out.facts(catalog), indent=2)) if as_json else out.print_summary(path, catalog)
        return
    tasks: list[tuple[str, Any, Any, Any]] = []
    for member in members:
        try:
            catalog = open_catalog(member)
            tasks.append((member.name, catalog, catalog.header.recipe.get("expected_return"), None))
        except RollpackError as error:
            tasks.append((member.name, None, None, error))
    if as_json:
        by_task = {name: {"error": str(error)} if error else out.facts(each) for name, each, _, error in tasks}
        click.echo(json.dumps(by_task, indent=2))
    else:
        out.print_suite(tasks)
    raise click.exceptions.Exit(int(any(error for *_, error in tasks)))


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--replay", metavar="N|all", help="Also run the stored actions of N episodes through the simulator.")
@import_option
@trust_option
@help_option
def verify(folder: str, replay: str | None, imports: tuple[str, ...], trust: bool) -> None:
    """Check a dataset or a suite: checksums, digests and every rule of the format."""
    from rollpack.dataset.inventory import suite_members
    from rollpack.settings import parse_count

    try:
        count = 0 if replay is None else None if replay.lower() == "all" else parse_count(replay)
    except ValueError:
        raise InputError(f"--replay takes a number of episodes or `all`, not {replay}.") from None
    path = user_path(folder)
    members, sound = suite_members(path), True
    for member in members or [path]:
        try:
            sound &= _verify_one(member, count, imports, trust)
        except RollpackError as error:
            if not members:
                raise
            click.echo(f"{out.printable(member)}: FAILED\n  {out.printable(error)}")
            sound = False
    raise click.exceptions.Exit(0 if sound else 1)


def _verify_one(folder: Path, replay_count: int | None, imports: tuple[str, ...], trust: bool) -> bool:
    from rollpack.dataset.verify import verify as check

    verdict = check(folder)
    catalog, problems, notes = verdict.catalog, verdict.problems, verdict.notes
    if problems:
        notes.append("Run the same `rollpack collect` again. It makes only the episodes that are affected.")
    elif not catalog.complete:
        notes.append("It is unfinished.")
    if replay_count != 0:
        from rollpack.jobs.replay import replay

        with contextlib.redirect_stdout(sys.stderr):
            replayed = replay(catalog, replay_count, imports, trust)
        problems += replayed.differences[:_MOST_DIFFERENCES]
        differing = len(replayed.differences)
        notes.append(
            f"Replayed {replayed.episodes:,} episodes: " + (f"{differing:,} differ." if differing else "all match.")
        )
        notes += [f"Since it was made, {change}." for change in replayed.changes]
    totals = catalog.totals()
    extent = f"{totals['episodes']:,} episodes, {totals['steps']:,} steps, digest {catalog.digest}"
    click.echo(f"{out.printable(folder)}: " + ("FAILED" if problems else f"sound ({extent})"))
    for line in (*problems, *notes):
        click.echo(f"  {out.printable(line)}")
    return not problems
