"""Reads configs, recipes and manifests, within limits on their size and nesting."""

import io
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
    return parse_json(read_bytes(path, limit), str(path))


def parse_json(content: str | bytes, origin: str) -> dict[str, Any]:
    """Parses a JSON object. `origin` names the document in error messages."""
    return _parse(json.loads, content, origin, "JSON")


def read_toml(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    try:
        # tomllib reads plain UTF-8 alone. Editors on Windows also save byte-order marks and UTF-16, as json knows.
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from error
    for line in text.split("\n"):
        key = line.partition("=")[0]
        if key.count(".") > _MAX_DOTS_PER_LINE:
            raise _too_deep(str(path))
    return _parse(tomllib.loads, text, str(path), "TOML")


def read_bytes(path: Path, limit: int = MAX_SETTINGS_BYTES) -> bytes:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file.")
        with path.open("rb") as file:
            content = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(content) > limit:
        raise RefusedError(f"{path} is larger than the limit of {limit // 2**20} MiB. Check that it is the right file.")
    refuse_lfs_pointer(content, path)
    return content


def refuse_lfs_pointer(content: bytes, path: Path) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository.")


def _parse(loads: Callable[[Any], Any], content: str | bytes, origin: str, language: str) -> dict[str, Any]:
    try:
        document = loads(content)
    except RecursionError:
        raise _too_deep(origin) from None
    except ValueError as error:
        raise InputError(f"{origin} is not valid {language}: {error}.") from error
    if not isinstance(document, dict):
        raise InputError(f"{origin} must hold a {language} object.")
    if _is_too_deep(document):
        raise _too_deep(origin)
    return document


def _is_too_deep(document: dict[str, Any]) -> bool:
    """Checks the nesting level by level, since this check is what makes it safe to recurse into a document."""
    level: list[Any] = [document]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for container in level:
            children += container.values() if isinstance(container, dict) else container
        level = [child for child in children if isinstance(child, dict | list)]
    return bool(level)


def _too_deep(origin: str) -> InputError:
    return RefusedError(f"{origin} is nested deeper than the limit of {MAX_DEPTH}. Check that it is the right file.")
