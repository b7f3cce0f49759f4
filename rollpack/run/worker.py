"""A worker process. For one source after another, it asks for episode ids, rolls them out, and feeds a sink."""

import gc
import pickle
import select
import signal
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

from rollpack.collectors.rollout import Rollout
from rollpack.collectors.rounds import RolloutInRounds
from rollpack.collectors.trace import IDLE, Trace
from rollpack.common import global_generators
from rollpack.common.device import CPU
from rollpack.common.user_modules import import_modules
from rollpack.envs.mujoco.clock import stop_profiling_clock
from rollpack.errors import CollectionError, InputError, RollpackError, one_line
from rollpack.recipes.plan import Plan
from rollpack.run.messages import Assignment, FinishedEpisode, Listening, PoolReply, WorkerUpdate, Writing

_UPDATE_SECONDS = 0.1
_IDLE_SECONDS = 0.02
# The pool usually answers at once. If it has not done so by then, a worker that has episodes goes on with them.
_REPLY_MILLISECONDS = 2


class _Terminated(BaseException):
    """Gets a worker out of its rollout. It is not an Exception, so that no environment catches it."""


class Worker:
    """Carries out one assignment."""

    def __init__(self, assignment: Assignment, connection: Connection, trace: Trace) -> None:
        plan: Plan = pickle.loads(assignment.pickled_plan)
        # A check's plan comes with its device chosen.
        self._plan = plan if assignment.device == CPU else plan.on(assignment.device)
        self._sink = assignment.sink
        self._sink.open(self._plan)
        self._afresh = assignment.afresh
        self._trace = trace.of_first_lanes(assignment.lanes)
        self._rollout = self._new_rollout()
        self._connection = connection
        self._replies = select.poll()
        self._replies.register(connection, select.POLLIN)
        self._awaits_reply = False
        self._wanted_ids = 0  # Its latest update has asked for this many.
        self._waiting_ids: deque[int] = deque()
        self._unreported: list[FinishedEpisode] = []
        self._update_at = 0.0
        self._working_seconds = 0.0
        self._pool_ran_short = False  # It is true if the pool's last reply had fewer ids than were asked for.
        self._in_rollout = False
        self.terminated = False

    def run(self) -> WorkerUpdate:
        """Makes episodes until the pool says stop, and returns the last update. Whatever ends it, the sink saves."""
        signal.signal(signal.SIGTERM, self._on_sigterm)
        failure = None
        try:
            while not self.terminated and self._hear_from_the_pool():
                self._take_a_step()
        except (_Terminated, EOFError, ConnectionError):
            pass
        except Exception as error:
            failure = error if isinstance(error, RollpackError) else CollectionError(one_line(error))
        self._in_rollout = False
        self._rollout.cancel_from(0)
        try:
            self._sink.save(self._show_life)
        except RollpackError as error:
            failure = failure or error
        return self._update(wanted_ids=0)._replace(final=True, failure=failure)

    def close(self) -> None:
        with suppress(Exception):  # The data is safe by now.
            self._rollout.close()

    def _take_a_step(self) -> None:
        """Fills the free lanes, steps all lanes once, and hands the episodes that have ended to the sink."""
        started = time.monotonic()
        if started >= self._sink.save_at:
            self._sink.save(self._show_life)
        if self._is_idle():
            time.sleep(_IDLE_SECONDS)
            return
        self._in_rollout = True
        if self._afresh and self._rollout.is_idle and self._rollout.simulated_steps:
            self._rollout.close()
            self._rollout = self._new_rollout()
        while self._waiting_ids and self._rollout.free_lanes:
            self._rollout.start(self._plan.start_of(self._waiting_ids.popleft()))
        stop_profiling_clock()  # An environment may import MuJoCo only as its first episode starts.
        finished = self._rollout.step()
        self._in_rollout = False
        for episode in finished:
            is_kept, result = self._plan.keeps(episode), self._sink.take(episode)
            self._unreported.append(FinishedEpisode(episode.id, episode.length, episode.score, is_kept, result))
            # A round's short episodes come first, and must not be saved without its long ones.
            if started >= self._sink.save_at and not isinstance(self._rollout, RolloutInRounds):
                self._sink.save(self._show_life)
        self._working_seconds += time.monotonic() - started

    def _new_rollout(self) -> Rollout:
        return self._plan.rollout(self._trace, self._sink.spool_folder, self._sink.watch)

    def _hear_from_the_pool(self) -> bool:
        """Sends an update if one is due, and takes the reply if that has come. Says whether to go on."""
        patience = 0
        if not self._awaits_reply and (time.monotonic() >= self._update_at or self._needs_ids()):
            self._send_update()
            patience = _REPLY_MILLISECONDS
        if self._awaits_reply and (self._would_start_short() or self._replies.poll(patience)):
            return not self._take_reply().stop
        return True

    def _is_idle(self) -> bool:
        return not self._waiting_ids and self._rollout.is_idle

    def _would_start_short(self) -> bool:
        """Whether no episode runs, and too few ids wait to fill the lanes. A round could not take more later."""
        return self._rollout.is_idle and len(self._waiting_ids) < self._rollout.free_lanes

    def _needs_ids(self) -> bool:
        """Whether to ask for ids. Once the pool has run short, a worker that has work does not ask at every step."""
        if self._would_start_short():
            return True
        return not self._waiting_ids and self._rollout.free_lanes > 0 and not self._pool_ran_short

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
        self._waiting_ids = deque(number for number in all_ids if number < reply.first_unwanted_id)
        self._pool_ran_short = len(reply.ids) < self._wanted_ids
        self._update_at = time.monotonic() + _UPDATE_SECONDS
        return reply

    def _update(self, wanted_ids: int) -> WorkerUpdate:
        finished, self._unreported = self._unreported, []
        rollout = self._rollout
        running = rollout.steps_by_episode() | dict.fromkeys(self._waiting_ids, 0)
        effort = rollout.simulated_steps, self._working_seconds, rollout.env_making_seconds
        return WorkerUpdate(finished, running, self._sink.unsaved_count, wanted_ids, *effort)

    def _show_life(self) -> None:
        """Tells the pool that it is writing, which can take longer than the pool waits for a step."""
        if time.monotonic() >= self._update_at:
            with suppress(ConnectionError):
                self._connection.send(Writing())
            self._update_at = time.monotonic() + _UPDATE_SECONDS

    def _on_sigterm(self, *_: Any) -> None:
        self.terminated = True
        # Raising gets the worker out of an environment that hangs. It must never interrupt the writing of a shard.
        if self._in_rollout:
            self._in_rollout = False
            raise _Terminated


def serve(connection: Connection, trace: Trace) -> None:
    """Carries out one assignment after another. The pool gives one process only such as have the same imports."""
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
            connection.send(WorkerUpdate([], {}, final=True, failure=failure))
            return
        # Looking for discarded environments is quick once it leaves out all that has been imported.
        if len(sys.modules) > frozen_modules:
            frozen_modules = len(sys.modules)
            gc.freeze()
        final_update = worker.run()
        connection.send(final_update)
        worker.close()
        sys.stdout.flush()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if final_update.failure or worker.terminated:
            return
        del worker, assignment
        gc.collect()
        global_generators.forget_uses()
        trace.array[:] = IDLE
