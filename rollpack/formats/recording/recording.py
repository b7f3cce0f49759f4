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
from rollpack.dataset.schema.spaces import Spec
from rollpack.dataset.storage import files
from rollpack.dataset.storage.codec import COMPRESSION_FILTERS
from rollpack.dataset.storage.episode_table import NO_SEED
from rollpack.errors import InputError, require
from rollpack.formats.foreign.conversion import stored_seed
from rollpack.formats.recording.description import Description
from rollpack.formats.recording.folder import open_for_recording
from rollpack.formats.recording.lanes import Ending, Gap, Lanes, Reset, Step
from rollpack.formats.recording.packing import Packer
from rollpack.formats.recording.writer_thread import WriterThread, wait_for_abandoned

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
        self._action_packer = Packer(layout.action_space, "actions", lanes)
        self._observation_packer = Packer(layout.observation_space, "observations", lanes)
        self._final_packer = Packer(layout.observation_space, "observations", None)
        self._reward_packer = Packer(Spec((), np.dtype(np.float64)), "rewards", lanes)
        self._actions = b""
        self._observations = b""  # These are the latest. There are none before the first reset.
        self._is_in_a_call = False  # It stays true if a step or a reset raises, after which nobody knows the state.
        self._is_closed = False

        origin = replace(description.origin, authors=destination.authors, license=destination.license)
        header = Header(secrets.token_hex(32), Provenance.without_recipe({}, description.env_id, origin), layout)
        wait_for_abandoned(folder)
        with ExitStack() as claim:
            writer, position = open_for_recording(folder, header, compression, claim)
            assembly = Lanes(layout, self._lane_count, compression, folder / files.SHARDS, position, writer.add)
            self._thread = WriterThread(folder, assembly, writer, claim.pop_all())
        weakref.finalize(self, self._thread.stop)

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "An environment that is being recorded cannot be copied or pickled. Record it in the process that steps it."
        )

    def before_reset(self) -> None:
        if not self._thread.is_working:
            self._raise_why_it_has_stopped()
        if self._is_in_a_call:
            self._thread.put(Gap())
        self._is_in_a_call = True

    def after_reset(self, observations: Any, *, mask: np.ndarray | None = None, seed: int | None = None) -> None:
        """`mask` says which lanes were asked to reset, if not all were."""
        packed = self._observation_packer.pack(observations)
        lanes = list(range(self._lane_count))
        if mask is not None:  # Some environments ignore it, which shows in the observations of the other lanes.
            changed = self._lanes_that_differ_in(packed)
            lanes = [lane for lane in lanes if mask[lane] or lane in changed]
        self._thread.put(Reset(lanes, packed, _as_stored(seed)))
        self._observations, self._is_in_a_call = packed, False

    def before_step(self, actions: Any) -> None:
        if not self._thread.is_working:
            self._raise_why_it_has_stopped()
        if not self._observations:
            raise InputError("A recording begins with a reset. Call reset on what rollpack.record has returned.")
        self._actions = self._action_packer.pack(actions)
        if self._is_in_a_call:
            log.warning("A step or a reset was interrupted, so recording goes on with the next episode.")
            self._thread.put(Gap())
        self._is_in_a_call = True

    def ending(self, lane: int, terminated: Any, truncated: Any, final_observation: Any = None) -> Ending:
        """An ending for `after_step`. It has a final observation only if the lane has been reset already."""
        packed = None if final_observation is None else self._final_packer.pack(final_observation)
        return Ending(lane, bool(terminated), bool(truncated), packed)

    def after_step(self, observations: Any, rewards: Any, endings: Sequence[Ending]) -> None:
        packed = self._observation_packer.pack(observations)
        by_lane = [rewards] if isinstance(rewards, float) else np.frombuffer(self._reward_packer.pack(rewards)).tolist()
        if not math.isfinite(sum(by_lane)):
            raise InputError(f"Cannot record rewards that are NaN or infinite, and this step gave {rewards!r:.80}.")
        self._thread.put(Step(self._actions, packed, by_lane, endings))
        self._observations, self._is_in_a_call = packed, False

    def close(self) -> None:
        """Ends the running episodes as truncated, and waits until the dataset is finished."""
        if not self._thread.is_in_a_fork and not self._is_closed:
            self._is_closed = True
            self._thread.finish()

    def _raise_why_it_has_stopped(self) -> NoReturn:
        if self._thread.is_in_a_fork:
            raise InputError(
                f"The recording in {self._thread.folder} belongs to the process that this one was forked from. "
                "Call rollpack.record after the fork, or record the whole vector environment."
            )
        self._thread.raise_any_failure()
        raise InputError(f"The recording in {self._thread.folder} is closed. Call rollpack.record to add to it.")

    def _lanes_that_differ_in(self, observations: bytes) -> set[int]:
        both = self._observation_packer.unpack([self._observations or observations, observations]).values()
        lanes = range(self._lane_count)
        return {lane for before, after in both for lane in lanes if before[lane].tobytes() != after[lane].tobytes()}


def _as_stored(seed: Any) -> int:
    try:
        return stored_seed(seed)
    except ValueError:  # The environment has accepted it, so it is no reason to stop.
        return NO_SEED
