"""An episode's seeds, from the recipe's seed, its source's name and its id alone."""

import hashlib
from typing import NamedTuple

_ENV_SEEDS = 2**31  # what every environment accepts


class Ticket(NamedTuple):
    id: int
    env_seed: int
    noise_seed: int
    limit: int | None = None  # truncate this episode sooner than the environment would


class Seeds:
    def __init__(self, seed: int, source: str) -> None:
        self._key = hashlib.sha256(f"{seed}\t{source}".encode()).digest()
        self._stride = int.from_bytes(self._key[:4], "big") | 1
        self._offset = int.from_bytes(self._key[4:8], "big")

    def ticket(self, episode_id: int) -> Ticket:
        # An odd stride visits every seed once. Hashing would repeat a hundred of them in a million episodes.
        env_seed = (self._offset + self._stride * episode_id) % _ENV_SEEDS
        noise_seed = int.from_bytes(hashlib.sha256(self._key + b"%d" % episode_id).digest()[:16], "big")
        return Ticket(episode_id, env_seed, noise_seed)
