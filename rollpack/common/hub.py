"""What policies and datasets on the Hugging Face Hub share: references, the client and clear errors."""

import importlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from rollpack.errors import InputError, RollpackError, import_extra, one_line

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_TRANSIENT_STATUSES = (408, 429, 500, 502, 503, 504)
# These are the seconds to wait before each new try, where the Hub does not say. A lost connection gets the first two.
_WAITS = (1, 2, 4, 8, 16)
_TRIES_WITHOUT_AN_ANSWER = 2
_LONGEST_WAIT_SECONDS = 900
_NAME = r"\w[\w.-]*"
_REFERENCE = re.compile(
    rf"(?:hf:)?(?P<repository>{_NAME}/{_NAME})(?:/(?P<task>{_NAME}(?:/{_NAME})*))?(?:@(?P<revision>\S+))?"
)


class HubReference(NamedTuple):
    """The parts of a reference such as hf:OWNER/NAME/TASK@REVISION."""

    repository: str
    task: str  # It is empty unless the reference names one task of a suite, or the path of something to import.
    revision: str


def client() -> Any:
    """The `huggingface_hub` module, with its progress bars and warnings turned off."""
    library = import_extra("huggingface_hub", "hub", "The Hugging Face Hub")
    utilities = importlib.import_module("huggingface_hub.utils")
    utilities.disable_progress_bars()
    utilities.logging.set_verbosity_error()
    return library


def parse(reference: str) -> HubReference:
    match = _REFERENCE.fullmatch(reference)
    if match is None:
        raise InputError(f"{reference} is not of the form hf:OWNER/NAME or hf:OWNER/NAME@REVISION.")
    return HubReference(match["repository"], match["task"] or "", match["revision"] or "main")


def _chain_of(error: BaseException) -> list[BaseException]:
    """An error and its causes. The client wraps the Hub's answer in other errors, such as one about its cache."""
    chain = [error]
    while chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    return chain


def _response_in(error: BaseException) -> Any:
    responses = [getattr(each, "response", None) for each in _chain_of(error)]
    return next((response for response in responses if hasattr(response, "status_code")), None)


def is_refusal(error: Exception) -> bool:
    """Whether the Hub has answered with a refusal, rather than being busy or out of reach."""
    return getattr(_response_in(error), "status_code", None) in (401, 403, 404)


def _reason_in(error: Exception) -> str:
    """The status of the Hub's answer, and its own words if it has any."""
    messages = filter(None, (getattr(each, "server_message", None) for each in _chain_of(error)))
    words = " ".join(next(messages, "").split())[:400].rstrip(".")
    status = f"status {_response_in(error).status_code}"
    return f"{status}: {words}" if words and not words.startswith("<") else status


def _seconds_to_wait(error: Exception, failures: int) -> float | None:
    """How long to wait before trying again, or None where that is of no use. `failures` counts earlier ones."""
    response = _response_in(error)
    if response is None:
        # The client has used several HTTP libraries, each with classes of its own.
        names = {kind.__name__ for each in _chain_of(error) for kind in type(each).__mro__}
        is_lost = names & {"TransportError", "ConnectionError", "Timeout"} and "OfflineModeIsEnabled" not in names
        return _WAITS[failures] if is_lost and failures < _TRIES_WITHOUT_AN_ANSWER else None
    if response.status_code not in _TRANSIENT_STATUSES or failures >= len(_WAITS):
        return None
    stated = re.fullmatch(r"(\d+)", response.headers.get("Retry-After", ""))
    stated = stated or re.search(r"\br=0;\s*t=(\d+)", response.headers.get("RateLimit", ""))
    seconds = int(stated[1]) if stated else _WAITS[failures]
    return seconds if seconds <= _LONGEST_WAIT_SECONDS else None


def with_retries(action: Callable[[], Result], progress: Callable[[], object] = lambda: None) -> Result:
    """Tries again while the Hub is busy. It goes on for as long as what `progress` gives keeps changing."""
    failures, reached = 0, None
    while True:
        try:
            return action()
        except Exception as error:
            earlier, reached = reached, progress()
            failures = failures if reached == earlier else 0
            seconds = _seconds_to_wait(error, failures)
            if seconds is None:
                raise
            if _response_in(error) is not None:
                log.warning("The Hub is busy (%s). Trying again in %d s.", _reason_in(error), seconds)
        failures += 1
        time.sleep(seconds)


@contextmanager
def explaining_errors(reference: str) -> Iterator[None]:
    """Turns the client's exceptions into errors that say what to do."""
    errors = import_extra("huggingface_hub.errors", "hub", "The Hugging Face Hub")
    try:
        yield
    except RollpackError:
        raise
    except errors.GatedRepoError as error:
        raise InputError(f"{reference} is gated. Ask for access on its page, then run `hf auth login`.") from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{reference} has no such revision. Check it, or leave it out.") from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise InputError(
            f"{reference} does not exist, or is private. Check the name, or run `hf auth login`."
        ) from error
    except Exception as error:
        raise _explained(error, reference) from error


def _explained(error: Exception, reference: str) -> RollpackError:
    response = _response_in(error)
    if response is None:
        cause = one_line(error.__cause__ or error)[:300]
        if isinstance(error, ValueError) and not error.__cause__:  # That is how the client passes on a refused file.
            return RollpackError(f"The Hub did not accept {reference} ({cause}).")
        return RollpackError(f"Cannot reach the Hub for {reference} ({cause}). Check the network and HF_HUB_OFFLINE.")
    reason = _reason_in(error)
    if response.status_code in _TRANSIENT_STATUSES:
        return RollpackError(f"The Hub is too busy for {reference} ({reason}). Run the same command again later.")
    if not is_refusal(error):
        return RollpackError(f"The Hub did not accept {reference} ({reason}).")
    # A full quota is a 403 too, and logging in again would not help with that.
    is_explained = response.status_code == 403 and ":" in reason
    advice = "" if is_explained else " Check the name, and run `hf auth login`."
    return InputError(f"The Hub refused {reference} ({reason}).{advice}")
