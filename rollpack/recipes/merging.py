"""Lays one table of a recipe over another: a task over its suite, a source over the defaults, flags over them all.

A pin or an expected digest is dropped where the stronger table makes it untrue.
"""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from rollpack.common.settings import Settings, Table, changed
from rollpack.common.user_modules import module_name, split_reference
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.errors import InputError, abridged, suggestion
from rollpack.policies.references import RANDOM
from rollpack.recipes.schema import Recipe, Task
from rollpack.recipes.source_keys import PIN_KEYS, PolicyKeys, Source

log = logging.getLogger(__name__)

# These are the keys that choose a checkpoint, with their defaults.
_CHECKPOINT_CHOICE = {"policy": None, "checkpoint": "latest", "policy_index": 0}
# These keys of a policy change the data without being part of the identity. Its hashes are filled in only later.
_CHOICES_OF_DATA = ("policy", "policy_index", "revision", "files")
# In a mixture, keys such as `epsilon` at the top are meant for the trained policies. The random one takes only these.
_KEYS_FOR_RANDOM = ("policy", "portable", "keep", "max_attempts", "teacher", "teacher_share", *Budget._fields)


def merge_recipe(written: Task, flags: Task, where: str) -> Recipe:
    """The recipe of one dataset, in which each source has all of its own keys. `where` names it in messages."""
    names = list(written.sources) or [DEFAULT_SOURCE]
    for name in flags.sources:
        if name not in names:
            raise InputError(f"The recipe has no source {name}.{suggestion(name, names)}")
    sources = {name: _merge_source(name, written, flags, where) for name in names}
    recipe = changed(overlay(narrowed(written, Recipe), narrowed(flags, Recipe)), sources=sources)
    if written.code and _names_code(flags):
        # The caller has chosen the code to run, so the recipe's pin on it no longer holds.
        return changed(recipe, imports=replacing_namesakes(written.imports, flags.imports), code={})
    return changed(recipe, imports=list(dict.fromkeys([*written.imports, *flags.imports])))


def _merge_source(name: str, written: Task, flags: Task, where: str) -> Source:
    """One source, with all of its keys.

    They come, from the weakest to the strongest, from the recipe's top, its table for the source, the flags, and the
    flags for the source.
    """
    nothing = Source.model_construct()
    own, own_flags = written.sources.get(name, nothing), flags.sources.get(name, nothing)
    policy = own_flags.policy or flags.policy or own.policy or written.policy
    if policy is None:
        subject = f"source {name}" if given(own) else "the recipe"
        raise InputError(f"{where}: {subject} has no `policy`.")
    shared_keys = _KEYS_FOR_RANDOM if policy == RANDOM and len(written.sources) > 1 else None

    as_written = overlay(narrowed(written, Source, shared_keys), own)
    source = overlay(overlay(as_written, narrowed(flags, Source, shared_keys)), own_flags)
    if "checkpoint_sha256" in given(as_written) and "checkpoint_sha256" not in given(source):
        log.warning("Source %s is given another policy or checkpoint, so the recipe's pin on it is dropped.", name)
    if source.teacher and source.portable and source.teacher.portable is None:
        source = changed(source, teacher=changed(source.teacher, portable=True))
    fault = _fault_in(source)
    if fault:
        raise InputError(f"{where}: sources.{name}: {fault}.")
    return source


def _fault_in(source: Source) -> str | None:
    """What is wrong with a source that has all of its keys."""
    if source.limits and source.limits.contradict_each_other:
        return "no episode can meet `keep`, since a minimum is above its maximum"
    teacher = source.teacher
    if teacher is None:
        return source.conflict or ("teacher_share needs a `teacher`" if source.teacher_share else None)
    if teacher.policy is None:
        return "the teacher has no `policy`"
    if teacher.checkpoint == "milestones":
        return "a teacher is one checkpoint, and cannot be `milestones`"
    return source.conflict or teacher.conflict


def _names_code(flags: Task) -> bool:
    sources = (flags, *flags.sources.values())
    return bool(flags.imports or flags.env.wrappers or any(source.runs_users_code for source in sources))


def replacing_namesakes(recorded: Sequence[str], given: Sequence[str]) -> list[str]:
    """Both lists of imports. A given module takes the place of a recorded one of its name, which may have moved."""

    def name_of(reference: str) -> str:
        return module_name(split_reference(reference)[0])

    by_name = {name_of(reference): reference for reference in given}
    return list(dict.fromkeys([*(by_name.get(name_of(reference), reference) for reference in recorded), *given]))


def given(table: Settings) -> dict[str, Any]:
    """The keys that were written or passed, as opposed to left at their defaults."""
    return {key: value for key, value in table if key in table.model_fields_set}


def narrowed(table: Settings, kind: type[Table], keys: Collection[str] | None = None) -> Table:
    """A table of another kind, with those of the given keys that it has. `keys` narrows them further."""
    wanted = kind.model_fields if keys is None else keys
    return kind.model_construct(**{key: value for key, value in given(table).items() if key in wanted})


def overlay(base: Table, change: Table) -> Table:
    """`base`, with every key that is given in `change`. Tables within them are merged in the same way."""
    values, new_values = given(base), given(change)
    if isinstance(base, PolicyKeys):
        for key in _outdated_keys(values, new_values):
            values.pop(key, None)
    return type(base).model_construct(**_merged(values, new_values))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, Settings) and isinstance(new, Settings):
        return overlay(old, new)
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _outdated_keys(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    """The keys that `new` makes untrue: both limits of an old budget, an old teacher, an old checkpoint's pins."""
    outdated: list[str] = []
    if any(key in new for key in Budget._fields):
        outdated += Budget._fields
    if "teacher" in new and new["teacher"] is None:
        outdated.append("teacher_share")
    old_teacher, new_teacher = old.get("teacher"), new.get("teacher")
    if old_teacher and new_teacher and old_teacher.policy and new_teacher.policy not in (None, old_teacher.policy):
        outdated.append("teacher")
    if any(key in new and new[key] != old.get(key, usual) for key, usual in _CHECKPOINT_CHOICE.items()):
        outdated += PIN_KEYS
        # A Hub commit belongs to the repository, so it still holds for another checkpoint of the same policy.
        old_policy = old.get("policy")
        if old_policy is None or new.get("policy", old_policy) == old_policy:
            outdated.remove("revision")
    return outdated


def keeping_digest_if_it_applies(recipe: Recipe, written: Task, where: str) -> Recipe:
    """The recipe without its `expected_digest`, if a flag changes the data that the file's digest was meant for.

    `written` is what the file says, and `recipe` has the flags too.
    """
    ours, theirs = _what_decides_the_data(recipe), _what_decides_the_data(_without_flags(recipe, written, where))
    changes = [key.removeprefix("sources.default.") for key in ours if key in theirs and ours[key] != theirs[key]]
    if not changes:
        return recipe
    log.warning("%s: a flag overrides %s, so expected_digest is not checked.", where, abridged(changes))
    return changed(recipe, expected_digest=None)


def _without_flags(recipe: Recipe, written: Task, where: str) -> Recipe:
    """The recipe as the file has it. A policy that the file leaves to a flag is taken to be the one that it means."""
    supplied = {
        name: Source.model_construct(policy=source.policy)
        for name, source in recipe.sources.items()
        if not (written.policy or written.sources.get(name, written).policy)
    }
    return merge_recipe(written, Task.model_construct(sources=supplied), where)


def _what_decides_the_data(recipe: Recipe) -> dict[str, Any]:
    keys = recipe.identity()
    for name, source in recipe.sources.items():
        keys |= {f"sources.{name}.{key}": limit for key, limit in source.budget._asdict().items()}
        for table, policy in zip((f"sources.{name}", f"sources.{name}.teacher"), source.policies, strict=False):
            keys |= {f"{table}.{key}": getattr(policy, key) for key in _CHOICES_OF_DATA}
            keys[f"{table}.checkpoint"] = policy.checkpoint or "latest"
            del keys[f"{table}.config_sha256"]  # It can refuse a policy, but not choose one.
            if policy.portable:
                del keys[f"{table}.tile"]
            else:
                keys["run.device"] = recipe.run.device
    return keys
