"""robomimic's HDF5 files, which robosuite, MimicGen, LIBERO and RoboCasa write too."""

from pathlib import Path

from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import require
from rollpack.formats.base import DatasetFormat
from rollpack.formats.foreign.episodes import ForeignDataset
from rollpack.formats.robomimic import reader, writer


class RobomimicFormat(DatasetFormat):
    """One file. Each episode is a demo, the group data/demo_N, and each split is a list of demos, mask/NAME."""

    file_pattern = r"[^/]+\.(hdf5|h5)"
    is_single_file = True
    task_suffix = ".hdf5"

    @staticmethod
    def find(path: Path) -> ForeignDataset | None:
        return reader.find(path)

    def check(self, dataset: StoredDataset, name: str) -> None:
        writer.check(dataset)

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        writer.write(dataset, path)

    def write_suite(self, datasets: dict[str, StoredDataset], path: Path, name: str) -> None:
        require(
            not name.endswith((".hdf5", ".h5")),
            f"A suite becomes a folder with a file for each task, so -o must name a folder, and not {name}. To get one "
            "file, export a join of the tasks",
        )
        super().write_suite(datasets, path, name)
