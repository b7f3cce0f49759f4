"""The README.md in a dataset's folder. Only passages that are still as rollpack wrote them are ever rewritten."""

import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import tomli_w

from rollpack.dataset.schema.compatibility import FORMAT_VERSION, with_marked_passages
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage import files, publishing
from rollpack.dataset.storage.stored_dataset import StoredDataset
from rollpack.errors import abridged

READER = '''\
import json
from pathlib import Path

import h5py  # for zstd shards, also: import hdf5plugin
import numpy as np


def read_episode(folder, position):
    """One episode, as a dict from column path to array."""
    manifest = json.loads(Path(folder, "manifest.json").read_text())
    with h5py.File(Path(folder, "index.h5")) as index:
        entry = {field: values[position] for field, values in index["episodes"].items()}
    episode = {}
    name = manifest["shards"][entry["shard"]]["name"]
    with h5py.File(next(Path(folder, "shards").rglob(name))) as shard:  # it may lie in a subfolder
        for path, column in json.loads(shard.attrs["columns"]).items():
            extra = int(column.get("extra_row", 0))
            start = entry["obs_offset"] if "image_chunk" in column else entry["step_offset"] + extra * entry["row"]
            rows = shard[path][start : start + entry["length"] + extra]
            if depth := column.get("stack"):
                first = rows[:1] if column["stack_padding"] == "repeat" else np.zeros_like(rows[:1])
                frames = np.concatenate([first] * (depth - 1) + [rows])
                rows = np.stack([frames[k : k + len(rows)] for k in range(depth)], axis=1)
            episode[path] = rows
    return episode
'''


_AGAIN = (
    "`rollpack collect recipe.toml -o NEW` makes it again, with the same digest on the same hardware and libraries."
)
_AGAIN_PORTABLY = (
    "`rollpack collect recipe.toml -o NEW` makes it again. Its policies use portable arithmetic, so the digest is the "
    "same on any machine where the environment behaves alike."
)
_CHECKED = "Episodes that rollpack has made again, whole, and found to be the same:"
_UNFINISHED = "`rollpack collect recipe.toml -o .` finishes it."
_NOT_AGAIN = "**It is not reproducible.** Collecting its recipe again gives other episodes, for this reason:"
_NO_RECIPE = "It has no recipe, so rollpack cannot make it again."
_SELECTED = "Its episodes were selected from other datasets. Under `ancestors`, manifest.json has how those were made."
_ORIGIN = "Where its episodes came from:"
_NOT_STATED = "not stated by the source"
# The Hub refuses a card that names a licence by anything but one of its own ids. These are the common ones.
_HUB_LICENSES = re.compile(
    r"mit|apache-2\.0|bsd-[23]-clause|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0|l?gpl-3\.0|odc-by|odbl"
)
_TOTALS_HEADING = "| Episodes | Steps | Return | Digest |\n|---|---|---|---|"
_RUNS_CODE = "Collecting its recipe imports and runs this code, so read it first:"
_MADE_BY_NOISE = (
    "Noise on the actions, or random actions, made the level of a source that has a target return. D4RL made its "
    "medium level by stopping training early, which gives other mistakes at the same return."
)
_EDITED = "The passage below was edited, so rollpack no longer keeps it up to date."
_PASSAGE = re.compile(
    r"<!-- (?P<label>rollpack \w+ [0-9a-f]{8}) -->\n"
    r"(?P<text>(?:(?!<!-- (?P=label)).)*?)\n\n"  # A comment that has lost its partner must not pair with a later one.
    r"<!-- /(?P=label) -->",
    re.DOTALL,
)


def write_card(folder: Path, dataset: StoredDataset, owners_card: str | None = None) -> None:
    """Writes a dataset's card, or brings it up to date.

    `owners_card` is that of the dataset which this one is a copy of. It is used unless this one's was edited too.
    """
    path = files.inside(folder, files.CARD)
    old_card = path.read_text("utf-8", "surrogateescape") if path.is_file() else ""
    if owners_card and old_card == new_card(dataset):
        old_card = owners_card
    publishing.write_if_changed(path, updated_card(old_card, dataset).encode("utf-8", "surrogateescape"))


def new_card(dataset: StoredDataset) -> str:
    return with_hub_metadata(_whole_text(dataset, _passages_for(dataset)), [dataset.provenance])


def updated_card(card: str, dataset: StoredDataset) -> str:
    """Replaces each of rollpack's passages where it stands. One that was edited stays, below the current one."""
    if not card.strip():
        return new_card(dataset)
    passages = _passages_for(dataset)
    if not _PASSAGE.search(card):
        card = with_marked_passages(card, passages)
    if not _PASSAGE.search(card):
        return f"{card.rstrip()}\n\n{_whole_text(dataset, passages)}"
    for name, passage in passages.items():
        unedited = [found[0] for found in _PASSAGE.finditer(card) if found[0] == _marked(name, found["text"])]
        before, start_of_edited, rest = card.partition(f"<!-- rollpack {name} ")
        if unedited:
            card = card.replace(unedited[0], passage)
        elif start_of_edited:
            card = f"{before}{passage}\n\n{_EDITED}\n\n{start_of_edited}{rest}"
        else:
            card = f"{card.rstrip()}\n\n{passage}\n"
    return card


def _marked(name: str, text: str) -> str:
    """A passage between comments, which Markdown hides. Their checksum shows whether anyone has edited it."""
    text = re.sub(r"\r\n?", "\n", text)  # Reading the card again does the same.
    label = f"rollpack {name} {zlib.crc32(text.encode('utf-8', 'surrogateescape')):08x}"
    return f"<!-- {label} -->\n{text}\n\n<!-- /{label} -->"


def with_hub_metadata(card: str, provenances: Sequence[Provenance], **more: Any) -> str:
    """Puts the YAML that the Hugging Face Hub reads in front of a card, unless the card has some already."""
    if card.lstrip("\ufeff \r\n").startswith("---"):
        return card
    metadata: dict[str, Any] = {
        "task_categories": ["reinforcement-learning"],
        "tags": ["rollpack", "offline-rl", "imitation-learning"],
    }
    if provenances:
        metadata["pretty_name"] = f"Episodes of {abridged(dict.fromkeys(each.env_name for each in provenances))}"
    licenses = {origin.license.lower() for each in provenances for origin in each.origins if origin.license}
    if licenses:
        metadata["license"] = sorted({name if _HUB_LICENSES.fullmatch(name) else "other" for name in licenses})
    # The Hub's viewer shows tables, and would only report an error for anything else.
    metadata |= more or {"viewer": False}
    # JSON is valid YAML, and keeps any text on its own line.
    lines = "".join(f"{key}: {json.dumps(value)}\n" for key, value in metadata.items())
    return f"---\n{lines}---\n\n{card}"


def origin_passage(provenance: Provenance) -> str:
    """Says where imported or selected episodes came from. It is empty for a collected dataset."""
    paragraphs = []
    for origin in provenance.origins:
        if not origin.taken_from:
            origin = replace(origin, authors=origin.authors or [_NOT_STATED], license=origin.license or _NOT_STATED)
        paragraphs.append("".join(f"{label}: {text}\n" for label, text in origin.facts()))
    return f"{_ORIGIN}\n\n" + _verbatim("\n".join(paragraphs), "text") if paragraphs else ""


def _sources_passage(dataset: StoredDataset) -> str:
    """Says how each source's episodes were chosen, labelled or weakened. It is empty if none were."""
    sources = dataset.provenance.sources
    lines = "".join(f"{name}: {label}: {text}\n" for name in sources for label, text in dataset.facts_of(name))
    has_target = any(source.target_return is not None for source in sources.values())
    return "\n\n".join([_verbatim(lines, "text"), *([_MADE_BY_NOISE] if has_target else [])]) if lines else ""


def _passages_for(dataset: StoredDataset) -> dict[str, str]:
    """The parts of a card that can change, by name."""
    totals = dataset.totals()
    state = "complete" if dataset.complete else "**unfinished**"
    if totals.return_mean is None:
        score = "none yet" if dataset.layout.has_rewards else "no rewards"
    else:
        score = f"{totals.return_mean:,.1f} ± {totals.return_std:,.1f}"
    columns = "".join(
        f"{path}: {'T+1' if column.extra_row else 'T'} rows of {column.dtype}{list(column.shape)}\n"
        for path, column in sorted(dataset.layout.columns.items())
    )
    summary = (
        f"Whole episodes for offline RL and imitation learning, in format version {FORMAT_VERSION}. It is {state}.\n\n"
        f"{_TOTALS_HEADING}\n| {totals.episodes:,} | {totals.steps:,} | {score} | `{dataset.digest}` |"
    )
    summary = "\n\n".join(filter(None, [summary, _sources_passage(dataset)]))
    versions = _verbatim(json.dumps(dataset.versions, indent=1) + "\n", "json")
    making = [origin_passage(dataset.provenance), _promise(dataset), _recipe(dataset), versions]
    texts = {"summary": summary, "columns": _verbatim(columns, "text"), "making": "\n\n".join(filter(None, making))}
    return {name: _marked(name, text) for name, text in texts.items()}


def _promise(dataset: StoredDataset) -> str:
    if dataset.not_reproducible:
        return f"{_NOT_AGAIN}\n\n" + _verbatim(dataset.not_reproducible + "\n", "text")
    if dataset.provenance.ancestors:
        return _SELECTED
    if dataset.provenance.recipe is None:
        return _NO_RECIPE
    if not dataset.complete:
        return _UNFINISHED
    again = _AGAIN_PORTABLY if dataset.provenance.is_portable else _AGAIN
    # A finished run has checked some episodes, unless rollpack vouches for all that it ran.
    checked = dataset.checked_count
    return f"{again}\n{_CHECKED} {checked:,} of {len(dataset.episodes):,}." if checked else again


def _recipe(dataset: StoredDataset) -> str:
    provenance = dataset.provenance
    if provenance.recipe is None:
        return ""
    recipe = _verbatim(tomli_w.dumps(provenance.shareable_recipe), "toml")
    if not provenance.code:
        return recipe
    code = _verbatim("".join(f"{name}\n" for name in provenance.code), "text")
    return f"{_RUNS_CODE}\n\n{code}\n\n{recipe}"


def _whole_text(dataset: StoredDataset, passages: dict[str, str]) -> str:
    reward = " `rewards[t]` and" if dataset.layout.has_rewards else ""
    return f"""\
# A rollpack dataset

{passages["summary"]}

## Columns

In an episode of T steps, `actions[t]` is taken at `observations[t]` and leads to{reward}
`observations[t + 1]`.

{passages["columns"]}

## Reading it

With rollpack, `rollpack.load(folder)[position]`. With h5py and NumPy alone:

{_verbatim(READER, "python")}

## How it was made

{passages["making"]}
"""


def _verbatim(text: str, language: str) -> str:
    """A code block that nothing in the text can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}{fence}"
