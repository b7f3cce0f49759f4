"""Where finished episodes go. A new kind of sink is a subclass of `Sink`, and needs no registration."""

import functools
import math
import pickle
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollpack.collectors.infos import INFO_REMEDY
from rollpack.dataset.storage import files
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.envs.base import Simulator
from rollpack.errors import CollectionError
from rollpack.recipes.plan import Plan, PolicyPlan
from rollpack.recipes.user_code import require_unedited

# A header describes all sources of a job, so it is large where there are many to go through.
_unpickled_header = functools.lru_cache(maxsize=1)(pickle.loads)


class Sink:
    """Takes finished episodes. Each worker gets a pickled copy, so that whole episodes need not leave the worker."""

    spool_folder: Path | None = None  # An episode that outgrows memory waits here, or else in the temporary folder.
    unsaved_count = 0  # This many of the latest episodes would be lost if the worker died now.
    save_at = math.inf  # The worker calls `save` at this reading of time.monotonic, and when it ends.

    def open(self, plan: Plan) -> None:
        """Readies the sink in a worker."""
        self.plan = plan

    def watch(self, simulator: Simulator) -> Simulator:
        """The simulator to step. A sink that needs a part in each step wraps it."""
        return simulator

    def take(self, episode: EncodedEpisode) -> Any:
        """Deals with an episode. Whatever it returns, other than None, is sent to the runner's caller."""
        raise NotImplementedError

    def save(self, show_life: Callable[[], None]) -> None:
        """Writes the episodes that it holds. If that may take long, it calls `show_life` as it goes."""


class ShardSink(Sink):
    """Writes episodes into the shards of a dataset's folder. Of one that `keep` rejects, it writes only the outcome."""

    def __init__(self, folder: Path, pickled_header: bytes, outcomes_only: bool = False) -> None:
        """With `outcomes_only`, it stores no episode at all."""
        self._outcomes_only = outcomes_only
        self._folder = folder
        self._pickled_header = pickled_header

    def open(self, plan: Plan) -> None:
        super().open(plan)
        if isinstance(plan, PolicyPlan):
            require_unedited(plan.recipe)
        self.spool_folder = files.inside(self._folder, files.SHARDS)
        self._settings = plan.recipe.run
        header = _unpickled_header(self._pickled_header)
        self._writer = ShardWriter(self._folder, header, plan.source_name, self._settings.compression, plan.versions())

    def take(self, episode: EncodedEpisode) -> None:
        passed = self.plan.keeps(episode)
        if passed and not self._outcomes_only:
            self._store(episode)
        else:
            self._writer.add_attempt(episode.id, episode.length, episode.score, episode.success, passed)
        self.unsaved_count += 1
        if self._writer.pending_bytes >= self._settings.shard_mb * 2**20:
            self.save_at = -math.inf
        elif self.unsaved_count == 1:
            self.save_at = time.monotonic() + self._settings.shard_seconds

    def save(self, show_life: Callable[[], None]) -> None:
        try:
            self._writer.seal(show_life)
        except OSError as error:
            raise CollectionError(
                f"{self._writer.describe_pending()}: cannot write a shard in {self._folder} ({error.strerror})"
            ) from error
        self.unsaved_count = 0
        self.save_at = math.inf

    def _store(self, episode: EncodedEpisode) -> None:
        fault = self.plan.fault_of(episode)
        if fault:
            raise CollectionError(f"{self.plan.name_of(episode.id)} {fault}")
        self.plan.restore(episode)
        try:
            self._writer.add(episode)
        except ValueError as error:
            raise CollectionError(f"episode {episode.id}: {error}. {INFO_REMEDY}") from error


class FaultSink(Sink):
    """Compares replayed episodes with the stored ones. Of each that differs, it gives the id and what is wrong."""

    def take(self, episode: EncodedEpisode) -> tuple[int, str] | None:
        fault = self.plan.fault_of(episode)
        return (episode.id, fault) if fault else None


class ReturnSink(Sink):
    """Gives each episode's id, return and length."""

    def take(self, episode: EncodedEpisode) -> tuple[int, float, int]:
        return episode.id, episode.score, episode.length
