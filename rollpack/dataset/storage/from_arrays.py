"""Writes episodes that already exist as arrays. It needs no simulator, no policy and no recipe."""

import re
import secrets
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rollpack.common import versions
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.provenance import SOURCE_NAME, Provenance
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import content_checks, files
from rollpack.dataset.storage.encoding import EncodedEpisode, ImageEncoder, encode_episode
from rollpack.dataset.storage.manifest import write_manifest
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.dataset.storage.spool import Spool
from rollpack.errors import InputError, abridged, require

NO_SEED = -1


class EpisodeArrays(NamedTuple):
    columns: Arrays  # There is one for each column of the layout. A stacked column is given as single frames.
    seed: int = NO_SEED


def write_dataset(
    folder: Path,
    layout: Layout,
    sources: Mapping[str, Collection[EpisodeArrays]],
    *,
    env_id: str | None = None,
    compression: str = "gzip",
    shard_bytes: int = 2**26,
) -> None:
    """Writes a dataset that appears whole or not at all. Each source's episodes get the ids 0, 1, 2 and so on.

    Episodes are taken one at a time, so a source that loads them as it is iterated keeps memory bounded.
    """
    files.require_vacant(folder)
    require(sources, "There are no episodes to write")
    for name, episodes in sources.items():
        require(re.fullmatch(SOURCE_NAME, name), f"A source's name has up to 64 letters, digits and _.-, not {name!r}")
        require(len(episodes), f"Source {name} has no episodes")
    provenance = Provenance.without_recipe({name: len(episodes) for name, episodes in sources.items()}, env_id)
    # There is no recipe to hash. A random identity still keeps another dataset's shards from being taken for these.
    header = Header(secrets.token_hex(32), provenance, layout)

    with files.appearing_whole(folder) as temporary:
        (temporary / files.SHARDS).mkdir(parents=True)
        for name, episodes in sources.items():
            writer = ShardWriter(temporary, header, name, compression, versions.current([]))
            written = 0
            for episode in episodes:
                try:
                    writer.add(encode_arrays(layout, written, episode, compression))
                except ValueError as error:
                    raise InputError(f"Episode {written} of source {name} {error}.") from error
                written += 1
                if writer.pending_bytes >= shard_bytes:
                    writer.seal()
            writer.seal()
            require(written == len(episodes), f"Source {name} said that it has {len(episodes)} episodes, not {written}")
        scanner = ShardScanner(temporary, header, None)
        scanner.scan(Scrutiny.TABLES)
        scanner.raise_if_damaged()
        write_manifest(temporary, scanner.dataset())


def encode_arrays(layout: Layout, episode_id: int, episode: EpisodeArrays, compression: str) -> EncodedEpisode:
    """Raises ValueError, with the rest of a sentence about the episode, where it breaks a rule of the format."""
    _check_fit(layout, episode.columns)
    content_checks.check_steps(episode.columns)
    content_checks.check_discrete_actions(layout, episode.columns)
    packed: Arrays = {}
    images: dict[str, ImageEncoder] = {}
    spool = Spool()
    for path, column in layout.columns.items():
        if column.image_chunk:
            images[path] = ImageEncoder(column, compression, spool)
            for frame in episode.columns[path]:
                images[path].append(frame)
        else:
            # It is copied, because the caller may reuse its arrays before the shard is sealed.
            packed[path] = np.array(episode.columns[path])
    return encode_episode(episode_id, episode.seed, packed, {}, images, layout.columns, {})


def _check_fit(layout: Layout, arrays: Arrays) -> None:
    """Nothing is cast, so that what is stored is exactly what was given."""
    missing = layout.columns.keys() - arrays.keys()
    if missing:
        raise ValueError(f"lacks {abridged(sorted(missing))}")
    unknown = arrays.keys() - layout.columns.keys()
    if unknown:
        raise ValueError(f"has {abridged(sorted(unknown))}, which the layout lacks")
    length = arrays["rewards"].size
    if not length:
        raise ValueError("has no steps")
    for path, column in layout.columns.items():
        array, shape = arrays[path], (column.row_count(length), *column.shape)
        if array.shape != shape or array.dtype != column.dtype:
            raise ValueError(f"has {path} as {array.dtype}{list(array.shape)}, not {column.dtype}{list(shape)}")
