"""Loads and pins a source whose policy is written in Python, and keeps its files in the dataset.

Such a source has two hashes, which stand in for those of a checkpoint and a config. For a factory, the second covers
its module's file and its `files`. That one can be checked before any of their code has run.
"""

import functools
import hashlib
import inspect
import io
import os
import pickle
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle

from rollpack.common.settings import changed
from rollpack.common.user_modules import module_file, module_name
from rollpack.dataset.storage import files
from rollpack.errors import InputError, RollpackError, UntrustedCodeError, blaming_input, one_line, require
from rollpack.policies.python.factory import Factory, KeptFactory, import_root, split_factory
from rollpack.policies.python.network import Network
from rollpack.policies.python.policy import PythonPolicy
from rollpack.policies.references import fetch_file, scheme_of
from rollpack.recipes.policy_files import KeptFiles, LoadedSource, PolicyAccess, folder_in_dataset
from rollpack.recipes.source_keys import PolicyKeys
from rollpack.recipes.user_code import is_from_a_copy

_NETWORK, _NETWORK_CHECKSUM = "network.pkl", "network.sha256"


def load_factory(source: PolicyKeys, access: PolicyAccess) -> LoadedSource:
    """Loads a `py:` policy from the user's files, or from a dataset's copy if those are not the pinned ones."""
    kept: KeptFiles | None = None
    try:
        source, factory, contents = _from_originals(source)
    except RollpackError:
        # A dataset's copy runs only if it has the hash that the recipe pins.
        copies = (find_kept_code(dataset, source) for dataset in access.datasets) if source.config_sha256 else ()
        kept = next(filter(None, copies), None)
        if kept is None:
            raise
        contents = list(kept.values())
        originals = zip(source.files or [], contents[1:], strict=True)
        differing = [os.path.realpath(name) for name, content in originals if _is_another_file(Path(name), content)]
        factory = KeptFactory(str(source.policy), {parts[2:]: content for parts, content in kept.items()}, differing)
        factory.kwargs = source.kwargs_with([str(path) for path in factory.paths[1:]])
    sha256 = _factory_sha256(contents[0], factory.name, factory.function())
    _require_pinned(source, source.checkpoint_sha256, sha256)
    source = changed(source, checkpoint_sha256=sha256, config_sha256=_files_sha256(contents))
    kept = kept or dict(zip(_places_in_dataset(source), contents, strict=True))
    return LoadedSource(source, PythonPolicy(factory), kept)


def find_kept_code(dataset: Path, source: PolicyKeys) -> KeptFiles | None:
    """The dataset's copy of a factory's files, if it is whole and has the pinned hash. None of it is run."""
    folder = files.inside(dataset, *folder_in_dataset(source))
    stored = [path.relative_to(dataset).parts for path in sorted(folder.rglob("*")) if path.is_file()]
    # A recorded path has lost its beginning, so each file is found by how its path ends.
    places = [max(stored, key=partial(_likeness, place), default=place) for place in _places_in_dataset(source)]
    with suppress(OSError):
        kept = {parts: files.inside(dataset, *parts).read_bytes() for parts in places}
        if _files_sha256(list(kept.values())) == source.config_sha256:
            return kept
    return None


def _likeness(first: tuple[str, ...], second: tuple[str, ...]) -> tuple[int, int]:
    """How many parts two paths share at their ends. Among equals, the shorter path wins."""
    return sum(first[-count:] == second[-count:] for count in range(1, len(first) + 1)), -len(second)


def _is_another_file(path: Path, content: bytes) -> bool:
    try:
        return path.read_bytes() != content
    except OSError:
        return False


def _from_originals(source: PolicyKeys) -> tuple[PolicyKeys, Factory, list[bytes]]:
    target, _ = split_factory(str(source.policy))
    own_file = module_file(target)
    require(own_file.is_file(), f"Cannot import {target}: there is no such file")
    listed = source.files or []
    require(not (listed and is_from_a_copy(module_name(target))), f"The dataset's copy of {target} lacks its `files`")
    require(len({str(own_file), *listed}) > len(listed), "`files` names a file twice, or names the policy's own file")
    paths = [fetch_file(name) if scheme_of(name) == "hf" else Path(name) for name in listed]
    for path in paths:
        require(path.is_file(), f"`files` lists {path}, which is not a file")
    with blaming_input(f"Cannot read the files of {source.policy}"):
        contents = [path.read_bytes() for path in (own_file, *paths)]
    _require_pinned(source, source.config_sha256, _files_sha256(contents))
    source = changed(source, checkpoint_file=None if target.endswith(".py") else str(own_file))
    return source, Factory(str(source.policy), source.kwargs_with([str(path) for path in paths])), contents


def _places_in_dataset(source: PolicyKeys) -> list[tuple[str, ...]]:
    """Where a dataset keeps the module's file, and then the listed ones.

    Those on disk keep their places relative to each other.
    """
    target, _ = split_factory(str(source.policy))
    names = [source.checkpoint_file or target, *(source.files or [])]
    on_disk = {name: Path(os.path.abspath(name)) for name in names if scheme_of(name) != "hf"}
    folders = [import_root(target, Path(os.path.abspath(names[0]))), *(path.parent for path in on_disk.values())]
    root = os.path.commonpath(folders)
    places = []
    for position, name in enumerate(names):
        if name in on_disk:
            places.append(("local", *on_disk[name].relative_to(root).parts))
        else:
            places.append(("hub", str(position), Path(name.partition("@")[0]).name))
    return [(*folder_in_dataset(source), *place) for place in places]


def load_object(source: PolicyKeys, access: PolicyAccess) -> LoadedSource:
    """Loads what was given to `rollpack.collect`. A dataset keeps a pickle of a Network, but of no other object."""
    policy_object = access.policy_object
    if policy_object is None:
        return _load_kept_network(source, access)
    is_network = isinstance(policy_object, Network)
    function = policy_object._function if is_network else policy_object
    sha256, definition_sha256 = _object_sha256(function), _definition_sha256(function)
    _require_pinned(source, source.checkpoint_sha256, sha256)
    _require_pinned(source, source.config_sha256, definition_sha256)
    source = changed(source, checkpoint_sha256=sha256, config_sha256=definition_sha256)
    if not is_network:
        return LoadedSource(source, PythonPolicy(policy_object))
    # Pickles of one network differ from process to process, so a sound copy is not written again.
    pickled = _kept_pickle(source, access) or cloudpickle.dumps(
        (function, policy_object._outputs, policy_object._state_size)
    )
    return LoadedSource(source, PythonPolicy(policy_object), _network_files(source, pickled))


def find_kept_network(dataset: Path, source: PolicyKeys) -> bytes | None:
    """The dataset's pickle of a Network, if it is whole. It is not loaded."""
    with suppress(OSError):
        pickled = files.inside(dataset, *folder_in_dataset(source), _NETWORK).read_bytes()
        expected = _network_files(source, pickled)
        if all(files.inside(dataset, *parts).read_bytes() == content for parts, content in expected.items()):
            return pickled
    return None


def _kept_pickle(source: PolicyKeys, access: PolicyAccess) -> bytes | None:
    return next(filter(None, (find_kept_network(dataset, source) for dataset in access.datasets)), None)


def _network_files(source: PolicyKeys, pickled: bytes) -> KeptFiles:
    folder, checksum = folder_in_dataset(source), f"{hashlib.sha256(pickled).hexdigest()}  {_NETWORK}\n"
    return {(*folder, _NETWORK): pickled, (*folder, _NETWORK_CHECKSUM): checksum.encode()}


def _load_kept_network(source: PolicyKeys, access: PolicyAccess) -> LoadedSource:
    pickled = _kept_pickle(source, access)
    if pickled is None:
        raise InputError(f"{source.policy} was an object in Python. Pass it to rollpack.collect again.")
    if not access.trust:
        raise UntrustedCodeError(
            f"The dataset keeps {source.policy} as a pickle, which can run any code. If you trust it, pass --trust."
        )
    with blaming_input(f"Cannot load the dataset's copy of {source.policy}"):
        function, outputs, state_size = pickle.loads(pickled)
    network = Network(function, outputs, state_size=state_size)
    return LoadedSource(source, PythonPolicy(network), _network_files(source, pickled))


def _require_pinned(source: PolicyKeys, pinned: Any, found: str) -> None:
    require(pinned in (None, found), f"{source.policy} has changed since it was pinned")


def _factory_sha256(module_source: bytes, name: str, factory: Any) -> str:
    return _with_version(_with_unix_line_ends(module_source) + name.encode(), factory)


def _files_sha256(contents: list[bytes]) -> str:
    """A hash of a module's source code and then of the files that it loads, wherever they lie."""
    module_source, *others = contents
    hashes = [hashlib.sha256(content).digest() for content in (_with_unix_line_ends(module_source), *others)]
    return hashlib.sha256(b"".join(hashes)).hexdigest()


def _with_unix_line_ends(source: bytes) -> bytes:
    return source.replace(b"\r\n", b"\n")


def _object_sha256(policy_object: Any) -> str:
    """A hash of an object's `version`, or else of its pickle. It also checks that workers can be sent the object."""
    buffer = io.BytesIO()
    try:
        cloudpickle.dumps(policy_object)
        StablePickler(buffer).dump(policy_object)
    except Exception as error:
        raise InputError(f"The policy cannot be sent to workers: {one_line(error)}. Use py:MODULE:FACTORY.") from error
    has_version = getattr(policy_object, "version", None) is not None
    return _with_version(b"" if has_version else buffer.getvalue(), policy_object)


def _definition_sha256(policy_object: Any) -> str:
    """A hash of a function's qualified name and source, or of the qualified name of another object's class.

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


class StablePickler(cloudpickle.CloudPickler):
    """Pickles without what differs between processes: addresses, random class ids and the order of sets."""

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
