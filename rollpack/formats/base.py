"""What rollpack asks of a format of datasets. registry.py lists the formats."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.foreign.episodes import ForeignDataset


class DatasetFormat(ABC):
    """A format that datasets are imported from, with `find`, and exported to, with `write`."""

    file_pattern = ""  # `push` uploads an export only if the relative path of each file matches such an expression.
    is_single_file = False  # If false, an export is a folder.
    task_suffix = ""  # In the export of a suite, each task's file or folder has this after the task's name.
    suite_is_single_file = False
    needs_rewards = False  # If true, a dataset without rewards is refused.
    options: tuple[str, ...] = ()  # Its constructor takes these options of `export` too.
    hub_tag = ""  # Its readers ask the Hub for the revision of this name, so `push` gives it to the last commit.

    def __init__(self, imports: Sequence[str] = (), trust: bool = False) -> None:
        """Keeps the user's `--import` and `--trust`, for an export that looks at the dataset's environment."""
        self.imports = imports
        self.trust = trust

    @staticmethod
    def find(path: Path) -> ForeignDataset | None:
        """The dataset at this path, or None if it is not of this format. Its episodes are read only later."""
        return None

    @abstractmethod
    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        """Writes the export at a temporary path. `name` is what it will be called, as `name_of` gives it."""

    def check(self, dataset: StoredDataset, name: str) -> None:
        """Raises InputError if the dataset cannot be exported. It is called before anything is written."""
        return None

    def check_suite(self, datasets: dict[str, StoredDataset], name: str) -> None:
        """The same as `check`, for a suite, whose `datasets` go by task."""
        for task, dataset in datasets.items():
            self.check(dataset, self.name_of_task(name, task))

    def name_of(self, target: Path) -> str:
        return target.name

    def name_of_task(self, suite_name: str, task: str) -> str:
        return f"{suite_name}/{task}{self.task_suffix}"

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        """Writes the export of a suite, whose `datasets` go by task."""
        path.mkdir()
        for task, dataset in datasets.items():
            self.write(dataset, path / f"{task}{self.task_suffix}", self.name_of_task(name, task))
