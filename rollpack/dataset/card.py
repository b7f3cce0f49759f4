"""The README.md in a dataset's folder."""

import json
import re
from typing import Any

import numpy as np
import tomli_w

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


def render_card(manifest: dict[str, Any]) -> str:
    totals = manifest["totals"]
    state = "complete" if manifest["complete"] else "**unfinished**"
    score = f"{totals['return_mean']:,.1f} ± {totals['return_std']:,.1f}" if totals["episodes"] else "none yet"
    columns = "".join(
        f"{path}: {'T+1' if column.get('extra_row') else 'T'} rows of "
        f"{np.dtype(column['dtype'])}{list(column.get('shape', []))}\n"
        for path, column in manifest["columns"].items()
    )
    return f"""\
# A rollpack dataset

Whole episodes for offline RL and imitation learning, in format version {manifest["format_version"]}. It is {state}.

| Episodes | Steps | Return | Digest |
|---|---|---|---|
| {totals["episodes"]:,} | {totals["steps"]:,} | {score} | `{manifest["digest"]}` |

## Columns

In an episode of T steps, `actions[t]` is taken at `observations[t]` and leads to `rewards[t]` and
`observations[t + 1]`.

{_verbatim(columns, "text")}
## Reading it

With rollpack, `rollpack.load(folder)[position]`. With h5py and NumPy alone:

{_verbatim(READER, "python")}
## How it was made

`rollpack collect recipe.toml -o NEW` makes it again, with the same digest on the same hardware and libraries.

{_verbatim(tomli_w.dumps(manifest["recipe"]), "toml")}
{_verbatim(json.dumps(manifest["versions"], indent=1) + chr(10), "json")}"""


def _verbatim(text: str, language: str) -> str:
    """A code block that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}{fence}\n"
