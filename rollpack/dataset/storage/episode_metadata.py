"""Facts about a whole episode, such as the info of its reset. They are stored as JSON, and are in no digest."""

import json
from collections.abc import Sequence
from typing import Any

import h5py
import numpy as np

from rollpack.common.documents import parse_json
from rollpack.dataset.storage import hdf5

RESET_INFO = "reset_info"
# This has the episode's task as a sentence.
INSTRUCTION = "instruction"
# This has the other fields of an imported row that only gave the final observation.
FINAL_INFO = "final_info"
# In a recording, this has the number of steps that had been taken when the episode ended, earlier runs included.
RUN_STEPS = "run_steps"
# The first array holds the JSON of a shard's episodes, one after the other. The second says where each one's ends.
TEXT, ENDS = "metadata/text", "metadata/ends"


def encode(metadata: dict[str, Any]) -> bytes:
    """The metadata as JSON. Arrays become lists, and a value that JSON cannot hold becomes null."""
    if not metadata:
        return b""
    return json.dumps(metadata, default=_plain, skipkeys=True, separators=(",", ":")).encode()


def require_storable(metadata: Any) -> None:
    """Raises ValueError, with the rest of a sentence about the episode, where `encode` would lose something."""

    def plain(value: Any) -> Any:
        converted = _plain(value)
        if converted is None:
            raise TypeError(f"it has a {type(value).__name__}")
        return converted

    try:
        json.dumps(metadata, default=plain)
    except (TypeError, ValueError) as error:
        raise ValueError(f"has metadata that JSON cannot hold ({error})") from None


def decode(text: bytes) -> dict[str, Any]:
    return parse_json(text, "an episode's metadata") if text else {}


def write(file: h5py.File, texts: Sequence[bytes], compression: str) -> None:
    if any(texts):
        hdf5.write_array(file, TEXT, np.frombuffer(b"".join(texts), np.uint8), compression)
        hdf5.write_array(file, ENDS, np.cumsum([len(text) for text in texts], dtype=np.int64), compression)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, np.floating):  # `tolist` would leave a long double as it is.
        return float(value)
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else None
