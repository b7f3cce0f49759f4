"""rollpack collect"""

import contextlib
import sys
import time
from typing import Any

import click

from rollpack.api import user_path
from rollpack.cli import output as out
from rollpack.cli.options import help_option, import_option
from rollpack.errors import RollpackError


@click.command()
@click.argument("policy", metavar="POLICY|RECIPE.toml")
@click.option("-o", "--output", required=True, metavar="DIR", help="The dataset's folder.")
@click.option("--episodes", metavar="N", help="Keep episodes 0 to N-1. Takes 500k, 1M or 1e6.")
@click.option("--steps", metavar="N", help="Keep the shortest run of episodes from 0 with at least N steps.")
@click.option("--env", metavar="ID", help="A Sample Factory name or a Gymnasium id. Default: the policy's own.")
@click.option("--deterministic", is_flag=True, default=None, help="Take the likeliest action, or the mean.")
@click.option("--seed", type=int, metavar="S", help="Default: 0.")
@click.option("--checkpoint", metavar="latest|best|FILE", help="Default: latest.")
@click.option("--policy-index", type=int, metavar="K", help="Which policy of a population. Default: 0.")
@import_option
@click.option("--trust", is_flag=True, help="Let code in a Stable-Baselines3 zip run.")
@click.option("--workers", type=int, metavar="W", help="Default: one for each usable core.")
@click.option("--device", metavar="cpu|cuda|auto", help="Where networks run. Default: cpu.")
@click.option("--compression", metavar="gzip|zstd", help="Default: gzip, which every HDF5 tool reads.")
@click.option(
    "--set", "settings", multiple=True, metavar="KEY=VALUE", help="Sets any recipe key, as in env.noop_max=0."
)
@click.option("--tasks", multiple=True, metavar="A,B", help="Only these tasks of a suite.")
@click.option("--executor", metavar="local|slurm|ray", help="Default: local.")
@click.option("--part", metavar="I/N", help="Make the ids equal to I modulo N here. I counts from 0.")
@click.option("--dry-run", is_flag=True, help="Print the plan, with time and size from a short sample. Writes nothing.")
@help_option
def collect(policy: str, output: str, settings: tuple[str, ...], tasks: tuple[str, ...], **flags: Any) -> None:
    """Roll out a policy and store whole episodes.

    POLICY is a Sample Factory experiment or a checkpoint in one, a Stable-Baselines3 zip,
    hf:OWNER/REPO[@REVISION], py:MODULE:FACTORY, demo:pong, demo:hopper or random. The same command finishes an
    interrupted dataset, and a larger budget grows a finished one.
    """
    started = time.monotonic()
    from rollpack.jobs.compose import compose, flag_overrides, parse_part, parse_setting
    from rollpack.jobs.launch import launch
    from rollpack.jobs.progress import Progress

    names = [name for listed in tasks for name in listed.replace(",", " ").split()]
    composition = compose(policy, flag_overrides(flags, dict(map(parse_setting, settings))), names, flags["trust"])
    folder, part = user_path(output), parse_part(flags["part"])
    if flags["dry_run"]:
        _dry_run(composition, folder)
        return
    with contextlib.redirect_stdout(sys.stderr):  # what a custom environment prints is no result
        results = launch(composition, folder, Progress(), part)
    if composition.is_suite:
        out.print_suite([(each.name, each.catalog, each.recipe.expected_return, each.error) for each in results])
        for each in results:
            if each.catalog:
                out.print_health(each.catalog, f"{each.name}: ")
        if failed := [each for each in results if each.error]:
            click.echo(f"error: {len(failed)} of {len(results)} tasks failed.", err=True)
            raise click.exceptions.Exit(min(each.error.exit_status for each in failed if each.error))
    elif catalog := results[0].catalog:
        out.print_summary(folder, catalog, out.run_facts(results[0].runs, started))
        out.print_health(catalog)


def _dry_run(composition: Any, folder: Any) -> None:
    from rollpack.jobs.run import Run
    from rollpack.jobs.trial import estimate

    statuses = []
    for name, recipe in composition.recipes.items():
        try:
            with contextlib.redirect_stdout(sys.stderr):
                run = Run.of(recipe, folder / name, composition.access)
                estimates = estimate(run)
            out.print_plan(folder / name, run.job.header.recipe, estimates)
        except RollpackError as error:
            if not composition.is_suite:
                raise
            click.echo(f"error: {name}: {error}", err=True)
            statuses.append(error.exit_status)
    raise click.exceptions.Exit(min(statuses, default=0))
