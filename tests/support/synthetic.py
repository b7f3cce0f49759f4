"""Datasets made from random arrays, through the real recorder and writer, with the arrays kept to compare."""

import numpy as np
from hypothesis import strategies as st

from rollpack.collectors.recorder import Recorder
from rollpack.collectors.seeds import Ticket
from rollpack.dataset import spaces
from rollpack.dataset.header import Header
from rollpack.dataset.inventory import Depth, Inventory
from rollpack.dataset.layout import Column, Layout, observation_columns, step_columns
from rollpack.dataset.manifest import publish
from rollpack.dataset.spaces import Spec
from rollpack.dataset.writer import ShardWriter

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
    columns = observation_columns(observation_space) | step_columns(action_space, np.dtype("f4"))
    return Layout(observation_space, action_space, columns | {"infos/lives": Column(np.dtype("i4"))})


def stacked_layout(padding):
    layout = layout_of(Spec((3, 32, 32), np.dtype("u1")))
    layout.columns["observations"] = Column(np.dtype("u1"), (32, 32), True, 16, 3, padding)
    return layout


def write(folder, layout, lengths, per_shard=3, compression="gzip", source="default"):
    """Returns each episode's columns, by path, as a reader should give them."""
    recipe = {"env": {"id": "Made-v0"}, "sources": {source: {"episodes": len(lengths)}}}
    header, random = Header("made up", recipe, layout), np.random.default_rng(len(lengths))
    (folder / "shards").mkdir(parents=True)
    writer, recorder = ShardWriter(folder, header, source, compression, {}), Recorder(layout, 2, compression)
    episodes = {}
    for count, episode_id in enumerate(random.permutation(len(lengths)).tolist(), 1):
        length = lengths[episode_id]
        episodes[episode_id] = arrays = {
            path: random.uniform(0, 2 if each.dtype == bool else 100, (length + each.extra_row, *each.shape))
            .round(0 if each.dtype == bool else 3)
            .astype(each.dtype)
            for path, each in layout.columns.items()
        }
        arrays["rewards"] = random.normal(0, 2, length).astype("f4")
        arrays["infos/lives"] = random.choice([0, 1, 2, 2, 2, 2], length).astype("i4")
        ending = [(True, False), (False, True), (True, True)][random.integers(3)]
        for path, flag in zip(("terminations", "truncations"), ending, strict=True):
            arrays[path] = (np.arange(length) == length - 1) & flag
        first = {path: arrays[path][0] for path, each in layout.columns.items() if each.extra_row}
        recorder.begin(1, Ticket(episode_id, episode_id, 0), {path: np.asarray(row) for path, row in first.items()})
        for step in range(length):
            recorder.record(np.array([1]), {p: a[step + (p in first)][None] for p, a in arrays.items()}, None)
        writer.add(recorder.finish(1, *ending))
        if count % per_shard == 0:
            writer.seal()
        if depth := layout.columns.get("observations", Column(np.dtype(bool))).stack:
            frames = list(arrays["observations"])
            frames = [frames[0] * (layout.columns["observations"].stack_padding == "repeat")] * (depth - 1) + frames
            arrays["observations"] = np.array([frames[step : step + depth] for step in range(length + 1)])
    writer.seal()
    inventory = Inventory(folder, header, None)
    inventory.scan(Depth.TABLES)
    publish(folder, inventory.catalog())
    return [episodes[episode_id] for episode_id in range(len(lengths))]


def nested(layout, arrays, name):
    return spaces.nest(layout.observation_space if name == "observations" else layout.action_space, name, arrays)
