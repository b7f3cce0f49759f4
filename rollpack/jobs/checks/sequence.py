"""The checks of one job, in the order in which it runs them."""

import logging
from dataclasses import replace

import numpy as np

from rollpack.common.device import Device
from rollpack.dataset.storage.scanner import ShardScanner
from rollpack.jobs.checks.checker import Checker, CheckFailedError
from rollpack.jobs.checks.growth import GrowthCheck
from rollpack.jobs.checks.remaking import remake, sample_of
from rollpack.jobs.checks.trial import Mismatch, TrialResult, trial, trial_ids
from rollpack.policies.locations import references
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.recipes.resolve import ResolvedRecipe

log = logging.getLogger(__name__)

# The closing check takes this share of the time that collecting took, within these limits.
_CLOSING_SHARE = 0.02
_CLOSING_SECONDS = (1.0, 30.0)


class CheckSequence:
    def __init__(self, resolved: ResolvedRecipe, device: Device) -> None:
        self._checker = Checker()
        self._earlier_shards: set[str] = set()
        self._are_needed = not resolved.checks_every_episode
        self._passed_trials: dict[int, TrialResult] = {}  # They go by the number of different episodes that were made.
        self.have_begun = False
        # The trial may find that a source needs to be run in another way.
        self.makers = {name: maker.on(device) for name, maker in resolved.makers.items()}
        self.cause = resolved.not_reproducible  # It says why the dataset is not reproducible, once that is known.

    def before_collecting(self, scanner: ShardScanner) -> None:
        """Writes nothing. Raises InputError if new episodes would not be of a kind with the stored ones."""
        self.have_begun = True
        if not self._are_needed:
            return
        dataset, stored = scanner.dataset(), scanner.distinct_episodes()
        self._earlier_shards = {shard.name for shard in dataset.shards}
        self.cause = self.cause or dataset.not_reproducible
        is_marked = self.cause is not None
        if is_marked and len(stored):
            log.warning("The dataset is not reproducible, so a change to its environment or policy goes unnoticed.")
        for position, name in enumerate(dataset.header.source_names):
            result = self._trial(name)
            own = stored[stored["source"] == position]
            sample = sample_of(dataset, own) if len(own) and not is_marked else None
            if sample:
                cause = GrowthCheck(self._checker, self.makers[name], sample).run(result)
                self.cause = self.cause or cause
            if result.mismatch:
                self.cause = self.cause or _cause(self.makers[name], result.mismatch)

    def after_collecting(self, scanner: ShardScanner, seconds_of_work: float) -> None:
        """Makes some of the new episodes again. It finds leaks that need many episodes, or another process, to show."""
        unproven = {name: maker for name, maker in self.makers.items() if not maker.is_known_to_repeat}
        if self.cause or not unproven or not self._are_needed:
            return
        dataset, stored = scanner.dataset(), scanner.distinct_episodes()
        seconds = float(np.clip(_CLOSING_SHARE * seconds_of_work / len(unproven), *_CLOSING_SECONDS))
        for name, maker in unproven.items():
            # Another machine may be adding to the folder too, and its episodes may differ by rounding.
            here = maker.versions()
            shards = zip(dataset.shards, scanner.versions_by_shard(), strict=True)
            is_ours = np.array(
                [shard.name not in self._earlier_shards and made == here for shard, made in shards], bool
            )
            own = stored[(stored["source"] == dataset.header.source_names.index(name)) & is_ours[stored["shard"]]]
            sample = sample_of(dataset, own) if len(own) else None
            if sample is None:
                continue
            try:
                results = self._checker.call_with_retry(remake, maker, sample, seconds)
            except CheckFailedError as error:
                self.cause = f"Making its episodes a second time failed: {error}."
                return
            for result in results:
                if result.departure:
                    self.cause = _cause(maker, Mismatch(result.id, result.departure))
                    return

    def close(self) -> None:
        self._checker.close()

    def _trial(self, name: str) -> TrialResult:
        maker = self.makers[name]
        if maker.is_known_to_repeat:
            return TrialResult()
        # Where only the environment is in doubt, one trial that it passes serves for all sources.
        tests_only_the_environment = not maker.recipe.imports and not references.is_code(str(maker.source.policy))
        episode_count = len(set(trial_ids(maker)))
        if tests_only_the_environment and episode_count in self._passed_trials:
            return self._passed_trials[episode_count]
        try:
            result = self._checker.call_with_retry(trial, maker)
        except CheckFailedError:
            # The workers will meet the same fault, and they keep the episodes that come before it.
            return TrialResult()
        if tests_only_the_environment and not result.mismatch:
            self._passed_trials[episode_count] = result
        if result.policy_keeps_state:
            log.warning("%s keeps state from call to call, so each episode gets a copy of it.", maker.source.policy)
        self.makers[name] = replace(maker, copy_policy=result.copy_policy)
        return result


def _cause(maker: EpisodeMaker, mismatch: Mismatch) -> str:
    episode_id, departure = mismatch
    if departure.begins_in_the_policy:
        fault = "The policy's choices depend on more than its observation, its state and its random generator"
    elif getattr(maker.recipe.env, "reuse", None):
        fault = f"With env.reuse, {maker.recipe.env.id} depends on more than its seed and its actions"
    else:
        fault = f"{maker.recipe.env.id} depends on more than its seed and its actions"
    return f"{fault}. Made twice, episode {episode_id} of source {maker.source_name} {departure}."
