"""The files of an experiment: its config and its checkpoints. Nothing here writes to them."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from rollpack.errors import InputError, abridged, suggestion
from rollpack.policies.base import FilePolicy

log = logging.getLogger(__name__)

CONFIG_NAMES = ("config.json", "cfg.json")
_PATTERNS = {
    "latest": re.compile(r"checkpoint_(\d+)_(\d+)\.pth"),
    "best": re.compile(r"best_(\d+)_(\d+)_[^/]*\.pth"),
    "milestones": re.compile(r"milestones/checkpoint_(\d+)_(\d+)\.pth"),
}
SUFFIXES: tuple[str, ...] = (".pth", ".pt")


def checkpoints(files: Iterable[str]) -> list[str]:
    return [file for file in files if file.endswith(SUFFIXES) and ("/" not in file or file.startswith("checkpoint_p"))]


def companions(files: list[str], checkpoint: str, where: str) -> dict[str, str]:
    for name in CONFIG_NAMES:
        if name in files:
            return {CONFIG_NAMES[0]: name}
    raise InputError(f"{where} has no config.json or cfg.json. Give a Sample Factory experiment, with its config.")


def load(path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> FilePolicy:
    from rollpack.policies.sample_factory.policy import SampleFactoryPolicy

    return SampleFactoryPolicy(companions[CONFIG_NAMES[0]], content, path)


def of_policy(files: Iterable[str], policy_index: int) -> list[str]:
    """Files beside the config count as policy 0's."""
    return [f for f in files if f.startswith(f"checkpoint_p{policy_index}/") or (not policy_index and "/" not in f)]


def of_kind(files: Iterable[str], kind: str) -> list[str]:
    """Oldest first."""
    matches = {file: _PATTERNS[kind].fullmatch(file.partition("/")[2] or file) for file in files}
    return [file for _, file in sorted((int(match[1]), file) for file, match in matches.items() if match)]


def choose(files: list[str], request: str | None, policy_index: int, where: str) -> str:
    """`request` is latest, best, or a file's name or path in the experiment; None is the latest, or what there is."""
    own = of_policy(checkpoints(files), policy_index)
    if request not in (None, "latest", "best"):
        wanted = PurePosixPath(str(request)).as_posix()
        for file in [*(file for file in files if file == wanted), *of_policy(files, policy_index)]:
            if f"/{file}".endswith(f"/{wanted}"):
                return file
        hint = suggestion(PurePosixPath(wanted).name, ["latest", "best", *(PurePosixPath(f).name for f in own)])
        raise InputError(f"{where} has no checkpoint {request}.{hint} `rollpack list EXPERIMENT` shows those it has.")
    if not own:
        others = sorted(
            {file.partition("/")[0].removeprefix("checkpoint_p") for file in checkpoints(files) if "/" in file}
        )
        remedy = f"It has them for policy index {abridged(others)}." if others else "Wait for training to save one."
        raise InputError(f"{where} has no checkpoint for policy {policy_index}. {remedy}")
    if exact := of_kind(own, request or "latest"):
        return exact[-1]
    renamed = [file for file in own if "/milestones/" not in file] or own
    fallback = of_kind(own, "best")[-1:] or (renamed if len(renamed) == 1 else [])
    if request == "best" or not fallback:
        raise InputError(
            f"{where} has no {request or 'latest'} checkpoint. Pass --checkpoint with one of: {abridged(own)}."
        )
    if not where.startswith("demo:"):
        log.warning("%s has no latest checkpoint, so %s is used.", where, fallback[0])
    return fallback[0]
