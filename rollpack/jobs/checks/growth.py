"""Decides whether today's code and weights may add to the episodes that a folder holds."""

import logging
from typing import NoReturn

import numpy as np

from rollpack.common import versions
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import InputError
from rollpack.jobs.checks import rounding
from rollpack.jobs.checks.checker import Checker, CheckFailedError
from rollpack.jobs.checks.remaking import Remade, make_once_more, remake, sample_of
from rollpack.jobs.checks.trial import TrialResult
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.replay.differences import describe
from rollpack.replay.episode_maker import ReplayEpisodeMaker, StoredSource

log = logging.getLogger(__name__)

_SECONDS = 1.0


class GrowthCheck:
    """It is for one source that has stored episodes."""

    def __init__(self, checker: Checker, maker: EpisodeMaker, dataset: StoredDataset, episodes: np.ndarray) -> None:
        self._checker = checker
        self._maker = maker
        self._sample = sample_of(dataset, episodes)
        self._folder = self._sample.shards[0].path.parents[1]
        self._versions_then = [shard.read_metadata().versions for shard in self._sample.shards]
        self._predates_isolation = any(map(versions.predates_isolation, self._versions_then))
        # rollpack's own version says nothing about how a simulator rounds.
        now = {key: value for key, value in maker.versions(checker.device).items() if key not in versions.OWN_KEYS}
        self._changes = versions.changes(self._versions_then, now)

    def run(self, trial: TrialResult) -> str | None:
        """Raises InputError to refuse. Returns the cause if the dataset may grow but is not reproducible."""
        if trial.mismatch and self._predates_isolation:
            return None  # It has probably never repeated, and the trial's own finding marks it.
        results = self._remake(self._maker)
        faults = self._faults_among(results)
        if faults:
            return self._cause_of(faults, results, trial)
        if trial.mismatch:
            self._refuse(f"made twice, episode {trial.mismatch.episode_id} now {trial.mismatch.departure}")
        rounded = [result for result in results if result.departure]
        if rounded:
            self._check_the_environment_alone(rounded)
            log.warning(
                "Made again, %s %s, as rounding can explain. The digest will differ from that of a single run.",
                self._name_of(rounded[0].id),
                rounded[0].departure,
            )
        return None

    def _remake(self, maker: EpisodeMaker) -> list[Remade]:
        try:
            return self._checker.call(remake, maker, self._sample, _SECONDS)
        except CheckFailedError as error:
            self._refuse(f"making its episodes again failed ({error})")

    def _faults_among(self, results: list[Remade]) -> dict[int, str]:
        """For each episode that differs beyond rounding, the rest of a sentence about it."""
        faults = {}
        for result in results:
            steps = rounding.unexplained(result.departure, machine_changed=bool(self._changes))
            if steps:
                faults[result.id] = describe(steps)
        if self._changes and len(faults) == 1 and len(results) > 1:
            discrete = [path for path, spec in self._maker.layout.action_specs.items() if not spec.continuous]
            [departure] = [result.departure for result in results if result.id in faults]
            if rounding.may_be_a_near_tie(departure, discrete):
                return {}
        return faults

    def _check_the_environment_alone(self, rounded: list[Remade]) -> None:
        """Once the policy has drifted, the rest of an episode shows nothing. So the stored actions are replayed."""
        maker, sample = self._maker, self._sample
        if not any(result.departure.begins_in_the_policy for result in rounded):
            return
        by_id = np.argsort(sample.table["id"])
        stored = StoredSource(sample, by_id, sample.table["id"][by_id])
        replayer = ReplayEpisodeMaker(maker.recipe, maker.source_name, sample.layout, maker.collector, stored)
        for episode_id, fault in self._faults_among(self._remake(replayer)).items():
            self._refuse(f"{self._name_of(episode_id)} {fault}")

    def _cause_of(self, faults: dict[int, str], results: list[Remade], trial: TrialResult) -> str:
        """A difference means that something has changed, unless the episodes never did repeat."""
        episode_id, fault = next(iter(faults.items()))
        finding = f"{self._name_of(episode_id)} {fault}"
        if self._maker.is_known_to_repeat or trial.mismatch:
            self._refuse(finding)
        if self._predates_isolation:
            # Nothing can have leaked into the first episode, except through what all lanes of a worker shared.
            shared_state = trial.uses_global_generators or trial.policy_keeps_state
            if shared_state or results[0].id not in faults:
                return f"An earlier version of rollpack let its episodes affect each other. Made again, {finding}."
        # Another process is used, since some things vary only from one process to the next.
        self._checker.close()
        if self._checker.call(make_once_more, self._maker, results):
            return f"Its episodes come out differently each time. Made again, {finding}."
        self._refuse(finding)

    def _name_of(self, episode_id: int) -> str:
        return f"episode {episode_id} of source {self._maker.source_name}"

    def _refuse(self, finding: str) -> NoReturn:
        changes = f" Since it began, {'; '.join(self._changes)}." if self._changes else ""
        raise InputError(
            f"{self._folder} cannot grow, because the environment or the policy no longer gives the episodes that it "
            f"holds: {finding}.{changes} Nothing was changed. Restore the code, weights and libraries that made it, "
            "or collect into another folder."
        )
