"""rollpack collect"""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rollpack.cli import printing
from rollpack.cli.options import compression_option, help_option, import_option, results_only_on_stdout, workers_option
from rollpack.common.paths import user_path
from rollpack.errors import RollpackError, abridged

if TYPE_CHECKING:
    from rollpack.jobs.collecting import TaskResult
    from rollpack.recipes.request import CollectRequest


@click.command()
@click.argument("policy", metavar="POLICY|RECIPE.toml")
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to put the dataset in.")
@click.option("--episodes", metavar="N", help="Collect N episodes. N may be written as 500k, 1M or 1e6. Default: 10.")
@click.option("--steps", metavar="N", help="Collect whole episodes until they have at least N steps in all.")
@click.option(
    "--env",
    metavar="ID",
    help="A task's name, a Gymnasium id, or a function as py:FILE.py:NAME. Default: what the policy was trained on.",
)
@click.option("--deterministic", is_flag=True, default=None, help="Take the likeliest action instead of sampling one.")
@click.option(
    "--keep",
    metavar="all|success",
    help="Store and count all episodes, or only those that succeed.",
)
@click.option("--seed", type=int, metavar="S", help="Another seed gives other episodes. Default: 0.")
@click.option(
    "--checkpoint", metavar="latest|best|FILE", help="Which of the experiment's checkpoints. Default: latest."
)
@click.option("--policy-index", type=int, metavar="K", help="Which policy, if training made several. Default: 0.")
@import_option
@click.option("--trust", is_flag=True, help="Let pickled code run, as a custom layer in an agent's zip needs.")
@workers_option
@click.option("--device", metavar="cpu|cuda|auto", help="Where the policy's network runs. Default: cpu.")
@compression_option
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="KEY=VALUE",
    help="Set any recipe key, as in env.noop_max=0. May be repeated.",
)
@click.option("--tasks", multiple=True, metavar="A,B", help="If the recipe lists several tasks, collect only these.")
@click.option("--executor", metavar="local|slurm|ray", help="Run on this machine or on a cluster. Default: local.")
@click.option(
    "--part", metavar="I/N", help="Split the work among N commands, of which this is number I. I counts from 0."
)
@click.option("--dry-run", is_flag=True, help="Print the recipe and an estimate of time and size. Write nothing.")
@help_option
def collect(
    policy: str,
    output: str,
    settings: tuple[str, ...],
    tasks: tuple[str, ...],
    trust: bool,
    part: str | None,
    dry_run: bool,
    **recipe_flags: Any,
) -> None:
    """Roll out a policy and store its episodes as a dataset.

    \b
    POLICY is one of:
      a Sample Factory experiment's folder, or a checkpoint in it
      a Stable-Baselines3 zip, or an RL Zoo run's folder
      an ONNX model
      hf:OWNER/REPO[@REVISION]   any of those, on the Hugging Face Hub
      py:MODULE:FACTORY          a policy written in Python
      demo:NAME                  a policy that comes with rollpack: pong, hopper or doom
      expert                     the scripted expert of a Meta-World or BabyAI task
      random

    Run the same command again to finish an interrupted dataset. Ask for more episodes or steps to grow a finished one.
    """
    started = time.monotonic()
    from rollpack.recipes.request import overrides_of, parse_settings, read_request

    overrides = overrides_of(settings=parse_settings(settings), **recipe_flags)
    task_names = [name for listed in tasks for name in listed.replace(",", " ").split()]
    request = read_request(policy, overrides, task_names, trust)
    run_request(request, user_path(output), started, part, dry_run)


def run_request(
    request: "CollectRequest", folder: Path, started: float, part: str | None = None, dry_run: bool = False
) -> None:
    """Collects, and prints the outcome. `started` is when the command began, by time.monotonic."""
    from rollpack.jobs import collecting
    from rollpack.run.ids import parse_part
    from rollpack.run.progress import ProgressDisplay

    own_part = parse_part(part)
    if dry_run:
        _print_plans(request, folder)
        return
    with results_only_on_stdout():
        results = collecting.collect(request, folder, ProgressDisplay(), own_part)
    if request.is_suite:
        _print_suite_outcome(results)
        return
    [result] = results
    if result.dataset:
        work = printing.describe_work(result.work_done, started)
        printing.print_summary(folder, result.dataset, work, result.expected_digest)
        printing.print_warnings(result.dataset, prefix="  ")


def _print_suite_outcome(results: list["TaskResult"]) -> None:
    rows = [
        printing.TaskRow(each.name, each.dataset, each.expected_return, each.error, each.expected_digest)
        for each in results
    ]
    printing.print_suite(rows)
    printing.print_warnings_of_suite(rows)
    slowed = [result for result in results if printing.advice_on_reuse(result.work_done)]
    if slowed:
        advice = printing.advice_on_reuse([progress for result in slowed for progress in result.work_done])
        click.echo(f"{abridged(result.name for result in slowed)}: {advice}")
    printing.exit_if_any_failed(rows)


def _print_plans(request: "CollectRequest", folder: Path) -> None:
    from rollpack.jobs.estimates import estimate, total

    tasks, statuses = [], []
    for name, recipe in request.recipes.items():
        try:
            with results_only_on_stdout():
                resolved, estimates = estimate(recipe, folder / name, request.access)
            tasks.append((resolved, estimates))
            printing.print_plan(folder / name, resolved, estimates)
        except RollpackError as error:
            if not request.is_suite:
                raise
            click.echo(f"error: {name}: {error}", err=True)
            statuses.append(error.exit_status)
    printing.print_total(total(tasks))
    raise click.exceptions.Exit(min(statuses, default=0))
