"""What a recipe puts around a Gymnasium environment: its wrappers, reset options, stop_on and frame skip."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium

from rollpack.common.user_modules import import_module
from rollpack.envs.success import EVER_KEY, flag_in
from rollpack.errors import InputError, blaming_input, suggestion

GYMNASIUM_WRAPPERS = "gymnasium.wrappers"


class WrapperName(NamedTuple):
    """The module and the name of a wrapper's class or function."""

    module: str  # This may be a .py file.
    attribute: str

    @classmethod
    def parse(cls, text: str) -> "WrapperName":
        """Reads MODULE:NAME, FILE.py:NAME, MODULE.NAME, or the bare name of one of Gymnasium's own."""
        module, _, attribute = text.rpartition(":" if ":" in text else ".")
        return cls(module or GYMNASIUM_WRAPPERS, attribute)

    def __str__(self) -> str:
        return f"{self.module}:{self.attribute}"

    def find(self) -> Callable[..., Any]:
        module = import_module(self.module)
        wrapper = getattr(module, self.attribute, None)
        if not callable(wrapper):
            raise InputError(f"{self.module} has no wrapper {self.attribute}.{suggestion(self.attribute, dir(module))}")
        return wrapper


@dataclass(frozen=True)
class Wrapping:
    """The [env] keys that wrap an environment. They apply in this order, from the environment outwards."""

    wrappers: tuple[tuple[WrapperName, dict[str, Any]], ...] = ()
    reset_options: dict[str, Any] | None = None
    stop_on: str | None = None
    frame_skip: int = 1

    def apply(self, env: gymnasium.Env[Any, Any]) -> gymnasium.Env[Any, Any]:
        for name, kwargs in self.wrappers:
            if name.module == GYMNASIUM_WRAPPERS:  # They insist on tuples for shapes, and a recipe has only lists.
                kwargs = {key: tuple(value) if isinstance(value, list) else value for key, value in kwargs.items()}
            with blaming_input(f"The wrapper {name} failed"):
                env = name.find()(env, **copy.deepcopy(kwargs))
            if not isinstance(env, gymnasium.Env):
                raise InputError(f"The wrapper {name} must return a Gymnasium environment, not {env!r:.80}.")
        if self.reset_options:
            env = _ResetOptions(env, self.reset_options)
        if self.stop_on:
            env = _StopOn(env, self.stop_on)
        return _FrameSkip(env, self.frame_skip) if self.frame_skip > 1 else env


class _ResetOptions(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Passes the recipe's options to each reset that is given none."""

    def __init__(self, env: gymnasium.Env[Any, Any], options: dict[str, Any]) -> None:
        super().__init__(env)
        self._options = options

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        # Each reset gets a copy, because it may change what it is given.
        return self.env.reset(seed=seed, options=copy.deepcopy(self._options) if options is None else options)


class _StopOn(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Terminates an episode when an info key is true."""

    def __init__(self, env: gymnasium.Env[Any, Any], key: str) -> None:
        super().__init__(env)
        self._key = key

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        stops = flag_in(info, self._key)
        if stops is None and info.get(self._key) is not None:
            raise ValueError(f"env.stop_on needs true or false in the info {self._key}, not {info[self._key]!r:.80}")
        return observation, reward, terminated or bool(stops), truncated, info


class _FrameSkip(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action and sums its rewards. The observation and the info are those of the last repeat."""

    def __init__(self, env: gymnasium.Env[Any, Any], repeats: int) -> None:
        super().__init__(env)
        self._repeats = repeats

    def step(self, action: Any) -> Any:
        total: Any = 0.0
        has_succeeded = False
        for _ in range(self._repeats):
            # Each repeat gets a copy, because the environment may change the array that it is given.
            observation, reward, terminated, truncated, info = self.env.step(copy.deepcopy(action))
            total += reward
            has_succeeded = has_succeeded or bool(flag_in(info, EVER_KEY))
            if terminated or truncated:
                break
        if has_succeeded and not flag_in(info, EVER_KEY):
            info = {**info, EVER_KEY: True}
        return observation, total, terminated, truncated, info
