"""Gives an id to a function that was passed as `env`, so that a recipe can name it."""

import hashlib
import io
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle
import gymnasium

from rollpack.common import user_modules
from rollpack.envs.batches import is_vector_env
from rollpack.errors import InputError, one_line, require
from rollpack.recipes.python_sources import StablePickler


def id_of_function(function: Callable[..., Any]) -> str:
    """py:MODULE:NAME if it can be imported. Any other id has a hash of the function and of all that it holds."""
    is_env = isinstance(function, gymnasium.Env) or is_vector_env(function)
    require(not is_env, "Each worker needs environments of its own. Pass a function that makes one as `env`")
    require(callable(function), f"`env` is an id, or a function that makes an environment, not {function!r:.80}")
    module, name = getattr(function, "__module__", "__main__"), getattr(function, "__name__", "")
    is_in_a_module = module != "__main__" and getattr(sys.modules.get(module), name, None) is function
    is_importable = is_in_a_module and user_modules.find_file(module)
    env_id = f"py:{module}:{name}" if is_importable else _id_by_content(function, name)
    user_modules.given_functions[env_id] = function
    return env_id


def _id_by_content(function: Callable[..., Any], name: str) -> str:
    pickled = io.BytesIO()
    try:
        cloudpickle.dumps(function)
        _PicklerOfContent(pickled).dump(function)
    except Exception as error:
        raise InputError(f"`env` cannot be sent to workers: {one_line(error)}. Use py:FILE.py:NAME.") from error
    name = name if name.isidentifier() else "function"
    return f"object:{name}-{hashlib.sha256(pickled.getvalue()).hexdigest()[:12]}"


class _PicklerOfContent(StablePickler):
    """Leaves out where code stands, so that a script may be moved, or edited in other places."""

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_varnames, value.co_consts
        describes_a_module = type(value) is dict and "__name__" in value and "__file__" in value
        return value["__name__"] if describes_a_module else super().persistent_id(value)
