"""What a job hands to the pool: the missing episodes of its sources."""

import pickle
import time
from pathlib import Path

import cloudpickle

from rollpack.common.device import Device
from rollpack.dataset.schema.header import Header
from rollpack.errors import CollectionError, InputError, RollpackError
from rollpack.jobs.progress import Progress
from rollpack.jobs.workers.endless import EndlessWatch
from rollpack.jobs.workers.messages import Assignment, WorkerUpdate
from rollpack.jobs.workers.planner import Planner
from rollpack.jobs.workers.sharing import Demand
from rollpack.recipes.episode_maker import EpisodeMaker, policy_code
from rollpack.run.process import Surroundings


class SourceWork(Demand):
    """The main thread makes it. From then on, only the pool's thread changes it."""

    batch: "Batch"

    def __init__(self, maker: EpisodeMaker, planner: Planner, has_siblings: bool) -> None:
        super().__init__(planner, maker.lanes)
        self._imports = maker.recipe.imports
        self._pickled_maker = cloudpickle.dumps(maker)
        self._endless_watch = EndlessWatch(maker)
        self.users_code = _users_code(maker)
        self.timeout_seconds = maker.recipe.run.timeout_seconds
        self.most_workers = planner.most_workers()
        self.deaths = 0
        self.closing_workers = 0  # These have left it, and are still closing its environments.
        label = str(maker.recipe.env.id)
        self.progress = Progress(f"{label} {maker.source_name}" if has_siblings else label)

    def assignment(self, slot: int) -> Assignment:
        batch = self.batch
        device = batch.devices[slot % len(batch.devices)]
        return Assignment(self._imports, self._pickled_maker, batch.pickled_header, batch.folder, device)

    def take_update(self, worker: int, update: WorkerUpdate, earlier: WorkerUpdate) -> None:
        """`earlier` is the update before it from the same worker."""
        self.planner.update(worker, [(episode.id, episode.length) for episode in update.finished], update.running)
        progress = self.progress
        progress.simulated_steps += update.simulated_steps - earlier.simulated_steps
        progress.new_episodes += len(update.finished)
        progress.new_return_sum += sum(episode.score for episode in update.finished)
        if progress.simulated_steps and progress.first_step_at is None:
            progress.first_step_at = time.monotonic()
        progress.working_seconds += update.working_seconds - earlier.working_seconds
        progress.env_making_seconds += update.env_making_seconds - earlier.env_making_seconds
        failure = self._endless_watch.look_at(update.running, self.planner.has_seen_an_end) or update.failure
        if failure:
            self.fail(failure)

    def refresh_progress(self) -> None:
        self.progress.episodes = self.planner.finished
        self.progress.steps = self.planner.steps
        self.progress.steps_left = self.planner.steps_left()

    def fail(self, error: RollpackError) -> None:
        """It stops all sources of its job."""
        if not isinstance(error, InputError):
            advice = "Finished episodes are kept, and the same command goes on from them."
            error = CollectionError(f"{self.progress.label}, {error}. {advice}")
        self.batch.failure = self.batch.failure or error
        self.batch.stop()

    def finish(self) -> None:
        """For when it has no workers, and will get none."""
        self._pickled_maker = b""
        self.refresh_progress()
        self.progress.over = True


class Batch:
    """The sources of one job. They end together if one of them fails."""

    def __init__(self, works: list[SourceWork], header: Header, folder: Path, devices: list[Device]) -> None:
        self.works = works
        self.pickled_header = pickle.dumps(header)
        self.folder = folder
        self.devices = devices
        self.surroundings = Surroundings.now()
        self.failure: RollpackError | None = None
        self.is_stopping = False
        self.seconds_since_stop = 0.0
        self.unfinished_works = len(works)
        for work in works:
            work.batch = self

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            for work in self.works:
                work.is_cancelled = True


def _users_code(maker: EpisodeMaker) -> str:
    """Names the user's code that a source runs. It is empty if there is none.

    Such code may change anything in its process. So a worker goes on only to a source for which this is the same.
    """
    recipe, policy = maker.recipe, policy_code(maker.source)
    if not recipe.imports and not policy and not getattr(recipe.env, "wrappers", None):
        return ""
    return repr((recipe.imports, recipe.env, policy))
