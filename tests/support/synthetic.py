"""Datasets of random arrays, written by the real writer, with the arrays kept to compare."""

from dataclasses import replace

import numpy as np
from hypothesis import strategies as st

from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Spec
from rollpack.dataset.storage.encoding import ImageEncoder, encode_episode
from rollpack.dataset.storage.manifest import write_manifest
from rollpack.dataset.storage.scanner import Scrutiny, ShardScanner
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.dataset.storage.spool import Spool

_shapes = st.lists(st.integers(1, 4), max_size=3).map(tuple)
_dtypes = st.sampled_from(["f2", "f4", "f8", "i1", "u1", "i2", "i4", "i8", "?"]).map(np.dtype)
_images = st.sampled_from([(32, 32), (3, 20, 21), (110, 110, 3)]).map(lambda shape: Spec(shape, np.dtype("u1")))
any_space = st.recursive(
    st.builds(Spec, _shapes, _dtypes) | _images,
    lambda children: (
        st.lists(children, min_size=1, max_size=3).map(tuple)
        | st.dictionaries(st.text("ab/.% é0", min_size=1, max_size=3), children, min_size=1, max_size=3)
    ),
    max_leaves=4,
)
VECTOR, SCALAR = Spec((3,), np.dtype("f4")), Spec((), np.dtype("i8"))


def layout_of(observation_space, action_space=SCALAR):
    layout = Layout.of_spaces(observation_space, action_space, np.dtype("f4"))
    return layout.with_columns({"infos/lives": Column(np.dtype("i4"))})


def stacked_layout(padding):
    frames = Column(np.dtype("u1"), (32, 32), extra_row=True, image_chunk=16, stack=3, stack_padding=padding)
    return layout_of(Spec((3, 32, 32), np.dtype("u1"))).with_columns({"observations": frames})


any_layout = st.builds(layout_of, any_space, any_space) | st.sampled_from(["repeat", "zeros"]).map(stacked_layout)


def random_episode(layout, length, random):
    """An episode's columns by path, with frames not stacked."""
    arrays = {}
    for path, column in layout.columns.items():
        shape = (column.row_count(length), *column.shape)
        values = random.integers(2, size=shape) if column.dtype == bool else random.uniform(0, 100, shape).round(3)
        arrays[path] = values.astype(column.dtype)
    arrays["rewards"] = random.normal(0, 2, length).astype("f4")
    arrays["infos/lives"] = random.choice([0, 1, 2, 2, 2, 2], length).astype("i4")
    terminated, truncated = [(True, False), (False, True), (True, True)][random.integers(3)]
    is_last = np.arange(length) == length - 1
    return arrays | {"terminations": is_last & terminated, "truncations": is_last & truncated}


def as_read(layout, arrays):
    """The same columns with frames stacked, as a reader should give them."""
    column = layout.columns.get("observations")
    if column is None or not column.stack:
        return arrays
    frames = list(arrays["observations"])
    padding = frames[0] if column.stack_padding == "repeat" else np.zeros_like(frames[0])
    padded = [padding] * (column.stack - 1) + frames
    return arrays | {"observations": np.array([padded[step : step + column.stack] for step in range(len(frames))])}


def encoded(layout, episode_id, arrays, compression):
    """Its seed is its id."""
    images = {
        path: ImageEncoder(column, compression, Spool())
        for path, column in layout.columns.items()
        if column.image_chunk
    }
    for path, encoder in images.items():
        for frame in arrays[path]:
            encoder.append(frame)
    packed = {path: rows for path, rows in arrays.items() if path not in images}
    return encode_episode(episode_id, episode_id, packed, {}, images, layout.columns, {})


def write(folder, layout, lengths, per_shard=3, compression="gzip", source="default"):
    """Spreads episodes over shards in a random order, as workers do. Returns them as a reader should give them."""
    provenance = Provenance.without_recipe({source: len(lengths)}, None, Origin())
    header = Header("synthetic", replace(provenance, in_written_order=False), layout)
    random = np.random.default_rng(len(lengths))
    episodes = [random_episode(layout, length, random) for length in lengths]
    (folder / "shards").mkdir(parents=True)
    writer = ShardWriter(folder, header, source, compression, {})
    for count, episode_id in enumerate(random.permutation(len(lengths)).tolist(), 1):
        writer.add(encoded(layout, episode_id, episodes[episode_id], compression))
        if count % per_shard == 0:
            writer.seal()
    writer.seal()
    scanner = ShardScanner(folder, header, None)
    scanner.scan(Scrutiny.TABLES)
    write_manifest(folder, scanner.dataset())
    return [as_read(layout, arrays) for arrays in episodes]


def nested(layout, arrays, name):
    return spaces.nest(layout.observation_space if name == "observations" else layout.action_space, name, arrays)
