"""Makes the beginnings of a few episodes twice, to find early what leaks between them.

It settles whether each episode needs a copy of the policy. Passing it proves nothing about whole episodes.
"""

import zlib
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.jobs.checks.remaking import CheckFailedError, run_check
from rollpack.policies.python.policy import PythonPolicy
from rollpack.recipes.plan import Plan, PolicyPlan
from rollpack.replay.differences import Departure, EpisodeColumns, compare
from rollpack.replay.plan import ReplayPlan
from rollpack.run.runner import Runner
from rollpack.run.sinks import Sink

_EPISODES = 3
_STEPS = 50


class Mismatch(NamedTuple):
    """An episode that has come out in two ways."""

    episode_id: int
    departure: Departure


class TrialResult(NamedTuple):
    """What a trial has found. The default is that of a source which needs none."""

    mismatch: Mismatch | None = None
    copy_policy: bool = False  # Each episode is to have a copy of the policy.
    policy_keeps_state: bool = False  # Without those copies, the episodes did not repeat.


def trial_ids(plan: Plan) -> list[int]:
    """The ids to try. With a budget of fewer episodes, one of them is made several times."""
    ids = plan.original.ids if isinstance(plan, ReplayPlan) else range(plan.budget.episodes or _EPISODES)
    return [int(ids[number % len(ids)]) for number in range(_EPISODES)]


def trial(runner: Runner, plan: Plan) -> TrialResult:
    """Tries one source. Raises CheckFailedError if the episodes cannot be made."""
    ids = trial_ids(plan)
    plan = replace(plan, cut_after=dict.fromkeys(ids, _STEPS))
    copying = replace(plan, copy_policy=True)

    def side_by_side(plan: Plan) -> list[_Beginning]:
        return run_check(runner, plan, ids, _BeginningSink())

    def in_turn(plan: Plan) -> list[_Beginning]:
        # They go in reverse order and on one lane, so that each has another past than it had side by side.
        return run_check(runner, plan, ids[::-1], _BeginningSink(), lanes=1)

    together = side_by_side(plan)
    mismatch = _first_mismatch(together + in_turn(plan))
    if not _policies_in_python(plan):
        return TrialResult(mismatch)
    copies_are_cheap = together[-1].policy_is_cheap_to_copy
    with suppress(CheckFailedError):  # If a copy of the policy does not work, all episodes share the original.
        if mismatch:
            with_copies = _first_mismatch(side_by_side(copying) + in_turn(copying))
            if with_copies:  # Something else is at fault. Copies still keep episodes from sharing the policy's memory.
                return TrialResult(with_copies, copy_policy=copies_are_cheap)
            return TrialResult(copy_policy=True, policy_keeps_state=True)
        if copies_are_cheap:
            # Copies also guard against state that these few episodes did not touch.
            return TrialResult(copy_policy=not _first_mismatch(together + in_turn(copying)))
    return TrialResult(mismatch)


def _policies_in_python(plan: Plan) -> list[PythonPolicy]:
    fitted = plan.policies if isinstance(plan, PolicyPlan) else []
    return [policy for policy, _ in fitted if isinstance(policy, PythonPolicy)]


class _Beginning(NamedTuple):
    """The first steps of an episode, as they come back from the worker."""

    id: int
    columns: EpisodeColumns
    policy_is_cheap_to_copy: bool


class _BeginningSink(Sink):
    """Sends each episode to the caller, with a checksum in the place of each observation, since those may be large."""

    def take(self, episode: EncodedEpisode) -> _Beginning:
        made = EpisodeColumns.made(episode, self.plan.layout, self.plan.recipe.run.compression)
        blocks = {}
        for path, column in made.columns.items():
            if column.extra_row and not column.is_text:
                blocks[path] = [np.array([zlib.crc32(row.tobytes()) for rows in made.blocks(path) for row in rows])]
            else:
                blocks[path] = [made.whole(path)]
        policies = [] if self.plan.copy_policy else _policies_in_python(self.plan)
        is_cheap = bool(policies) and all(policy.is_cheap_to_copy() for policy in policies)
        return _Beginning(episode.id, made._replace(blocks=blocks.__getitem__), is_cheap)


def _first_mismatch(beginnings: list[_Beginning]) -> Mismatch | None:
    originals: dict[int, EpisodeColumns] = {}
    for episode_id, episode, _ in sorted(beginnings, key=lambda beginning: beginning.id):
        original = originals.setdefault(episode_id, episode)
        # Each way round finds the info keys that the other episode lacks.
        departure = compare(original, episode, was_cut=False) or compare(episode, original, was_cut=False)
        if departure:
            return Mismatch(episode_id, departure)
    return None
