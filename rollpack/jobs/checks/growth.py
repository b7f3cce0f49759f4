"""Decides whether today's code and weights may add to the episodes that a folder holds.

A job that is requeued may go on with another processor, which rounds otherwise. So on another machine, a difference
that rounding explains is no obstacle. Any other is, since hashes do not cover installed packages or data files.
"""

import logging
import math
from typing import NoReturn

from rollpack.common import versions
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.errors import InputError
from rollpack.jobs.checks.remaking import CheckFailedError, Remade, remake
from rollpack.jobs.checks.trial import TrialResult
from rollpack.recipes.plan import Plan
from rollpack.replay.differences import Departure, describe
from rollpack.run.runner import Runner

log = logging.getLogger(__name__)

_SECONDS = 1.0
# A simulator takes at least this many steps to magnify a difference in the last bit beyond rounding.
_FEWEST_STEPS_TO_MAGNIFY = 3


class GrowthCheck:
    """Makes some of one source's stored episodes again, before any are added to them."""

    def __init__(self, runner: Runner, plan: Plan, sample: ColumnReader) -> None:
        self._runner = runner
        self._plan = plan
        self._sample = sample
        self._folder = self._sample.shards[0].folder
        versions_then = [shard.read_metadata().versions for shard in self._sample.shards]
        current = plan.versions_that_matter()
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
            return remake(self._runner, self._plan, self._sample, self._sample.table["id"].tolist(), seconds=_SECONDS)
        except CheckFailedError as error:
            self._refuse(f"making its episodes again failed ({error})")

    def _faults_among(self, results: list[Remade]) -> dict[int, str]:
        """For each episode that differs beyond rounding, the rest of a sentence about it."""
        faults = {}
        for result in results:
            steps = unexplained_by_rounding(result.departure, machine_changed=bool(self._changes))
            if steps:
                faults[result.id] = describe(steps)
        if self._changes and len(faults) == 1 and len(results) > 1:
            discrete = [path for path, spec in self._plan.layout.action_specs.items() if not spec.continuous]
            [departure] = [result.departure for result in results if result.id in faults]
            if _may_be_a_near_tie(departure, discrete):
                return {}
        return faults

    def _cause_of(self, faults: dict[int, str], results: list[Remade], trial: TrialResult) -> str:
        """Why the dataset is not reproducible, if its episodes never did repeat. Otherwise it refuses."""
        episode_id, fault = next(iter(faults.items()))
        finding = f"{self._name_of(episode_id)} {fault}"
        if self._plan.is_known_to_repeat or trial.mismatch:
            self._refuse(finding)
        # Some things vary only after many episodes in one process, and others only from one process to the next.
        with Runner(workers=1) as in_a_new_process:
            if self._varies(self._runner, results) or self._varies(in_a_new_process, results):
                return f"Its episodes come out differently each time. Made again, {finding}."
        self._refuse(finding)

    def _varies(self, runner: Runner, earlier: list[Remade]) -> bool:
        """Makes the same episodes twice more, and says whether any differs from the earlier time."""
        digests = {each.id: each.digest for each in earlier}
        ids = [number for number in self._sample.table["id"].tolist() if number in digests]
        again = remake(runner, self._plan, self._sample, [*reversed(ids), *ids])
        return any(each.digest != digests[each.id] for each in again)

    def _name_of(self, episode_id: int) -> str:
        return f"episode {episode_id} of source {self._plan.source_name}"

    def _refuse(self, finding: str) -> NoReturn:
        changes = f" Since it began, {'; '.join(self._changes)}." if self._changes else ""
        raise InputError(
            f"{self._folder} cannot grow, because the environment or the policy no longer gives the episodes that it "
            f"holds: {finding}.{changes} Nothing was changed. Restore the code, weights and libraries that made it, "
            "or collect into another folder."
        )


def unexplained_by_rounding(departure: Departure, machine_changed: bool) -> dict[str, int]:
    """The columns with a difference that rounding does not explain, each with the step of that difference.

    Episodes are made again with their stored actions, so a policy's rounding cannot add up over time. A simulator's
    can: it may magnify a difference in the last bit until two episodes have nothing in common.

    `machine_changed` means other hardware or library versions. Without that, a simulator rounds as it did before.
    """
    drifts_at = _first_in_observations(departure.steps)
    diverges_at = _first_in_observations(departure.steps_beyond_rounding)
    if not machine_changed or drifts_at == math.inf or diverges_at < drifts_at + _FEWEST_STEPS_TO_MAGNIFY:
        return departure.steps_beyond_rounding
    # While the observations are only slightly off, the rewards and actions that follow from them stay near too.
    return {path: step for path, step in departure.steps_of_gross_differences.items() if step < diverges_at}


def _may_be_a_near_tie(departure: Departure, discrete_action_paths: list[str]) -> bool:
    """Whether rounding may have tipped a decision, such as between two equally likely actions or whether to end."""
    first_step = min(departure.steps_beyond_rounding.values())
    chose_otherwise = any(departure.steps_beyond_rounding.get(path) == first_step for path in discrete_action_paths)
    return chose_otherwise or _first_in_observations(departure.steps) < first_step


def _first_in_observations(steps: dict[str, int]) -> float:
    return min((step for path, step in steps.items() if path.startswith("observations")), default=math.inf)
