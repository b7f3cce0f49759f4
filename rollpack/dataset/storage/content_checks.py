"""Checks a shard's content against its digests, its spaces and the rules of the format.

A broken rule is a ValueError whose text completes a sentence about the shard or the episode.
"""

import math

import numpy as np

from rollpack.dataset.schema import digests
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.dataset.storage.episode_table import first_rows
from rollpack.dataset.storage.shard import DamagedShardError, Shard, ShardMetadata


def check_content(shard: Shard, metadata: ShardMetadata) -> set[str]:
    """Raises DamagedShardError. Returns the observation columns that leave their bounds, which is not damage."""
    header, table = metadata.header, metadata.table
    layout = header.layout
    packed_specs: dict[str, Spec] = {}
    image_specs: dict[str, Spec] = {}
    out_of_bounds: set[str] = set()
    subject = "it"
    try:
        _check_columns(layout)
        packed = _read_packed_columns(shard, layout, table)
        for path, spec in layout.observation_specs.items():
            if path in packed:
                packed_specs[path] = spec
            elif not layout.columns[path].stack:
                image_specs[path] = spec
        starts = {path: first_rows(layout.columns[path], table).tolist() for path in packed}
        for row, episode in enumerate(table):
            subject = f"episode {episode['id']} of source {header.source_names[episode['source']]}"
            length = int(episode["length"])
            arrays = {}
            for path, column in layout.columns.items():
                if path in packed:
                    start = starts[path][row]
                    arrays[path] = packed[path][start : start + column.row_count(length)]
                else:
                    arrays[path] = shard.read_episode(path, column, episode)
            _check_episode(arrays, episode, layout)
            out_of_bounds.update(_out_of_bounds(image_specs, arrays))
        subject = "it"
        check_actions(layout, packed, header.provenance.actions_clipped)
    except ValueError as error:
        raise DamagedShardError(shard.path, f"is damaged: {subject} {error}") from error
    return out_of_bounds.union(_out_of_bounds(packed_specs, packed))


def check_steps(arrays: Arrays) -> None:
    """The rules for one episode's flags and rewards."""
    ends = arrays["terminations"] | arrays["truncations"]
    _require(ends[-1] and np.count_nonzero(ends) == 1, "does not end on its last step alone")
    _require(np.isfinite(arrays["rewards"]).all(), "has a reward that is NaN or infinite")


def check_actions(layout: Layout, arrays: Arrays, clipped: bool) -> None:
    """Continuous actions may leave their bounds, unless they were clipped."""
    for path, spec in layout.action_specs.items():
        if clipped or not spec.continuous:
            _require(spec.in_bounds(arrays[path]), f"has {path} out of bounds")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _out_of_bounds(specs: dict[str, Spec], arrays: Arrays) -> list[str]:
    return [path for path, spec in specs.items() if not spec.in_bounds(arrays[path])]


def _check_columns(layout: Layout) -> None:
    _require("rewards" in layout.columns and layout.columns["rewards"].dtype.kind == "f", "has no rewards")
    expected = Layout.of_spaces(layout.observation_space, layout.action_space, layout.columns["rewards"].dtype)
    for path, wanted in expected.columns.items():
        _require(path in layout.columns, f"has no column {path}")
        column = layout.columns[path]
        fits = (column.dtype, column.stacked_shape, column.extra_row) == (wanted.dtype, wanted.shape, wanted.extra_row)
        _require(fits, f"has a column {path} that does not fit its space")
    for path, column in layout.columns.items():
        _require(not column.mask or column.mask in layout.columns, f"has no mask for {path}")


def _read_packed_columns(shard: Shard, layout: Layout, table: np.ndarray) -> Arrays:
    """On the way, it checks that every column has the rows that the episode table says."""
    lengths = table["length"]
    step_offsets, obs_offsets = layout.offsets(lengths)
    in_sequence = (table["step_offset"] == step_offsets).all() and (table["obs_offset"] == obs_offsets).all()
    _require(in_sequence, "has offsets that do not follow from its lengths")
    packed = {}
    for path, column in layout.columns.items():
        row_counts = layout.padded_image_rows(lengths) if column.image_chunk else column.row_count(lengths)
        rows = int(row_counts.sum())
        array = shard.locate(path, column)
        _require(array is not None and array.shape[0] == rows, f"has the wrong number of rows in {path}")
        if not column.image_chunk:
            packed[path] = shard.read_rows(path, column, 0, rows)
    return packed


def _check_episode(arrays: Arrays, episode: np.void, layout: Layout) -> None:
    digest = digests.episode_digest(digests.column_lines(arrays, layout.columns))
    _require(digest.encode() == episode["digest"], "does not match its digest")
    check_steps(arrays)
    ending = arrays["terminations"][-1], arrays["truncations"][-1]
    _require(ending == (episode["terminated"], episode["truncated"]), "ends otherwise than the episode table says")
    score = math.fsum(arrays["rewards"].tolist())
    _require(score == episode["return"], "has rewards that do not sum to its return")
