"""Where a policy's files come from: a folder, rollpack itself or the Hub."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from rollpack.errors import InputError, suggestion
from rollpack.policies.hub import HubExperiment
from rollpack.policies.sample_factory import experiment

_DEMOS = Path(__file__).with_name("demos")


class Store(Protocol):
    name: str
    config: Path
    revision: str | None

    def checkpoints(self) -> list[str]:
        """Paths relative to the experiment."""

    def fetch(self, checkpoint: str) -> Path: ...


class FolderExperiment:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        self._folder = experiment.locate(folder)[0]
        self.name = name or str(self._folder)
        self.config = experiment.config_path(self._folder) or self._folder / experiment.CONFIG_NAMES[0]
        self.revision: str | None = None

    def checkpoints(self) -> list[str]:
        return experiment.checkpoint_files(self._folder)

    def fetch(self, checkpoint: str) -> Path:
        return self._folder / checkpoint


def demo_names() -> list[str]:
    return sorted(f"demo:{path.name}" for path in _DEMOS.iterdir() if path.is_dir())


def _demo(reference: str, _revision: str | None) -> Store:
    if reference not in (names := demo_names()):
        raise InputError(f"There is no {reference}.{suggestion(reference, names)} Bundled: {', '.join(names)}.")
    return FolderExperiment(_DEMOS / reference.removeprefix("demo:"), reference)


SCHEMES: dict[str, Callable[[str, str | None], Store]] = {"demo": _demo, "hf": HubExperiment}


def normalise(reference: str, base: Path) -> str:
    """One spelling for each policy. A path becomes absolute."""
    scheme, colon, rest = reference.partition(":")
    if reference.lower() == "random" or (colon and scheme.lower() == "demo"):
        return reference.lower()
    if colon and scheme.lower() in SCHEMES:
        return f"{scheme.lower()}:{rest}"
    return absolute(reference, base)


def absolute(path: str, base: Path) -> str:
    # The last part is left unresolved: in a download cache, a checkpoint is a link to a nameless blob.
    joined = base / os.path.expanduser(path)
    return str(joined.resolve() if joined.name == ".." else joined.parent.resolve() / joined.name)


def open_store(reference: str, revision: str | None = None) -> Store:
    opener = SCHEMES.get(reference.partition(":")[0])
    return opener(reference, revision) if opener else FolderExperiment(Path(reference))
