"""Options that several commands share, and a way to keep their standard output clean."""

import contextlib
import os
import sys

import click

help_option = click.help_option("-h", "--help")
import_option = click.option(
    "--import",
    "imports",
    multiple=True,
    metavar="MODULE",
    help="A module or .py file that registers a custom environment or model. May be repeated.",
)
trust_option = click.option(
    "--trust",
    is_flag=True,
    help="Pass text in the dataset's recipe, as in env.kwargs, to the environment. Such text could name any file.",
)
workers_option = click.option(
    "--workers",
    type=int,
    metavar="W",
    help="The number of processes. Default: one for each usable core, and twice as many to collect with a GPU.",
)
compression_option = click.option(
    "--compression", metavar="gzip|zstd", help="zstd is smaller. Default: gzip, which every HDF5 tool reads."
)


def results_only_on_stdout() -> contextlib.AbstractContextManager[object]:
    """Within this, what a custom environment prints goes to standard error."""
    return contextlib.redirect_stdout(sys.stderr)


def quieten_tensorflow() -> None:
    """On some processors TensorFlow announces oneDNN, whatever its log level. RLDS has no use for oneDNN.

    Commands set this, and not the library, because it would also apply to a caller's own TensorFlow code.
    """
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
