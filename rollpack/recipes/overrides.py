"""Flags and `--set`, as the recipe keys that they stand for."""

import copy
import os
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rollpack.common import trees
from rollpack.common.settings import validate
from rollpack.errors import InputError
from rollpack.recipes.schema import Task

# These keys keep the text that was typed, even where it looks like a number. Counts are parsed later, from text.
_TEXT_KEYS = ("policy", "checkpoint", "revision", "id", "partition", "account", "episodes", "steps", "expected_digest")
_MAX_SETTING_LENGTH = 2**16
_MAX_KEY_DEPTH = 16


@dataclass(frozen=True)
class Flags:
    """The flags of a command, or the arguments of `rollpack.collect`, that override a recipe. None means not given."""

    episodes: int | str | None = None
    steps: int | str | None = None
    env: str | None = None
    deterministic: bool | None = None
    seed: int | None = None
    checkpoint: str | os.PathLike[str] | None = None
    policy_index: int | None = None
    imports: Sequence[str] = ()
    workers: int | None = None
    device: str | None = None
    compression: str | None = None
    executor: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # These are any other keys, by dotted name.

    def overrides(self) -> dict[str, Any]:
        """All that was given, by dotted recipe key."""
        imports = _plain(self.imports)
        by_key = {
            "episodes": self.episodes,
            "steps": self.steps,
            "env.id": self.env,
            "deterministic": self.deterministic,
            "seed": self.seed,
            "checkpoint": self.checkpoint,
            "policy_index": self.policy_index,
            "imports": [imports] if isinstance(imports, str) else imports or None,
            "run.workers": self.workers,
            "run.device": self.device,
            "run.compression": self.compression,
            "run.executor": self.executor,
        }
        overrides = {key: _plain(value) for key, value in self.settings.items()}
        for key, given in by_key.items():
            if given is None:
                continue
            value = _plain(given)
            if key in overrides and overrides[key] != value:
                raise InputError(f"{key} is given twice, as {value} and as {overrides[key]}. Keep one.")
            overrides.setdefault(key, value)
        return overrides


def _plain(value: Any) -> Any:
    """Turns what Python callers pass, such as paths, tuples and NumPy numbers, into what TOML would have given."""

    def plain_leaf(_keys: trees.Keys, leaf: Any) -> Any:
        if isinstance(leaf, os.PathLike):
            return os.fspath(leaf)
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    return trees.fold(value, plain_leaf, on_sequence=list, branches=(list, tuple))


def parse_settings(texts: Iterable[str]) -> dict[str, Any]:
    """Each text is KEY=VALUE, where the value is TOML or else plain text."""
    settings = {}
    for text in texts:
        key, equals_sign, value = text.partition("=")
        key = key.strip()
        if not key or not equals_sign or len(text) > _MAX_SETTING_LENGTH:
            raise InputError(f"--set takes KEY=VALUE, as in env.noop_max=0, not {text!r:.80}.")
        settings[key] = _parse_value(key, value.strip())
    return settings


def _parse_value(key: str, text: str) -> Any:
    as_toml = text.lower() if text.lower() in ("true", "false") else text
    try:
        value = tomllib.loads(f"value = {as_toml}")["value"]
    except (tomllib.TOMLDecodeError, RecursionError):
        is_fraction = text.startswith(".") and text[1:].isdecimal()  # TOML refuses .5, and people type it.
        return float(text) if is_fraction else text
    if key.rpartition(".")[2] in _TEXT_KEYS and not isinstance(value, str):
        return text
    return value


def as_task(overrides: Mapping[str, Any]) -> Task:
    """The overrides as a recipe in which only those keys are set."""
    document: dict[str, Any] = {}
    for key, value in overrides.items():
        *table_names, last = key.split(".", _MAX_KEY_DEPTH)
        table = document
        for name in table_names:
            table = table.setdefault(name, {})
            if not isinstance(table, dict):
                raise InputError(f"{key} cannot be set, since {name} has a value of its own.")
        table[last] = copy.deepcopy(value)
    return validate(Task, document)
