"""The part of a recording that runs on the environment's thread. It only checks, copies and queues."""

import logging
import math
import secrets
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rollpack.dataset.schema.header import Header
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.dataset.storage import files
from rollpack.dataset.storage.codec import COMPRESSION_FILTERS
from rollpack.dataset.storage.episode_table import NO_SEED
from rollpack.errors import InputError, require
from rollpack.formats.foreign.conversion import stored_seed
from rollpack.formats.recording.copying import Copier
from rollpack.formats.recording.description import Description
from rollpack.formats.recording.folder import open_for_recording
from rollpack.formats.recording.lanes import Ending, Gap, Lanes, Reset, Step
from rollpack.formats.recording.writer_thread import WriterThread

log = logging.getLogger(__name__)


class Destination(NamedTuple):
    """What the user says about the dataset."""

    folder: Path
    compression: str
    authors: list[str]
    license: str


class Recording:
    """Is told of each reset and step, both before the environment sees it and after."""

    def __init__(self, description: Description, lanes: int | None, destination: Destination) -> None:
        """`lanes` is None for a single environment, whose values have no axis for them."""
        folder, compression = destination.folder, destination.compression
        require(compression in COMPRESSION_FILTERS, f"compression takes gzip or zstd, not {compression}")
        layout = description.layout
        self._lane_count = lanes or 1
        self._copy_observations = Copier(layout.observation_space, "observations", lanes)
        self._copy_one_observation = Copier(layout.observation_space, "observations", None)
        self._copy_actions = Copier(layout.action_space, "actions", lanes)
        self._copy_rewards = Copier(Spec((), layout.columns["rewards"].dtype), "rewards", lanes)
        self._discrete_actions = {path: spec for path, spec in layout.action_specs.items() if not spec.continuous}
        self._actions: Arrays = {}
        self._observations: Arrays = {}  # These are the latest. There are none before the first reset.
        self._is_in_a_call = False  # It stays true if a step or a reset raises.
        self._is_closed = False

        origin = replace(description.origin, authors=destination.authors, license=destination.license)
        header = Header(secrets.token_hex(32), Provenance.without_recipe({}, description.env_id, origin), layout)
        step_bytes = self._lane_count * sum(column.stacked_row_bytes for column in layout.columns.values())
        WriterThread.wait_for_abandoned(folder)
        with ExitStack() as claim:
            writer, position = open_for_recording(folder, header, compression, claim)
            assembly = Lanes(layout, self._lane_count, compression, folder / files.SHARDS, position, writer.add)
            self._thread = WriterThread(folder, assembly, writer, claim.pop_all(), step_bytes)
        weakref.finalize(self, self._thread.stop)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "An environment that is being recorded cannot be copied or pickled. Record it in the process that steps it."
        )

    def before_reset(self) -> None:
        self._require_usable()
        self._note_any_gap()
        self._is_in_a_call = True

    def after_reset(self, observations: Any, *, mask: np.ndarray | None = None, seed: int | None = None) -> None:
        """`mask` says which lanes were asked to reset, if not all were."""
        copies = self._copy_observations(observations)
        lanes = [
            lane
            for lane in range(self._lane_count)
            # Some environments ignore the mask, which shows in the observations of the other lanes.
            if mask is None or mask[lane] or self._has_changed(lane, copies)
        ]
        self._thread.put(Reset(lanes, copies, _as_stored(seed)))
        self._observations, self._is_in_a_call = copies, False

    def before_step(self, actions: Any) -> None:
        self._require_usable()
        if not self._observations:
            raise InputError("A recording begins with a reset. Call reset on what rollpack.record has returned.")
        self._actions = self._copy_actions(actions)
        for path, spec in self._discrete_actions.items():
            if not spec.in_bounds(self._actions[path]):
                raise InputError(f"Cannot record {path}: {actions!r:.80} lies outside the action space.")
        if self._note_any_gap():
            log.warning("A step or a reset was interrupted, so recording goes on with the next episode.")
        self._is_in_a_call = True

    def ending(self, lane: int, terminated: Any, truncated: Any, final_observation: Any = None) -> Ending:
        """An ending for `after_step`. It has a final observation only if the lane has been reset already."""
        copy = None if final_observation is None else self._copy_one_observation(final_observation)
        return Ending(lane, bool(terminated), bool(truncated), copy)

    def after_step(self, observations: Any, rewards: Any, endings: Sequence[Ending]) -> None:
        copies = self._copy_observations(observations)
        columns = self._actions | copies | self._copy_rewards(rewards)
        if not all(map(math.isfinite, columns["rewards"].tolist())):
            raise InputError(f"Cannot record rewards that are NaN or infinite, and this step gave {rewards!r:.80}.")
        self._thread.put(Step(columns, endings))
        self._observations, self._is_in_a_call = copies, False

    def close(self) -> None:
        """Ends the running episodes as truncated, and waits until the dataset is finished."""
        if self._thread.is_in_this_process and not self._is_closed:
            self._is_closed = True
            self._thread.finish()

    def _require_usable(self) -> None:
        if not self._thread.is_in_this_process:
            raise InputError(
                f"The recording in {self._thread.folder} belongs to the process that this one was forked from. "
                "Call rollpack.record after the fork, or record the whole vector environment."
            )
        self._thread.raise_any_failure()
        if self._is_closed:
            raise InputError(f"The recording in {self._thread.folder} is closed. Call rollpack.record to add to it.")

    def _note_any_gap(self) -> bool:
        """After a call that raised, nobody knows how far the environment got."""
        if self._is_in_a_call:
            self._thread.put(Gap())
        return self._is_in_a_call

    def _has_changed(self, lane: int, observations: Arrays) -> bool:
        return any(
            rows[lane].tobytes() != observations[path][lane].tobytes() for path, rows in self._observations.items()
        )


def _as_stored(seed: Any) -> int:
    try:
        return stored_seed(seed)
    except ValueError:  # The environment has accepted it, so it is no reason to stop.
        return NO_SEED
