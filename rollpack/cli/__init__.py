"""The command line. Commands parse, call and print; they import the heavy libraries only when they run."""

import logging
import os
import signal
import sys
import threading
import traceback
from typing import Any, NoReturn

import click

from rollpack.cli.collect import collect
from rollpack.cli.collect_sf import collect_sf
from rollpack.cli.curate import import_command, select
from rollpack.cli.derive import export, push, replay, report, video
from rollpack.cli.inspect import info, verify
from rollpack.cli.listing import list_command, schema
from rollpack.cli.options import help_option
from rollpack.common.signals import STOP_SIGNALS
from rollpack.errors import RollpackError, Stopped, one_line
from rollpack.version import __version__


@click.group(
    commands=[
        collect,
        collect_sf,
        import_command,
        select,
        info,
        verify,
        replay,
        report,
        video,
        export,
        push,
        list_command,
        schema,
    ],
    no_args_is_help=True,
)
@click.version_option(__version__, prog_name="rollpack")
@help_option
def rollpack() -> None:
    """Turn trained policies into offline RL and imitation datasets."""


# These control codes clear the terminal's current line, where a progress bar may be.
_CLEAR_LINE = "\r\x1b[K"
_REPEAT_SECONDS = 0.01
_COMMANDS_THAT_RESUME = ("collect", "collect-sf", "replay")


class _WarningPrinter(logging.Handler):
    """Prints each distinct warning once."""

    def __init__(self) -> None:
        super().__init__()
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        line = f"{'error' if record.levelno >= logging.ERROR else 'warning'}: {record.getMessage()}"
        if line not in self._said:
            self._said.add(line)
            click.echo(_CLEAR_LINE + line if sys.stderr.isatty() else line, err=True)


def _fail(message: str, status: int) -> NoReturn:
    if os.environ.get("ROLLPACK_TRACEBACK"):
        traceback.print_exc()
    click.echo(message, err=True)
    sys.exit(status)


def _stop(number: int, _frame: Any) -> None:
    raise Stopped(number)


def _repeat_swallowed_stop(report: Any) -> None:
    """Python drops an exception that is raised while it frees an object, so the signal is sent again."""
    if not isinstance(report.exc_value, Stopped):
        sys.__unraisablehook__(report)
        return
    threading.Timer(_REPEAT_SECONDS, os.kill, (os.getpid(), report.exc_value.signal_number)).start()


def _stop_on_signals() -> None:
    for number in STOP_SIGNALS:
        # As under nohup, a hangup or an interrupt that is being ignored stays ignored.
        if number == signal.SIGTERM or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _stop)
    sys.unraisablehook = _repeat_swallowed_stop


def main() -> None:
    for pool in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ.setdefault(pool, "1")
    logger = logging.getLogger("rollpack")
    logger.addHandler(_WarningPrinter())
    logger.propagate = False
    _stop_on_signals()
    try:
        # click's own main is bypassed, because it would turn every stop into the same "Aborted!".
        with rollpack.make_context("rollpack", sys.argv[1:]) as context:
            rollpack.invoke(context)
    except click.exceptions.Exit as done:
        sys.exit(done.exit_code)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        _fail(f"error: {error.format_message()} See --help.", error.exit_code)
    except RollpackError as error:
        _fail(f"error: {error}", error.exit_status)
    except KeyboardInterrupt as stop:
        number = getattr(stop, "signal_number", signal.SIGINT)
        resumes = getattr(stop, "is_resumable", False) or any(
            command in sys.argv[1:2] for command in _COMMANDS_THAT_RESUME
        )
        advice = " Finished episodes are kept, and the same command goes on from them." if resumes else ""
        _fail(f"Stopped.{advice}", 128 + number)
    except BrokenPipeError:
        # The reader has gone, as `head` does. Python would complain again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except OSError as error:
        _fail(f"error: {one_line(error)}", 1)
