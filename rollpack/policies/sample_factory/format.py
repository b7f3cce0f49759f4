"""The files of an experiment: its config and its checkpoints. Nothing here writes to them."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path, PurePosixPath

from rollpack.errors import InputError, abridged, suggestion
from rollpack.policies.base import LocalPolicy, PolicyFormat, SavedPolicy
from rollpack.policies.safe_loading import ROUTES_FOR_TORCH, TorchFile, is_torch_archive
from rollpack.policies.sample_factory.policy import SampleFactoryPolicy

log = logging.getLogger(__name__)

_CONFIG = "config.json"
_CONFIG_NAMES = (_CONFIG, "cfg.json")
_POLICY_FOLDER = re.compile(r"checkpoint_p(?P<index>\d+)")
# A checkpoint's name has the number of gradient updates and then the number of environment steps.
_NAMES_BY_KIND = {
    "latest": re.compile(r"checkpoint_(?P<updates>\d+)_\d+\.pth"),
    "best": re.compile(r"best_(?P<updates>\d+)_\d+_[^/]*\.pth"),
    "milestones": re.compile(r"milestones/checkpoint_(?P<updates>\d+)_\d+\.pth"),
}
_STEPS_IN_NAME = re.compile(r"(?:checkpoint|best)_\d+_(?P<steps>\d+)[^/]*$")


class SampleFactoryFormat(PolicyFormat):
    """Finds the config and the checkpoints of a Sample Factory experiment."""

    description = "a Sample Factory experiment (a folder with config.json or cfg.json), or a checkpoint in one"
    suffixes = (".pth", ".pt")
    can_be_portable = True
    nested_folders = ("milestones",)

    def load(self, path: Path, content: bytes, companions: Mapping[str, Path], trust: bool) -> SavedPolicy:
        return SampleFactoryPolicy(companions[_CONFIG], content, path)

    def recognises(self, name: str, content: bytes) -> bool:
        """Whether this is a checkpoint. One that has been given another suffix is known by its content."""
        return name.endswith(self.suffixes) or is_torch_archive(content)

    def checkpoints(self, files: list[str]) -> list[str]:
        in_place = [file for file in files if "/" not in file or file.startswith("checkpoint_p")]
        return [file for file in in_place if file.endswith(self.suffixes)]

    def recognises_folder(self, files: list[str]) -> bool:
        return any(name in files for name in _CONFIG_NAMES)

    def locate(self, path: Path) -> LocalPolicy | None:
        if path.is_dir():
            policy_folder = _POLICY_FOLDER.fullmatch(path.name)
            if policy_folder and _has_config(path.parent):
                return LocalPolicy(path.parent, policy_index=int(policy_folder["index"]))
            return LocalPolicy(path) if _has_config(path) else None
        if path.name in _CONFIG_NAMES:
            return LocalPolicy(path.parent)
        # The deepest checkpoints are those in EXPERIMENT/checkpoint_p0/milestones.
        for folder in path.parents[:3]:
            if _has_config(folder):
                return LocalPolicy(folder, path.relative_to(folder).as_posix())
        return None

    def choose(self, files: list[str], request: str | None, policy_index: int, where: str) -> str:
        """The checkpoint to load.

        `request` is "latest", "best" or a file's name. Without one, it is the latest, or whatever there is.
        """
        checkpoints = self.checkpoints(files)
        own = _of_policy(checkpoints, policy_index)
        if request is not None and request not in ("latest", "best"):
            return _named(request, files, own, policy_index, where)
        if not own:
            indices = sorted(
                {file.partition("/")[0].removeprefix("checkpoint_p") for file in checkpoints if "/" in file}
            )
            remedy = (
                f"It has them for policy index {abridged(indices)}." if indices else "Wait for training to save one."
            )
            raise InputError(f"{where} has no checkpoint for policy {policy_index}. {remedy}")
        kind = request or "latest"
        of_that_kind = _of_kind(own, kind)
        if of_that_kind:
            return of_that_kind[-1]
        substitute = _substitute_for_latest(own) if kind == "latest" else None
        if substitute is None:
            raise InputError(f"{where} has no {kind} checkpoint. Pass --checkpoint with one of: {abridged(own)}.")
        if not where.startswith("demo:"):
            log.warning("%s has no latest checkpoint, so %s is used.", where, substitute)
        return substitute

    def companions(self, files: list[str], checkpoint: str, content: bytes, where: str) -> dict[str, str]:
        for name in _CONFIG_NAMES:
            if name in files:
                return {_CONFIG: name}
        raise InputError(
            f"{where} has no config.json or cfg.json. Give a Sample Factory experiment, with its config. "
            f"{ROUTES_FOR_TORCH}"
        )

    def milestones(self, files: list[str], policy_index: int, where: str) -> dict[str, int]:
        found = _of_kind(_of_policy(files, policy_index), "milestones")
        if not found:
            raise InputError(f"{where} has no milestones. Sample Factory saves them with --save_milestones_sec.")
        return {file: int(PurePosixPath(file).stem.rpartition("_")[2]) for file in found}

    def is_milestone(self, checkpoint: str) -> bool:
        return "milestones/" in checkpoint

    def training_steps(self, checkpoint: str, fetch: Callable[[str], Path]) -> int | None:
        named = _STEPS_IN_NAME.search(checkpoint)
        if named:
            return int(named["steps"])
        path = fetch(checkpoint)
        root = TorchFile(path.read_bytes(), path).root
        steps = root.get("env_steps") if isinstance(root, dict) else None
        return steps if isinstance(steps, int) else None


def _has_config(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _CONFIG_NAMES)


def _of_policy(files: list[str], policy_index: int) -> list[str]:
    """The files of one policy of a population. Files that lie beside the config count as those of policy 0."""
    prefix = f"checkpoint_p{policy_index}/"
    return [file for file in files if file.startswith(prefix) or (policy_index == 0 and "/" not in file)]


def _of_kind(files: list[str], kind: str) -> list[str]:
    """The latest checkpoints, the best ones or the milestones, with the oldest first."""
    found = []
    for file in files:
        within_policy_folder = file.partition("/")[2] or file
        match = _NAMES_BY_KIND[kind].fullmatch(within_policy_folder)
        if match:
            found.append((int(match["updates"]), file))
    return [file for _, file in sorted(found)]


def _named(request: str, files: list[str], own_checkpoints: list[str], policy_index: int, where: str) -> str:
    """The file that the user has named.

    The request is a whole path in the experiment, or the end of the path of one of this policy's files.
    """
    wanted = PurePosixPath(request).as_posix()
    if wanted in files:
        return wanted
    for file in _of_policy(files, policy_index):
        if file.endswith(f"/{wanted}"):
            return file
    names = [PurePosixPath(file).name for file in own_checkpoints]
    hint = suggestion(PurePosixPath(wanted).name, ["latest", "best", *names])
    raise InputError(f"{where} has no checkpoint {request}.{hint} `rollpack list EXPERIMENT` shows those it has.")


def _substitute_for_latest(checkpoints: list[str]) -> str | None:
    """The best checkpoint, or else the only one. Milestones count only if there is nothing else."""
    best = _of_kind(checkpoints, "best")
    if best:
        return best[-1]
    candidates = [file for file in checkpoints if "/milestones/" not in file] or checkpoints
    return candidates[0] if len(candidates) == 1 else None
