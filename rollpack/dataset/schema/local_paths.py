"""Keeps the paths of the machine that made a dataset out of the recipe that the dataset records.

Each absolute path becomes a short relative one. The recipe's table `paths` then has a hash of what each stands for, so
that a later run can still tell whether it was given the same file. The paths themselves are noted in the user's home.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollpack.common import trees

# A path may stand alone, or in a reference to code such as py:FILE:NAME.
_REFERENCE = re.compile(r"(py:)?(\.?/.+?)(:\w+)?")
_FOLDERS_IN_TEXT = re.compile(r"(?<![\w./:-])/(?:[^/\n'\":]+/)+")
_HOMES = {"home", "Users", "users", "scratch"}
_CONFIG = "sample_factory_config"
# These keys are about the user and the cluster, and decide nothing about an episode.
_PERSONAL_KEYS = {"slurm": ("account", "setup", "options"), "ray": ("address",)}
_PERSONAL_IN_CONFIG = re.compile(r"train_dir|command_line|cli_args|git_.*|wandb_.*")


def shareable(recipe: dict[str, Any]) -> dict[str, Any]:
    """A recipe's document without absolute paths or personal keys. One that has none is returned as it is."""
    recipe = dict(recipe)
    hashes = dict(recipe.pop("paths", {}))
    for table, keys in _PERSONAL_KEYS.items():
        rest = {key: value for key, value in recipe.pop(table, {}).items() if key not in keys}
        recipe |= {table: rest} if rest else {}
    names = _names_for(recipe)
    hashes |= {name: _hash_of(path) for path, name in names.items()}
    recipe = _map_paths(lambda path: names.get(path, path), recipe)
    in_use = {name: hashes[name] for name in _paths_in(recipe) if name in hashes}
    return recipe | {"paths": in_use} if in_use else recipe


def comparable(value: Any, hashes: Mapping[str, str]) -> Any:
    """A part of a recipe with each path as its hash, whether it is absolute or as recorded. `hashes` is `paths`."""

    def as_hash(path: str) -> str:
        found = _hash_of(path) if os.path.isabs(path) else hashes.get(path)
        return f"<path {found}>" if found else path

    return _map_paths(as_hash, value)


def restored(recorded: dict[str, Any], known: Any) -> dict[str, Any]:
    """A recorded recipe, with those of its paths absolute again that are in `known`, such as another recipe."""
    by_hash = {_hash_of(path): path for path in _paths_in(known)}
    hashes = recorded.get("paths", {})
    return dict(_map_paths(lambda name: by_hash.get(hashes.get(name), name), recorded))


def remember(recipe: dict[str, Any]) -> None:
    """Notes the absolute paths of a recipe that is being recorded, each as a link that is named after its hash."""
    for path in _names_for(recipe):
        with suppress(OSError):  # It is noted already, or the home is read-only. The short path still serves then.
            _notes().mkdir(parents=True, exist_ok=True)
            (_notes() / _hash_of(path)).symlink_to(path)


def recalled(recorded: dict[str, Any]) -> dict[str, Any]:
    """A recorded recipe, with those of its paths absolute again that this user has noted, and that still exist."""
    links = [_notes() / str(each) for each in recorded.get("paths", {}).values()]
    return restored(recorded, [os.readlink(link) for link in links if os.path.islink(link) and os.path.exists(link)])


def path_in(text: str) -> str | None:
    found = _REFERENCE.fullmatch(text)
    return found[2] if found else None


def is_local_path(text: str) -> bool:
    """Whether an argument is an absolute path. A text such as /World/robot is not one."""
    path = Path(text)
    if not path.is_absolute() or len(path.parts) < 3:
        return False
    # A stored recipe may come from a machine with other folders.
    return bool(path.suffix) or not _HOMES.isdisjoint(path.parts) or os.path.isdir(Path(*path.parts[:2]))


def without_folders(message: str) -> str:
    """Takes the folders out of the paths in an error message that goes into a file."""
    return _FOLDERS_IN_TEXT.sub("", message)


def _names_for(recipe: dict[str, Any]) -> dict[str, str]:
    """A short name for each local path. Weights go by file name, and other paths start at the working folder."""
    sources = list(recipe["sources"].values())
    sources += [source["teacher"] for source in sources if "teacher" in source]
    chosen = [[source.get(key) for key in ("policy", "checkpoint", "checkpoint_file")] for source in sources]
    weights = _paths_in([keys for keys in chosen if not str(keys[0]).startswith("py:")])
    wrappers = [wrapper["name"] for wrapper in recipe["env"].get("wrappers", ())]
    surely_files = _paths_in([chosen, recipe.get("imports"), wrappers, [source.get("files") for source in sources]])
    every = _paths_in(recipe)
    local = [text for text in every if is_local_path(text) or (text in surely_files and os.path.isabs(text))]

    names: dict[str, str] = {}
    for text in local:
        path = Path(text)
        is_beneath = text not in weights and Path.cwd().name and path.is_relative_to(Path.cwd())
        parts = path.relative_to(Path.cwd()).parts if is_beneath else _shortest_unique_end(path, local)
        while Path.home().name in parts:
            parts = parts[1:]
        name = "./" + "/".join(parts or ["."])
        names[text] = f"./{len(names)}/{name[2:]}" if name in (*every, *names.values()) else name
    return names


def _shortest_unique_end(path: Path, paths: list[str]) -> tuple[str, ...]:
    ends = [path.parts[-count:] for count in range(1, len(path.parts))]
    others = [other.parts for other in map(Path, paths) if other != path]
    return next((end for end in ends if all(other[-len(end) :] != end for other in others)), (path.name,))


def _notes() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "rollpack", "paths")


def _hash_of(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def _paths_in(value: Any) -> list[str]:
    found: list[str] = []

    def note(path: str) -> str:
        found.append(path)
        return path

    _map_paths(note, value)
    return list(dict.fromkeys(found))


def _map_paths(function: Callable[[str], str], value: Any) -> Any:
    def in_text(leaf: Any) -> Any:
        found = _REFERENCE.fullmatch(leaf) if isinstance(leaf, str) else None
        return f"{found[1] or ''}{function(found[2])}{found[3] or ''}" if found else leaf

    mapped = trees.map_document(in_text, value)
    env = mapped.get("env") if isinstance(mapped, dict) else None
    if isinstance(env, dict) and env.get(_CONFIG):
        config = {key: each for key, each in json.loads(env[_CONFIG]).items() if not _PERSONAL_IN_CONFIG.fullmatch(key)}
        env[_CONFIG] = json.dumps(trees.map_document(in_text, config), sort_keys=True)
    return mapped
