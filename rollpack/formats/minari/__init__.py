"""Minari's datasets."""

import os
import re
from pathlib import Path

from rollpack.common.user_modules import import_modules
from rollpack.dataset.storage.episode_table import is_open_ended
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import require
from rollpack.formats.base import DatasetFormat
from rollpack.formats.foreign.episodes import ForeignDataset
from rollpack.formats.minari import reader, writer


class MinariFormat(DatasetFormat):
    """A folder with a group or a file for each episode, and metadata that names the environment."""

    file_pattern = r"namespace_metadata\.json|([^/]+/)?data/(main_data\.hdf5|metadata\.json)"
    task_suffix = "-v0"
    needs_rewards = True

    @staticmethod
    def find(path: Path) -> ForeignDataset | None:
        return reader.find(path)

    def name_of(self, target: Path) -> str:
        """The dataset's id. Under Minari's data path, the folders that lead to it are its namespace."""
        root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
        place = target.resolve()
        return place.relative_to(root).as_posix() if place.parent.is_relative_to(root) else target.name

    def check(self, dataset: StoredDataset, name: str) -> None:
        require(re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name), f"Minari needs a name like hopper-v0, not {name}")
        paths = [path for path in dataset.layout.columns if not path.startswith("infos/")]
        require(not any("%" in path for path in paths), "Minari cannot store a Dict key with / or % in it")
        require(
            not is_open_ended(dataset.episodes).any(),
            "Minari needs the final observation of a truncated episode, and this dataset was imported without some. "
            "Export it with --to d4rl or --to rlds, which keep every step. Or cut off those last steps first, and "
            "store the rest with rollpack.write",
        )

    def write(self, dataset: StoredDataset, path: Path, name: str) -> None:
        import_modules(self.imports)
        writer.write(dataset, path, name)
