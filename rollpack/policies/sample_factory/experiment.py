"""Finds the config and the checkpoints in an experiment folder. Nothing here writes to it."""

import logging
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from rollpack.errors import InputError, abridged, suggestion

log = logging.getLogger(__name__)

CONFIG_NAMES = ("config.json", "cfg.json")
_PATTERNS = {
    "latest": re.compile(r"checkpoint_(\d+)_(\d+)\.pth"),
    "best": re.compile(r"best_(\d+)_(\d+)_[^/]*\.pth"),
    "milestones": re.compile(r"milestones/checkpoint_(\d+)_(\d+)\.pth"),
}
SUFFIXES = (".pth", ".pt")


def config_path(folder: Path) -> Path | None:
    return next((folder / name for name in CONFIG_NAMES if (folder / name).is_file()), None)


def locate(path: Path) -> tuple[Path, str | None, int | None]:
    """The experiment that holds `path`, and the checkpoint or the policy index that `path` singles out."""
    if not path.exists():
        siblings = os.listdir(path.parent) if path.parent.is_dir() else []
        hint = suggestion(path.name, ["random", *siblings])
        raise InputError(f"{path} does not exist.{hint} A policy is an experiment folder, a checkpoint, or `random`.")
    for folder in [path, *path.parents[:3]] if path.is_file() else [path]:
        if config_path(folder):
            chosen = path.is_file() and path.name not in CONFIG_NAMES
            return folder, path.relative_to(folder).as_posix() if chosen else None, None
    if (index := re.fullmatch(r"checkpoint_p(\d+)", path.name)) and config_path(path.parent):
        return path.parent, None, int(index[1])
    inner = sorted(str(child) for child in path.iterdir() if config_path(child)) if path.is_dir() else []
    remedy = f"Did you mean {abridged(inner)}?" if inner else "Give a Sample Factory experiment, with its config."
    raise InputError(
        f"There is no config.json or cfg.json {'in' if path.is_dir() else 'beside or above'} {path}. {remedy}"
    )


def checkpoint_files(folder: Path) -> list[str]:
    """Relative to the experiment."""
    found = []
    for parent, children, names in os.walk(folder, followlinks=True):
        relative = Path(parent).relative_to(folder)
        wanted = ["milestones"] if len(relative.parts) == 1 else []
        children[:] = [c for c in children if c in wanted or (not relative.parts and c.startswith("checkpoint_p"))]
        found += [(relative / name).as_posix() for name in names if name.endswith(SUFFIXES) and name[0] != "."]
    return sorted(found)


def of_policy(files: Iterable[str], policy_index: int) -> list[str]:
    """Files beside the config count as policy 0's."""
    return [f for f in files if f.startswith(f"checkpoint_p{policy_index}/") or (not policy_index and "/" not in f)]


def of_kind(files: Iterable[str], kind: str) -> list[str]:
    """Oldest first."""
    matches = {file: _PATTERNS[kind].fullmatch(file.partition("/")[2] or file) for file in files}
    return [file for _, file in sorted((int(match[1]), file) for file, match in matches.items() if match)]


def choose(files: list[str], request: str | None, policy_index: int, where: object) -> str:
    """`request` is latest, best, or a file's name or path in the experiment; None is the latest, or what there is."""
    own = of_policy(files, policy_index)
    if request not in (None, "latest", "best"):
        wanted = PurePosixPath(str(request)).as_posix()
        for file in [*(file for file in files if file == wanted), *own]:
            if f"/{file}".endswith(f"/{wanted}"):
                return file
        hint = suggestion(PurePosixPath(wanted).name, ["latest", "best", *(PurePosixPath(f).name for f in own)])
        raise InputError(f"{where} has no checkpoint {request}.{hint} `rollpack list EXPERIMENT` shows those it has.")
    if not own:
        others = sorted({file.partition("/")[0].removeprefix("checkpoint_p") for file in files if "/" in file})
        remedy = f"It has them for policy index {abridged(others)}." if others else "Wait for training to save one."
        raise InputError(f"{where} has no checkpoint for policy {policy_index}. {remedy}")
    if exact := of_kind(own, request or "latest"):
        return exact[-1]
    fallback = of_kind(own, "best")[-1:] or (own if len(own) == 1 else [])
    if request == "best" or not fallback:
        raise InputError(
            f"{where} has no {request or 'latest'} checkpoint. Pass --checkpoint with one of: {abridged(own)}."
        )
    if not str(where).startswith("demo:"):
        log.warning("%s has no latest checkpoint, so %s is used.", where, fallback[0])
    return fallback[0]
