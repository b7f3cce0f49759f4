"""The rollout loop for a vector environment that can only be reset as a whole."""

from typing import Any

from rollpack.collectors.rollout import Rollout
from rollpack.collectors.seeds import EpisodeStart
from rollpack.dataset.storage.encoding import EncodedEpisode
from rollpack.dataset.storage.episode_table import NO_SEED


class RolloutInRounds(Rollout):
    """Starts episodes together, and gives them out together once the last has ended.

    An id that is made again gets another episode here. So if the short ones of a round were stored at once, a run that
    is interrupted would keep those and replace the long ones.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._ended: list[EncodedEpisode] = []
        self._is_under_way = False

    def start(self, episode: EpisodeStart) -> None:
        self._is_under_way = False
        super().start(episode._replace(env_seed=NO_SEED))

    def step(self) -> list[EncodedEpisode]:
        self._is_under_way = True
        if not super().is_idle:
            self._ended += super().step()
        if not super().is_idle:
            return []
        ended, self._ended = self._ended, []
        return ended

    @property
    def free_lanes(self) -> int:
        return 0 if self._is_under_way and not self.is_idle else super().free_lanes

    @property
    def is_idle(self) -> bool:
        return super().is_idle and not self._ended

    def steps_by_episode(self) -> dict[int, int]:
        return super().steps_by_episode() | {episode.id: episode.length - 1 for episode in self._ended}

    def cancel_from(self, first_unwanted_id: int) -> None:
        super().cancel_from(first_unwanted_id)
        self._ended = [episode for episode in self._ended if episode.id < first_unwanted_id]
