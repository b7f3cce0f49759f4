"""Encodes foreign episodes for shards. No value is changed on the way."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from rollpack.dataset.schema.layout import Column, Layout
from rollpack.dataset.schema.spaces import Arrays
from rollpack.dataset.storage import episode_metadata
from rollpack.dataset.storage.encoding import EncodedEpisode, ImageEncoder, encode_episode
from rollpack.dataset.storage.episode_table import NO_SEED, SUCCEEDED, UNKNOWN, UNREPORTED
from rollpack.dataset.storage.spool import Spool, SpooledRows
from rollpack.envs.success import AT_END_KEY, EVER_KEY, success_after
from rollpack.errors import abridged
from rollpack.formats.foreign import layouts
from rollpack.formats.foreign import rows as foreign_rows
from rollpack.formats.foreign.checking import CheckedEpisode, RowSpan
from rollpack.formats.foreign.episodes import Notes
from rollpack.formats.foreign.layouts import NeedsWideningError, Widening

_LARGEST_HELD_COLUMN_BYTES = 2**24


class EpisodeConverter:
    """Encodes episodes in one layout. A fault is a ValueError, with the rest of a sentence about the episode."""

    def __init__(self, layout: Layout, widening: Widening, compression: str, notes: Notes) -> None:
        self._layout = layout
        self._action_specs = layout.action_specs
        self._widening = widening
        self._compression = compression
        self._notes = notes
        self.discrete_ranges: dict[str, tuple[int, int]] = {}  # It covers the actions whose space gives no bounds.
        self.actions_in_bounds = True
        self.lacks_final_observations = False

    def encode(self, steps: CheckedEpisode, episode_id: int, seed: int | None, spool: Spool) -> EncodedEpisode:
        plain_infos = layouts.plain_infos(steps, self._widening)
        spans = {**steps.states, **steps.per_step, **plain_infos}
        self._require_same_columns(set(spans))
        arrays: Arrays = {}
        spooled: dict[str, SpooledRows] = {}
        images: dict[str, ImageEncoder] = {}
        for path, span in spans.items():
            column = self._layout.columns[path]
            blocks = self._blocks(path, span, column)
            if column.image_chunk:
                images[path] = ImageEncoder(column, self._compression, spool)
                for frame in itertools.chain.from_iterable(blocks):
                    images[path].append(frame)
            elif steps.length * column.row_bytes > _LARGEST_HELD_COLUMN_BYTES and column.shape:
                spooled[path] = SpooledRows(column, spool)
                for block in blocks:
                    spooled[path].append(block)
            else:
                arrays[path] = np.concatenate(list(blocks))  # That copies it, so a caller may reuse its arrays.

        info_columns: dict[str, Column] = {}
        for path, span in steps.infos.items():
            if path not in plain_infos:
                _add_with_mask(path, span, steps.masks.get(path), arrays, info_columns)
        episode = encode_episode(
            episode_id, stored_seed(seed), arrays, spooled, images, self._layout.columns, info_columns
        )
        episode.success = _success_of(steps, arrays)
        episode.metadata = episode_metadata.encode(steps.metadata)
        episode.lacks_final_observation = not steps.has_final_observation
        self.lacks_final_observations |= episode.lacks_final_observation
        return episode

    def _require_same_columns(self, paths: set[str]) -> None:
        missing, unknown = self._layout.columns.keys() - paths, paths - self._layout.columns.keys()
        if not missing and not unknown:
            return
        verb = "lacks" if missing else "has"
        fault = f"{verb} {abridged(sorted(missing or unknown))}, unlike the first episode"
        if all(path.startswith("infos/") for path in missing | unknown):
            raise NeedsWideningError(fault, replace(self._widening, masked_infos=True))
        raise ValueError(fault)

    def _blocks(self, path: str, span: RowSpan, column: Column) -> Iterator[np.ndarray]:
        """The rows as they are stored."""
        given = foreign_rows.blocks(span.rows, span.start, span.stop, path)
        blocks = (self._checked(path, self._cast(path, block, column)) for block in given)
        for block in self._single_frames(blocks, column) if column.stack else blocks:
            yield block
        if span.repeats_last:
            yield block[-1:]

    def _cast(self, path: str, block: np.ndarray, column: Column) -> np.ndarray:
        if block.shape[1:] == (1,) and not column.stacked_shape:
            block = block[:, 0]
        if block.shape[1:] != column.stacked_shape or (block.dtype.kind == "S") != column.is_text:
            first = f"{column.dtype}{list(column.stacked_shape)}"
            raise ValueError(f"has {path} as {block.dtype}{list(block.shape[1:])}, where the first step had {first}")
        if block.dtype == column.dtype:
            return block
        with np.errstate(all="ignore"):
            cast = block.astype(column.dtype)
        if np.array_equal(cast, block, equal_nan=block.dtype.kind == "f"):
            return cast
        fault = f"has {path} with values that {'its width' if column.is_text else column.dtype} cannot hold"
        spec = self._action_specs.get(path) or self._layout.observation_specs.get(path)
        if spec and spec.kind not in ("Box", "Text"):
            raise ValueError(fault)
        wider = layouts.text_dtype(block.itemsize, path) if column.is_text else np.result_type(block, cast)
        raise NeedsWideningError(fault, replace(self._widening, dtypes={**self._widening.dtypes, path: wider}))

    def _checked(self, path: str, block: np.ndarray) -> np.ndarray:
        spec = self._action_specs.get(path)
        if spec is None:
            if path.startswith("observations") and block.dtype.kind == "f" and np.isnan(block).any():
                self._notes.add(f"{path} holds NaN, as it does in the source.")
        elif spec.continuous:
            if not np.isfinite(block).all():
                raise ValueError(f"has {path} that are NaN or infinite")
            self.actions_in_bounds &= spec.in_bounds(block)
        elif spec.low is None:
            low, high = self.discrete_ranges.get(path, (0, 0))
            self.discrete_ranges[path] = min(low, int(block.min())), max(high, int(block.max()))
        elif not spec.in_bounds(block):
            raise ValueError(f"has {path} outside the bounds of their space")
        return block

    def _single_frames(self, blocks: Iterator[np.ndarray], column: Column) -> Iterator[np.ndarray]:
        """The newest frame of each stack, provided that the others follow from the stack before."""
        earlier = None
        for stacks in blocks:
            if earlier is None:
                earlier = (
                    np.zeros_like(stacks[0]) if column.stack_padding == "zeros" else stacks[0, [-1] * column.stack]
                )
            if (stacks[0, :-1] != earlier[1:]).any() or (stacks[1:, :-1] != stacks[:-1, 1:]).any():
                raise NeedsWideningError(
                    "has stacks of frames that do not overlap", replace(self._widening, whole_stacks=True)
                )
            earlier = stacks[-1]
            yield stacks[:, -1]


def _add_with_mask(
    path: str, span: RowSpan, present: np.ndarray | None, arrays: Arrays, columns: dict[str, Column]
) -> None:
    values = span.whole(path)
    parent, _, name = path.rpartition("/")
    mask = f"{parent}/_{name}"
    columns[path] = Column(values.dtype.newbyteorder("="), values.shape[1:], mask=mask)
    columns[mask] = Column(np.dtype(bool), mask=mask)
    arrays[mask] = np.ones(len(values), bool) if present is None else present.copy()
    arrays[path] = values.astype(columns[path].dtype)
    arrays[path][~arrays[mask]] = columns[path].nulls(1)


def stored_seed(seed: int | None) -> int:
    if seed is None:
        return NO_SEED
    # The bits of 2**64 - 1 are those of NO_SEED.
    if not isinstance(seed, int | np.integer) or not 0 <= int(seed) < 2**64 - 1:
        raise ValueError(f"has the seed {seed!r:.40}, which is not an integer from 0 to 2**64 - 2")
    return int(np.uint64(seed).astype(np.int64))


def _success_of(steps: CheckedEpisode, arrays: Arrays) -> int:
    """Whether an episode succeeded, by the rule for collected ones. Without such an info, its metadata may say."""
    if success_after(steps.metadata.get(episode_metadata.FINAL_INFO), UNKNOWN) == SUCCEEDED:
        return SUCCEEDED  # A failure there would say nothing, since RLDS may fill its last step with zeros.
    summary = {}
    for key in (EVER_KEY, AT_END_KEY):
        values = arrays.get(f"infos/{key}")
        if values is None or values.dtype.kind == "S" or values[0].size != 1:
            continue
        present = values[arrays.get(f"infos/_{key}", slice(None))]
        if len(present):
            summary[key] = present[-1] if key == AT_END_KEY else present.any()
    stated = steps.metadata.get("episode_metadata", steps.metadata)
    return success_after(summary or stated, UNREPORTED if steps.infos else UNKNOWN)
