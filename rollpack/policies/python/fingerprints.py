"""Hashes that tell one policy written in Python from another."""

import functools
import hashlib
import inspect
import io
import sys
from contextlib import suppress
from typing import Any

import cloudpickle

from rollpack.errors import InputError, one_line


def factory_sha256(module_source: bytes, name: str, factory: Any) -> str:
    return _with_version(_with_unix_line_ends(module_source) + name.encode(), factory)


def files_sha256(contents: list[bytes]) -> str:
    """Of a module's source code and then of the files that it loads, wherever they lie."""
    module_source, *others = contents
    hashes = [hashlib.sha256(content).digest() for content in (_with_unix_line_ends(module_source), *others)]
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _with_unix_line_ends(source: bytes) -> bytes:
    return source.replace(b"\r\n", b"\n")


def object_sha256(policy_object: Any) -> str:
    """Of its `version`, or else of its pickle. It also checks that workers can be sent the object."""
    buffer = io.BytesIO()
    try:
        cloudpickle.dumps(policy_object)
        _StablePickler(buffer).dump(policy_object)
    except Exception as error:
        raise InputError(f"The policy cannot be sent to workers: {one_line(error)}. Use py:MODULE:FACTORY.") from error
    has_version = getattr(policy_object, "version", None) is not None
    return _with_version(b"" if has_version else buffer.getvalue(), policy_object)


def definition_sha256(policy_object: Any) -> str:
    """Of a function's qualified name and source, or of the qualified name of another object's class.

    A pickle has only the name of a function that can be imported, and two policies may have the same `version`.
    """
    while isinstance(policy_object, functools.partial):
        policy_object = policy_object.func
    is_function = inspect.isroutine(policy_object)
    text = (policy_object if is_function else type(policy_object)).__qualname__
    # The source of a lambda is its whole line, which often has the budget too. Its pickle has its code anyway.
    if is_function and policy_object.__name__ != "<lambda>":
        with suppress(OSError, TypeError):  # A function that was typed at a prompt has no source.
            text += "\n" + inspect.getsource(policy_object)
    return hashlib.sha256(text.encode()).hexdigest()


def _with_version(content: bytes, owner: Any) -> str:
    return hashlib.sha256(content + str(getattr(owner, "version", None)).encode()).hexdigest()


class _StablePickler(cloudpickle.CloudPickler):
    """Leaves out what differs from one process to the next: addresses, random class ids and the order of sets."""

    def persistent_id(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return value.detach().cpu().double().numpy().tobytes()
        if isinstance(value, type) and value.__module__ == "__main__":
            code_of_methods = [member.__code__ for member in vars(value).values() if hasattr(member, "__code__")]
            return value.__qualname__, code_of_methods
        if type(value) in (set, frozenset):
            return tuple(sorted(map(repr, value)))
        return None
