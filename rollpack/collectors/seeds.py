"""An episode's seeds, which follow from the recipe's seed, its source's name and its id alone."""

import hashlib
from typing import NamedTuple

# Every environment accepts seeds below this.
_ENV_SEED_COUNT = 2**31


class EpisodeStart(NamedTuple):
    """All that it takes to start an episode on any lane."""

    id: int
    env_seed: int
    noise_seed: int
    max_steps: int | None = None  # This truncates this one episode sooner than the environment would.


class Seeds:
    """Gives the seeds of one source's episodes."""

    def __init__(self, seed: int, source: str) -> None:
        self._key = hashlib.sha256(f"{seed}\t{source}".encode()).digest()
        self._stride = int.from_bytes(self._key[:4], "big") | 1
        self._offset = int.from_bytes(self._key[4:8], "big")

    def start_of(self, episode_id: int) -> EpisodeStart:
        # An odd stride visits every seed before it repeats one. Hashing would repeat hundreds in a million episodes.
        env_seed = (self._offset + self._stride * episode_id) % _ENV_SEED_COUNT
        noise_seed = int.from_bytes(hashlib.sha256(self._key + b"%d" % episode_id).digest()[:16], "big")
        return EpisodeStart(episode_id, env_seed, noise_seed)
