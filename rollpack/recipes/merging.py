"""Lays one table of a recipe over another: a task over its suite, a source over the defaults, flags over them all."""

import logging
from collections.abc import Collection, Sequence
from typing import Any

from rollpack.common.settings import Settings, Table, changed
from rollpack.common.user_modules import module_name, split_reference
from rollpack.dataset.schema.budget import Budget
from rollpack.dataset.schema.provenance import DEFAULT_SOURCE
from rollpack.errors import InputError, suggestion
from rollpack.policies.references import RANDOM, is_code
from rollpack.recipes.schema import PIN_KEYS, Recipe, Source, Task

log = logging.getLogger(__name__)

# These are the keys that choose a checkpoint, with their defaults.
_CHECKPOINT_CHOICE = {"policy": None, "checkpoint": "latest", "policy_index": 0}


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
    if isinstance(base, Source):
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
    """A new budget replaces both limits of the old one. A new choice of checkpoint drops the old one's pins."""
    outdated: list[str] = []
    if any(key in new for key in Budget._fields):
        outdated += Budget._fields
    if any(key in new and new[key] != old.get(key, usual) for key, usual in _CHECKPOINT_CHOICE.items()):
        outdated += PIN_KEYS
        # A Hub commit belongs to the repository, so it still holds for another checkpoint of the same policy.
        old_policy = old.get("policy")
        if old_policy is None or new.get("policy", old_policy) == old_policy:
            outdated.remove("revision")
    return outdated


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


def replacing_namesakes(recorded: Sequence[str], given: Sequence[str]) -> list[str]:
    """Both lists of imports. A given module takes the place of a recorded one of its name, which may have moved."""

    def name_of(reference: str) -> str:
        return module_name(split_reference(reference)[0])

    by_name = {name_of(reference): reference for reference in given}
    return list(dict.fromkeys([*(by_name.get(name_of(reference), reference) for reference in recorded), *given]))


def _names_code(flags: Task) -> bool:
    policies = [str(source.policy) for source in (flags, *flags.sources.values())]
    return bool(flags.imports or flags.env.wrappers or any(map(is_code, policies)))


def _merge_source(name: str, written: Task, flags: Task, where: str) -> Source:
    """From the weakest to the strongest: the recipe's top, its table for the source, flags, flags for the source."""
    nothing = Source.model_construct()
    own, own_flags = written.sources.get(name, nothing), flags.sources.get(name, nothing)
    policy = own_flags.policy or flags.policy or own.policy or written.policy
    if policy is None:
        subject = f"source {name}" if given(own) else "the recipe"
        raise InputError(f"{where}: {subject} has no `policy`.")
    # In a mixture, keys such as `epsilon` at the top are meant for the trained policies, and not for the random one.
    is_random_in_mixture = policy == RANDOM and len(written.sources) > 1
    shared_keys = ["policy", "portable", *Budget._fields] if is_random_in_mixture else None

    as_written = overlay(narrowed(written, Source, shared_keys), own)
    source = overlay(overlay(as_written, narrowed(flags, Source, shared_keys)), own_flags)
    if "checkpoint_sha256" in given(as_written) and "checkpoint_sha256" not in given(source):
        log.warning("Source %s is given another policy or checkpoint, so the recipe's pin on it is dropped.", name)
    if source.conflict:
        raise InputError(f"{where}: sources.{name}: {source.conflict}.")
    return source
