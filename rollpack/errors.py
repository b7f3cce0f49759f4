"""The errors that rollpack raises on purpose, and the wording that they share."""

import difflib
import importlib
from collections.abc import Iterable
from types import ModuleType


class RollpackError(Exception):
    """A failure whose message is meant for the user."""

    exit_status = 1


class InputError(RollpackError, ValueError):
    """An argument, recipe, policy or folder cannot be used as given."""

    exit_status = 2


class RefusedError(InputError):
    """A file is too new, too large or unsafe. That is not damage, so nothing is rebuilt or set aside for it."""


class DatasetError(RollpackError):
    """A dataset's files are missing or damaged."""


class CollectionError(RollpackError):
    """A run failed after it had begun. What it had finished is kept."""


class LaneError(Exception):
    """Something went wrong in one row of a batch. The rollout loop knows which episode that is."""

    def __init__(self, lane: int, message: str) -> None:
        super().__init__(message)
        self.lane = int(lane)


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after its finished episodes were sealed."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


def require(holds: object, message: str) -> None:
    if not holds:
        raise InputError(f"{message}.")


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to a misspelt word, or nothing."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[nearest[0]]}?" if nearest else ""


def abridged(items: Iterable[str], most: int = 4) -> str:
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def one_line(error: BaseException) -> str:
    """Another library's exception, fit to quote in a message of ours."""
    text = " ".join(str(error).split())[:400]
    return (
        text if isinstance(error, RollpackError | LaneError) else f"{type(error).__name__}: {text}".removesuffix(": ")
    )


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs {module} ({one_line(error)}). In rollpack's checkout, run: pip install '.[{extra}]'"
        ) from error
