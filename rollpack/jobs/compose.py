"""Makes one recipe for each dataset out of a policy or a recipe file, and the flags that override it."""

import copy
import logging
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from rollpack.dataset.table import Budget
from rollpack.documents import read_toml
from rollpack.errors import InputError, abridged, require, suggestion
from rollpack.jobs.planner import Part
from rollpack.jobs.recipe import DEFAULT_SOURCE, PINS, Recipe, RecipeFile, Source, Task
from rollpack.jobs.sources import Access
from rollpack.plugins import split_spec
from rollpack.policies import stores
from rollpack.settings import validate

log = logging.getLogger(__name__)

Document = dict[str, Any]

_CHECKPOINT_KINDS = ("latest", "best", "milestones")
_CHOOSES_CHECKPOINT = {"policy": None, "checkpoint": "latest", "policy_index": 0}  # with their defaults
_TEXT_KEYS = ("policy", "checkpoint", "revision", "id", "partition", "account")
_FLAG_KEYS = {
    **{key: key for key in ("episodes", "steps", "deterministic", "seed", "checkpoint", "policy_index", "imports")},
    **{key: f"run.{key}" for key in ("workers", "device", "compression", "executor")},
    "env": "env.id",
}
_MAX_SETTING_LENGTH = 2**16


@dataclass(frozen=True)
class Composition:
    recipes: dict[str, Recipe]  # by task; a recipe that is not a suite has the one name ""
    access: Access

    @property
    def is_suite(self) -> bool:
        return "" not in self.recipes


def parse_setting(text: str) -> tuple[str, Any]:
    """KEY=VALUE, where the value is TOML or else plain text."""
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (key and equals) or len(text) > _MAX_SETTING_LENGTH:
        raise InputError(f"--set takes KEY=VALUE, as in env.noop_max=0, not {text!r:.80}.")
    try:
        parsed = tomllib.loads(f"value = {value.lower() if value.lower() in ('true', 'false') else value}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        return key, float(value) if value.startswith(".") and value[1:].isdecimal() else value
    keep_text = key.rpartition(".")[2] in (*_TEXT_KEYS, *Budget._fields) and not isinstance(parsed, str)
    return key, value if keep_text else parsed


def parse_part(text: str | None) -> Part | None:
    if text is None:
        return None
    match = re.fullmatch(r"\s*(\d{1,9})\s*/\s*(\d{1,9})\s*", str(text))
    if not match or int(match[1]) >= int(match[2]):
        raise InputError(f"--part takes I/N with I from 0 to N-1, as in 0/4, not {text}.")
    return Part(int(match[1]), int(match[2]))


def flag_overrides(flags: Mapping[str, Any], settings: Mapping[str, Any]) -> Document:
    """The recipe keys that the flags stand for, together with those set by name."""

    def plain(value: Any) -> Any:
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, list | tuple):
            return list(map(plain, value))
        return value.item() if isinstance(value, np.generic) else value

    overrides = {key: plain(value) for key, value in settings.items()}
    for flag, key in _FLAG_KEYS.items():
        if (value := plain(flags.get(flag))) not in (None, []):
            value = [value] if flag == "imports" and isinstance(value, str) else value
            if overrides.setdefault(key, value) != value:
                raise InputError(f"{key} is given twice, as {value} and as {overrides[key]}. Keep one.")
    return overrides


def compose(target: Any, overrides: Mapping[str, Any], tasks: Sequence[str] = (), trust: bool = False) -> Composition:
    """`target` is a recipe file or a policy, which may be an object."""
    supplied = None
    if not isinstance(target, str | os.PathLike):
        require(callable(target), f"A policy is a path, a name or a callable, not {target!r:.80}")
        supplied, target = target, f"object:{getattr(target, '__name__', type(target).__name__)}"
    target = os.fspath(target)
    path = Path(os.path.expanduser(target))
    origin = None
    if path.suffix.lower() == ".toml":
        origin = path.absolute().parent
        document = validate(RecipeFile, read_toml(path), str(path)).model_dump(exclude_unset=True)
    else:
        document = {"policy": target}
    access = Access((origin,) if origin else (), trust, supplied)
    suite = document.pop("tasks", {})
    if tasks and not suite:
        raise InputError(f"--tasks picks among the tasks of a suite, and {target} lists none.")
    if not suite:
        return Composition({"": _recipe(document, overrides, origin, target)}, access)

    recipes = {}
    for name in _pick(list(suite), tasks):
        task = _merged(_merged({"env": {"id": name}}, document), suite[name])
        recipes[name] = _recipe(task, _for_task(overrides, name, suite), origin, f"{target}, task {name}", name)
    return Composition(recipes, access)


def _pick(available: list[str], wanted: Sequence[str]) -> list[str]:
    by_lowercase = {name.lower(): name for name in available}
    for name in wanted:
        if name.lower() not in by_lowercase:
            hint = suggestion(name, available) or f" It has {abridged(available)}."
            raise InputError(f"The recipe has no task {name}.{hint}")
    return [by_lowercase[name.lower()] for name in wanted] or available


def _for_task(overrides: Mapping[str, Any], name: str, suite: Document) -> Document:
    general, own = {key: value for key, value in overrides.items() if not key.startswith("tasks.")}, {}
    for key in overrides.keys() - general.keys():
        task, _, rest = key.removeprefix("tasks.").partition(".")
        if _pick(list(suite), [task]) == [name]:
            own[rest] = overrides[key]
    return _merged(general, own)


def _merged(base: Document, change: Document) -> Document:
    """A new budget replaces the old one whole, and a new choice of checkpoint drops the old one's pins."""
    stale: list[str] = []
    if any(key in change for key in Budget._fields):
        stale += Budget._fields
    if any(key in change and change[key] != base.get(key, usual) for key, usual in _CHOOSES_CHECKPOINT.items()):
        same_repository = base.get("policy") in (None, change.get("policy", base.get("policy")))
        stale += [key for key in PINS if key != "revision" or not same_repository]
    merged = {key: copy.deepcopy(value) for key, value in base.items() if key not in stale}
    for key, value in change.items():
        both_tables = isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = _merged(merged[key], value) if both_tables else copy.deepcopy(value)
    return merged


def _recipe(
    document: Document, overrides: Mapping[str, Any], origin: Path | None, where: str, task: str = ""
) -> Recipe:
    changes = nested(overrides)
    validate(Task, changes, "")
    document = _with_absolute_paths(document, origin or Path.cwd(), task)
    changes = _with_absolute_paths(changes, Path.cwd(), task)
    defaults, for_all = _pop_source_keys(document), _pop_source_keys(changes)
    listed, for_one = document.pop("sources", None) or {DEFAULT_SOURCE: {}}, changes.pop("sources", {})
    for name in for_one.keys() - listed.keys():
        raise InputError(f"The recipe has no source {name}.{suggestion(name, listed)}")

    sources = {}
    for name, own in listed.items():
        policy = for_one.get(name, {}).get("policy") or {**defaults, **own, **for_all}.get("policy")
        if policy is None:
            raise InputError(f"{where}: {'the recipe' if not own else 'source ' + name} has no `policy`.")
        # In a mixture, what is said of all networks is not meant for the random source.
        shared = ["policy", *Budget._fields] if policy == "random" and len(listed) > 1 else Source.model_fields
        before, after = ({key: each[key] for key in shared if key in each} for each in (defaults, for_all))
        written = _merged(before, own)
        sources[name] = _merged(_merged(written, after), for_one.get(name, {}))
        if "checkpoint_sha256" in written.keys() - sources[name].keys():
            log.warning("Source %s is given another policy or checkpoint, so the recipe's pin on it is dropped.", name)
    imports = [*document.get("imports", []), *changes.get("imports", [])]
    whole = _merged(document, changes) | {"sources": sources, "imports": list(dict.fromkeys(imports))}
    return validate(Recipe, whole, where if origin else "")


def nested(overrides: Mapping[str, Any]) -> Document:
    document: Document = {}
    for key, value in overrides.items():
        *tables, last = key.split(".", 16)
        table = document
        for name in tables:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{key} cannot be set, since {name} has a value of its own.")
        table[last] = copy.deepcopy(value)
    return document


def _pop_source_keys(document: Document) -> Document:
    return {key: document.pop(key) for key in Source.model_fields if key in document}


def _with_absolute_paths(document: Document, base: Path, task: str) -> Document:
    document = copy.deepcopy(document)
    for source in (document, *document.get("sources", {}).values()):
        if (policy := source.get("policy")) is not None:
            source["policy"] = stores.normalise(policy.replace("{name}", task) if task else policy, base)
        if (checkpoint := source.get("checkpoint")) is None:
            continue
        if checkpoint.lower() in _CHECKPOINT_KINDS:
            source["checkpoint"] = checkpoint.lower()
        elif os.path.isfile(file := stores.absolute(checkpoint, base)):
            source["checkpoint"] = file
    for index, spec in enumerate(document.get("imports", [])):
        module, function = split_spec(spec)
        if module.endswith(".py"):
            document["imports"][index] = stores.absolute(module, base) + (function and f":{function}")
    kwargs = document.get("env", {}).get("kwargs") or {}
    for key, value in kwargs.items():
        if isinstance(value, str) and value.startswith(("./", "../", "~/")):
            kwargs[key] = stores.absolute(value, base)
    return document
