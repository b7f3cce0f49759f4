"""Where a policy's files come from: a folder, rollpack itself or the Hub."""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rollpack.errors import InputError, abridged, suggestion
from rollpack.policies.hub import HubStore
from rollpack.policies.sample_factory.experiment import CONFIG_NAMES
from rollpack.policies.sb3 import agent_files

_DEMOS = Path(__file__).with_name("demos")
CODE_SCHEMES = ("py", "object")  # policies that are code, and so have no store


class Store(Protocol):
    name: str
    revision: str | None  # a Hub commit, once a file has been fetched
    checkpoint: str | None  # where the reference singles one out
    policy_index: int | None  # likewise

    def files(self) -> list[str]: ...

    def fetch(self, file: str) -> Path: ...


def _is_root(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in CONFIG_NAMES)
    return folder.is_dir() and (has_config or bool(agent_files.checkpoints(os.listdir(folder))))


class FolderStore:
    def __init__(self, path: Path, name: str | None = None) -> None:
        """`path` is an experiment, or a checkpoint, a config or a policy's folder in one."""
        if not path.exists():
            hint = suggestion(path.name, ["random", *(os.listdir(path.parent) if path.parent.is_dir() else [])])
            raise InputError(
                f"{path} does not exist.{hint} A policy is an experiment, a checkpoint, a zip or `random`."
            )
        index = re.fullmatch(r"checkpoint_p(\d+)", path.name)
        root = next(filter(_is_root, path.parents[:3] if path.is_file() else [path.parent if index else path]), None)
        if root is None:
            inner = sorted(str(child) for child in path.iterdir() if _is_root(child)) if path.is_dir() else []
            remedy = (
                f"Did you mean {abridged(inner)}?" if inner else "Give a Sample Factory experiment, with its config."
            )
            raise InputError(f"There is no config.json or cfg.json {'in' if path.is_dir() else 'for'} {path}. {remedy}")
        self._root, self.name = root, name or str(root)
        self.revision: str | None = None
        self.checkpoint = (
            path.relative_to(root).as_posix() if path.is_file() and path.name not in CONFIG_NAMES else None
        )
        self.policy_index = int(index[1]) if index else None

    def files(self) -> list[str]:
        found = []
        for parent, children, names in os.walk(self._root, followlinks=True):
            relative = Path(parent).relative_to(self._root)
            # A zip may lie in a home folder, so this goes no deeper than policies' files do.
            children[:] = [
                each for each in children if not relative.parts or (*relative.parts[1:], each) == ("milestones",)
            ]
            found += [(relative / name).as_posix() for name in names if not name.startswith(".")]
        return sorted(found)

    def fetch(self, file: str) -> Path:
        return self._root / file


def demo_names() -> list[str]:
    return sorted(f"demo:{path.name}" for path in _DEMOS.iterdir() if path.is_dir())


def _demo(reference: str, _revision: str | None) -> Store:
    if reference not in (names := demo_names()):
        raise InputError(f"There is no {reference}.{suggestion(reference, names)} Bundled: {', '.join(names)}.")
    return FolderStore(_DEMOS / reference.removeprefix("demo:"), reference)


SCHEMES: dict[str, Callable[[str, str | None], Store]] = {"demo": _demo, "hf": HubStore}


def normalise(reference: str, base: Path) -> str:
    """One spelling for each policy. A path becomes absolute."""
    scheme, colon, rest = reference.partition(":")
    if reference.lower() == "random" or (colon and scheme.lower() == "demo"):
        return reference.lower()
    if scheme == "py" and (module := rest.rpartition(":")[0]).endswith(".py"):
        return f"py:{absolute(module, base)}{rest.removeprefix(module)}"
    if colon and scheme.lower() in (*SCHEMES, *CODE_SCHEMES):
        return f"{scheme.lower()}:{rest}"
    return absolute(reference, base)


def absolute(path: str, base: Path) -> str:
    # The last part is left unresolved: in a download cache, a checkpoint is a link to a nameless blob.
    joined = base / os.path.expanduser(path)
    return str(joined.resolve() if joined.name == ".." else joined.parent.resolve() / joined.name)


def open_store(reference: str, revision: str | None = None) -> Store:
    opener = SCHEMES.get(reference.partition(":")[0])
    return opener(reference, revision) if opener else FolderStore(Path(reference))
