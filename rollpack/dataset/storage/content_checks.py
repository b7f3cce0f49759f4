"""Checks a shard's content against its digests, its spaces and the rules of the format.

A broken rule is a ValueError whose text completes a sentence about the shard or the episode.
"""

import hashlib
from collections.abc import Iterator

import numpy as np

from rollpack.dataset.schema import digests
from rollpack.dataset.schema.layout import Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage.encoding import return_of
from rollpack.dataset.storage.episode_table import first_rows
from rollpack.dataset.storage.shard import DamagedShardError, Shard, ShardMetadata

# Short episodes are checked much faster from whole columns. This many bytes of those are read at once.
_WHOLE_COLUMN_BYTES = 2**27
_NEEDED_WHOLE = ("rewards", "terminations", "truncations")


def check_content(shard: Shard, metadata: ShardMetadata) -> set[str]:
    """Raises DamagedShardError unless the shard is sound. Returns the observation columns that leave their bounds."""
    header, table = metadata.header, metadata.table
    layout = header.layout
    bounds = _Bounds(layout, header.provenance.actions_clipped)
    subject = "it"
    try:
        _check_columns(layout, was_collected=header.provenance.recipe is not None)
        _check_row_counts(shard, layout, table)
        whole = dict(_read_small_columns(shard, layout, table))
        starts = {path: first_rows(layout.columns[path], table).tolist() for path in whole}
        for row, episode in enumerate(table):
            subject = f"episode {episode['id']} of source {header.source_names[episode['source']]}"
            length = int(episode["length"])
            arrays, streamed_lines = {}, {}
            for path, column in layout.columns.items():
                if path in whole:
                    start = starts[path][row]
                    arrays[path] = whole[path][start : start + column.row_count(length)]
                elif column.mask or path in _NEEDED_WHOLE:
                    arrays[path] = shard.read_episode(path, column, episode)
                else:
                    hasher = hashlib.sha256()
                    for block in shard.read_episode_blocks(path, column, episode):
                        hasher.update(block.data)
                        bounds.look_at(path, block)
                    streamed_lines[path] = digests.column_line(
                        path, column, column.row_count(length), hasher.hexdigest()
                    )
            _check_episode(arrays, streamed_lines, episode, layout)
        subject = "it"
        for path, values in whole.items():
            bounds.look_at(path, values)
        for path in layout.action_specs:
            _require(path not in bounds.exceeded, f"has {path} out of bounds")
    except ValueError as error:
        raise DamagedShardError(shard.path, f"is damaged: {subject} {error}") from error
    return bounds.exceeded


class _Bounds:
    """Notes which columns leave the bounds of their spaces. Continuous actions may, unless they were clipped."""

    def __init__(self, layout: Layout, actions_clipped: bool) -> None:
        self._specs = {
            path: spec for path, spec in layout.action_specs.items() if actions_clipped or not spec.continuous
        }
        for path, spec in layout.observation_specs.items():
            is_stacked = path in layout.columns and layout.columns[path].stack
            if not is_stacked:
                self._specs[path] = spec
        self.exceeded: set[str] = set()

    def look_at(self, path: str, values: np.ndarray) -> None:
        if path in self._specs and not self._specs[path].in_bounds(values):
            self.exceeded.add(path)


def check_steps(arrays: Arrays) -> None:
    """The rules for one episode's flags and rewards."""
    ends = arrays["terminations"] | arrays["truncations"]
    _require(ends[-1] and np.count_nonzero(ends) == 1, "does not end on its last step alone")
    _require(np.isfinite(arrays.get("rewards", 0)).all(), "has a reward that is NaN or infinite")


def _require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _check_columns(layout: Layout, was_collected: bool) -> None:
    float_dtype = layout.columns["rewards"].dtype if layout.has_rewards else np.dtype(float)
    _require(float_dtype.kind == "f", "has rewards that are not floats")
    expected = Layout.of_spaces(layout.observation_space, layout.action_space, float_dtype)
    if not was_collected:
        expected = expected.without(["log_probs"] if layout.has_rewards else ["log_probs", "rewards"])
    for path, wanted in expected.columns.items():
        _require(path in layout.columns, f"has no column {path}")
        column = layout.columns[path]
        fits = (column.dtype, column.stacked_shape, column.extra_row) == (wanted.dtype, wanted.shape, wanted.extra_row)
        _require(fits, f"has a column {path} that does not fit its space")
    for path, column in layout.columns.items():
        _require(not column.mask or column.mask in layout.columns, f"has no mask for {path}")


def _check_row_counts(shard: Shard, layout: Layout, table: np.ndarray) -> None:
    lengths = table["length"]
    step_offsets, obs_offsets = layout.offsets(lengths)
    in_sequence = (table["step_offset"] == step_offsets).all() and (table["obs_offset"] == obs_offsets).all()
    _require(in_sequence, "has offsets that do not follow from its lengths")
    for path, column in layout.columns.items():
        row_counts = layout.padded_image_rows(lengths) if column.image_chunk else column.row_count(lengths)
        rows = int(row_counts.sum())
        array = shard.locate(path, column)
        _require(array is not None and array.shape[0] == rows, f"has the wrong number of rows in {path}")
        _require(array is not None and array.dtype == column.dtype, f"has {path} in another dtype than it says")


def _read_small_columns(shard: Shard, layout: Layout, table: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    spare_bytes = _WHOLE_COLUMN_BYTES
    for path, column in sorted(layout.columns.items(), key=lambda item: item[1].row_bytes):
        rows = int(column.row_count(table["length"]).sum())
        if not column.image_chunk and rows * column.row_bytes <= spare_bytes:
            spare_bytes -= rows * column.row_bytes
            yield path, shard.read_rows(path, column, 0, rows)


def _check_episode(arrays: Arrays, streamed_lines: dict[str, bytes], episode: np.void, layout: Layout) -> None:
    digest = digests.episode_digest(digests.column_lines(arrays, layout.columns) | streamed_lines)
    _require(digest.encode() == episode["digest"], "does not match its digest")
    check_steps(arrays)
    ending = arrays["terminations"][-1], arrays["truncations"][-1]
    _require(ending == (episode["terminated"], episode["truncated"]), "ends otherwise than the episode table says")
    is_their_sum = return_of(arrays) == episode["return"] if layout.has_rewards else np.isnan(episode["return"])
    _require(is_their_sum, "has rewards that do not sum to its return")
