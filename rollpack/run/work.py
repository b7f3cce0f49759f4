"""What the runner hands to its pool, and how far each piece of it has got."""

import logging
import time
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from rollpack.common.device import CPU, Device
from rollpack.common.user_modules import names_a_function
from rollpack.errors import CollectionError, RollpackError
from rollpack.recipes.plan import Plan, PolicyPlan, policy_code
from rollpack.run.ids import Ids, ListedIds
from rollpack.run.messages import Assignment, WorkerUpdate
from rollpack.run.progress import Progress
from rollpack.run.sharing import Demand
from rollpack.run.sinks import Sink
from rollpack.run.supervisor import Surroundings

log = logging.getLogger(__name__)

# Without a time limit, an episode of this many steps gets a warning. So does one that has long met the budget alone.
_SUSPICIOUS_STEPS = 10_000
_SUSPICIOUS_SECONDS = 5
# An episode is taken to be endless once it has this many steps and this many times the budget, if none has ended.
_ENDLESS_STEPS = 1_000_000
_ENDLESS_BUDGETS = 100
# While one worker waits for a GPU, the other steps its simulators.
_WORKERS_PER_CORE_WITH_A_GPU = 2


class HangError(CollectionError):
    """An episode has made no progress for `run.timeout_seconds`."""


class WorkersDiedError(CollectionError):
    """Workers have died too often to be replaced again."""


class Work(Demand):
    """Some episodes of one source, and the sink that takes them. Once it is started, only the pool changes it."""

    group: "WorkGroup"

    def __init__(self, plan: Plan, ids: Ids, sink: Sink, label: str | None = None) -> None:
        """`label` names it in errors and in the display of progress. By default it is the environment's id."""
        lanes = plan.lanes
        if isinstance(ids, ListedIds):
            ids.lanes = lanes = min(ids.lanes, lanes)
        super().__init__(ids, lanes)
        self._imports = plan.recipe.imports
        self._pickled_plan = cloudpickle.dumps(plan)
        self._sink = sink
        self._endless_watch = _EndlessWatch(plan)
        self.users_code = _users_code(plan)
        # A vector environment is large, and may keep several cores busy by itself.
        self.may_share_cores = plan.is_served and not plan.recipe.run.workers and not plan.collector.vector
        self.timeout_seconds = plan.recipe.run.timeout_seconds
        self.most_workers = ids.most_workers()
        self.deaths = 0
        self.closing_workers = 0  # These have left it, and are still closing its environments.
        self.progress = Progress(label or str(plan.recipe.env.id))
        self.results: list[Any] = []  # These are what the sink has said of the episodes.

    def assignment(self, slot: int) -> Assignment:
        device = self.group.devices[slot % len(self.group.devices)]
        afresh = isinstance(self.ids, ListedIds) and self.ids.afresh
        return Assignment(self._imports, self._pickled_plan, self._sink, device, self.lanes, afresh)

    def take_update(self, worker: int, update: WorkerUpdate, earlier: WorkerUpdate) -> None:
        """Notes a worker's news. `earlier` is the update before it from the same worker."""
        kept_lengths = [(episode.id, episode.length if episode.is_kept else 0) for episode in update.finished]
        self.ids.update(worker, kept_lengths, update.running)
        self.results += [episode.result for episode in update.finished if episode.result is not None]
        progress = self.progress
        progress.simulated_steps += update.simulated_steps - earlier.simulated_steps
        progress.new_episodes += len(update.finished)
        progress.new_return_sum += sum(episode.score for episode in update.finished)
        rejected_lengths = [episode.length for episode in update.finished if not episode.is_kept]
        progress.rejects += len(rejected_lengths)
        progress.rejected_steps += sum(rejected_lengths)
        if progress.simulated_steps and progress.first_step_at is None:
            progress.first_step_at = time.monotonic()
        progress.working_seconds += update.working_seconds - earlier.working_seconds
        progress.env_making_seconds += update.env_making_seconds - earlier.env_making_seconds
        failure = self._endless_watch.look_at(update.running, self.ids.has_seen_an_end) or update.failure
        if failure:
            self.fail(failure)

    def refresh_progress(self) -> None:
        self.progress.episodes = self.ids.finished
        self.progress.steps = self.ids.steps
        self.progress.steps_left = self.ids.steps_left()

    def fail(self, error: RollpackError) -> None:
        """Stops its whole group."""
        if isinstance(error, CollectionError):
            error = type(error)(f"{self.progress.label}, {error}")
        self.group.failure = self.group.failure or error
        self.group.stop()

    def finish(self) -> None:
        """Ends it, once it has no workers and will get none."""
        self._pickled_plan = b""
        self.refresh_progress()
        self.progress.over = True


class WorkGroup:
    """Works that end together if one of them fails, such as the sources of one dataset."""

    def __init__(self, works: list[Work], devices: Sequence[Device]) -> None:
        self.works = works
        self.devices = devices
        self.surroundings = Surroundings.now()
        self.failure: RollpackError | None = None
        self.is_stopping = False
        self.is_over = not works
        self.seconds_since_stop = 0.0
        self.unfinished_works = len(works)
        for work in works:
            work.group = self
            if work.may_share_cores and CPU not in devices:
                work.workers_per_core = _WORKERS_PER_CORE_WITH_A_GPU

    def stop(self) -> None:
        if not self.is_stopping:
            self.is_stopping = True
            for work in self.works:
                work.is_cancelled = True


class _EndlessWatch:
    """Notices an environment whose episodes may never end."""

    def __init__(self, plan: Plan) -> None:
        self._env = plan.recipe.env
        self._budget_steps = plan.budget.steps
        self._budget_met_at: float | None = None
        self._has_warned = False

    def look_at(self, running: Mapping[int, int], any_has_ended: bool) -> CollectionError | None:
        """The error to stop with, if there is one. `running` has the steps of some episodes, by id."""
        if self._env.max_episode_steps or not running:
            return None
        episode_id, steps = max(running.items(), key=lambda item: item[1])
        finding = f"episode {episode_id} has not ended after {steps:,} steps, and there is no time limit"
        if self._budget_steps and steps >= self._budget_steps:
            self._budget_met_at = self._budget_met_at or time.monotonic()
            if not any_has_ended and steps >= max(_ENDLESS_STEPS, _ENDLESS_BUDGETS * self._budget_steps):
                return CollectionError(f"{finding}. Set env.max_episode_steps")
        is_overdue = self._budget_met_at is not None and time.monotonic() - self._budget_met_at > _SUSPICIOUS_SECONDS
        if not self._has_warned and not any_has_ended and (is_overdue or steps >= _SUSPICIOUS_STEPS):
            self._has_warned = True
            log.warning(
                "In %s, %s. Only whole episodes are stored, so it may need env.max_episode_steps.",
                self._env.id,
                finding,
            )
        return None


def _users_code(plan: Plan) -> str:
    """Names the user's code that a source runs. It is empty if there is none.

    Such code may change anything in its process. So a worker goes on only to a source for which this is the same.
    """
    recipe = plan.recipe
    policy = policy_code(plan.source.policies) if isinstance(plan, PolicyPlan) else ""  # A replay runs no policy.
    env_is_the_users = getattr(recipe.env, "wrappers", None) or names_a_function(str(recipe.env.id))
    if not recipe.imports and not policy and not env_is_the_users:
        return ""
    return repr((recipe.imports, recipe.env, policy))
