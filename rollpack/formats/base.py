"""What rollpack asks of a format that it exports to."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset


class ExportFormat(ABC):
    """A subclass needs `write`. It writes to a temporary path, which takes the target's place if all goes well."""

    is_single_file = False  # If false, an export is a folder.
    task_suffix = ""  # In the export of a suite, each task's file or folder has this after the task's name.
    suite_is_single_file = False

    def __init__(self, imports: Sequence[str] = (), trust: bool = False) -> None:
        """They are the user's, for a format that looks at the dataset's environment."""
        self.imports = imports
        self.trust = trust

    @abstractmethod
    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        """`name` is what the export will be called, as `name_of` gives it."""

    def check(self, dataset: StoredDataset, name: str) -> None:
        """Raises InputError if the dataset cannot be exported. It is called before anything is written."""
        return None

    def name_of(self, target: Path) -> str:
        return target.name

    def name_of_task(self, suite_name: str, task: str) -> str:
        return f"{suite_name}/{task}{self.task_suffix}"

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        """`datasets` go by task."""
        path.mkdir()
        for task, dataset in datasets.items():
            self.write(dataset, path / f"{task}{self.task_suffix}", self.name_of_task(name, task))
