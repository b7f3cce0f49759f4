"""Policies written in Python: `py:MODULE:FACTORY`, or an object given to `rollpack.collect`.

A policy is called as `policy(observation, state, rng)` and returns `(action, state)` or `(action, state, log_prob)`.
`state` is None at the start of an episode, and `rng` is the episode's own NumPy generator.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import numpy as np

from rollpack.common import global_generators, trees
from rollpack.common.packages import packages_behind
from rollpack.common.user_modules import import_module
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, LaneError, one_line, require, suggestion
from rollpack.policies import fingerprints
from rollpack.policies.base import ActorRequest, Exploration
from rollpack.policies.copies import PolicyCopier, is_cheap_to_copy

_PolicyFunction: TypeAlias = Callable[[Any, Any, np.random.Generator], Any]

_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)


class PythonPolicy:
    """Its two hashes stand in for those of a checkpoint and a config, so that no other policy resumes its dataset."""

    training_env = None
    training_return = None

    def __init__(self, reference: str, policy_object: Any = None) -> None:
        self._reference = reference
        self._object = policy_object if reference.startswith("object:") else None
        self._latest_function: _PolicyFunction | None = None
        self.definition_sha256: str | None = None
        if reference.startswith("object:"):
            require(callable(policy_object), f"{reference} was an object in Python. Pass it to rollpack.collect again")
            self.sha256 = fingerprints.object_sha256(policy_object)
            self.definition_sha256 = fingerprints.definition_sha256(policy_object)
            self._libraries = packages_behind([policy_object])
        else:
            module, factory = self._find_factory()
            self.sha256 = fingerprints.factory_sha256(module, reference.rpartition(":")[2])
            self._libraries = packages_behind([factory])

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest_function": None}

    def actor(self, request: ActorRequest) -> "PythonActor":
        if request.extras:
            raise InputError(f"A policy in Python has no network, so record.{min(request.extras)} must be off.")
        if request.exploration != Exploration():
            raise InputError("A policy in Python explores by itself, with the generator it is given.")
        function = self._latest_function = self._make(request, seed=0)
        if not request.copy_for_each_episode:
            return PythonActor(lambda _seed: function, request)
        with suppress(Exception):
            return PythonActor(PolicyCopier(function).copy, request)
        # It cannot be pickled, so its factory is called for each episode instead.
        return PythonActor(lambda seed: self._make(request, seed), request)

    def is_cheap_to_copy(self) -> bool:
        """It looks at the latest actor's policy. Ask after that has acted, as a policy may load its weights late."""
        return is_cheap_to_copy(self._latest_function)

    def libraries(self, device: str) -> list[str]:
        return self._libraries

    def _make(self, request: ActorRequest, seed: int) -> _PolicyFunction:
        if self._object is not None:
            return self._object
        _, factory = self._find_factory()
        observation_space, action_space = to_gymnasium(request.observation_space), to_gymnasium(request.action_space)
        action_space.seed(seed % 2**31)
        try:
            # A factory that draws random weights then makes the same policy in every worker.
            with global_generators.seeded(0):
                return factory(observation_space, action_space)
        except Exception as error:
            raise InputError(f"{self._reference} failed: {one_line(error)}") from error

    def _find_factory(self) -> tuple[Any, Callable[..., Any]]:
        target, _, name = self._reference.removeprefix("py:").rpartition(":")
        require(target and name, f"{self._reference} is not of the form py:MODULE:FACTORY")
        module = import_module(target)
        factory = getattr(module, name, None)
        if not callable(factory):
            raise InputError(f"{target} has no function {name}.{suggestion(name, dir(module))}")
        return module, factory


class PythonActor:
    """Calls the policy for one lane at a time, so that its results cannot depend on how many lanes there are."""

    tile = 1

    def __init__(self, function_for_seed: Callable[[int], _PolicyFunction], request: ActorRequest) -> None:
        self.columns: dict[str, Column] = {}
        self._function_for_seed = function_for_seed
        self._functions: dict[int, _PolicyFunction] = {}
        self._global_states = global_generators.LaneStates()
        self._observation_space = request.observation_space
        self._action_specs = spaces.specs_by_path(request.action_space, "actions")
        self._action_keys = spaces.keys_by_path(request.action_space, "actions")
        self._states: dict[int, Any] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._functions[lane] = self._function_for_seed(noise_seed)
        self._states[lane] = None
        self._generators[lane] = np.random.default_rng(noise_seed)
        self._global_states.begin(lane, noise_seed, "a policy")

    def forget(self, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            self._states[lane] = None

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        decision = {path: np.empty((len(lanes), *spec.shape), spec.dtype) for path, spec in self._action_specs.items()}
        decision["log_probs"] = np.empty(len(lanes))
        by_row = trees.unzip(spaces.nest(self._observation_space, "observations", observations), len(lanes))
        for row, lane in enumerate(lanes.tolist()):
            try:
                self._global_states.load(lane)
                result = self._functions[lane](by_row[row], self._states[lane], self._generators[lane])
                self._global_states.save(lane)
                action, self._states[lane], decision["log_probs"][row] = _unpacked(result)
                for path, keys in self._action_keys.items():
                    value = np.asarray(trees.value_at(action, keys))
                    decision[path][row] = _checked_action(value, self._action_specs[path])
            except Exception as error:
                raise LaneError(lane, f"the policy failed with {one_line(error)}") from error
        return decision


def _unpacked(result: Any) -> tuple[Any, Any, float]:
    if not isinstance(result, tuple) or len(result) not in (2, 3):
        raise ValueError("it must return (action, state) or (action, state, log_prob)")
    log_prob = result[2] if len(result) == 3 else np.nan
    if np.size(log_prob) != 1:
        raise ValueError("its log_prob is not one number; sum it over the action's dimensions")
    log_prob = np.asarray(log_prob, float).item()
    if abs(log_prob) > _LARGEST_FLOAT32:
        raise ValueError("its log_prob is infinite")
    return result[0], result[1], log_prob


def _checked_action(action: np.ndarray, spec: Spec) -> np.ndarray:
    if action.shape != spec.shape:
        raise ValueError(f"its action has shape {action.shape}, not {spec.shape}")
    if not np.isfinite(action).all():
        raise ValueError("its action holds NaN or infinity")
    if not spec.continuous and not (spec.in_bounds(action) and (action == action.astype(spec.dtype)).all()):
        raise ValueError(f"its action {action} is not in the action space")
    return action
