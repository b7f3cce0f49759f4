"""A worker process. For one source after another, it asks for episode ids, rolls them out, and seals shards."""

import functools
import gc
import math
import pickle
import select
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rollpack.collectors.infos import INFO_REMEDY
from rollpack.collectors.trace import IDLE, Trace
from rollpack.common import global_generators
from rollpack.common.user_modules import import_modules
from rollpack.dataset.storage import files
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.errors import CollectionError, InputError, RollpackError, one_line
from rollpack.jobs.workers.messages import Assignment, FinishedEpisode, Listening, PoolReply, WorkerUpdate, Writing
from rollpack.recipes.episode_maker import PolicyEpisodeMaker
from rollpack.recipes.user_code import require_unedited

_UPDATE_SECONDS = 0.1
_IDLE_SECONDS = 0.02
# The pool usually answers at once. If it has not done so by then, a worker that has episodes goes on with them.
_REPLY_MILLISECONDS = 2


# A header describes all sources of a job, so it is large where there are many to go through.
_unpickled_header = functools.lru_cache(maxsize=1)(pickle.loads)


class _Terminated(BaseException):
    """It is not an Exception, so that no environment catches it."""


class Worker:
    """Carries out one assignment."""

    def __init__(self, assignment: Assignment, connection: Connection, trace: Trace) -> None:
        self._maker = maker = pickle.loads(assignment.pickled_maker).on(assignment.device)
        if isinstance(maker, PolicyEpisodeMaker):
            require_unedited(maker.recipe)
        self._settings = maker.recipe.run
        self._folder = folder = assignment.folder
        self._rollout = maker.rollout(trace.of_first_lanes(maker.lanes), files.inside(folder, files.SHARDS))
        header = _unpickled_header(assignment.pickled_header)
        self._writer = ShardWriter(folder, header, maker.source_name, self._settings.compression, maker.versions())
        self._connection = connection
        self._replies = select.poll()
        self._replies.register(connection, select.POLLIN)
        self._awaits_reply = False
        self._wanted_ids = 0  # Its latest update has asked for this many.
        self._waiting_ids: deque[int] = deque()
        self._unreported: list[FinishedEpisode] = []
        self._finished_count = 0
        self._sealed_count = 0
        self._seal_at = math.inf
        self._update_at = 0.0
        self._working_seconds = 0.0
        self._pool_ran_short = False  # It is true if the pool's last reply had fewer ids than were asked for.
        self._in_rollout = False
        self.terminated = False

    def run(self) -> WorkerUpdate:
        """Returns its final update. Whatever ends it, the episodes that it has finished are sealed first."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        failure = None
        try:
            self._work()
        except (_Terminated, EOFError, ConnectionError):
            pass
        except RollpackError as error:
            failure = error
        self._in_rollout = False
        self._rollout.cancel_from(0)
        try:
            self._seal()
        except RollpackError as error:
            failure = failure or error
        return self._update(wanted_ids=0)._replace(final=True, failure=failure)

    def close(self) -> None:
        with suppress(Exception):  # The data is safe by now.
            self._rollout.close()

    def _on_sigterm(self, *_: Any) -> None:
        self.terminated = True
        # Raising gets the worker out of an environment that hangs. It must never interrupt the writing of a shard.
        if self._in_rollout:
            self._in_rollout = False
            raise _Terminated

    def _work(self) -> None:
        rollout = self._rollout
        while not self.terminated:
            now = time.monotonic()
            if now >= self._seal_at:
                self._seal()
            patience = 0
            if not self._awaits_reply and (now >= self._update_at or self._needs_ids()):
                self._send_update()
                patience = _REPLY_MILLISECONDS
            if self._awaits_reply and (self._is_idle() or self._replies.poll(patience)) and self._take_reply().stop:
                return
            if self._is_idle():
                time.sleep(_IDLE_SECONDS)
                continue
            self._in_rollout = True
            while self._waiting_ids and rollout.free_lanes:
                rollout.start(self._maker.start_of(self._waiting_ids.popleft()))
            finished = rollout.step()
            self._in_rollout = False
            for episode in finished:
                self._store(episode)
            self._working_seconds += time.monotonic() - now

    def _is_idle(self) -> bool:
        return not self._waiting_ids and self._rollout.is_idle

    def _needs_ids(self) -> bool:
        """Once the pool has run short, a worker that still has work does not ask again at every step."""
        if self._waiting_ids or not self._rollout.free_lanes:
            return False
        return self._rollout.is_idle or not self._pool_ran_short

    def _send_update(self) -> None:
        # Where episodes are short, ids are asked for ahead of need, to save round trips.
        expected_to_finish = 2 * len(self._unreported)
        self._wanted_ids = max(self._rollout.free_lanes + expected_to_finish - len(self._waiting_ids), 0)
        self._connection.send(self._update(self._wanted_ids))
        self._awaits_reply = True

    def _take_reply(self) -> PoolReply:
        reply: PoolReply = self._connection.recv()
        self._awaits_reply = False
        self._rollout.cancel_from(reply.first_unwanted_id)
        all_ids = [*self._waiting_ids, *reply.ids]
        self._waiting_ids = deque(sorted(number for number in all_ids if number < reply.first_unwanted_id))
        self._pool_ran_short = len(reply.ids) < self._wanted_ids
        self._update_at = time.monotonic() + _UPDATE_SECONDS
        return reply

    def _update(self, wanted_ids: int) -> WorkerUpdate:
        finished, self._unreported = self._unreported, []
        rollout = self._rollout
        running = rollout.steps_by_episode() | dict.fromkeys(self._waiting_ids, 0)
        times = self._working_seconds, rollout.env_making_seconds
        return WorkerUpdate(finished, running, self._sealed_count, rollout.simulated_steps, wanted_ids, *times)

    def _store(self, episode: EncodedEpisode) -> None:
        fault = self._maker.fault_of(episode)
        if fault:
            raise CollectionError(f"{self._maker.name_of(episode.id)} {fault}")
        self._maker.restore(episode)
        try:
            self._writer.add(episode)
        except ValueError as error:
            raise CollectionError(f"episode {episode.id}: {error}. {INFO_REMEDY}") from error
        self._unreported.append(FinishedEpisode(episode.id, episode.length, episode.score))
        is_first_of_its_shard = self._finished_count == self._sealed_count
        self._finished_count += 1
        if is_first_of_its_shard:
            self._seal_at = time.monotonic() + self._settings.shard_seconds
        if self._writer.pending_bytes >= self._settings.shard_mb * 2**20:
            self._seal()

    def _show_life(self) -> None:
        """Writing a very long episode can take longer than the pool waits for a step."""
        if time.monotonic() >= self._update_at:
            with suppress(ConnectionError):
                self._connection.send(Writing())
            self._update_at = time.monotonic() + _UPDATE_SECONDS

    def _seal(self) -> None:
        try:
            self._writer.seal(self._show_life)
        except OSError as error:
            raise CollectionError(
                f"{self._writer.describe_pending()}: cannot write a shard in {self._folder} ({error.strerror})"
            ) from error
        self._sealed_count = self._finished_count
        self._seal_at = math.inf


def serve(connection: Connection, trace: Trace) -> None:
    """The pool gives one process only such assignments as have the same imports."""
    frozen_modules = 0
    while True:
        connection.send(Listening())
        assignment: Assignment = connection.recv()
        try:
            if not frozen_modules:
                import_modules(assignment.imports)
            worker = Worker(assignment, connection, trace)
        except Exception as error:
            failure = error if isinstance(error, InputError) else CollectionError(f"start-up: {one_line(error)}")
            connection.send(WorkerUpdate([], {}, 0, 0, 0, final=True, failure=failure))
            return
        # Looking for discarded environments is quick once it leaves out all that has been imported.
        if len(sys.modules) > frozen_modules:
            frozen_modules = len(sys.modules)
            gc.freeze()
        final_update = worker.run()
        connection.send(final_update)
        worker.close()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if final_update.failure or worker.terminated:
            return
        del worker, assignment
        gc.collect()
        global_generators.forget_uses()
        trace.array[:] = IDLE
