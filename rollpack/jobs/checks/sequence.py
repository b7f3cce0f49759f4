"""The checks of one job, in the order in which it runs them."""

import logging
from dataclasses import replace

import numpy as np

from rollpack.common.device import Device
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.storage.scanner import ShardScanner
from rollpack.dataset.storage.stored_dataset import CheckedIds
from rollpack.jobs.checks.growth import GrowthCheck
from rollpack.jobs.checks.remaking import CheckFailedError, remake, run_check, sample_of
from rollpack.jobs.checks.trial import Mismatch, TrialResult, trial, trial_ids
from rollpack.recipes.plan import Plan, PolicyPlan
from rollpack.recipes.resolve import ResolvedRecipe
from rollpack.replay.plan import ReplayPlan, StoredSource
from rollpack.run.runner import Runner
from rollpack.run.sinks import FaultSink

log = logging.getLogger(__name__)

# The closing check takes this share of the time that collecting took, within these limits.
_CLOSING_SHARE = 0.02
_CLOSING_SECONDS = (1.0, 30.0)


class CheckSequence:
    """The checks of one job. They have a worker of their own, so that they wait for no other task."""

    def __init__(self, resolved: ResolvedRecipe, device: Device) -> None:
        self._runner = Runner(workers=1)
        self._earlier_shards: set[str] = set()
        self._are_needed = not resolved.checks_every_episode
        self._passed_trials: dict[int, TrialResult] = {}  # They go by the number of different episodes that were made.
        self.have_begun = False
        # The trial may find that a source needs to be run in another way.
        self.plans = {name: plan.on(device) for name, plan in resolved.plans.items()}
        self.cause = resolved.not_reproducible  # It says why the dataset is not reproducible, once that is known.
        self.checked: CheckedIds = {}

    def before_collecting(self, scanner: ShardScanner) -> None:
        """Raises InputError if new episodes would not be of a kind with the stored ones. It writes nothing."""
        self.have_begun = True
        if not self._are_needed:
            return
        dataset, stored = scanner.dataset(), scanner.distinct_episodes()
        self._earlier_shards = {shard.name for shard in dataset.shards}
        self.cause = self.cause or dataset.not_reproducible
        is_marked = self.cause is not None
        for position, name in enumerate(dataset.header.source_names):
            result = self._trial(name)
            plan, own = self.plans[name], stored[stored["source"] == position]
            sample = sample_of(dataset, own, plan.is_known_to_repeat) if len(own) and not is_marked else None
            if sample:
                growth = GrowthCheck(self._runner, plan, sample)
                cause = growth.run(result)
                self.cause = self.cause or cause
                self._note_as_checked(plan, growth.repeated)
            if result.mismatch:
                self.cause = self.cause or _cause(plan, result.mismatch)

    def after_collecting(self, scanner: ShardScanner, seconds_of_work: float) -> None:
        """Makes some of the new episodes again. It finds leaks that need many episodes, or another process, to show."""
        unproven = {name: plan for name, plan in self.plans.items() if not plan.is_known_to_repeat}
        if self.cause or not unproven or not self._are_needed:
            return
        dataset, stored = scanner.dataset(), scanner.distinct_episodes()
        seconds = float(np.clip(_CLOSING_SHARE * seconds_of_work / len(unproven), *_CLOSING_SECONDS))
        for name, plan in unproven.items():
            # Another machine may be adding to the folder too, and its episodes may differ by rounding.
            here = plan.versions()
            shards = zip(dataset.shards, scanner.versions_by_shard(), strict=True)
            is_ours = np.array(
                [shard.name not in self._earlier_shards and made == here for shard, made in shards], bool
            )
            own = stored[(stored["source"] == dataset.header.source_names.index(name)) & is_ours[stored["shard"]]]
            sample = sample_of(dataset, own, is_vouched_for=False) if len(own) else None
            try:
                self.cause = self._why_not_repeated(plan, sample, seconds) if sample else None
            except CheckFailedError as error:
                self.cause = f"Making its episodes a second time failed: {error}."
            if self.cause:
                return

    def close(self) -> None:
        self._runner.close()

    def _why_not_repeated(self, plan: Plan, sample: ColumnReader, seconds: float) -> str | None:
        results = remake(self._runner, plan, sample, sample.table["id"].tolist(), seconds=seconds)
        for result in results:
            if result.departure:
                return _cause(plan, Mismatch(result.id, result.departure))
        ids = [result.id for result in results]
        if isinstance(plan, PolicyPlan) and plan.source.runs_users_code:
            # With the policy at hand, an episode repeats even if that changes the environment. A replay has no policy.
            faults = run_check(self._runner, _without_its_policy(plan, sample), ids[::-1], FaultSink(), afresh=True)
            if faults:
                episode_id, fault = min(faults)
                return (
                    f"Without the policy, episode {episode_id} of source {plan.source_name} {fault}. A policy may "
                    "look at the environment, but not change it. Do that in one of env.wrappers."
                )
        self._note_as_checked(plan, ids)
        return None

    def _note_as_checked(self, plan: Plan, episode_ids: list[int]) -> None:
        """Notes episodes that have repeated. A replay says nothing about the policy, so it does not count."""
        if isinstance(plan, PolicyPlan) and not plan.is_known_to_repeat:
            self.checked.setdefault(plan.source_name, []).extend(episode_ids)

    def _trial(self, name: str) -> TrialResult:
        plan = self.plans[name]
        if plan.is_known_to_repeat:
            return TrialResult()
        # Where only the environment is in doubt, one trial that it passes serves for all sources.
        tests_only_the_environment = not plan.recipe.imports and not plan.source.runs_users_code
        episode_count = len(set(trial_ids(plan)))
        if tests_only_the_environment and episode_count in self._passed_trials:
            return self._passed_trials[episode_count]
        try:
            result = trial(self._runner, plan)
        except CheckFailedError:
            # The workers will meet the same fault, and they keep the episodes that come before it.
            return TrialResult()
        if tests_only_the_environment and not result.mismatch:
            self._passed_trials[episode_count] = result
        if result.policy_keeps_state:
            policies = " or ".join(str(keys.policy) for keys in plan.source.policies)
            log.warning("%s keeps state from call to call, so each episode gets a copy of it.", policies)
        self.plans[name] = replace(plan, copy_policy=result.copy_policy)
        return result


def _without_its_policy(plan: Plan, sample: ColumnReader) -> ReplayPlan:
    rows = sample.table["id"].argsort()
    stored = StoredSource(sample, plan.source_name, rows, sample.table["id"][rows])
    return ReplayPlan(plan.recipe, plan.source_name, sample.layout, plan.collector, stored)


def _cause(plan: Plan, mismatch: Mismatch) -> str:
    episode_id, departure = mismatch
    if departure.begins_in_the_policy:
        fault = "The policy's choices depend on more than its observation, its state and its random generator"
    elif getattr(plan.recipe.env, "reuse", None):
        fault = f"With env.reuse, {plan.recipe.env.id} depends on more than its seed and its actions"
    else:
        fault = f"{plan.recipe.env.id} depends on more than its seed and its actions"
    return f"{fault}. Made twice, episode {episode_id} of source {plan.source_name} {departure}."
