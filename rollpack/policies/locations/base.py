"""What rollpack asks of a place that holds a policy's files."""

from pathlib import Path
from typing import Protocol


class PolicyLocation(Protocol):
    name: str
    revision: str | None  # On the Hub, this is the commit once a file has been fetched. Elsewhere it is None.
    checkpoint: str | None  # It is set if the user's reference singles out one checkpoint.
    policy_index: int | None  # It is set if the user's reference singles out one policy of a population.

    def files(self) -> list[str]:
        """Relative paths, with forward slashes."""

    def fetch(self, file: str) -> Path:
        """Where one of the files is on this machine, after downloading it if need be."""
