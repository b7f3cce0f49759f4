"""Decides whether today's code and weights may add to the episodes that a folder holds."""

import logging
from typing import NoReturn

from rollpack.common import versions
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.errors import InputError
from rollpack.jobs.checks import rounding
from rollpack.jobs.checks.remaking import Remade, comes_out_otherwise, remake
from rollpack.jobs.checks.trial import TrialResult
from rollpack.recipes.episode_maker import EpisodeMaker
from rollpack.replay.differences import describe
from rollpack.run.checker import Checker, CheckFailedError

log = logging.getLogger(__name__)

_SECONDS = 1.0


class GrowthCheck:
    """Makes some of one source's stored episodes again, before any are added to them."""

    def __init__(self, checker: Checker, maker: EpisodeMaker, sample: ColumnReader) -> None:
        self._checker = checker
        self._maker = maker
        self._sample = sample
        self._folder = self._sample.shards[0].folder
        versions_then = [shard.read_metadata().versions for shard in self._sample.shards]
        current = maker.versions_that_matter()
        # rollpack's own version says nothing about how a simulator rounds.
        now = {key: value for key, value in current.items() if key not in versions.OWN_KEYS}
        self._changes = versions.changes(versions_then, now)
        self.repeated: list[int] = []  # The episodes with these ids have come out just as they are stored.

    def run(self, trial: TrialResult) -> str | None:
        """Raises InputError to refuse. Returns the cause if the dataset may grow but is not reproducible."""
        results = self._remake()
        faults = self._faults_among(results)
        if faults:
            return self._cause_of(faults, results, trial)
        if trial.mismatch:
            self._refuse(f"made twice, episode {trial.mismatch.episode_id} now {trial.mismatch.departure}")
        self.repeated = [result.id for result in results if not result.departure]
        rounded = [result for result in results if result.departure]
        if not rounded:
            return None
        finding = f"Made again, {self._name_of(rounded[0].id)} {rounded[0].departure}, as rounding can explain."
        if not self._changes:
            return f"Its last bits have changed, though no library or hardware has. {finding}"
        # The shards record that they come from several machines, so `info` does not call the dataset reproducible.
        log.warning("%s The digest will differ from that of a single run.", finding)
        return None

    def _remake(self) -> list[Remade]:
        try:
            return self._checker.call_with_retry(remake, self._maker, self._sample, _SECONDS)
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

    def _cause_of(self, faults: dict[int, str], results: list[Remade], trial: TrialResult) -> str:
        """A difference means that something has changed, unless the episodes never did repeat."""
        episode_id, fault = next(iter(faults.items()))
        finding = f"{self._name_of(episode_id)} {fault}"
        if self._maker.is_known_to_repeat or trial.mismatch:
            self._refuse(finding)
        # Some things vary only after many episodes in one process, and others only from one process to the next.
        varies = self._checker.call(comes_out_otherwise, self._maker, self._sample, results)
        self._checker.close()
        if varies or self._checker.call(comes_out_otherwise, self._maker, self._sample, results):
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
