"""The files of an agent: its zip, and the RL Zoo's settings and normaliser beside it."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from rollpack.errors import InputError, abridged, require
from rollpack.policies.base import PolicyFormat, SavedPolicy
from rollpack.policies.sb3.policy import Sb3Policy
from rollpack.policies.sb3.zoo import ARGUMENTS, CONFIG, NORMALISER, SHARED_NORMALISER, UNNAMED_NORMALISER

log = logging.getLogger(__name__)

_BEST = "best_model.zip"
_NOT_AGENTS = ("train_eval_metrics.zip",)
# CheckpointCallback saves these during training.
_SNAPSHOT = re.compile(r"(?P<prefix>.*)_(?P<steps>\d+)_steps\.zip")
_LIKE_A_NORMALISER = re.compile(r"[^/]*norm[^/]*\.pkl", re.IGNORECASE)


class Sb3Format(PolicyFormat):
    """Finds an agent's zip, and the RL Zoo's settings and normaliser beside it."""

    description = "a Stable-Baselines3 agent (a .zip, or a folder with one)"
    suffixes = (".zip",)

    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> SavedPolicy:
        return Sb3Policy(path, content, companions, trust)

    def checkpoints(self, files: list[str]) -> list[str]:
        return [file for file in super().checkpoints(files) if file not in _NOT_AGENTS]

    def choose(self, files: list[str], request: str | None, policy_index: int, where: str) -> str:
        """The zip to load.

        Without a request, it is the final agent, or else the last snapshot, or else the best model.
        """
        require(not policy_index, "A Stable-Baselines3 agent has one policy. Remove --policy-index")
        zips = self.checkpoints(files)
        if request is not None and request != "latest":
            return super().choose(files, _BEST if request == "best" else request, policy_index, where)
        finals = _final_agents(zips)
        if len(finals) > 1:
            raise InputError(f"{where} holds several agents. Pass --checkpoint with one of: {abridged(finals)}.")
        if finals:
            return finals[0]
        snapshots = [(int(match["steps"]), match.string) for match in map(_SNAPSHOT.fullmatch, zips) if match]
        return max(snapshots)[1] if snapshots else _BEST

    def companions(self, files: list[str], checkpoint: str, content: bytes, where: str) -> dict[str, str]:
        candidates = _places_to_look(files, checkpoint)
        found = {}
        for name, places in candidates.items():
            existing = [place for place in places if place in files]
            if existing:
                found[name] = existing[0]

        if NORMALISER not in found:
            unused = [file for file in files if _LIKE_A_NORMALISER.fullmatch(file)]
            if unused:
                right_name = candidates[NORMALISER][0]
                log.warning("%s is not used. If it is this agent's normaliser, name it %s.", unused[0], right_name)
        elif found[NORMALISER] in (NORMALISER, UNNAMED_NORMALISER):
            is_shared = len(_final_agents(self.checkpoints(files))) > 1
            found[SHARED_NORMALISER if is_shared else UNNAMED_NORMALISER] = found.pop(NORMALISER)
        return found

    def milestones(self, files: list[str], policy_index: int, where: str) -> dict[str, int]:
        snapshots = list(filter(None, map(_SNAPSHOT.fullmatch, self.checkpoints(files))))
        require(snapshots, f"{where} has no milestones. CheckpointCallback saves them, as NAME_STEPS_steps.zip")
        prefixes = sorted({snapshot["prefix"] for snapshot in snapshots})
        require(
            len(prefixes) == 1, f"{where} has the snapshots of several runs ({abridged(prefixes)}). Give each a folder"
        )
        return {snapshot.string: int(snapshot["steps"]) for snapshot in snapshots}

    def is_milestone(self, checkpoint: str) -> bool:
        return _SNAPSHOT.fullmatch(checkpoint) is not None

    def training_steps(self, checkpoint: str, fetch: Callable[[str], Path]) -> int | None:
        snapshot = _SNAPSHOT.fullmatch(checkpoint)
        return int(snapshot["steps"]) if snapshot else None


def _final_agents(zips: list[str]) -> list[str]:
    return [name for name in zips if name != _BEST and not _SNAPSHOT.fullmatch(name)]


def _places_to_look(files: list[str], checkpoint: str) -> dict[str, list[str]]:
    """For each companion, the paths that it may have, with the most specific first.

    The Zoo keeps them in a folder that is named as the final zip is. On the Hub they lie beside the zip.
    """
    stem = PurePosixPath(checkpoint).stem
    snapshot = _SNAPSHOT.fullmatch(checkpoint)
    folders = [f"{stem}/"]
    zoo_folders = [file.removesuffix(ARGUMENTS) for file in files if file.endswith(f"/{ARGUMENTS}")]
    # A snapshot or a best model is not named after the folder. It can still use the folder if there is only one.
    if (snapshot or checkpoint == _BEST) and len(zoo_folders) == 1:
        folders += zoo_folders
    folders.append("")

    normalisers = [f"{snapshot['prefix']}_vecnormalize_{snapshot['steps']}_steps.pkl"] if snapshot else []
    normalisers += [f"{stem}_{NORMALISER}", f"{stem}_{UNNAMED_NORMALISER}"]
    normalisers += [*(folder + NORMALISER for folder in folders), UNNAMED_NORMALISER]
    return {
        CONFIG: [folder + CONFIG for folder in folders],
        ARGUMENTS: [folder + ARGUMENTS for folder in folders],
        NORMALISER: normalisers,
    }
