"""rollpack info, rollpack verify"""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from rollpack.cli import printing
from rollpack.cli.options import help_option, import_option, results_only_on_stdout, trust_option, workers_option
from rollpack.cli.printing import printable
from rollpack.common.paths import user_path
from rollpack.errors import InputError, RollpackError, abridged, require

if TYPE_CHECKING:
    from rollpack.dataset.storage.stored_dataset import StoredDataset

_MOST_DIFFERENCES_SHOWN = 10


@click.command()
@click.argument("folder", metavar="DIR")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, for scripts. A suite gives an object for each task.")
@help_option
def info(folder: str, as_json: bool) -> None:
    """Summarise a dataset, or a suite of datasets."""
    from rollpack.dataset.storage.opening import open_dataset, suite_members

    path = user_path(folder)
    members = suite_members(path)
    if not members:
        dataset = open_dataset(path)
        if as_json:
            click.echo(json.dumps(_facts(dataset), indent=2))
        else:
            printing.print_summary(path, dataset)
            printing.print_warnings(dataset, prefix="  ")
        return

    rows = []
    for member in members:
        try:
            dataset = open_dataset(member)
            rows.append(printing.TaskRow(member.name, dataset, dataset.provenance.expected_return, None))
        except RollpackError as error:
            rows.append(printing.TaskRow(member.name, None, None, error))
    if as_json:
        by_task = {row.name: _facts(row.dataset) if row.dataset else {"error": str(row.error)} for row in rows}
        click.echo(json.dumps(by_task, indent=2))
    else:
        printing.print_suite(rows)
        printing.print_warnings_of_suite(rows)
    raise click.exceptions.Exit(1 if any(row.error for row in rows) else 0)


def _facts(dataset: "StoredDataset") -> dict[str, Any]:
    from rollpack.report.health import warnings_about
    from rollpack.report.reproducibility import verdict_on

    sources: dict[str, dict[str, Any]] = {}
    for name, source in dataset.provenance.sources.items():
        episodes, returns = dataset.episodes_of(name), dataset.returns(name)
        mean = float(returns.mean()) if len(returns) else None
        sources[name] = {"episodes": len(episodes), "steps": int(episodes["length"].sum()), "return_mean": mean}
        sources[name]["exploration"] = source.exploration
        attempts = dataset.attempts_of(name)
        sources[name]["attempts"] = attempts.tried if attempts else len(episodes)
        if attempts:
            sources[name]["attempts_return_mean"] = attempts.return_mean
            sources[name]["attempts_success_rate"] = attempts.success_rate
    for name, rate in dataset.success_rates().items():
        sources[name]["success_rate"] = rate
    success_rate = dataset.success_rate()
    return {
        **dataset.totals()._asdict(),
        **({} if success_rate is None else {"success_rate": success_rate}),
        "attempts": sum(source["attempts"] for source in sources.values()),
        "digest": dataset.digest,
        "complete": dataset.complete,
        "reproducible": verdict_on(dataset).reproducible,
        "checked_episodes": dataset.checked_count,
        "env": dataset.provenance.env_id,
        "shards": len(dataset.shards),
        "sources": sources,
        "warnings": warnings_about(dataset),
    }


class _ReplayCheck(NamedTuple):
    """What `--replay` and its options ask for."""

    episodes: int | None  # None stands for all of them.
    imports: tuple[str, ...]
    trust: bool
    workers: int | None


@click.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--replay",
    metavar="N|all",
    help="Also run the stored actions of N episodes through a new environment, and compare what it gives.",
)
@import_option
@trust_option
@workers_option
@help_option
def verify(folder: str, replay: str | None, imports: tuple[str, ...], trust: bool, workers: int | None) -> None:
    """Check that a dataset, or a suite, is whole and undamaged.

    It reads every episode, and checks its checksums, its digest and the rules of the format.
    It also checks that recipe.toml and the copy of the weights are those that made the episodes.
    """
    from rollpack.dataset.storage.opening import suite_members

    require(workers is None or workers >= 1, f"--workers must be at least 1, not {workers}")
    replay_check = None if replay is None else _ReplayCheck(_replay_count(replay), imports, trust, workers)
    path = user_path(folder)
    members = suite_members(path)
    all_sound = True
    for member in members or [path]:
        try:
            is_sound = _verify_one(member, replay_check)
        except RollpackError as error:
            if not members:
                raise
            click.echo(f"{printable(member)}: FAILED\n  {printable(error)}")
            is_sound = False
        all_sound = all_sound and is_sound
    raise click.exceptions.Exit(0 if all_sound else 1)


def _replay_count(text: str) -> int | None:
    from rollpack.common.settings import parse_count

    if text.lower() == "all":
        return None
    try:
        return parse_count(text)
    except ValueError:
        raise InputError(f"--replay takes a number of episodes or `all`, not {text}.") from None


def _verify_one(folder: Path, replay_check: _ReplayCheck | None) -> bool:
    from rollpack.dataset.storage.verify import verify as verify_files
    from rollpack.recipes.audit import audit

    result = verify_files(folder)
    dataset, problems, notes = result.dataset, result.problems, result.notes
    with results_only_on_stdout():
        findings = audit(folder, dataset)
    problems += findings.problems
    notes += findings.notes
    if dataset.not_reproducible:
        notes.append(f"It is not reproducible. {dataset.not_reproducible}")
    if problems:
        was_collected = dataset.provenance.recipe is not None
        again = "Run the same `rollpack collect` again. It makes again only what is affected."
        notes.append(again if was_collected else "It has no recipe. Import or select it again, into a new folder.")
    elif not dataset.complete:
        notes.append("It is unfinished.")
    if replay_check:
        from rollpack.replay.verifying import compare_with_replay

        with results_only_on_stdout():
            comparison = compare_with_replay(dataset, *replay_check)
        problems += comparison.differences[:_MOST_DIFFERENCES_SHOWN]
        outcome = f"{len(comparison.differences):,} differ" if comparison.differences else "all match"
        notes.append(f"Replayed {comparison.episodes:,} episodes: {outcome}.")
        imported = [name for each in dataset.ancestors if each.provenance.recipe is None for name in each.sources]
        if imported:
            notes.append(f"The episodes of {abridged(imported)} were not collected, so they cannot be replayed.")
        notes += [f"Since it was made, {change}." for change in comparison.changes]
    totals = dataset.totals()
    verdict = (
        "FAILED"
        if problems
        else f"sound ({totals.episodes:,} episodes, {totals.steps:,} steps, digest {dataset.digest})"
    )
    click.echo(f"{printable(folder)}: {verdict}")
    for line in problems + notes:
        click.echo(f"  {printable(line)}")
    return not problems
