"""The formats that rollpack imports from and exports to."""

import pkgutil
from typing import TYPE_CHECKING

from rollpack.errors import require

if TYPE_CHECKING:
    from rollpack.formats.base import DatasetFormat

# To add a format, list its class here under the name that `--to` takes. An import asks each in turn whether it
# recognises the source. The classes are given as text, so that `--help` can list them without importing any.
FORMATS = {
    "minari": "rollpack.formats.minari:MinariFormat",
    "d4rl": "rollpack.formats.d4rl:D4rlFormat",
    "rlds": "rollpack.formats.rlds:RldsFormat",
    "jat": "rollpack.formats.jat:JatFormat",
    "ogbench": "rollpack.formats.ogbench:OgbenchFormat",
    "lerobot": "rollpack.formats.lerobot:LerobotFormat",
    "robomimic": "rollpack.formats.robomimic:RobomimicFormat",
    "thin": "rollpack.formats.thin:ThinFormat",
}


def format_named(name: str) -> "type[DatasetFormat]":
    require(name in FORMATS, f"--to takes one of {', '.join(FORMATS)}, not {name}")
    return pkgutil.resolve_name(FORMATS[name])


def all_formats() -> "list[type[DatasetFormat]]":
    return [format_named(name) for name in FORMATS]
