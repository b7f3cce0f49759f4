"""The errors that rollpack raises on purpose, and helpers for wording them."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import ModuleType


class RollpackError(Exception):
    """The base of every error that rollpack raises on purpose. Its message is meant for the user.

    Warnings are not raised. They go to the standard logger named `rollpack`.
    """

    exit_status = 1


class InputError(RollpackError, ValueError):
    """An argument, recipe, policy or folder cannot be used as given. This is also a `ValueError`."""

    exit_status = 2


class RefusedError(InputError):
    """A file is too new, too large or unsafe to read. It is not damaged, so rollpack does not try to repair it."""


class MissingExtraError(InputError):
    """A library that one of rollpack's extras installs cannot be imported."""


class UntrustedCodeError(InputError):
    """A policy's files have code of their own, and the user has not said that it may run."""


class UnknownEnvironmentError(InputError):
    """No environment is registered under the id that was given."""


class DatasetError(RollpackError):
    """A dataset's files are missing or damaged."""


class CollectionError(RollpackError):
    """A collection failed after it had begun, or its digest is not the recipe's `expected_digest`.

    The episodes that it had finished are kept.
    """


class DigestMismatchError(CollectionError):
    """A dataset is complete, but its digest is not the one that its recipe expects."""


class LaneError(Exception):
    """Something went wrong in one lane. The rollout loop turns this into an error that names the lane's episode."""

    def __init__(self, lane: int, message: str) -> None:
        super().__init__(message)
        self.lane = int(lane)


class GaveUp(Exception):
    """A task's expert cannot go on. Its episode takes one last step, with `idle_action`, and is truncated there."""

    def __init__(self, idle_action: int) -> None:
        super().__init__(idle_action)
        self.idle_action = idle_action


class Stopped(KeyboardInterrupt):
    """A signal ended the command. A collection has first written the episodes that it had finished."""

    def __init__(self, signal_number: int, is_resumable: bool = False) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number
        self.is_resumable = is_resumable


def require(condition: object, message: str) -> None:
    """Raises InputError unless the condition holds. The message is given without its full stop."""
    if not condition:
        raise InputError(f"{message}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word. It is empty if no choice is near."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]}?" if nearest else ""


def abridged(items: Iterable[str], most: int = 4) -> str:
    """The first few items, as in "a, b and 7 more"."""
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def one_line(error: BaseException) -> str:
    """An exception as one short line, to quote in a message. Another library's exception is named by its type."""
    text = " ".join(str(error).split())[:400]
    if isinstance(error, RollpackError | LaneError):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


@contextmanager
def blaming_input(message: str) -> Iterator[None]:
    """Turns an exception that is not rollpack's own into an InputError, in code that works on a user's files."""
    try:
        yield
    except RollpackError:
        raise
    except Exception as error:
        raise InputError(f"{message}: {one_line(error)}") from error


def install_hint(extra: str) -> str:
    return f"In rollpack's checkout, run: pip install '.[{extra}]'"


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a library that only one of rollpack's extras installs. `purpose` begins the error message."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(f"{purpose} needs {module} ({one_line(error)}). {install_hint(extra)}") from error
