"""Lets the thin files of rollpack 0.1 expand, even where the same recipe gives other episodes today."""

import copy
import functools
from typing import Any

from rollpack.collectors.base import Collector
from rollpack.collectors.gymnasium import GymnasiumCollector
from rollpack.envs.resizing import resize_in_floats

_FIRST_REVISION_OF_0_2 = 4


def as_it_was(collector: Collector, env_table: dict[str, Any], versions: dict[str, str]) -> Collector:
    """`env_table` and `versions` are what the thin file has recorded."""
    if int(versions.get("numerics", 1)) >= _FIRST_REVISION_OF_0_2:
        return collector
    collector = copy.copy(collector)
    if isinstance(collector, GymnasiumCollector):
        collector.mends_endings = False
    pixels = collector.probes.get("pixels")
    read: Any = pixels.read if pixels else None
    is_resized = isinstance(read, functools.partial)
    if pixels and is_resized and env_table.get("portable_resize"):
        pixels = pixels._replace(read=functools.partial(read, resize=resize_in_floats))
        collector.probes = collector.probes | {"pixels": pixels}
    return collector
