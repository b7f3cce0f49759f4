"""A process that makes episodes for checks, replays and videos, and stores none.

It is set up as a worker is, so it computes the same bits. Whatever an environment or a policy does there, such as
crashing or changing itself, does not reach the caller's program.
"""

import gc
import inspect
import pickle
import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import cloudpickle

from rollpack.collectors.seeds import EpisodeStart
from rollpack.collectors.trace import IDLE, Trace
from rollpack.common.deadline import START_UP_SECONDS
from rollpack.common.user_modules import import_modules
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.envs.base import Simulator
from rollpack.errors import CollectionError, DatasetError, one_line
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.recipes.schema import MOST_LANES
from rollpack.run.process import REPLACEMENTS_PER_WORKER, ChildProcess, Surroundings

_TICK_SECONDS = 0.1

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class CheckFailedError(CollectionError):
    """An episode raised an error or crashed, so the check has no result."""


class _KilledError(CheckFailedError):
    """The process got SIGKILL, as when the system runs out of memory. That says nothing about the episode."""


class Player:
    """Plays episodes for a check, inside the checker's process."""

    def __init__(self, pickled_maker: bytes, trace: Trace, connection: Connection) -> None:
        self._pickled_maker = pickled_maker
        self._trace = trace
        self._connection = connection
        self._next_heartbeat_at = 0.0

    def new_maker(self) -> EpisodeMaker:
        """It is as a new worker would get it, with nothing left in it by earlier episodes."""
        return pickle.loads(self._pickled_maker)

    def play(
        self,
        maker: EpisodeMaker,
        starts: list[EpisodeStart],
        lanes: int,
        wrap: Callable[[Simulator], Simulator] | None = None,
    ) -> Iterator[list[EncodedEpisode]]:
        """Yields after each step, with the episodes that it finished.

        Each episode is taken off `starts` as it begins, so the caller can drop the rest.
        """
        # A recipe may have few lanes because its environment cannot exist several times in one process.
        lanes = min(lanes, maker.lanes, len(starts))

        def remaining() -> Iterator[EpisodeStart]:
            while starts:
                yield starts.pop(0)

        self._trace.array[:] = IDLE
        with closing(maker.rollout(self._trace.of_first_lanes(lanes), wrap=wrap)) as rollout:
            for finished in rollout.play(remaining()):
                self.show_life()
                yield finished

    def play_afresh(self, maker: EpisodeMaker, episode_ids: Sequence[int]) -> Iterator[EncodedEpisode]:
        """Yields episodes as they finish. Each has a new environment, even where workers would reuse one."""
        for first in range(0, len(episode_ids), maker.lanes):
            starts = [maker.start_of(episode_id) for episode_id in episode_ids[first : first + maker.lanes]]
            for finished in self.play(maker, starts, len(starts)):
                yield from finished

    def show_life(self) -> None:
        if time.monotonic() >= self._next_heartbeat_at:
            self._connection.send(None)
            self._next_heartbeat_at = time.monotonic() + _TICK_SECONDS


class _Request(NamedTuple):
    imports: list[str]
    pickled_maker: bytes  # It is unpickled only after the imports, since it may refer to what they define.
    check: Callable[..., Any]
    arguments: tuple[Any, ...]


class _Answer(NamedTuple):
    result: Any = None
    failure: Exception | None = None
    is_last: bool = True


class Checker:
    """Its process starts with the first call, and again with the first call after `close`."""

    def __init__(self) -> None:
        self._child: ChildProcess | None = None

    def call(
        self,
        check: Callable[Concatenate[Player, Arguments], Result],
        maker: EpisodeMaker,
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Result:
        """Runs `check` in the checker's process. Raises CheckFailedError, or CollectionError if an episode hangs."""
        [answer] = self._answers(check, maker, arguments)
        return answer.result

    def stream(
        self,
        check: Callable[Concatenate[Player, Arguments], Iterator[Result]],
        maker: EpisodeMaker,
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> Iterator[Result]:
        """The same for a generator. A caller that does not take all of its items must close the checker."""
        return (answer.result for answer in self._answers(check, maker, arguments) if not answer.is_last)

    def call_with_retry(
        self,
        check: Callable[Concatenate[Player, Arguments], Result],
        maker: EpisodeMaker,
        *arguments: Arguments.args,
        **no_keywords: Arguments.kwargs,
    ) -> Result:
        """A failure may be a passing one, such as a lack of memory. So the check is tried again in a new process."""
        retries = 0
        while True:
            try:
                return self.call(check, maker, *arguments, **no_keywords)
            except CheckFailedError as error:
                if retries >= (REPLACEMENTS_PER_WORKER if isinstance(error, _KilledError) else 1):
                    raise
            self.close()
            retries += 1

    def close(self) -> None:
        if self._child:
            self._child.end()
            self._child = None

    def _answers(self, check: Callable[..., Any], maker: EpisodeMaker, arguments: tuple[Any, ...]) -> Iterator[_Answer]:
        request = _Request(maker.recipe.imports, cloudpickle.dumps(maker), check, arguments)
        child = self._child = self._child or ChildProcess(__name__, MOST_LANES, Surroundings.now())
        try:
            child.connection.send(request)
            while not (answer := _wait_for_answer(child, maker)).is_last:
                yield answer
        except (EOFError, OSError):
            self._child = None
            message = f"{child.trace.describe()}: its process died ({child.end(patience=1)})"
            was_killed = child.process.returncode == -signal.SIGKILL
            raise (_KilledError if was_killed else CheckFailedError)(message) from None
        if answer.failure:
            raise answer.failure
        yield answer


def _wait_for_answer(child: ChildProcess, maker: EpisodeMaker) -> _Answer:
    timeout = maker.recipe.run.timeout_seconds
    child.note_sign_of_life()
    while True:
        if child.connection.poll(_TICK_SECONDS):
            child.note_sign_of_life()
            answer = child.connection.recv()
            if answer is not None:
                return answer
        elif child.has_died_unnoticed():
            raise EOFError
        else:
            is_running = (child.trace.episode_ids != IDLE).any()
            if child.silent_seconds(_TICK_SECONDS) > (timeout if is_running else max(timeout, START_UP_SECONDS)):
                hang = f"{child.trace.describe()}: no progress for {timeout:g} s (run.timeout_seconds)"
                raise CollectionError(f"{maker.recipe.env.id}, {hang}.")


def serve(connection: Connection, trace: Trace) -> None:
    has_imported = False
    while True:
        request: _Request = connection.recv()
        try:
            if not has_imported:
                import_modules(request.imports)
                gc.freeze()
                has_imported = True
            player = Player(request.pickled_maker, trace, connection)
            answer = _Answer(request.check(player, *request.arguments))
            if inspect.isgenerator(answer.result):
                for item in answer.result:
                    connection.send(_Answer(item, is_last=False))
                answer = _Answer()
        except DatasetError as error:
            answer = _Answer(failure=error)
        except Exception as error:
            answer = _Answer(failure=CheckFailedError(one_line(error)))
        trace.array[:] = IDLE
        sys.stdout.flush()
        connection.send(answer)
