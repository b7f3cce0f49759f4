"""The names in a dataset's folder, and paths to them that cannot lead out of it."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from rollpack.errors import InputError, RefusedError

MANIFEST = "manifest.json"
INDEX = "index.h5"
RECIPE = "recipe.toml"
CARD = "README.md"
SHARDS = "shards"
POLICIES = "policies"
DAMAGED = "damaged"
LOGS = "logs"
# A shard's name begins with its lowest episode id. One without episodes marks the dataset, or has only attempts.
MARK_PREFIX = "not-reproducible"
ATTEMPTS_PREFIX = "attempts"
# A recording keeps its latest episodes in small shards, until a larger one replaces them.
RECENT_PREFIX = "recent"
SHARD_NAME = re.compile(rf"(\d+|{MARK_PREFIX}|{ATTEMPTS_PREFIX}|{RECENT_PREFIX})-(?P<sha256>[0-9a-f]{{64}})\.h5")
# Where a folder may not hold them all, as on the Hub, a shard lies in one that is named after its checksum's start.
_SHARD_SUBFOLDER = re.compile(r"[0-9a-f]{2}")

# Operating systems and file servers leave these in folders, as other tools leave names that begin with a dot.
_CLUTTER = {"lost+found", "desktop.ini", "thumbs.db", "__macosx", "@eadir", "$recycle.bin", "icon\r"}


def check_plain_name(name: str, folder: Path) -> None:
    """Refuses a name that could lead out of the folder."""
    if name in ("", ".", "..") or any(letter in name for letter in "/\\\0"):
        raise RefusedError(
            f"{folder} refers to {name!r:.100}, which is outside it. rollpack will not open this dataset."
        )


def inside(folder: Path, *parts: str) -> Path:
    """A path under `folder`. Names from a manifest and symbolic links cannot lead it to anyone's other files."""
    path = folder
    for depth, part in enumerate(parts):
        check_plain_name(part, folder)
        path = path / part
        if path.is_symlink() and not _may_follow(path, folder, parts[depth:]):
            raise RefusedError(f"{path} is a link that leads out of the dataset. Replace it with a copy.")
    return path


def _may_follow(link: Path, folder: Path, remaining_parts: tuple[str, ...]) -> bool:
    """Whether a link leads only to the dataset's own files. `remaining_parts` begin with the link's own name."""
    target, real_folder = Path(os.path.realpath(link)), Path(os.path.realpath(folder))
    if target.is_relative_to(real_folder) or _is_blob_of_hub_snapshot(target, real_folder):
        return True
    # The shards may lie on another disk. Only files that are named as shards are reached there, and never the
    # shards that lie in another dataset's folder.
    is_for_shards = link == folder / SHARDS and all(
        SHARD_NAME.fullmatch(part) or _SHARD_SUBFOLDER.fullmatch(part) for part in remaining_parts[1:]
    )
    return is_for_shards and not (target.name == SHARDS and (target.parent / MANIFEST).exists())


def _is_blob_of_hub_snapshot(target: Path, folder: Path) -> bool:
    """Whether the folder is a snapshot in the Hugging Face cache, and the target is one of the blobs it links to."""
    for snapshots in folder.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith(("datasets--", "models--")):
            return any(target.is_relative_to(owner / "blobs") for owner in (repository, repository.parent))
    return False


def visible_names(folder: Path) -> list[str]:
    """What a user would say that the folder holds."""
    return sorted(name for name in os.listdir(folder) if not name.startswith(".") and name.lower() not in _CLUTTER)


def shard_names(folder: Path) -> list[str]:
    shards = inside(folder, SHARDS)
    if shards.is_symlink() and not shards.exists():
        raise InputError(f"{shards} is a link to {os.readlink(shards)}, which is not there. Is its disk mounted?")
    try:
        entries = visible_names(shards)
    except (FileNotFoundError, NotADirectoryError):
        return []
    names = {name for name in entries if name.endswith(".h5")}
    for subfolder in filter(_SHARD_SUBFOLDER.fullmatch, entries):
        with suppress(NotADirectoryError):
            found = os.listdir(inside(folder, SHARDS, subfolder))
            names.update(name for name in found if shard_subfolder(name) == subfolder)
    return sorted(names)


def shard_subfolder(name: str) -> str | None:
    named = SHARD_NAME.fullmatch(name)
    return named["sha256"][:2] if named else None


def shard_path(folder: Path, name: str) -> Path:
    path, subfolder = inside(folder, SHARDS, name), shard_subfolder(name)
    if subfolder is None or path.exists():
        return path
    in_subfolder = inside(folder, SHARDS, subfolder, name)
    return in_subfolder if in_subfolder.exists() else path


def is_mark(shard_name: str) -> bool:
    return shard_name.startswith(MARK_PREFIX)


def has_only_attempts(shard_name: str) -> bool:
    return shard_name.startswith(ATTEMPTS_PREFIX)


def is_recent(shard_name: str) -> bool:
    return shard_name.startswith(RECENT_PREFIX)


def has_episodes(shard_name: str) -> bool:
    return not is_mark(shard_name) and not has_only_attempts(shard_name)


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
