"""The libraries whose saved policies rollpack reads."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Protocol

from rollpack.policies.base import FilePolicy
from rollpack.policies.sample_factory import experiment
from rollpack.policies.sb3 import agent_files


class Format(Protocol):
    """A module. Files go by their paths relative to a store; `where` names the store in messages."""

    SUFFIXES: tuple[str, ...]  # of its checkpoints

    def checkpoints(self, files: Iterable[str]) -> list[str]: ...

    def choose(self, files: list[str], request: str | None, policy_index: int, where: str) -> str: ...

    def companions(self, files: list[str], checkpoint: str, where: str) -> dict[str, str]:
        """The other files that a checkpoint needs, each under a fixed name."""

    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> FilePolicy: ...


FORMATS: tuple[Format, ...] = (experiment, agent_files)


def format_among(files: Iterable[str]) -> Format:
    listed = list(files)
    return next((each for each in FORMATS if each.checkpoints(listed)), FORMATS[0])


def format_of(checkpoint: str) -> Format:
    return next((each for each in FORMATS if checkpoint.endswith(each.SUFFIXES)), FORMATS[0])
