"""Minari's HDF5 storage. It is written directly, as Minari's own writer holds whole episodes and does not compress."""

import itertools
import json
import logging
import os
import re
from dataclasses import fields
from pathlib import Path
from typing import Any

import gymnasium
import h5py
import numpy as np

from rollpack.dataset.manifest import Catalog
from rollpack.dataset.spaces import Space, Spec
from rollpack.dataset.store import Store
from rollpack.envs import names
from rollpack.errors import require
from rollpack.exports.blocks import blocks, copy_column, small_store
from rollpack.report.references import reference_for

log = logging.getLogger(__name__)

_STORAGE_VERSION = "0.5.3"
_OWN_COLUMNS = ("rewards", "terminations", "truncations")


def name_of(target: Path) -> str:
    """Under Minari's data path, the folders that lead to a dataset are its namespace."""
    root = Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser().resolve()
    place = target.resolve()
    return place.relative_to(root).as_posix() if place.parent.is_relative_to(root) else target.name


def check(catalog: Catalog, name: str) -> None:
    require(re.fullmatch(r"([-\w]+/)*[-\w]+-v\d+", name), f"Minari needs a name like hopper-v0, not {name}")
    keyed = [path for path in catalog.header.layout.columns if not path.startswith("infos/")]
    require(not any("%" in path for path in keyed), "Minari cannot store a Dict key with / or % in it")


def write(catalog: Catalog, path: Path, name: str) -> None:
    store, layout = small_store(catalog), catalog.header.layout
    places = _places(layout.observation_space, "observations") | _places(layout.action_space, "actions")
    places |= {column: column for column in _OWN_COLUMNS}
    (data := path / "data").mkdir(parents=True)
    with h5py.File(data / "main_data.hdf5", "w", locking=False, track_order=True) as file:
        for row in range(len(store.table)):
            _write_episode(store, row, file.create_group(f"episode_{row}"), places)

    env, totals = catalog.header.recipe["env"], catalog.totals()
    metadata = {
        "dataset_id": name,
        "total_episodes": totals["episodes"],
        "total_steps": totals["steps"],
        "data_format": "hdf5",
        "jpeg_encoding": False,
        "observation_space": json.dumps(_space_json(layout.observation_space)),
        "action_space": json.dumps(_space_json(layout.action_space)),
        "dataset_size": round((data / "main_data.hdf5").stat().st_size / 1e6, 1),
        "description": f"Collected with rollpack in {env['id']}. The original's digest is {catalog.digest}.",
        "minari_version": _STORAGE_VERSION,
    }
    if spec := _env_spec(env):
        metadata["env_spec"] = json.dumps(spec)
    else:
        log.warning("%s is not one of Gymnasium's own, so Minari's recover_environment will not work.", env["id"])
    if reference := reference_for(env["id"]):
        metadata |= {"ref_min_score": reference.low, "ref_max_score": reference.high}
    (data / "metadata.json").write_text(json.dumps(metadata))


def _places(space: Space, path: str, place: str | None = None) -> dict[str, str]:
    """Where each column of a space goes in an episode's group."""
    if isinstance(space, Spec):
        return {path: place or path}
    children = space.items() if isinstance(space, dict) else enumerate(space)
    prefix = "" if isinstance(space, dict) else "_index_"
    nested = (_places(child, f"{path}/{key}", f"{place or path}/{prefix}{key}") for key, child in children)
    return {column: where for each in nested for column, where in each.items()}


def _write_episode(store: Store, row: int, group: h5py.Group, places: dict[str, str]) -> None:
    entry, rewards = store.table[row], store.frames("rewards", row).astype(np.float64)
    length = int(entry["length"])
    group.attrs.update(
        {"id": row, "seed": entry["seed"], "total_steps": length, "source": store.sources[entry["source"]]}
    )
    group.attrs.update({f"rewards_{name}": getattr(rewards, name)() for name in ("sum", "mean", "std", "min", "max")})
    for path, column in store.layout.columns.items():
        total = length + column.extra_row
        parts = blocks(store, path, np.array([row]), np.array([total]))
        if path not in places and not column.extra_row:  # Minari's infos begin with the reset's, which ours lack
            first = column.nulls(1)
            parts, total = itertools.chain([first.astype(str) if first.dtype.kind == "S" else first], parts), total + 1
        copy_column(store, path, group, places.get(path, "infos/" + path.removeprefix("infos/")), total, parts)


def _space_json(space: Space) -> dict[str, Any]:
    if not isinstance(space, Spec):
        if isinstance(space, dict):
            return {"type": "Dict", "subspaces": {key: _space_json(child) for key, child in space.items()}}
        return {"type": "Tuple", "subspaces": list(map(_space_json, space))}
    low, high = space.bounds()
    if space.kind == "Box":
        details = {"shape": list(space.shape), "low": low.tolist(), "high": high.tolist()}
    elif space.kind == "MultiBinary":
        details = {"n": space.shape[0] if len(space.shape) == 1 else list(space.shape)}
    else:
        details = {"n" if space.kind == "Discrete" else "nvec": (high - low + 1).tolist(), "start": low.tolist()}
    return {"type": space.kind, "dtype": space.dtype.name, **details}


def _env_spec(env: dict[str, Any]) -> dict[str, Any] | None:
    """From the recipe's values alone, so that exporting a stranger's dataset makes no environment."""
    if "pipeline" in env and (rom := names.atari_rom(env["id"])):
        from rollpack.envs.atari import Rules

        rules = {"rom": rom} | {field.name: env[field.name] for field in fields(Rules)[1:]}
        entry_point, kwargs, env_id = "rollpack.envs.atari_gym:AtariEnv", {"rules": rules}, f"rollpack/{env['id']}-v0"
    elif (spec := gymnasium.registry.get(env["id"])) and isinstance(spec.entry_point, str):
        entry_point, kwargs, env_id = spec.entry_point, {**spec.kwargs, **env.get("kwargs", {})}, spec.id
    else:
        return None
    limit = env.get("max_episode_steps")
    return {
        "id": env_id,
        "entry_point": entry_point,
        "max_episode_steps": limit,
        "kwargs": kwargs,
        "additional_wrappers": [],
    }
