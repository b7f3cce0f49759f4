"""The thin file as an export. replay/thin/ does the work, since it takes a simulator."""

from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.formats.base import DatasetFormat
from rollpack.replay.thin.thinning import require_thinnable, write_thin


class ThinFormat(DatasetFormat):
    """One file that leaves out what a replay can make again. It has no `find`, since importing it takes a job."""

    is_single_file = True
    suite_is_single_file = True

    def check(self, dataset: StoredDataset, name: str) -> None:
        require_thinnable(dataset)

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        self.write_suite({"": dataset}, path, name)

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        write_thin(datasets, path, self.imports, self.trust)
