"""Options that several commands share."""

import click

help_option = click.help_option("-h", "--help")
import_option = click.option(
    "--import", "imports", multiple=True, metavar="MODULE", help="Registers a custom environment or model."
)
trust_option = click.option(
    "--trust", is_flag=True, help="Let text in the recorded env.kwargs, which may name a file, reach the environment."
)
