"""Loads a source's policy and pins it, so that later runs use the same weights whatever a trainer has done since."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollpack.dataset import files
from rollpack.errors import InputError, RollpackError, require
from rollpack.jobs.recipe import PINS, Source
from rollpack.policies.base import Policy
from rollpack.policies.formats import format_among, format_of
from rollpack.policies.random import RandomPolicy
from rollpack.policies.sample_factory import experiment
from rollpack.policies.stores import CODE_SCHEMES, Store, open_store

log = logging.getLogger(__name__)

_READ_ATTEMPTS = 5


@dataclass(frozen=True)
class Access:
    """What loading may use beyond the recipe. None of it can come from a file."""

    copies: tuple[Path, ...] = ()  # datasets that may keep a copy of the weights
    trust: bool = False  # whether code in a policy's files may run
    supplied: Any = None  # the policy that `object:` stands for


@dataclass
class LoadedSource:
    source: Source  # with its pins
    policy: Policy
    originals: dict[str, bytes] = field(default_factory=dict)  # the files that a dataset keeps a copy of

    def keep_in(self, folder: Path) -> None:
        for name, content in self.originals.items():
            path = files.inside(folder, *_kept_folder(self.source), name)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.update(path, content)


def _kept_folder(source: Source) -> tuple[str, str]:
    return files.POLICIES, f"{source.checkpoint_sha256!s:.16}-{source.config_sha256!s:.8}"


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def load_source(source: Source, recorded: Source | None, access: Access) -> LoadedSource:
    """`recorded` is the same source in the dataset being resumed."""
    reference = source.policy or ""
    if reference == "random" or reference.partition(":")[0] in CODE_SCHEMES:
        return _without_files(source, access)
    if recorded and not source.checkpoint_sha256 and _same_request(source, recorded):
        _note_newer_weights(source, recorded)
        source = source.model_copy(update={key: getattr(recorded, key) for key in PINS})
    try:
        kept = _from_copy(source, access) if source.checkpoint_sha256 else None
    except InputError:
        with suppress(RollpackError):  # the copy may be damaged, and the original sound
            return _from_store(source, access)
        raise
    return kept or _from_store(source, access)


def _from_store(source: Source, access: Access) -> LoadedSource:
    store = open_store(source.policy or "", source.revision)
    name, path, content = _pinned(store, source) if source.checkpoint_sha256 else _chosen(store, source)
    wanted = format_of(name).companions(store.files(), name, store.name)
    companions = {role: store.fetch(file) for role, file in wanted.items()}
    source = source.model_copy(update={"checkpoint_file": name, "revision": store.revision})
    return _loaded(source, path, content, companions, access)


def _without_files(source: Source, access: Access) -> LoadedSource:
    require(not (source.checkpoint or source.policy_index), f"{source.policy} has no checkpoints to choose from")
    if source.policy == "random":
        return LoadedSource(source.model_copy(update=dict.fromkeys(PINS)), RandomPolicy())
    from rollpack.policies.in_python import CodePolicy

    policy = CodePolicy(source.policy or "", access.supplied)
    require(source.checkpoint_sha256 in (None, policy.sha256), f"{source.policy} has changed since it was pinned")
    return LoadedSource(source.model_copy(update={"checkpoint_sha256": policy.sha256}), policy)


def _same_request(source: Source, recorded: Source) -> bool:
    ours, theirs = (Path(each.checkpoint or "latest") for each in (source, recorded))
    # A checkpoint that has since been deleted is no longer recognised as a path, so its name alone is compared.
    same_checkpoint = ours == theirs if ours.is_absolute() else ours.name == theirs.name
    return same_checkpoint and _same_experiment(source, recorded)


def _same_experiment(source: Source, recorded: Source) -> bool:
    same_policy = (source.policy, source.policy_index) == (recorded.policy, recorded.policy_index)
    return same_policy and source.revision in (None, recorded.revision)


def _from_copy(source: Source, access: Access) -> LoadedSource | None:
    for dataset in access.copies:
        with suppress(OSError, KeyError):  # a file of the copy is missing
            parts = _kept_folder(source)
            kept = {
                each.name: files.inside(dataset, *parts, each.name) for each in files.inside(dataset, *parts).iterdir()
            }
            path = kept.pop(Path(source.checkpoint_file or "").name, None)
            if path and path.is_file() and _sha256(content := path.read_bytes()) == source.checkpoint_sha256:
                companions = {name: each for name, each in kept.items() if not files.is_temporary(name)}
                return _loaded(source, path, content, companions, access)
    return None


def _loaded(source: Source, path: Path, content: bytes, companions: dict[str, Path], access: Access) -> LoadedSource:
    policy = format_of(path.name).load(path, content, companions, access.trust)
    if source.config_sha256 not in (None, policy.config_sha256):
        raise InputError(f"The settings that go with {path} are not those that config_sha256 pins. Restore them.")
    pins = {"checkpoint_sha256": _sha256(content), "config_sha256": policy.config_sha256}
    pinned = source.model_copy(update={**pins, "training_return": policy.training_return})
    if str(source.policy).startswith("demo:"):
        return LoadedSource(pinned, policy)
    # The checkpoint goes last, so that a copy which has it is whole.
    return LoadedSource(
        pinned, policy, {**{role: each.read_bytes() for role, each in companions.items()}, path.name: content}
    )


def _choice(store: Store, source: Source) -> str:
    request = source.checkpoint
    if store.checkpoint:
        require(not request, f"{source.policy} is a checkpoint already. Remove --checkpoint, or give the experiment")
        return store.checkpoint
    if request and Path(request).is_absolute():
        require(not store.revision, f"{request} is a local file, but the policy is {store.name}")
        return request
    index = source.policy_index if store.policy_index is None else store.policy_index
    return format_among(listed := store.files()).choose(listed, request, index, store.name)


def _chosen(store: Store, source: Source) -> tuple[str, Path, bytes]:
    # A running trainer may delete the newest checkpoint between the listing and the read.
    for attempts_left in reversed(range(_READ_ATTEMPTS)):
        path = store.fetch(name := _choice(store, source))
        try:
            return name, path, path.read_bytes()
        except OSError as error:
            if not (attempts_left and isinstance(error, FileNotFoundError)):
                raise InputError(f"Cannot read {path}: {error.strerror}. Choose another checkpoint.") from error
    raise AssertionError("the last attempt returns or raises")


def _pinned(store: Store, source: Source) -> tuple[str, Path, bytes]:
    def candidates() -> Iterator[str]:
        available = format_among(listed := store.files()).checkpoints(listed)
        if source.checkpoint_file in available:
            yield str(source.checkpoint_file)
        with suppress(InputError):
            yield _choice(store, source)
        if not store.revision:  # it may have been renamed
            yield from available

    for name in candidates():
        with suppress(OSError):
            if _sha256(content := (path := store.fetch(name)).read_bytes()) == source.checkpoint_sha256:
                return name, path, content
    raise InputError(
        f"{store.name} no longer has the pinned checkpoint ({source.checkpoint_file or source.checkpoint_sha256}). "
        "Restore it, or collect from the present one into a new folder, without checkpoint_sha256."
    )


def _note_newer_weights(source: Source, recorded: Source) -> None:
    if Path(source.policy or "").is_absolute():
        with suppress(InputError):
            if _sha256(_chosen(open_store(source.policy or ""), source)[2]) == recorded.checkpoint_sha256:
                return
        log.warning("The experiment has changed. Going on with the recorded %s.", recorded.checkpoint_file)


def expand_milestones(name: str, source: Source, recorded: dict[str, Source]) -> dict[str, Source]:
    """A source for each milestone, named by its training steps, with an equal share of the budget."""
    if source.checkpoint != "milestones":
        return {name: source}
    # Training may have added milestones since the dataset began.
    chosen = {
        member: earlier.checkpoint
        for member, earlier in recorded.items()
        if member.rpartition("-")[0] == name
        and _same_experiment(source, earlier)
        and "milestones/" in str(earlier.checkpoint)
    }
    if not chosen:
        store = open_store(source.policy or "", source.revision)
        milestones = experiment.of_kind(experiment.of_policy(store.files(), source.policy_index), "milestones")
        if not milestones:
            raise InputError(f"{store.name} has no milestones. Sample Factory saves them with --save_milestones_sec.")
        chosen = {f"{name:.50}-{int(Path(file).stem.rpartition('_')[2]):012d}": file for file in milestones}
    if any(limit is not None and limit < len(chosen) for limit in source.budget):
        raise InputError(f"Source {name} has {len(chosen)} milestones, more than its budget. Raise the budget.")

    def share(limit: int | None, position: int) -> int | None:
        return None if limit is None else len(range(position, limit, len(chosen)))

    return {
        member: source.model_copy(
            update={"checkpoint": file, "episodes": share(source.episodes, index), "steps": share(source.steps, index)}
        )
        for index, (member, file) in enumerate(sorted(chosen.items()))
    }
