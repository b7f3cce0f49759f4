"""rollpack list, rollpack schema"""

import contextlib
import json
import sys
from typing import Any

import click

from rollpack.cli import output as out
from rollpack.cli.options import help_option, import_option


@click.command("list")
@click.argument("experiment", required=False)
@click.option("--episodes", type=click.IntRange(0), default=8, show_default=True, help="Sampled for each checkpoint.")
@click.option("--env", metavar="ID", help="Default: the policy's own.")
@import_option
@help_option
def list_command(experiment: str | None, episodes: int, **flags: Any) -> None:
    """Show the tasks and bundled policies, or an experiment's checkpoints with a sampled return."""
    if experiment is None:
        _list_tasks()
        return
    from rollpack.jobs.checkpoints import survey_checkpoints

    with contextlib.redirect_stdout(sys.stderr):
        found = survey_checkpoints(experiment, episodes, flags)
    rows: list[tuple[str, ...]] = [("checkpoint", "training steps", f"return of {episodes} episodes")]
    for each in found:
        steps = "-" if each.training_steps is None else f"{each.training_steps:,}"
        rows.append((each.name, steps, out.return_text(each.returns)))
    out.print_table(rows, right=(1, 2))


def _list_tasks() -> None:
    from rollpack.envs import names
    from rollpack.policies.stores import demo_names

    click.echo("Bundled policies")
    out.print_table([[name] for name in (*demo_names(), "random")], indent="  ")
    click.echo("\nMuJoCo tasks (the v5 ids work too)")
    out.print_table(list(names.MUJOCO_TASKS.items()), indent="  ")
    click.echo("\nAtari tasks (the NoFrameskip-v4 ids work too)")
    games = [(name, f"ALE/{rom.title().replace('_', '')}-v5") for name, rom in names.ATARI_TASKS.items()]
    out.print_table(games, indent="  ")
    click.echo("\nAny other Gymnasium id runs through the general collector.")


@click.command()
@help_option
def schema() -> None:
    """Print the JSON Schema of recipes, for editors."""
    from rollpack.jobs.recipe import json_schema

    click.echo(json.dumps(json_schema(), indent=1))
