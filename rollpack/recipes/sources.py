"""Loads each source's policy and pins it, so that later runs use the same weights whatever a trainer does."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rollpack.common.settings import changed
from rollpack.errors import InputError, RollpackError, blaming_input, require
from rollpack.policies import references
from rollpack.policies.base import PolicyFormat
from rollpack.policies.formats import FORMATS, format_of_checkpoint, format_of_folder
from rollpack.policies.python.policy import TaskExpert
from rollpack.policies.random import RandomPolicy
from rollpack.recipes.policy_files import (
    Checkpoint,
    LoadedSource,
    PolicyAccess,
    files_to_keep,
    find_kept_copy,
    read_chosen,
    read_pinned,
)
from rollpack.recipes.python_sources import load_factory, load_object
from rollpack.recipes.source_keys import PIN_KEYS, PolicyKeys, Source, teacher_of

log = logging.getLogger(__name__)

DEFAULT_EPISODES = 10


def load_sources(
    sources: dict[str, Source], recorded: dict[str, Source], access: PolicyAccess
) -> dict[str, LoadedSource]:
    """Gives each source a budget, a loaded policy and pins. `recorded` has those of a dataset that is being resumed.

    A teacher gets an entry of its own, under the name that `teacher_of` gives.
    """
    loaded: dict[str, LoadedSource] = {}
    for written_name, written in sources.items():
        for name, source in _expand_milestones(written_name, written, recorded).items():
            if name in loaded:
                raise InputError(f"Two sources are called {name}. Rename one.")
            earlier = recorded.get(name)
            loaded[name] = _load_with_tile(_with_budget(source, earlier), earlier, access)
            if source.teacher:
                loaded[teacher_of(name)] = _load_with_tile(source.teacher, earlier.teacher if earlier else None, access)
    return loaded


def _with_budget(source: Source, recorded: Source | None) -> Source:
    if source.has_budget:
        return source
    if recorded:
        return changed(source, episodes=recorded.episodes, steps=recorded.steps)
    return changed(source, episodes=DEFAULT_EPISODES)


def _load_with_tile(source: PolicyKeys, recorded: PolicyKeys | None, access: PolicyAccess) -> LoadedSource:
    """Loads a policy, with the tile that the dataset has recorded for the same weights, whatever the default is."""
    entry = _load_source(source, recorded, access)
    if recorded is None or recorded.checkpoint_sha256 != entry.source.checkpoint_sha256:
        return entry
    return replace(entry, source=changed(entry.source, tile=source.tile or recorded.tile))


def _load_source(source: PolicyKeys, recorded: PolicyKeys | None, access: PolicyAccess) -> LoadedSource:
    """Loads and pins one policy. `recorded` is the same source in the dataset that is being resumed, if any."""
    for key in ("kwargs", "files"):
        is_usable = not getattr(source, key) or references.scheme_of(str(source.policy)) == "py"
        require(is_usable, f"`{key}` is for a py: policy, and not for {source.policy}. The environment's go in [env]")
    if not references.has_files(str(source.policy)):
        return _load_without_files(source, access)
    if recorded and not source.checkpoint_sha256 and _asks_for_the_same_checkpoint(source, recorded):
        _warn_of_newer_weights(source, recorded)
        source = changed(source, **{key: getattr(recorded, key) for key in PIN_KEYS})
    if not source.checkpoint_sha256:
        return _load_original(source, access)
    try:
        kept = _load_kept_copy(source, access)
    except InputError:
        # The copy is damaged. The original may still be sound; if it is not, the copy's error is the one to give.
        with suppress(RollpackError):
            return _load_original(source, access)
        raise
    return kept or _load_original(source, access)


def _is_same_policy(source: PolicyKeys, recorded: PolicyKeys) -> bool:
    """Whether both name the same training run, though perhaps different checkpoints of it."""
    same_run = source.policy == recorded.policy and source.policy_index == recorded.policy_index
    return same_run and source.revision in (None, recorded.revision)


def _asks_for_the_same_checkpoint(source: PolicyKeys, recorded: PolicyKeys) -> bool:
    ours, theirs = Path(source.checkpoint or "latest"), Path(recorded.checkpoint or "latest")
    # A checkpoint that has since been deleted was not made into an absolute path, so its name alone is compared.
    same_checkpoint = ours == theirs if ours.is_absolute() else ours.name == theirs.name
    return same_checkpoint and _is_same_policy(source, recorded)


def _warn_of_newer_weights(source: PolicyKeys, recorded: PolicyKeys) -> None:
    is_local = Path(str(source.policy)).is_absolute()
    if not is_local:
        return
    try:
        present_sha256 = read_chosen(references.open_location(str(source.policy)), source).sha256
    except InputError:
        present_sha256 = None
    if present_sha256 != recorded.checkpoint_sha256:
        log.warning("The experiment has changed. Going on with the recorded %s.", recorded.checkpoint_file)


def _load_without_files(source: PolicyKeys, access: PolicyAccess) -> LoadedSource:
    require(not source.checkpoint and not source.policy_index, f"{source.policy} has no checkpoints to choose from")
    if source.policy == references.RANDOM:
        return LoadedSource(changed(source, **dict.fromkeys(PIN_KEYS)), RandomPolicy())
    if source.policy == references.EXPERT:
        _refuse_portable(source, "a scripted expert")
        return LoadedSource(changed(source, **dict.fromkeys(PIN_KEYS)), TaskExpert())
    _refuse_portable(source, "a policy written in Python")
    load = load_factory if references.scheme_of(str(source.policy)) == "py" else load_object
    return load(source, access)


def _refuse_portable(source: PolicyKeys, kind: str) -> None:
    require(
        not source.portable,
        f"`portable` does not cover {source.policy}, which is {kind}. It covers Sample Factory's built-in "
        "architectures, ONNX models and `random`. Export the network to ONNX, or set portable = false",
    )


def _load_original(source: PolicyKeys, access: PolicyAccess) -> LoadedSource:
    location = references.open_location(str(source.policy), source.revision)
    checkpoint = read_pinned(location, source) if source.checkpoint_sha256 else read_chosen(location, source)
    policy_format = format_of_checkpoint(checkpoint.path, checkpoint.content)
    companion_files = policy_format.companions(location.files(), checkpoint.name, checkpoint.content, location.name)
    companions = {name: location.fetch(file) for name, file in companion_files.items()}
    source = changed(source, checkpoint_file=checkpoint.name, revision=location.revision)
    with blaming_input(f"Cannot load {checkpoint.path}"):
        return _load(source, policy_format, checkpoint, companions, access)


def _load_kept_copy(source: PolicyKeys, access: PolicyAccess) -> LoadedSource | None:
    for dataset in access.datasets:
        with suppress(OSError, KeyError):  # The copy, or one of its companions, is missing.
            copy = find_kept_copy(dataset, source)
            if copy is not None:
                checkpoint, companions = copy
                policy_format = format_of_checkpoint(checkpoint.path, checkpoint.content)
                return _load(source, policy_format, checkpoint, companions, access)
    return None


def _load(
    source: PolicyKeys,
    policy_format: PolicyFormat,
    checkpoint: Checkpoint,
    companions: dict[str, Path],
    access: PolicyAccess,
) -> LoadedSource:
    if not policy_format.can_be_portable:
        _refuse_portable(source, policy_format.description)
    policy = policy_format.load(checkpoint.path, checkpoint.content, companions, access.trust)
    config_sha256 = policy.config_sha256
    if source.config_sha256 not in (None, config_sha256):
        raise InputError(
            f"The settings that go with {checkpoint.path} are not those that config_sha256 pins. Restore them."
        )
    pinned = changed(
        source,
        checkpoint_sha256=checkpoint.sha256,
        config_sha256=config_sha256,
        training_return=policy.training_return,
    )
    if not references.is_kept_in_datasets(str(source.policy)):
        return LoadedSource(pinned, policy)
    return LoadedSource(pinned, policy, files_to_keep(pinned, checkpoint, companions))


def _expand_milestones(name: str, source: Source, recorded: dict[str, Source]) -> dict[str, Source]:
    """Turns `checkpoint = "milestones"` into a source for each checkpoint that was saved during training.

    The new sources are named NAME-STEPS, and share the budget equally. Any other source is returned as it is.
    """
    if source.checkpoint != "milestones":
        return {name: source}
    # Training may have saved more milestones since the dataset began, and those must not join it.
    checkpoints = _recorded_milestones(name, source, recorded) or _present_milestones(name, source)
    count = len(checkpoints)
    if any(limit is not None and limit < count for limit in source.budget):
        raise InputError(f"Source {name} has {count} milestones, more than its budget. Raise the budget.")

    def share(limit: int | None, position: int) -> int | None:
        """One milestone's share of a limit. What does not divide evenly goes to the first ones."""
        return None if limit is None else len(range(position, limit, count))

    return {
        member: changed(
            source, checkpoint=file, episodes=share(source.episodes, position), steps=share(source.steps, position)
        )
        for position, (member, file) in enumerate(sorted(checkpoints.items()))
    }


def _recorded_milestones(name: str, source: Source, recorded: dict[str, Source]) -> dict[str, str]:
    found = {}
    for member, earlier in recorded.items():
        checkpoint = str(earlier.checkpoint)
        is_milestone = any(policy_format.is_milestone(checkpoint) for policy_format in FORMATS)
        if is_milestone and member.rpartition("-")[0] == name and _is_same_policy(source, earlier):
            found[member] = checkpoint
    return found


def _present_milestones(name: str, source: Source) -> dict[str, str]:
    location = references.open_location(str(source.policy), source.revision)
    files = location.files()
    steps_by_file = format_of_folder(files, location.name).milestones(files, source.policy_index, location.name)
    # The steps are padded so that the names sort in order of training, and the name is cut to leave room for them.
    return {f"{name:.50}-{steps:012d}": file for file, steps in steps_by_file.items()}
