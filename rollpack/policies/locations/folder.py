"""A policy in a folder on this machine."""

import os
from pathlib import Path

from rollpack.errors import InputError, abridged, suggestion
from rollpack.policies.format_base import LocalPolicy
from rollpack.policies.formats import FORMATS, unrecognised, what_a_policy_can_be


class FolderLocation:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`path` is the policy's folder, or a file or folder in it that its format knows."""
        policy = _require_policy(path)
        self._folder = policy.folder
        self.name = name or str(policy.folder)
        self.revision: str | None = None
        self.checkpoint = policy.checkpoint
        self.policy_index = policy.policy_index

    def files(self) -> list[str]:
        nested_folders = {name for policy_format in FORMATS for name in policy_format.nested_folders}
        found = []
        for parent, folders, names in os.walk(self._folder, followlinks=True):
            relative = Path(parent).relative_to(self._folder)
            # A policy may lie in a home folder, so the walk goes no deeper than some format needs.
            if len(relative.parts) == 1:
                folders[:] = [folder for folder in folders if folder in nested_folders]
            elif len(relative.parts) > 1:
                folders.clear()
            found += [(relative / name).as_posix() for name in names if not name.startswith(".")]
        return sorted(found)

    def fetch(self, file: str) -> Path:
        return self._folder / file


def _locate(path: Path) -> LocalPolicy | None:
    """If several formats know the path, the one whose folder is nearest to it wins."""
    answers = [policy_format.locate(path) for policy_format in FORMATS]
    return max(filter(None, answers), key=lambda policy: len(policy.folder.parts), default=None)


def is_policy(path: Path) -> bool:
    return path.exists() and _locate(path) is not None


def _require_policy(path: Path) -> LocalPolicy:
    if not path.exists():
        neighbours = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = suggestion(path.name, ["random", "expert", *neighbours])
        raise InputError(f"{path} does not exist.{hint} {what_a_policy_can_be()}")
    policy = _locate(path)
    if policy is not None:
        return policy
    children = sorted(path.iterdir()) if path.is_dir() else []
    policies_inside = [str(child) for child in children if child.is_dir() and _locate(child)]
    if policies_inside:
        raise InputError(f"{path} is not itself a policy. Did you mean {abridged(policies_inside)}?")
    raise unrecognised(path)
