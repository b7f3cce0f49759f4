"""The files of an agent: its zip, and the RL Zoo's settings and normaliser beside it."""

import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from rollpack.errors import InputError, abridged, require, suggestion
from rollpack.policies.base import FilePolicy

log = logging.getLogger(__name__)

SUFFIXES: tuple[str, ...] = (".zip",)
CONFIG, ARGUMENTS, NORMALISER = "config.yml", "args.yml", "vecnormalize.pkl"

_HUB_NORMALISER = "vec_normalize.pkl"
_BEST = "best_model.zip"
_NOT_AGENTS = ("train_eval_metrics.zip",)
_SNAPSHOT = re.compile(r"(.*)_(\d+)_steps\.zip")


def checkpoints(files: Iterable[str]) -> list[str]:
    return [file for file in files if file.endswith(SUFFIXES) and "/" not in file and file not in _NOT_AGENTS]


def _finals(zips: list[str]) -> list[str]:
    return [name for name in zips if name != _BEST and not _SNAPSHOT.fullmatch(name)]


def choose(files: list[str], request: str | None, policy_index: int, where: str) -> str:
    require(not policy_index, "A Stable-Baselines3 agent has one policy. Remove --policy-index")
    zips = checkpoints(files)
    if request not in (None, "latest"):
        name = _BEST if request == "best" else str(request)
        if name not in zips:
            raise InputError(f"{where} has no {name}.{suggestion(name, zips)} It has {abridged(zips)}.")
        return name
    snapshots = sorted((int(match[2]), match[0]) for match in map(_SNAPSHOT.fullmatch, zips) if match)
    finals = _finals(zips)
    if len(finals) > 1:
        raise InputError(f"{where} holds several agents. Pass --checkpoint with one of: {abridged(finals)}.")
    return finals[0] if finals else snapshots[-1][1] if snapshots else _BEST


def companions(files: list[str], checkpoint: str, where: str) -> dict[str, str]:
    """The Zoo keeps them in a folder named as the final zip is; on the Hub they lie beside the zip."""
    stem = PurePosixPath(checkpoint).stem
    zoo_folders = [file.removesuffix(ARGUMENTS) for file in files if file.endswith(f"/{ARGUMENTS}")]
    of_a_run = checkpoint == _BEST or _SNAPSHOT.fullmatch(checkpoint)
    folders = [f"{stem}/", *(zoo_folders if of_a_run and len(zoo_folders) == 1 else []), ""]
    places = {name: [folder + name for folder in folders] for name in (CONFIG, ARGUMENTS, NORMALISER)}
    places[NORMALISER] = [f"{stem}_{NORMALISER}", f"{stem}_{_HUB_NORMALISER}", *places[NORMALISER], _HUB_NORMALISER]
    if snapshot := _SNAPSHOT.fullmatch(checkpoint):
        places[NORMALISER].insert(0, f"{snapshot[1]}_vecnormalize_{snapshot[2]}_steps.pkl")
    found = {name: next((file for file in options if file in files), None) for name, options in places.items()}
    if not found[NORMALISER] and (unused := [f for f in files if re.fullmatch(r"(?i)[^/]*norm[^/]*\.pkl", f)]):
        log.warning("%s is not used. If it is this agent's normaliser, name it %s.", unused[0], places[NORMALISER][0])
    elif found[NORMALISER] in (NORMALISER, _HUB_NORMALISER) and len(_finals(checkpoints(files))) > 1:
        log.warning("%s holds several agents. %s is taken to be %s's normaliser.", where, found[NORMALISER], checkpoint)
    return {name: file for name, file in found.items() if file}


def load(path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> FilePolicy:
    from rollpack.policies.sb3.policy import Sb3Policy

    return Sb3Policy(path, content, companions, trust)
