"""What policies and datasets on the Hugging Face Hub share: references, the client and clear errors."""

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rollpack.errors import InputError, RollpackError, import_extra, one_line

_REFERENCE = re.compile(r"(?:hf:)?(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<task>\w[\w.-]*))?(?:@(?P<revision>\S+))?")


class HubReference(NamedTuple):
    repository: str
    task: str  # It is empty unless the reference names one task of a suite.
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


def is_refusal(error: Exception) -> bool:
    """Whether the Hub has answered with a refusal, rather than being out of reach."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None) in (401, 403, 404)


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
        cause = one_line(error.__cause__ or error)[:160]
        if is_refusal(error):
            raise InputError(
                f"The Hub refused {reference} ({cause}). Check the name, and run `hf auth login`."
            ) from error
        raise RollpackError(
            f"Cannot reach the Hub for {reference} ({cause}). Check the network and HF_HUB_OFFLINE."
        ) from error
