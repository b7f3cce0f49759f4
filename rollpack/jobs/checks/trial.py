"""Makes the beginnings of a few episodes twice, to find early what leaks between them. It runs in the checker.

It settles whether each episode needs a copy of the policy. Passing it proves nothing about whole episodes.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from rollpack.collectors.seeds import EpisodeStart
from rollpack.errors import RollpackError
from rollpack.policies.python.policy import PythonPolicy
from rollpack.recipes.episode_maker import EpisodeMaker, PolicyEpisodeMaker
from rollpack.replay.differences import Departure, EpisodeColumns, compare
from rollpack.run.checker import Player

_EPISODES = 3
_STEPS = 50


class Mismatch(NamedTuple):
    episode_id: int
    departure: Departure


class TrialResult(NamedTuple):
    mismatch: Mismatch | None = None
    copy_policy: bool = False  # Each episode is to have a copy of the policy.
    policy_keeps_state: bool = False  # Without those copies, the episodes did not repeat.


def trial_ids(maker: EpisodeMaker) -> list[int]:
    """With a budget of fewer episodes, one of them is made several times."""
    return [number % (maker.budget.episodes or _EPISODES) for number in range(_EPISODES)]


def trial(player: Player) -> TrialResult:
    maker = player.new_maker()
    starts = [_shortened(maker.start_of(episode_id)) for episode_id in trial_ids(maker)]
    together = _play(player, maker, starts, lanes=_EPISODES)
    mismatch = _first_mismatch(together, _play_in_turn(player, player.new_maker(), starts))
    result = TrialResult(mismatch)
    if isinstance(maker, PolicyEpisodeMaker) and isinstance(maker.policy, PythonPolicy):
        with suppress(RollpackError):  # If a copy of the policy does not work, all episodes share the original.
            if mismatch:
                result = _trial_with_copies(player, starts, maker.policy.is_cheap_to_copy())
            elif maker.policy.is_cheap_to_copy():
                # Copies also guard against state that these few episodes did not touch.
                as_copies = _play_in_turn(player, _copying_maker(player), starts)
                result = TrialResult(copy_policy=not _first_mismatch(together, as_copies))
    return result


def _trial_with_copies(player: Player, starts: list[EpisodeStart], are_cheap: bool) -> TrialResult:
    together = _play(player, _copying_maker(player), starts, lanes=_EPISODES)
    mismatch = _first_mismatch(together, _play_in_turn(player, _copying_maker(player), starts))
    if mismatch:  # Something else is at fault. Copies still keep the episodes from sharing the policy's memory.
        return TrialResult(mismatch, copy_policy=are_cheap)
    return TrialResult(copy_policy=True, policy_keeps_state=True)


def _copying_maker(player: Player) -> EpisodeMaker:
    return replace(player.new_maker(), copy_policy=True)


def _shortened(start: EpisodeStart) -> EpisodeStart:
    return start._replace(max_steps=min(start.max_steps or _STEPS, _STEPS))


def _play_in_turn(player: Player, maker: EpisodeMaker, starts: list[EpisodeStart]) -> list[tuple[int, EpisodeColumns]]:
    """In reverse order and on one lane, so that each episode has another past than it had side by side."""
    return _play(player, maker, starts[::-1], lanes=1)


def _play(
    player: Player, maker: EpisodeMaker, starts: list[EpisodeStart], lanes: int
) -> list[tuple[int, EpisodeColumns]]:
    return [
        (episode.id, EpisodeColumns.made(episode, maker.layout, maker.recipe.run.compression))
        for finished in player.play(maker, list(starts), lanes)
        for episode in finished
    ]


def _first_mismatch(
    first: list[tuple[int, EpisodeColumns]], second: list[tuple[int, EpisodeColumns]]
) -> Mismatch | None:
    originals: dict[int, EpisodeColumns] = {}
    for episode_id, episode in sorted(first + second, key=lambda entry: entry[0]):
        original = originals.setdefault(episode_id, episode)
        # Each way round finds the info keys that the other episode lacks.
        departure = compare(original, episode, was_cut=False) or compare(episode, original, was_cut=False)
        if departure:
            return Mismatch(episode_id, departure)
    return None
