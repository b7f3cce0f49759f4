"""Decides which files a push uploads. It refuses a folder that might hold anything private."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset.storage import files
from rollpack.dataset.storage.opening import open_dataset, suite_members
from rollpack.errors import abridged, require

_FILE_OF_AN_EXPORT = re.compile(
    r"""
    README\.md | [^/]+\.(hdf5|h5) | namespace_metadata\.json
    | ([^/]+/)?  # A suite has a folder for each task.
      ( data/(main_data\.hdf5|metadata\.json)                          # Minari
      | [^/]+\.parquet                                                 # JAT
      | dataset_info\.json | features\.json | [^/]+\.tfrecord-[^/]+ )  # RLDS
    """,
    re.VERBOSE,
)


@dataclass
class Upload:
    """Files go by their names in the repository."""

    data: dict[str, Path] = field(default_factory=dict)
    # These describe the data. They are uploaded after it, so that a manifest never lists a shard that is not there.
    descriptions: dict[str, Path] = field(default_factory=dict)
    card: str | None = None  # It is the text of a README.md to add, where the folder has none.

    def names(self) -> set[str]:
        added = {files.CARD} if self.card else set()
        return self.data.keys() | self.descriptions.keys() | added


def select_files(path: Path) -> Upload:
    """`path` is a dataset, a suite or an export. A dataset's weights and logs stay behind."""
    require(path.exists(), f"{path} does not exist")
    upload = Upload()
    members = suite_members(path)
    if members:
        for member in members:
            # In a suite from a stranger, such a link could lead to a dataset that was never meant to be shared.
            leads_out = not member.resolve().is_relative_to(path.resolve())
            require(not leads_out, f"{member} is a link that leads out of the suite. Push that task by its own path")
            _add_dataset(upload, member, prefix=f"{member.name}/")
        upload.card = _card('`rollpack.load("hf:OWNER/NAME/TASK")` reads a task.')
    elif (path / files.SHARDS).is_dir():
        _add_dataset(upload, path, prefix="")
    else:
        upload.data = _files_of_export(path)
        if files.CARD not in upload.data:
            upload.card = _card("Made with `rollpack export`.")
    return upload


def _add_dataset(upload: Upload, folder: Path, prefix: str) -> None:
    dataset = open_dataset(folder)
    require(dataset.complete, f"{folder} is unfinished. Finish it first")
    for shard in dataset.shards:
        shard.check_checksum()
        upload.data[f"{prefix}{files.SHARDS}/{shard.name}"] = shard.path
    names = [files.CARD, files.INDEX, files.MANIFEST]
    if dataset.provenance.recipe is not None:
        names.insert(0, files.RECIPE)
    for name in names:
        require((folder / name).is_file(), f"{folder} has lost its {name}. Run the same `rollpack collect` again")
        upload.descriptions[prefix + name] = files.inside(folder, name)


def _files_of_export(path: Path) -> dict[str, Path]:
    root, candidates = (path.parent, [path]) if path.is_file() else (path, sorted(path.rglob("*")))
    found = {}
    for candidate in candidates:
        parts = candidate.relative_to(root).parts
        is_hidden = any(part.startswith(".") for part in parts)
        if candidate.is_file() and not is_hidden:
            found["/".join(parts)] = files.inside(root, *parts)
    strays = [name for name in found if not _FILE_OF_AN_EXPORT.fullmatch(name)]
    require(not strays, f"{path} is neither a dataset nor an export: it has {abridged(strays, 2)}")
    require(found.keys() - {files.CARD}, f"{path} is neither a dataset nor an export")
    return found


def _card(text: str) -> str:
    return f"# Episodes collected with rollpack\n\n{text}\n"
