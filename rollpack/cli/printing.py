"""Summaries, tables and plans, for standard output."""

import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from rollpack.errors import DigestMismatchError, RollpackError

if TYPE_CHECKING:
    from rollpack.dataset.storage.stored_dataset import StoredDataset
    from rollpack.jobs.estimates import Estimate, Total
    from rollpack.recipes.schema import Recipe
    from rollpack.run.progress import Progress

# Making environments is worth a line of the summary once it takes this long, and this share of the workers' time.
_COSTLY_SECONDS = 0.5
_COSTLY_SHARE = 0.2
_LONGEST_FACT = 300


class TaskRow(NamedTuple):
    """One line of the table of a suite."""

    name: str
    dataset: "StoredDataset | None"
    expected_return: float | None
    error: RollpackError | None
    expected_digest: str | None = None


def printable(text: object) -> str:
    """Text from someone else's dataset must not be able to send control codes to the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text))


def size_text(size: float) -> str:
    from tqdm import tqdm

    return str(tqdm.format_sizeof(size, "B"))


def time_text(seconds: float) -> str:
    """A duration as minutes and seconds, with hours in front if there are any, as the progress bar has it."""
    from tqdm import tqdm

    return str(tqdm.format_interval(round(seconds)))


def return_text(returns: Any) -> str:
    if not len(returns):
        return "-"
    decimals = _decimals_for(abs(returns).max())
    return f"{returns.mean():,.{decimals}f} ± {returns.std():,.{decimals}f}"


def _decimals_for(largest: float) -> int:
    """Many tasks give a return between 0 and 1, where one decimal would hide the difference between policies."""
    return 3 if 0 < largest < 1 else 1


def print_table(rows: Sequence[Sequence[object]], right_aligned: Sequence[int] = (), indent: str = "") -> None:
    texts = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for row in texts:
        padded = [
            text.rjust(widths[column]) if column in right_aligned else text.ljust(widths[column])
            for column, text in enumerate(row)
        ]
        click.echo(indent + "  ".join(padded).rstrip())


def describe_work(work_done: Sequence["Progress"], started: float) -> list[tuple[str, str]]:
    """Rows for a summary, on what this command has simulated. `started` is when it began, by time.monotonic."""
    if not work_done:
        return []
    seconds = time.monotonic() - started
    steps = sum(progress.simulated_steps for progress in work_done)
    first_step = (work_done[0].first_step_at or time.monotonic()) - started
    pace = f"{time_text(seconds)} ({steps / seconds:,.0f} a second)"
    rows = [("this run", f"{steps:,} steps simulated in {pace}, the first after {first_step:.1f} s")]
    advice = advice_on_reuse(work_done)
    return [*rows, ("speed", advice)] if advice else rows


def advice_on_reuse(work_done: Sequence["Progress"]) -> str | None:
    remaking = sum(progress.env_making_seconds for progress in work_done)
    working = sum(progress.working_seconds for progress in work_done)
    if remaking < max(_COSTLY_SECONDS, _COSTLY_SHARE * working):
        return None
    return (
        f"making a new environment for each episode took {remaking / working:.0%} of the workers' time; "
        "if its reset forgets everything, set env.reuse=true"
    )


def print_summary(
    folder: Path, dataset: "StoredDataset", work: Sequence[tuple[str, str]] = (), expected_digest: str | None = None
) -> None:
    from rollpack.dataset.schema.spaces import describe
    from rollpack.dataset.schema.variation import is_variation
    from rollpack.report.reproducibility import verdict_on

    provenance, layout, totals = dataset.provenance, dataset.layout, dataset.totals()
    pipeline = f" ({provenance.pipeline} pipeline)" if provenance.pipeline else ""
    terminated = dataset.episodes["terminated"]
    expected = "" if provenance.expected_return is None else f" (expected {provenance.expected_return})"
    shards = "1 shard" if len(dataset.shards) == 1 else f"{len(dataset.shards)} shards"
    per_step = f", {totals.bytes / totals.steps:,.0f} bytes a step" if totals.steps else ""
    score = return_text(dataset.returns()) + expected if layout.has_rewards else "none, since it has no rewards"
    success = dataset.success_rate()
    varied = [path.partition("/")[2] for path in layout.columns if is_variation(path)]
    rows = [
        ("environment", provenance.env_name + pipeline),
        *([("varies", ", ".join(varied))] if varied else []),
        ("spaces", f"{describe(layout.observation_space)} -> {describe(layout.action_space)}"),
        *_source_rows(dataset),
        ("episodes", f"{totals.episodes:,} ({terminated.sum():,} terminated, {(~terminated).sum():,} truncated)"),
        ("steps", f"{totals.steps:,}"),
        ("return", score),
        *([] if success is None else [("success", f"{success:.1%}")]),
        ("size", f"{size_text(totals.bytes)} in {shards}{per_step}"),
        ("digest", dataset.digest),
        *([("expected digest", _digest_check(dataset, expected_digest))] if expected_digest else []),
        ("reproducible", verdict_on(dataset).text),
        *(fact for origin in provenance.origins for fact in _shortened(origin.facts())),
        *work,
    ]
    click.echo(f"{printable(folder)}: {_state_of(dataset)}")
    print_table(rows, indent="  ")


def _shortened(facts: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """The facts, each cut to a few lines. The card has all of a long description."""
    return [(label, textwrap.shorten(text, _LONGEST_FACT, placeholder=" ...")) for label, text in facts]


def _digest_check(dataset: "StoredDataset | None", expected: str | None) -> str:
    if expected is None:
        return "-"
    if dataset is None or not dataset.complete:
        return "not checked yet"
    return "confirmed" if dataset.digest == expected else "differs"


def _state_of(dataset: "StoredDataset | None") -> str:
    return "complete" if dataset and dataset.complete else "unfinished"


def _source_rows(dataset: "StoredDataset") -> list[tuple[str, str]]:
    sources, success_rates = dataset.provenance.sources, dataset.success_rates()
    rows = []
    for name, source in sources.items():
        policy, exploration = source.policy_text, source.exploration_text
        if len(sources) == 1:
            return [
                ("policy", policy),
                *([("exploration", exploration)] if exploration else []),
                *dataset.facts_of(name),
            ]
        facts = [f"{len(dataset.rows_of(name)):,} episodes"]
        if dataset.layout.has_rewards:
            facts.append(f"return {return_text(dataset.returns(name))}")
        if name in success_rates:
            facts.append(f"success {success_rates[name]:.1%}")
        explores = f" (exploration: {exploration})" if exploration else ""
        rows.append(("source", f"{name}: {', '.join(facts)}, from {policy}{explores}"))
        rows += [(f"  {label}", text) for label, text in dataset.facts_of(name)]
    return rows


def print_warnings(dataset: "StoredDataset", prefix: str) -> None:
    from rollpack.report.health import warnings_about

    for warning in warnings_about(dataset):
        click.echo(f"{prefix}warning: {printable(warning)}")


def print_warnings_of_suite(tasks: Sequence[TaskRow]) -> None:
    for task in tasks:
        if task.dataset:
            print_warnings(task.dataset, prefix=f"{printable(task.name)}: ")


def print_notes_of_suite(tasks: Sequence[TaskRow]) -> None:
    for task in tasks:
        origin = task.dataset.provenance.origin if task.dataset else None
        for note in origin.notes if origin else ():
            click.echo(f"{printable(task.name)}: note: {printable(note)}")


def exit_if_any_failed(tasks: Sequence[TaskRow]) -> None:
    statuses = [task.error.exit_status for task in tasks if task.error]
    if statuses:
        click.echo(f"error: {len(statuses)} of {len(tasks)} tasks failed.", err=True)
        raise click.exceptions.Exit(min(statuses))


def print_suite(tasks: Sequence[TaskRow]) -> None:
    rows = [["task", "episodes", "steps", "return", "expected", "success", "attempts", "size", "digest", "state"]]
    for name, dataset, expected_return, error, expected_digest in tasks:
        expected = "-" if expected_return is None else f"{expected_return:,.{_decimals_for(abs(expected_return))}f}"
        has_failed = error and not isinstance(error, DigestMismatchError)  # That error has a column of its own.
        state = f"failed: {error!s:.100}" if has_failed else _state_of(dataset)
        check = _digest_check(dataset, expected_digest)
        if dataset and dataset.not_reproducible:
            state += ", not reproducible"
        if dataset is None:
            rows.append([name, "-", "-", "-", expected, "-", "-", "-", check, state])
            continue
        totals = dataset.totals()
        score = return_text(dataset.returns()) if dataset.layout.has_rewards else "no rewards"
        counts = f"{totals.episodes:,}", f"{totals.steps:,}"
        rates = _success_cell(dataset), _attempts_cell(dataset)
        rows.append([name, *counts, score, expected, *rates, size_text(totals.bytes), check, state])
    for optional in ("success", "attempts", "digest"):
        column = rows[0].index(optional)
        if all(row[column] == "-" for row in rows[1:]):
            rows = [row[:column] + row[column + 1 :] for row in rows]
    print_table(rows, right_aligned=range(1, len(rows[0]) - 1))


def _success_cell(dataset: "StoredDataset") -> str:
    is_mixture = len(dataset.header.source_names) > 1
    rates = [f"{name} {rate:.1%}" if is_mixture else f"{rate:.1%}" for name, rate in dataset.success_rates().items()]
    return ", ".join(rates) or "-"


def _attempts_cell(dataset: "StoredDataset") -> str:
    cells = []
    for attempts in filter(None, map(dataset.attempts_of, dataset.header.source_names)):
        success = "" if attempts.success_rate is None else f" ({attempts.success_rate:.1%} succeeded)"
        cells.append(f"{attempts.tried:,}{success}")
    return ", ".join(cells) or "-"


def print_plan(folder: Path, recipe: "Recipe", estimates: dict[str, "Estimate"]) -> None:
    """Prints a dry run as TOML with comments, so that it can be saved as a recipe."""
    import tomli_w

    check = {"expected_digest": recipe.expected_digest} if recipe.expected_digest else {}
    click.echo(f"# The plan for {folder}\n{tomli_w.dumps(check | recipe.document())}")
    for name, estimate in estimates.items():
        stored = f"has {estimate.stored_episodes:,} episodes and {estimate.stored_steps:,} steps"
        click.echo(f"# {name}: {stored}; {_what_is_missing(estimate)}")


def print_total(total: "Total | None") -> None:
    if total:
        workers = f"{total.workers:,} worker{'s' if total.workers > 1 else ''}"
        certainty = "at most" if total.is_upper_bound else "about"
        click.echo(f"# In all: {certainty} {time_text(total.seconds)} with {workers}, and {size_text(total.size)}")


def _what_is_missing(estimate: "Estimate") -> str:
    steps = estimate.missing_steps
    if steps == 0:
        return "lacks nothing"
    if not estimate.steps_per_second:
        return "`keep` let no episode of the sample pass, so the total is unknown"
    pace = f"{estimate.steps_per_second:,.0f} steps a second, {estimate.bytes_per_step:,.0f} bytes a step"
    if steps is None:
        advice = "if none ever ends, set env.max_episode_steps"
        return f"no episode of the sample ended, so the total is unknown ({pace}); {advice}"
    amount = f"{'at most' if estimate.is_upper_bound else 'about'} {steps:,} steps"
    duration, size = time_text(steps / estimate.steps_per_second), size_text(steps * estimate.bytes_per_step)
    return f"lacks {amount}: {duration}, {size} ({pace})"
