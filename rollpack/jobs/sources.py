"""Loads a source's policy and pins it, so that later runs use the same weights whatever a trainer has done since."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rollpack.dataset import files
from rollpack.errors import InputError, RefusedError
from rollpack.jobs.recipe import PINS, Source
from rollpack.policies.base import Policy
from rollpack.policies.random import RandomPolicy
from rollpack.policies.sample_factory import experiment
from rollpack.policies.sample_factory.policy import SampleFactoryPolicy
from rollpack.policies.stores import Store, open_store

log = logging.getLogger(__name__)

_KEPT_CONFIG, _KEPT_CHECKPOINT = "config.json", "checkpoint.pth"
_READ_ATTEMPTS = 5


@dataclass
class LoadedSource:
    source: Source  # with its pins
    policy: Policy
    originals: dict[str, bytes] = field(default_factory=dict)  # the files that a dataset keeps a copy of

    def keep_in(self, folder: Path) -> None:
        for name, content in self.originals.items():
            path = _kept(folder, self.source, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            files.update(path, content)


def _kept(folder: Path, source: Source, name: str) -> Path:
    key = f"{source.checkpoint_sha256!s:.16}-{source.config_sha256!s:.8}"
    return files.inside(folder, files.POLICIES, key, name)


def _request(source: Source) -> tuple[str | None, str, int]:
    # A checkpoint that has since been deleted is no longer recognised as a path, so its name alone is compared.
    return source.policy, Path(source.checkpoint or "latest").name, source.policy_index


def load_source(source: Source, recorded: Source | None, copies: Sequence[Path]) -> LoadedSource:
    """`recorded` is the same source in the dataset being resumed; `copies` are datasets that may hold its weights."""
    if source.policy == "random":
        if source.checkpoint or source.policy_index or source.checkpoint_sha256:
            raise InputError("The random policy has no checkpoints. Remove --checkpoint and --policy-index.")
        return LoadedSource(source, RandomPolicy())
    if recorded and not source.checkpoint_sha256 and _request(source) == _request(recorded):
        if not (
            source.checkpoint and Path(source.checkpoint).is_absolute() and source.checkpoint != recorded.checkpoint
        ):
            _note_newer_weights(source, recorded)
            source = source.model_copy(update={key: getattr(recorded, key) for key in PINS})
    for folder in copies if source.checkpoint_sha256 else ():
        with suppress(OSError):
            path = _kept(folder, source, _KEPT_CHECKPOINT)
            if path.is_file() and _sha256(content := path.read_bytes()) == source.checkpoint_sha256:
                return _loaded(source, _kept(folder, source, _KEPT_CONFIG), path, content)

    store = open_store(source.policy or "", source.revision)
    name, path, content = _pinned(store, source) if source.checkpoint_sha256 else _chosen(store, source)
    source = source.model_copy(update={"checkpoint_file": name, "revision": store.revision})
    return _loaded(source, store.config, path, content)


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _loaded(source: Source, config: Path, path: Path, content: bytes) -> LoadedSource:
    policy = SampleFactoryPolicy(config, content, path)
    if source.config_sha256 not in (None, policy.config_sha256):
        raise InputError(
            f"{config} no longer describes the network that config_sha256 pins. Restore it, or drop the pin."
        )
    pinned = source.model_copy(update={"checkpoint_sha256": _sha256(content), "config_sha256": policy.config_sha256})
    if str(source.policy).startswith("demo:"):
        return LoadedSource(pinned, policy)
    return LoadedSource(
        pinned, policy, {_KEPT_CONFIG: json.dumps(policy.config, indent=2).encode(), _KEPT_CHECKPOINT: content}
    )


def _choice(store: Store, source: Source) -> str:
    request, index = source.checkpoint, source.policy_index
    if Path(source.policy or "").is_absolute():
        _, file, folder_index = experiment.locate(Path(source.policy or ""))
        if file and request:
            raise InputError(f"{source.policy} is a checkpoint already. Remove --checkpoint, or give the experiment.")
        if file:
            return file
        index = index if folder_index is None else folder_index
    if request and Path(request).is_absolute():
        if store.revision:
            raise InputError(f"{request} is a local file, but the policy is {store.name}.")
        return request
    return experiment.choose(store.checkpoints(), request, index, store.name)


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
        available = store.checkpoints()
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
        try:
            unchanged = _sha256(_chosen(open_store(source.policy or ""), source)[2]) == recorded.checkpoint_sha256
        except RefusedError:
            raise
        except InputError:
            unchanged = False
        if not unchanged:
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
        and earlier.policy == source.policy
        and "milestones/" in str(earlier.checkpoint)
    }
    if not chosen:
        store = open_store(source.policy or "", source.revision)
        milestones = experiment.of_kind(experiment.of_policy(store.checkpoints(), source.policy_index), "milestones")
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
