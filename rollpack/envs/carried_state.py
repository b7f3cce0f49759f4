"""Finds an environment that counts on one object playing episode after episode.

Each episode gets a new object here. A generator with a seed of its own would then draw the same numbers every time, and
a wrapper that learns would never get past its first episode.
"""

import hashlib
import pickle
import random
import sys
from collections.abc import Callable
from contextlib import closing
from types import ModuleType
from typing import Any, TypeAlias

import gymnasium
import numpy as np

from rollpack.common import global_generators, trees
from rollpack.envs.inspection import active_layers_of, layers_of, random_steps
from rollpack.errors import require

Env: TypeAlias = gymnasium.Env[Any, Any]

_REPEATS = 8
# With this many, even an environment with few possible starts is unlikely to give the same one by chance.
_NEW_OBJECTS = 24
_STEPS_FOR_GENERATORS = 1000
_STEPS_FOR_WRAPPERS = 50
# That is enough to get from an environment, through a list of its parts, to a part's generator.
_ATTRIBUTE_DEPTH = 3
_MOST_ITEMS = 100
_START = "its first observation"
_NORMALISERS = {"NormalizeObservation", "NormalizeReward"}
_LIBRARIES = ("gymnasium.", "stable_baselines3.")


def what_ignores_the_seed(make: Callable[[], Env]) -> str | None:
    """Names something that changes from episode to episode of one object, but is alike in new ones with any seed."""
    with closing(make()) as env:
        before_reset = _generator_states(env)
        first = _facts_after_reset(env, seed=0)
        if any(first.get(name) == state for name, state in before_reset.items()):
            # A generator that the reset has left alone may serve the steps.
            for _ in random_steps(env, _STEPS_FOR_GENERATORS):
                pass
        later = [_facts_after_reset(env, seed=0) for _ in range(_REPEATS)]
    suspects = [name for name in first if any(facts.get(name) != first[name] for facts in later)]
    for seed in range(1, _NEW_OBJECTS):
        if not suspects:
            break
        with global_generators.seeded(seed), closing(make()) as env:
            facts = _facts_after_reset(env, seed)
        suspects = [name for name in suspects if facts.get(name) == first[name]]
    return suspects[0] if suspects else None


def learning_wrapper(make: Callable[[], Env]) -> str | None:
    """Names a wrapper whose results depend on the episodes that it has seen before."""
    with closing(make()) as env:
        wrappers = active_layers_of(env)[:-1]
    if normaliser := learning_normaliser(wrappers):
        return normaliser
    for depth, wrapper in enumerate(wrappers):
        if type(wrapper).__module__.startswith("rollpack."):
            continue
        first, second = _same_episode_twice(make, depth)
        if first == second:
            return None
        if _same_episode_twice(make, depth) != (first, second):
            return None  # The difference is chance, and the checks will mark the dataset for it.
        inner_first, inner_second = _same_episode_twice(make, depth + 1)
        if inner_first == inner_second:
            return type(wrapper).__name__
    return None


def learning_normaliser(layers: list[Any]) -> str | None:
    """Names a normaliser that still learns. It goes by name, as a short episode may have no reward to show that."""
    for layer in layers:
        names = {kind.__name__ for kind in type(layer).__mro__ if kind.__module__.startswith(_LIBRARIES)}
        # Those of Gymnasium 0.29 have no switch, and never stop.
        is_frozen = hasattr(type(layer), "update_running_mean") and not layer.update_running_mean
        if (names & _NORMALISERS and not is_frozen) or ("VecNormalize" in names and layer.training):
            return type(layer).__name__
    return None


def refuse_learning(wrapper: str | None) -> None:
    require(
        wrapper is None,
        f"The wrapper {wrapper} learns from one episode to the next, and here it would start from nothing again and "
        "again. Remove it, or use one that holds what it has learnt fixed. A trained agent's statistics can also go "
        "into its network",
    )


def beginning_of(make: Callable[[], Env]) -> bytes:
    """A digest of the first steps of a new object."""
    with global_generators.seeded(0), closing(make()) as env:
        return _digest([env.reset(seed=0)[0], *random_steps(env, _STEPS_FOR_WRAPPERS)])


def _same_episode_twice(make: Callable[[], Env], depth: int) -> tuple[bytes, bytes]:
    """Digests of two plays on one object, as seen from the layer at this depth."""

    def play(layer: Env) -> bytes:
        with global_generators.seeded(0):
            start = _digest(layer.reset(seed=0)[0])
            return start + b"".join(map(_digest, random_steps(layer, _STEPS_FOR_WRAPPERS)))

    with global_generators.seeded(0), closing(make()) as env:
        layer = active_layers_of(env)[depth]
        return play(layer), play(layer)


def _facts_after_reset(env: Env, seed: int) -> dict[str, bytes]:
    with global_generators.seeded(seed):
        observation, _ = env.reset(seed=seed)
        return _generator_states(env) | {_START: _digest(observation)}


def _generator_states(env: Env) -> dict[str, bytes]:
    """The state of each random generator that the environment or a wrapper holds, under words that name it."""
    states = {}
    level: dict[str, Any] = {type(layer).__name__: layer for layer in layers_of(env)}
    for _ in range(_ATTRIBUTE_DEPTH):
        level = {f"{name}.{key}": part for name, value in level.items() for key, part in _parts_of(value).items()}
        for name, value in level.items():
            state = _state_of(value)
            if state is not None:
                states[f"the random generator {name}"] = state
    return states


def _parts_of(value: Any) -> dict[Any, Any]:
    kind = type(value)
    if issubclass(kind, list | tuple | dict):
        if len(value) > _MOST_ITEMS:
            return {}
        return value if isinstance(value, dict) else dict(enumerate(value))
    # A space has a generator for its samples, which are no part of the environment.
    is_beside_the_point = issubclass(kind, ModuleType | type | gymnasium.Space)
    return vars(value) if kind.__dictoffset__ and not is_beside_the_point else {}


def _state_of(value: Any) -> bytes | None:
    """The state of a random generator, or None for anything else."""
    kind, torch = type(value), sys.modules.get("torch")
    if issubclass(kind, np.random.Generator):
        return pickle.dumps(value.bit_generator.state)
    if issubclass(kind, np.random.RandomState):
        return _digest(value.get_state())
    if kind is random.Random:
        return pickle.dumps(value.getstate())
    return _digest(value.get_state().numpy()) if torch and kind is torch.Generator else None


def _digest(nested: Any) -> bytes:
    leaves = trees.leaves(nested, branches=(dict, list, tuple))
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).digest()
