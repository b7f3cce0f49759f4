"""Pins the user's own code that a recipe runs, and runs a dataset's copy of it where the originals will not do.

A module is pinned by the hash of its file. What the running script or notebook defines is written out piece by piece.
Its whole file would not do, since that also holds the budget, which may change.
"""

import dataclasses
import dis
import functools
import hashlib
import inspect
import itertools
import os
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import IO, Any

import cloudpickle
import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec

from rollpack.common import user_modules
from rollpack.common.settings import changed
from rollpack.dataset.storage import files
from rollpack.errors import InputError, abridged, require
from rollpack.policies.references import scheme_of
from rollpack.recipes.policy_files import KeptFiles
from rollpack.recipes.schema import Recipe
from rollpack.recipes.source_keys import PolicyKeys

KEPT_IN = (files.POLICIES, "code")
# This entry of a recipe's `code` stands for what the calling script defines. It is kept to be read, and is never run.
SCRIPT = "__main__.txt"
_UNPINNING = "Restore that code, or name the code to run with --import, or remove the table [code]"

# Copies are imported from these folders. Each lasts as long as the process, like the modules that come from it.
_copies: list[tempfile.TemporaryDirectory[str]] = []

_SCRIPT_MODULE = "__main__"


def with_code_as_pinned(recipe: Recipe, datasets: Iterable[Path]) -> Recipe:
    """Sees to it that importing the recipe's modules gives the code that it pins. It runs none of that code."""
    for reference in _references(recipe):
        user_modules.search_beside(_target_of(reference))
    pinned = _modules_among(recipe.code)
    found = {name: user_modules.sha256_on_disk(name) for name in pinned}
    named = [name for name in pinned if user_modules.module_of(name) in _modules_named_in(recipe)] or pinned
    # Any other module may yet be found, once one of those has added to sys.path.
    edited = [name for name in pinned if found[name] != pinned[name] and (found[name] or name in named)]
    if edited:
        _import_from_a_copy(recipe, datasets, edited)

    def importable(reference: str) -> str:
        """A file that is not the pinned one gives way to the module of its name."""
        target = _target_of(reference)
        module = user_modules.module_name(target)
        is_displaced = f"{module}.py" in pinned and user_modules.find_file(module) != Path(target).resolve()
        return reference.replace(target, module, 1) if is_displaced else reference

    def with_importable_policy(keys: PolicyKeys) -> PolicyKeys:
        is_pinned_as_a_module = scheme_of(str(keys.policy)) == "py" and not keys.files
        return changed(keys, policy=importable(str(keys.policy))) if is_pinned_as_a_module else keys

    sources = {name: source.with_each_policy(with_importable_policy) for name, source in recipe.sources.items()}
    recipe = changed(recipe, imports=list(map(importable, recipe.imports)), sources=sources)
    if recipe.env.wrappers:
        wrappers = [changed(wrapper, name=importable(wrapper.name)) for wrapper in recipe.env.wrappers]
        recipe = changed(recipe, env=changed(recipe.env, wrappers=wrappers))
    for module in _modules_named_in(recipe):
        require(
            pinned or not is_from_a_copy(module),
            f"This process has imported a dataset's copy of {module}. Start a new one to use your own",
        )
    return recipe


def pin_code(recipe: Recipe, policy_object: Any) -> tuple[Recipe, KeptFiles]:
    """The recipe with its `code` filled in, and the copy to keep. Its environment must be registered by now."""
    modules, script = _code_behind([policy_object, user_modules.given_functions.get(str(recipe.env.id))])
    modules |= {*_modules_named_in(recipe), *map(user_modules.module_of, _modules_among(recipe.code))}
    code = user_modules.files_run_by(modules)
    spec = gymnasium.registry.get(str(recipe.env.id))
    if spec:
        its_files, its_script = _code_of_environment(spec)
        code |= its_files
        script += its_script
        # The arguments that the user's environment is registered with count too, wherever that is done.
        if its_script or (its_files and not any(b"register" in content for content in code.values())):
            script += f"# {spec.id} is registered with {_as_text([spec.kwargs, spec.max_episode_steps])}\n"
    if script:
        code[SCRIPT] = script.encode()
    hashes = recipe.code | {name: user_modules.sha256_of(content) for name, content in code.items()}
    for name, sha256 in _modules_among(recipe.code).items():
        require(hashes[name] == sha256, f"The recipe pins {name}, which has been edited. {_UNPINNING}")
    kept = {(*KEPT_IN, *name.split("/")): content for name, content in code.items()}
    return changed(recipe, code=dict(sorted(hashes.items()))), kept


def require_same_code(recorded: Recipe, recipe: Recipe, folder: Path) -> None:
    """Refuses to grow a dataset with other code than made it.

    A dataset that has recorded no code is left to the check before growing.
    """
    then, now = recorded.code, recipe.code
    if not then or then == now:
        return
    changes = []
    for name in sorted(then | now):
        shown = "what your script defines" if name == SCRIPT else name
        if then.get(name) != now.get(name):
            change = "is new" if name not in then else "is not run" if name not in now else "has been edited"
            changes.append(f"{shown} {change}")
    remedy = "Restore that code, or collect into another folder."
    if read_copy(folder, then):
        remedy += f" The dataset keeps a copy in {folder.joinpath(*KEPT_IN)}."
        has_object = any(scheme_of(str(source.policy)) == "object" for source in recorded.sources.values())
        if _references(recorded) and SCRIPT not in then and not has_object:
            remedy += f" To go on with that copy, collect {folder / files.RECIPE}."
    raise InputError(f"{folder} cannot grow, as it was made with other code: {abridged(changes)}. {remedy}")


def require_unedited(recipe: Recipe) -> None:
    """Refuses code that has been edited since the job pinned it. A worker may start long after that."""
    for name, sha256 in _modules_among(recipe.code).items():
        require(
            _sha256_when_first_used(name) == sha256,
            f"{name} was edited while the job ran. To go on with the code that it began with, collect the dataset's "
            f"{files.RECIPE}",
        )


def read_copy(dataset: Path, pinned: Mapping[str, str]) -> dict[str, bytes]:
    """Those of the pinned files that the dataset keeps unaltered."""
    copy = {}
    for name, sha256 in pinned.items():
        with suppress(OSError):
            content = files.inside(dataset, *KEPT_IN, *name.split("/")).read_bytes()
            if user_modules.sha256_of(content) == sha256:
                copy[name] = content
    return copy


def missing_from_copy(dataset: Path, recipe: Recipe) -> list[str]:
    pinned = _modules_among(recipe.code)
    return sorted(pinned.keys() - read_copy(dataset, pinned).keys())


def is_from_a_copy(module: str) -> bool:
    path = user_modules.find_file(module)
    return path is not None and any(path.is_relative_to(copy.name) for copy in _copies)


def _code_of_environment(spec: EnvSpec) -> tuple[dict[str, bytes], str]:
    """An environment's local files, and the text of what the script defines of it."""
    modules, script = _code_behind([spec])
    entry_points = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    modules |= {each.partition(":")[0] for each in entry_points if isinstance(each, str)}
    return user_modules.files_run_by(modules), script


def _import_from_a_copy(recipe: Recipe, datasets: Iterable[Path], edited: list[str]) -> None:
    """Puts a dataset's copy of the code first on the search path.

    The pinned files are laid out in a temporary folder, so that nothing else in the dataset can be imported.
    """
    dataset = next((dataset for dataset in datasets if not missing_from_copy(dataset, recipe)), None)
    if dataset is None:
        raise InputError(
            f"The recipe pins {abridged(edited)}, which is missing or has been edited, and there is no sound copy "
            f"beside it. {_UNPINNING}."
        )
    for module in map(user_modules.module_of, edited):
        # Workers would get the copy, but also whatever the other code has registered here.
        is_in_the_way = module in sys.modules and user_modules.find_file(module)
        require(not is_in_the_way, f"This process has imported another {module} than the recipe pins. Start a new one")
    _copies.append(tempfile.TemporaryDirectory(prefix="rollpack-code-"))
    for name, content in read_copy(dataset, _modules_among(recipe.code)).items():
        path = Path(_copies[-1].name, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    sys.path.insert(0, _copies[-1].name)


def _references(recipe: Recipe) -> list[str]:
    policies = [str(keys.policy) for keys in recipe.all_policies.values()]
    wrappers = [wrapper.name for wrapper in recipe.env.wrappers or []]
    return [*recipe.imports, *wrappers, *(policy for policy in policies if scheme_of(policy) == "py")]


def _target_of(reference: str) -> str:
    return user_modules.split_reference(reference.removeprefix("py:"))[0]


def _modules_named_in(recipe: Recipe) -> list[str]:
    return [user_modules.module_name(_target_of(reference)) for reference in _references(recipe)]


def _modules_among(code: Mapping[str, str]) -> dict[str, str]:
    return {name: sha256 for name, sha256 in code.items() if name != SCRIPT}


# A worker keeps what it has imported, whatever happens to the file afterwards.
_sha256_when_first_used = functools.cache(user_modules.sha256_on_disk)


def _code_behind(objects: list[Any]) -> tuple[set[str], str]:
    """The names of the modules that these objects need, and the text of the script's definitions that they use."""
    # An object that cannot be pickled is refused where it is to be sent to workers.
    with open(os.devnull, "wb") as nowhere, suppress(Exception):
        finder = _CodeFinder(nowhere)
        finder.dump(objects)
    return finder.modules, "".join(f"{text}\n" for text in sorted(finder.definitions))


def _as_text(value: Any) -> str:
    """Spells out plain data. Any other object stands as its class, since its repr may have an address."""
    if isinstance(value, SimpleNamespace | Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    match value:
        case np.generic():
            return repr(value.item())
        case np.ndarray() if not value.dtype.hasobject:
            return f"array {value.dtype}{list(value.shape)} with the hash {hashlib.sha256(value.tobytes()).hexdigest()}"
        case dict():
            return "{" + ", ".join(f"{_as_text(key)}: {_as_text(item)}" for key, item in value.items()) + "}"
        case set() | frozenset():
            return "{" + ", ".join(sorted(map(_as_text, value))) + "}"
        case list() | tuple():
            return "[" + ", ".join(map(_as_text, value)) + "]"
        case int() | float() | str() | bytes() | None:
            return repr(value)
    return type(value).__name__


class _CodeFinder(cloudpickle.CloudPickler):
    """Finds code by pickling, which meets exactly what a worker would be sent, or would have to import."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.modules: set[str] = set()
        self.definitions: set[str] = set()

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType) and value.__module__ == _SCRIPT_MODULE:
            self.definitions.add(_class_text(value) if isinstance(value, type) else _function_text(value))
        elif isinstance(value, type | FunctionType):
            self.modules.add(str(value.__module__))


def _class_text(kind: type) -> str:
    """A class's bases and attributes as text. Its methods are met one by one."""
    bases = ", ".join(base.__qualname__ for base in kind.__bases__)
    attributes = {name: value for name, value in vars(kind).items() if not name.startswith("__")}
    return f"class {kind.__qualname__}({bases}):\n{_assignments(attributes)}"


def _function_text(function: FunctionType) -> str:
    codes = _with_inner_code(function.__code__)
    used = {name: value for code in codes for name, value in _outer_values(code, function).items()}
    used |= {"defaults": function.__defaults__, "keyword_defaults": function.__kwdefaults__}
    text = f"{[(code.co_code.hex(), code.co_names, _as_text(code.co_consts)) for code in codes]}\n"
    # The source of a lambda is its whole line, which often has the budget too.
    if function.__name__ != "<lambda>":
        with suppress(OSError):  # A function that was typed at a prompt has no source.
            text = inspect.getsource(function.__code__)
    return f"# {function.__qualname__}\n{_assignments(used)}{text}"


def _outer_values(code: CodeType, function: FunctionType) -> dict[str, Any]:
    """What a function reads from the script or a closure. Of `args.speed`, only that attribute counts."""
    outer = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    values = {}
    for load, following in itertools.pairwise(dis.get_instructions(code)):
        is_outer = load.opname == "LOAD_GLOBAL" or (
            load.opname == "LOAD_DEREF" and load.argval in function.__code__.co_freevars
        )
        if not is_outer or load.argval not in outer:
            continue
        value = outer[load.argval]
        has_own_attributes = following.opname == "LOAD_ATTR" and not isinstance(value, ModuleType | type)
        if has_own_attributes and following.argval in getattr(value, "__dict__", {}):
            values[f"{load.argval}.{following.argval}"] = vars(value)[following.argval]
        else:
            values[load.argval] = value
    return values


def _with_inner_code(code: CodeType) -> list[CodeType]:
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [code, *(each for constant in inner for each in _with_inner_code(constant))]


def _assignments(values: dict[str, Any]) -> str:
    return "".join(f"{name} = {_as_text(value)}\n" for name, value in values.items())
