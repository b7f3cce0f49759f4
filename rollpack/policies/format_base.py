"""What rollpack asks of a format of saved policies."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from rollpack.errors import InputError, abridged, require, suggestion
from rollpack.policies.base import SavedPolicy


class LocalPolicy(NamedTuple):
    """What a path on this machine means."""

    folder: Path  # It holds all of the policy's files.
    checkpoint: str | None = None  # It is set if the path singles out one checkpoint.
    policy_index: int | None = None  # It is set if the path singles out one policy of a population.


class PolicyFormat(ABC):
    """A subclass needs `description`, `suffixes` and `load`. The defaults suit a policy that is a single file.

    `files` always lists a folder or a Hub repository, as relative paths with forward slashes. `where` names that
    place in messages.
    """

    description: str  # It completes the sentence "A policy can be ...".
    # Its checkpoints have these. If other files may too, as with .json, also override `checkpoints` to leave those out.
    suffixes: tuple[str, ...]
    nested_folders: tuple[str, ...] = ()  # A listing goes one folder deep, and two into folders of these names.
    can_be_portable = False  # If true, its policies must honour `ActorRequest.portable`, or refuse it.
    most_bytes: int | None = None  # A larger file cannot be one of its own, and is refused without being read.

    @abstractmethod
    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> SavedPolicy:
        """`content` is the checkpoint, already read. Code that the files name may run only if `trust` is true."""

    def recognises(self, name: str, content: bytes) -> bool:
        """Whether this file is one of its checkpoints."""
        return name.endswith(self.suffixes)

    def require_small_enough(self, path: Path) -> None:
        size = path.stat().st_size
        if self.most_bytes is not None and size > self.most_bytes:
            raise InputError(
                f"{path} has {size / 1e9:.1f} GB, but {self.description} can have {self.most_bytes / 1e9:.1f} GB at "
                "most. Check that it is the right file, or export a smaller model."
            )

    def checkpoints(self, files: list[str]) -> list[str]:
        return [file for file in files if file.endswith(self.suffixes) and "/" not in file]

    def recognises_folder(self, files: list[str]) -> bool:
        return bool(self.checkpoints(files))

    def locate(self, path: Path) -> LocalPolicy | None:
        """The policy that an existing file or folder stands for, or None if it is not of this format."""
        if path.is_dir():
            return LocalPolicy(path) if self.recognises_folder(os.listdir(path)) else None
        return LocalPolicy(path.parent, path.name) if path.name.endswith(self.suffixes) else None

    def choose(self, files: list[str], request: str | None, policy_index: int, where: str) -> str:
        """The checkpoint to load. `request` is the recipe's `checkpoint`, which is None unless the user has set it."""
        require(not policy_index, f"{where} has one policy. Remove --policy-index")
        checkpoints = self.checkpoints(files)
        if request is None or request == "latest":
            require(
                len(checkpoints) == 1, f"{where} holds several. Pass --checkpoint with one of: {abridged(checkpoints)}"
            )
            return checkpoints[0]
        if request not in checkpoints:
            raise InputError(
                f"{where} has no {request}.{suggestion(request, checkpoints)} It has {abridged(checkpoints)}."
            )
        return request

    def companions(self, files: list[str], checkpoint: str, content: bytes, where: str) -> dict[str, str]:
        """The other files that a checkpoint needs. `load` gets each one, and a dataset keeps it, under its key here."""
        return {}

    def milestones(self, files: list[str], policy_index: int, where: str) -> dict[str, int]:
        """The checkpoints that were saved along the way, with the training steps of each. There is at least one."""
        raise InputError(f"{where} has no milestones. Choose one checkpoint.")

    def is_milestone(self, checkpoint: str) -> bool:
        return False

    def training_steps(self, checkpoint: str, fetch: Callable[[str], Path]) -> int | None:
        """How long a checkpoint was trained, if known. Prefer its name to its content, as `fetch` may download it."""
        return None
