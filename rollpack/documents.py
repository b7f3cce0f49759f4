"""Reads configs, recipes and manifests, within limits on their size and nesting."""

import codecs
import json
import tomllib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rollpack.errors import InputError, RefusedError

MAX_DEPTH = 64
MAX_SETTINGS_BYTES = 2**20
MAX_MANIFEST_BYTES = 2**26
# The TOML parser takes time quadratic in the number of parts of a dotted key.
_MAX_DOTS_PER_LINE = 1000


def read_json(path: Path, limit: int = MAX_SETTINGS_BYTES) -> dict[str, Any]:
    return parse_json(read_text(path, limit), str(path))


def parse_json(text: str | bytes, origin: str) -> dict[str, Any]:
    return _parse(json.loads, text, origin, "JSON")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path, MAX_SETTINGS_BYTES)
    if any(line.partition("=")[0].count(".") > _MAX_DOTS_PER_LINE for line in text.split("\n")):
        raise _too_deep(str(path))
    return _parse(tomllib.loads, text, str(path), "TOML")


def read_text(path: Path, limit: int) -> str:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            raw = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > limit:
        raise RefusedError(f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file.")
    refuse_lfs_pointer(raw, path)
    try:
        text = raw.decode("utf-16" if raw[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    return text.replace("\r\n", "\n").replace("\r", "\n")


def refuse_lfs_pointer(content: bytes, path: Path) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _parse(loads: Callable[[Any], Any], text: str | bytes, origin: str, language: str) -> dict[str, Any]:
    try:
        document = loads(text)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise InputError(f"{origin} is not valid {language}: {error}.") from error
    if not isinstance(document, dict):
        raise InputError(f"{origin} must hold a {language} object.")
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise _too_deep(origin)
    return document


def _too_deep(origin: str) -> InputError:
    return RefusedError(f"{origin} is nested deeper than the limit of {MAX_DEPTH}. Check that it is the right file.")
