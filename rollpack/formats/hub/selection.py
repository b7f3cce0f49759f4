"""Decides which files a push uploads. It refuses a folder that might hold anything private."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage import files
from rollpack.dataset.storage.card import new_card, origin_passage, with_hub_metadata
from rollpack.dataset.storage.opening import open_dataset, suite_members
from rollpack.errors import abridged, require
from rollpack.formats.hub.download import THIN_FILE
from rollpack.replay.thin.file import ThinDataset, check_checksums, is_thin, read_thin

_READING_A_TASK = '`rollpack.load("hf:OWNER/NAME/TASK")` reads a task.'
_EXPANDING = (
    f"`{THIN_FILE}` leaves out what a replay can make again. `rollpack import {THIN_FILE} -o FOLDER` expands it, and "
    "`rollpack.load` does so by itself."
)
_FILE_OF_AN_EXPORT = re.compile(
    r"""
    README\.md | [^/]+\.(hdf5|h5) | namespace_metadata\.json
    | ([^/]+/)?  # A suite has a folder for each task.
      ( data/(main_data\.hdf5|metadata\.json)                          # Minari
      | [^/]+\.parquet                                                 # JAT
      | dataset_info\.json | features\.json | rollpack\.json | [^/]+\.tfrecord-[^/]+ )  # RLDS
    """,
    re.VERBOSE,
)


@dataclass
class Upload:
    """Files go by their names in the repository."""

    data: dict[str, Path] = field(default_factory=dict)
    # These describe the data. They are uploaded after it, so that a manifest never lists a shard that is not there.
    descriptions: dict[str, Path] = field(default_factory=dict)
    card: str | None = None  # It is the text of the README.md, where the folder has none that the Hub can use.

    def names(self) -> set[str]:
        added = {files.CARD} if self.card else set()
        return self.data.keys() | self.descriptions.keys() | added


def select_files(path: Path) -> Upload:
    """`path` is a dataset, a suite, a thin file or an export. A dataset's weights and logs stay behind."""
    require(path.exists(), f"{path} does not exist")
    upload = Upload()
    members = suite_members(path)
    if members:
        provenances = []
        for member in members:
            # In a suite from a stranger, such a link could lead to a dataset that was never meant to be shared.
            leads_out = not member.resolve().is_relative_to(path.resolve())
            require(not leads_out, f"{member} is a link that leads out of the suite. Push that task by its own path")
            provenances.append(_add_dataset(upload, member, prefix=f"{member.name}/"))
        upload.card = _card(_READING_A_TASK, provenances)
    elif (path / files.SHARDS).is_dir():
        provenance = _add_dataset(upload, path, prefix="")
        card = upload.descriptions.pop(files.CARD).read_bytes().decode("utf-8", "surrogateescape")
        upload.card = with_hub_metadata(card, [provenance])
    elif is_thin(path):
        check_checksums(path)
        upload.data = {THIN_FILE: path}
        upload.card = _card_of_thin(read_thin(path))
    else:
        upload.data = _files_of_export(path)
        if files.CARD not in upload.data:
            upload.card = _card("Made with `rollpack export`.", [])
    return upload


def _add_dataset(upload: Upload, folder: Path, prefix: str) -> Provenance:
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
    return dataset.provenance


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


def _card(text: str, provenances: list[Provenance]) -> str:
    paragraphs = ["# Episodes stored with rollpack", text, *filter(None, map(origin_passage, provenances))]
    return with_hub_metadata("\n\n".join(paragraphs) + "\n", provenances)


def _card_of_thin(datasets: dict[str, ThinDataset]) -> str:
    provenances = [thin.stored.provenance for thin in datasets.values()]
    if "" not in datasets:
        return _card(f"{_EXPANDING} {_READING_A_TASK}", provenances)
    card = datasets[""].card or new_card(datasets[""].stored)
    return with_hub_metadata(f"{card.rstrip()}\n\n## The thin file\n\n{_EXPANDING}\n", provenances)
