"""The commands `list` and `schema`, which show the tasks, checkpoints and keys that a recipe can use."""

import json

import click

from rollpack.cli import printing
from rollpack.cli.options import help_option, import_option, results_only_on_stdout


@click.command("list", short_help="List the built-in tasks, or an experiment's checkpoints.")
@click.argument("experiment", required=False)
@click.option(
    "--episodes",
    type=click.IntRange(0),
    default=8,
    show_default=True,
    help="How many episodes to play with each checkpoint. With 0, none are played.",
)
@click.option("--env", metavar="ID", help="The environment to play in. Default: what the policy was trained on.")
@import_option
@help_option
def list_command(experiment: str | None, episodes: int, env: str | None, imports: tuple[str, ...]) -> None:
    """List the built-in tasks and policies, or an experiment's checkpoints.

    Given an EXPERIMENT, it plays a few episodes with each checkpoint and shows their return.
    """
    if experiment is None:
        _list_tasks()
        return
    from rollpack.jobs.checkpoint_scores import score_checkpoints
    from rollpack.recipes.request import overrides_of

    with results_only_on_stdout():
        scores = score_checkpoints(experiment, episodes, overrides_of(env=env, imports=imports))
    rows = [("checkpoint", "training steps", f"return of {episodes} episodes")]
    for score in scores:
        steps = "-" if score.training_steps is None else f"{score.training_steps:,}"
        rows.append((score.name, steps, printing.return_text(score.returns)))
    printing.print_table(rows, right_aligned=(1, 2))


def _list_tasks() -> None:
    from rollpack.collectors.registry import FAMILIES
    from rollpack.policies.references import EXPERT, RANDOM, demo_names

    click.echo("Bundled policies")
    printing.print_table([[name] for name in (*demo_names(), EXPERT, RANDOM)], indent="  ")
    for family in FAMILIES:
        task_list = family.task_list()
        if task_list:
            click.echo(f"\n{task_list.title}")
            printing.print_table(list(task_list.tasks.items()), indent="  ")
    click.echo("\nAny other Gymnasium id works too.")


@click.command()
@help_option
def schema() -> None:
    """Print the JSON Schema of recipes, for completion in an editor."""
    from rollpack.recipes.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=1))
