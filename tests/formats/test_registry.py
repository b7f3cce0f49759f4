"""A new format takes one class and one registration."""

import numpy as np

import rollpack
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.origin import Origin
from rollpack.formats import registry
from rollpack.formats.base import DatasetFormat
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode

COLUMNS = ("observations", "actions", "rewards", "terminations", "truncations")


class NpzFormat(DatasetFormat):
    """A folder with a NumPy archive for each episode."""

    @staticmethod
    def find(path):
        def episodes(_context):
            for file in sorted(path.glob("*.npz")):
                with np.load(file) as arrays:
                    yield ForeignEpisode(file.name, **arrays)

        return ForeignDataset(str(path), episodes, Origin("From NumPy.")) if any(path.glob("*.npz")) else None

    def write(self, dataset, path, name):
        path.mkdir()
        reader = ColumnReader.of(dataset)
        for row in range(len(reader.table)):
            np.savez(path / f"{row:09d}.npz", **{column: reader.episode(column, row) for column in COLUMNS})


def test_a_registered_format_is_exported_and_imported(hopper, tmp_path, monkeypatch):
    monkeypatch.setitem(registry.FORMATS, "npz", f"{__name__}:NpzFormat")
    rollpack.export(hopper[:2], tmp_path / "export", "npz")
    for again, episode in zip(rollpack.import_dataset(tmp_path / "export", tmp_path / "data"), hopper[:2], strict=True):
        for column in COLUMNS:
            np.testing.assert_array_equal(getattr(again, column), getattr(episode, column))
