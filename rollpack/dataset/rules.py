"""Checks a shard's content against its digests, its spaces and the rules of the format."""

import math

import numpy as np

from rollpack.dataset import digests, spaces
from rollpack.dataset.layout import Layout, observation_columns, step_columns
from rollpack.dataset.shard import Contents, DamagedShardError, Shard, first_rows
from rollpack.dataset.spaces import Arrays
from rollpack.dataset.writer import offsets, padded_rows


def check_content(shard: Shard, contents: Contents) -> set[str]:
    """Raises DamagedShardError. Returns the observation columns that leave their bounds, as honest ones may."""
    layout, table = contents.header.layout, contents.table
    clipped = bool(contents.header.recipe["env"].get("clip_actions"))
    observation_specs = spaces.leaves(layout.observation_space, "observations")
    subject = "it"
    out_of_bounds: set[str] = set()
    try:
        _check_columns(layout)
        packed = _packed_columns(shard, layout, table)
        starts = {path: first_rows(layout.columns[path], table).tolist() for path in packed}
        for row, episode in enumerate(table):
            subject = f"episode {episode['id']} of source {contents.header.sources[episode['source']]}"
            length = int(episode["length"])
            arrays = {
                path: packed[path][starts[path][row] :][: length + column.extra_row]
                if path in packed
                else shard.episode(path, column, episode)
                for path, column in layout.columns.items()
            }
            _check_episode(arrays, episode, layout)
            for path, spec in observation_specs.items():
                if path not in packed and not layout.columns[path].stack and not spec.in_bounds(arrays[path]):
                    out_of_bounds.add(path)
        subject = "it"
        for path, spec in spaces.leaves(layout.action_space, "actions").items():
            _require(spec.in_bounds(packed[path]) or (spec.continuous and not clipped), f"has {path} out of bounds")
        out_of_bounds |= {p for p, spec in observation_specs.items() if p in packed and not spec.in_bounds(packed[p])}
    except ValueError as error:
        raise DamagedShardError(shard.path, f"is damaged: {subject} {error}") from error
    return out_of_bounds


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _check_columns(layout: Layout) -> None:
    _require("rewards" in layout.columns and layout.columns["rewards"].dtype.kind == "f", "has no rewards")
    expected = observation_columns(layout.observation_space)
    expected |= step_columns(layout.action_space, layout.columns["rewards"].dtype)
    for path, wanted in expected.items():
        _require(path in layout.columns, f"has no column {path}")
        column = layout.columns[path]
        shape = (column.stack, *column.shape) if column.stack else column.shape
        fits = (column.dtype, shape, column.extra_row) == (wanted.dtype, wanted.shape, wanted.extra_row)
        _require(fits, f"has a column {path} that does not fit its space")
    for path, column in layout.columns.items():
        _require(not column.mask or column.mask in layout.columns, f"has no mask for {path}")


def _packed_columns(shard: Shard, layout: Layout, table: np.ndarray) -> Arrays:
    step_offsets, obs_offsets = offsets(table["length"], layout)
    in_sequence = (table["step_offset"] == step_offsets).all() and (table["obs_offset"] == obs_offsets).all()
    _require(in_sequence, "has offsets that do not follow from its lengths")
    packed = {}
    for path, column in layout.columns.items():
        lengths = padded_rows(table["length"], layout) if column.image_chunk else table["length"] + column.extra_row
        stored = shard.stored(path, column)
        _require(stored is not None and stored.shape[0] == lengths.sum(), f"has the wrong number of rows in {path}")
        if not column.image_chunk:
            packed[path] = shard.rows(path, column, 0, int(lengths.sum()))
    return packed


def _check_episode(arrays: Arrays, episode: np.void, layout: Layout) -> None:
    digest = digests.episode_digest(digests.array_lines(arrays, layout.columns))
    _require(digest.encode() == episode["digest"], "does not match its digest")
    terminations, truncations = arrays["terminations"], arrays["truncations"]
    ends = terminations | truncations
    _require(ends[-1] and np.count_nonzero(ends) == 1, "does not end on its last step alone")
    same_end = terminations[-1] == episode["terminated"] and truncations[-1] == episode["truncated"]
    _require(same_end, "ends otherwise than the episode table says")
    score = math.fsum(arrays["rewards"].tolist())
    _require(math.isfinite(score) and score == episode["return"], "has rewards that do not sum to its return")
