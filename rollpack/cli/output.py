"""Summaries, tables and plans, for standard output."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rollpack.dataset.manifest import Catalog
    from rollpack.jobs.pool import Status
    from rollpack.jobs.trial import Estimate


def printable(text: object) -> str:
    """Text from someone else's dataset must not steer the terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text))


def size_text(size: float) -> str:
    units = ["B", "kB", "MB", "GB", "TB"]
    power = min((len(str(int(size))) - 1) // 3, len(units) - 1)
    return f"{size / 1000**power:.{1 if power else 0}f} {units[power]}"


def time_text(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def return_text(returns: Any) -> str:
    return f"{returns.mean():,.1f} ± {returns.std():,.1f}" if len(returns) else "-"


def print_table(rows: Sequence[Sequence[object]], right: Sequence[int] = (), indent: str = "") -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell.rjust(widths[k]) if k in right else cell.ljust(widths[k]) for k, cell in enumerate(row))
        click.echo(indent + "  ".join(padded).rstrip())


def facts(catalog: "Catalog") -> dict[str, Any]:
    """What `info --json` prints."""
    header, episodes = catalog.header, catalog.episodes
    sources = {}
    for index, name in enumerate(header.sources):
        own = episodes[episodes["source"] == index]
        mean = float(own["return"].mean()) if len(own) else None
        sources[name] = {"episodes": len(own), "steps": int(own["length"].sum()), "return_mean": mean}
    state = {"digest": catalog.digest, "complete": catalog.complete}
    return {
        **catalog.totals(),
        **state,
        "env": header.recipe["env"]["id"],
        "shards": len(catalog.shards),
        "sources": sources,
    }


def run_facts(runs: Sequence["Status"], started: float) -> list[tuple[str, str]]:
    if not runs:
        return []
    seconds, steps = time.monotonic() - started, sum(run.simulated_steps for run in runs)
    first = (runs[0].first_step_at or time.monotonic()) - started
    pace = f"{time_text(seconds)} ({steps / seconds:,.0f} a second)"
    return [("this run", f"{steps:,} steps simulated in {pace}, the first after {first:.1f} s")]


def print_summary(folder: Path, catalog: "Catalog", extra: Sequence[tuple[str, str]] = ()) -> None:
    from rollpack.dataset.spaces import describe

    header, episodes, totals = catalog.header, catalog.episodes, catalog.totals()
    env, expected = header.recipe["env"], header.recipe.get("expected_return")
    rows = [("environment", env["id"] + (f" ({env['pipeline']} pipeline)" if "pipeline" in env else ""))]
    rows += [("spaces", f"{describe(header.layout.observation_space)} -> {describe(header.layout.action_space)}")]
    for index, name in enumerate(header.sources):
        source, own = header.recipe["sources"][name], episodes[episodes["source"] == index]
        origin = " ".join(str(source[key]) for key in ("policy", "checkpoint_file") if key in source)
        if len(header.sources) == 1:
            rows.append(("policy", origin))
        else:
            rows.append(
                ("source", f"{name}: {len(own):,} episodes, return {return_text(own['return'])}, from {origin}")
            )
    endings = f"{episodes['terminated'].sum():,} terminated, {(~episodes['terminated']).sum():,} truncated"
    per_step = f", {totals['bytes'] / totals['steps']:,.0f} bytes a step" if totals["steps"] else ""
    rows += [
        ("episodes", f"{totals['episodes']:,} ({endings})"),
        ("steps", f"{totals['steps']:,}"),
        ("return", return_text(episodes["return"]) + ("" if expected is None else f" (expected {expected})")),
        (
            "size",
            f"{size_text(totals['bytes'])} in {len(catalog.shards)} shard{'s' * (len(catalog.shards) != 1)}{per_step}",
        ),
        ("digest", catalog.digest),
    ]
    click.echo(f"{printable(folder)}: {'complete' if catalog.complete else 'unfinished'}")
    print_table([*rows, *extra], indent="  ")


def print_health(catalog: "Catalog", prefix: str = "  ") -> None:
    from rollpack.report.health import warnings_about

    for warning in warnings_about(catalog):
        click.echo(f"{prefix}warning: {printable(warning)}")


def print_suite(tasks: Sequence[tuple[str, "Catalog | None", Any, object]]) -> None:
    """Each is a name, its dataset if it has one, its expected return and its error."""
    rows: list[Sequence[object]] = [("task", "episodes", "steps", "return", "expected", "size", "state")]
    for name, catalog, expected, error in tasks:
        expectation = f"{expected:,.1f}" if isinstance(expected, int | float) else "-"
        state = f"failed: {error!s:.100}" if error else "complete" if catalog and catalog.complete else "unfinished"
        if catalog is None:
            rows.append((name, "-", "-", "-", expectation, "-", state))
        else:
            totals, score = catalog.totals(), return_text(catalog.episodes["return"])
            counts = f"{totals['episodes']:,}", f"{totals['steps']:,}"
            rows.append((name, *counts, score, expectation, size_text(totals["bytes"]), state))
    print_table(rows, right=range(1, 6))


def print_plan(folder: Path, recipe: dict[str, Any], estimates: dict[str, "Estimate"]) -> None:
    """As TOML with comments, so that it can be saved as a recipe."""
    import tomli_w

    click.echo(f"# The plan for {folder}\n{tomli_w.dumps(recipe)}")
    for name, each in estimates.items():
        line = f"# {name}: has {each.stored_episodes:,} episodes and {each.stored_steps:,} steps; "
        pace = f"{each.steps_per_second:,.0f} steps a second, {each.bytes_per_step:,.0f} bytes a step"
        if each.missing_steps is None:
            line += f"no episode of the sample ended, so the total is unknown ({pace})"
        elif each.missing_steps:
            cost = (
                time_text(each.missing_steps / each.steps_per_second),
                size_text(each.missing_steps * each.bytes_per_step),
            )
            amount = f"{'at most' if each.at_most else 'about'} {each.missing_steps:,} steps"
            line += f"lacks {amount}: {', '.join(cost)} ({pace})"
        else:
            line += "lacks nothing"
        click.echo(line)
