"""The README.md in a dataset's folder."""

import json
import re

import tomli_w

from rollpack.dataset.storage.stored_dataset import StoredDataset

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
    with h5py.File(Path(folder, "shards", manifest["shards"][entry["shard"]]["name"])) as shard:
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


def render_card(dataset: StoredDataset) -> str:
    totals = dataset.totals()
    state = "complete" if dataset.complete else "**unfinished**"
    score = f"{totals.return_mean:,.1f} ± {totals.return_std:,.1f}" if totals.episodes else "none yet"
    columns = "".join(
        f"{path}: {'T+1' if column.extra_row else 'T'} rows of {column.dtype}{list(column.shape)}\n"
        for path, column in sorted(dataset.layout.columns.items())
    )
    versions = json.dumps(dataset.versions, indent=1) + "\n"
    return f"""\
# A rollpack dataset

Whole episodes for offline RL and imitation learning, in format version {dataset.header.format_version}. It is {state}.

| Episodes | Steps | Return | Digest |
|---|---|---|---|
| {totals.episodes:,} | {totals.steps:,} | {score} | `{dataset.digest}` |

## Columns

In an episode of T steps, `actions[t]` is taken at `observations[t]` and leads to `rewards[t]` and
`observations[t + 1]`.

{_verbatim(columns, "text")}
## Reading it

With rollpack, `rollpack.load(folder)[position]`. With h5py and NumPy alone:

{_verbatim(READER, "python")}
## How it was made

{_how_it_was_made(dataset)}
{_verbatim(versions, "json")}"""


def _how_it_was_made(dataset: StoredDataset) -> str:
    recipe = dataset.provenance.recipe
    if recipe is None:
        return "Its episodes were written from arrays. It has no recipe, so rollpack cannot make it again.\n"
    return (
        "`rollpack collect recipe.toml -o NEW` makes it again, with the same digest on the same hardware and "
        f"libraries.\n\n{_verbatim(tomli_w.dumps(recipe), 'toml')}"
    )


def _verbatim(text: str, language: str) -> str:
    """A code block that nothing in the text can close."""
    longest_run = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest_run + 1)
    return f"{fence}{language}\n{text}{fence}\n"
