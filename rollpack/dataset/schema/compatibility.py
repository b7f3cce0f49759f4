"""All that rollpack knows of data that an older version has stored. tests/dataset/frozen/ holds samples of it.

rollpack writes the newest format version alone. Each version only adds to the one before, so one reader opens them all,
and a folder that has grown may hold shards of several:

1. Collected datasets.
2. Imports and selections, which have an origin in the place of a recipe. Text, and stacks of any observation.
3. Episodes that lack their final observation. Imports without rewards. A column for each of several cameras.
   Recordings, which have no budget.
"""

import re
from collections.abc import Mapping
from typing import Any

from rollpack.errors import RefusedError
from rollpack.version import __version__

FORMAT_VERSION = 3

# Stored recipes may have these keys. Every Atari game has the frames that `portable_resize` asks for. A source with
# `noise_before_tanh` is read and replayed as any other, but its dataset cannot grow, since its episodes would differ.
_RETIRED_KEYS = ("portable_resize", "noise_before_tanh")
# From this NUMERICS_REVISION on, final observations are mended, and all pictures are resized in one way.
_REVISION_OF_MENDED_ENDINGS = 4


def check_format_version(version: Any, origin: object) -> None:
    """Raises RefusedError for a version that is too new, and ValueError for a malformed one."""
    if type(version) is not int or version < 1:
        raise ValueError("it has no valid format version")
    if version > FORMAT_VERSION:
        raise RefusedError(
            f"{origin} has format version {version}, and rollpack {__version__} reads up to version "
            f"{FORMAT_VERSION}. Upgrade rollpack."
        )


def without_retired_keys(table: Any) -> Any:
    """One table of a stored recipe, without the keys that no recipe has any more. Any other value passes through."""
    if not isinstance(table, dict):
        return table
    return {key: value for key, value in table.items() if key not in _RETIRED_KEYS}


def with_detail_of_pictures(recipe: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe that says how its pictures were drawn. Without `record.pixels.detail`, they have all of it."""
    record = recipe.get("record")
    if not isinstance(record, dict) or not isinstance(record.get("pixels"), dict):
        return recipe
    pixels = record["pixels"]
    return recipe | {"record": record | {"pixels": pixels | {"detail": pixels.get("detail", "full")}}}


def has_unmended_endings(versions: Mapping[str, str]) -> bool:
    """Whether episodes with these versions end as the environment gave them, even if it had already reset itself.

    A thin file must expand to the very bits that were collected, so its replay has to do the same.
    """
    return int(versions.get("numerics", 1)) < _REVISION_OF_MENDED_ENDINGS


def has_pixels_resized_in_floats(env_table: Mapping[str, Any], versions: Mapping[str, str]) -> bool:
    """Whether the `pixels` of these episodes were resized in floats at every ratio, as a thin file's must be again."""
    return has_unmended_endings(versions) and bool(env_table.get("portable_resize"))


def may_be_falsely_truncated(terminated: bool, truncated: bool) -> bool:
    """Whether a stored episode's truncation is in doubt. Some stored copies have both flags wherever one terminated."""
    return terminated and truncated


def with_marked_passages(card: str, passages: Mapping[str, str]) -> str:
    """A card whose passages have no marks, with these in their places. Whatever its owner has added stays.

    Left as they are, its figures would go stale, and its recipe could pass on the paths of its owner's machine.
    """
    text_block = _code_block("text")
    unmarked = [
        (r"Whole episodes for offline RL and imitation learning, in format version \d+\. It is \S+\.\n+", ""),
        (r"\| *Episodes *\| *Steps *\| *Return *\| *Digest *\|\n[-| ]+\n\|.*`[0-9a-f]{64}` *\|", passages["summary"]),
        (_code_block("text", "terminations: T rows of bool"), passages["columns"]),
        (rf"Where its episodes came from:\n\n{text_block}\n+", ""),
        (rf"\*\*It is not reproducible\.\*\* Collecting its recipe again .*\n\n{text_block}\n+", ""),
        (r"`rollpack collect recipe\.toml -o NEW` makes it again.*(libraries|alike)\.\n+", ""),
        (r"(It has no recipe, so rollpack .* again|Its episodes were selected from .* were made)\.\n+", ""),
        (rf"Collecting its recipe imports and runs this code, so read it first:\n\n{text_block}\n+", ""),
        (_code_block("toml", r"\[record\]\ndistribution = ") + r"\n+", ""),
        (_code_block("json", r'(\[\]\n|  "rollpack": .*\n  "(numerics|cpu)")'), passages["making"]),
    ]
    # All are found before any is replaced, so that no pattern meets the new text.
    matches = [(found, new) for pattern, new in unmarked if (found := re.search(pattern, card, re.MULTILINE))]
    for found, new in sorted(matches, key=lambda match: -match[0].start()):
        card = card[: found.start()] + new + card[found.end() :]
    return card


def _code_block(language: str, telltale: str = "") -> str:
    """A pattern for a code block in which some line begins with `telltale`."""
    lines = r"(?:(?!(?P=fence)$).*\n)*"
    return rf"(?P<fence>`{{3,}}){language}\n(?={lines}{telltale}){lines}(?P=fence)$"
