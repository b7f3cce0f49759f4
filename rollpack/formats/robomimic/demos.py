"""What the reader and the writer both know about a demo, and what an episode remembers of the one that it was."""

import json
from dataclasses import dataclass, field
from typing import Any

from rollpack.dataset.storage import episode_metadata

# An episode's metadata has the names of the masks that it is in under the first key, and a `Demo` under the second.
MASKS, DEMO = "masks", "robomimic"
# In an export, this group of a demo has the rows for the final observation that robomimic has no place for.
FINAL_ROWS = "rollpack_final"
# This is the value of `type` in env_args for an environment of gym.make. Its observation has the key below.
GYM_TYPE, GYM_OBSERVATION = 2, "obs/flat"


@dataclass
class Demo:
    """All of a demo that is no column, so that an export can write it again. Its fields are part of the file format."""

    name: str = ""
    arrays: dict[str, str] = field(default_factory=dict)  # For each column, this has its array's name in the demo.
    repeats_last_obs: bool = False  # If true, its next_obs ended with the last observation again.
    state_width: int = 0  # `sim_state` is wider than this if another demo's states are.
    attributes: dict[str, Any] = field(default_factory=dict)
    inner_attributes: dict[str, dict[str, Any]] = field(default_factory=dict)  # These go by a group of the demo.
    small_arrays: dict[str, Any] = field(default_factory=dict)  # These do not have a row for each step.
    file_attributes: dict[str, Any] = field(default_factory=dict)  # These are of the group `data`, such as env_args.


def json_in(attributes: dict[str, Any], name: str) -> dict[str, Any]:
    """The JSON object that an attribute holds. It is empty if there is none."""
    try:
        document = json.loads(attributes[name])
    except (KeyError, TypeError, ValueError):
        return {}
    return document if isinstance(document, dict) else {}


def instruction_in(attributes: dict[str, Any], file_attributes: dict[str, Any]) -> str | None:
    """A demo's instruction. RoboCasa gives each demo its own, and LIBERO gives one to the file."""
    of_demo = json_in(attributes, "ep_meta").get("lang")
    if of_demo and isinstance(of_demo, str):
        return of_demo
    # LIBERO may have it in quotation marks, and as a list of pieces.
    return "".join(json_in(file_attributes, "problem_info").get("language_instruction") or "").strip('"') or None


def as_plain(values: dict[str, Any]) -> dict[str, Any]:
    """The values as an episode's metadata has them, with lists for arrays and text for bytes."""
    plain = episode_metadata.decode(episode_metadata.encode(values))
    return {name: value for name, value in plain.items() if value is not None}
