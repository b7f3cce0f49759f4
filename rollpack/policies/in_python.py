"""Policies written in Python: `py:MODULE:FACTORY`, or an object given to `rollpack.collect`.

A policy is called as `policy(observation, state, rng)` and returns `(action, state)` or `(action, state, log_prob)`.
`state` is None at the start of an episode, and `rng` is the episode's own NumPy generator.
"""

import hashlib
import io
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from rollpack.common import trees
from rollpack.common.user_modules import import_module
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.gym_spaces import to_gymnasium
from rollpack.dataset.schema.layout import Column
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, LaneError, one_line, require, suggestion
from rollpack.policies.base import ActorRequest, Exploration


class PythonPolicy:
    """Its `sha256` stands in for the hash of a checkpoint, so that another policy cannot resume its dataset."""

    training_env = None
    training_return = None

    def __init__(self, reference: str, policy_object: Any = None) -> None:
        self._reference = reference
        self._object = policy_object
        if reference.startswith("object:"):
            require(callable(policy_object), f"{reference} was an object in Python. Pass it to rollpack.collect again")
            version = getattr(policy_object, "version", None)
            fingerprint = _fingerprint(policy_object)
            content = fingerprint if version is None else b""
        else:
            module, factory = self._find_factory()
            version = getattr(factory, "version", None)
            source = Path(module.__file__).read_bytes().replace(b"\r\n", b"\n")
            content = source + reference.rpartition(":")[2].encode()
        self.sha256 = hashlib.sha256(content + str(version).encode()).hexdigest()

    def actor(self, request: ActorRequest) -> "PythonActor":
        if request.extras:
            raise InputError(f"A policy in Python has no network, so record.{min(request.extras)} must be off.")
        if request.exploration != Exploration():
            raise InputError("A policy in Python explores by itself, with the generator it is given.")
        if self._object is not None:
            return PythonActor(self._object, request)
        try:
            _, factory = self._find_factory()
            policy = factory(to_gymnasium(request.observation_space), to_gymnasium(request.action_space))
        except Exception as error:
            raise InputError(f"{self._reference} failed: {one_line(error)}") from error
        return PythonActor(policy, request)

    def libraries(self, device: str) -> list[str]:
        return []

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

    def __init__(self, policy: Callable[..., Any], request: ActorRequest) -> None:
        self.columns: dict[str, Column] = {}
        self._policy = policy
        self._observation_space = request.observation_space
        self._action_specs = spaces.specs_by_path(request.action_space, "actions")
        self._action_keys = spaces.keys_by_path(request.action_space, "actions")
        self._states: dict[int, Any] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def begin(self, lane: int, episode_id: int, noise_seed: int) -> None:
        self._states[lane] = None
        self._generators[lane] = np.random.default_rng(noise_seed)

    def forget(self, lanes: np.ndarray) -> None:
        for lane in lanes.tolist():
            self._states[lane] = None

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        decision = {path: np.empty((len(lanes), *spec.shape), spec.dtype) for path, spec in self._action_specs.items()}
        decision["log_probs"] = np.empty(len(lanes))
        by_row = trees.unzip(spaces.nest(self._observation_space, "observations", observations), len(lanes))
        for row, lane in enumerate(lanes.tolist()):
            try:
                result = self._policy(by_row[row], self._states[lane], self._generators[lane])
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
    return result[0], result[1], np.asarray(log_prob).item()


def _checked_action(action: np.ndarray, spec: Spec) -> np.ndarray:
    if action.shape != spec.shape:
        raise ValueError(f"its action has shape {action.shape}, not {spec.shape}")
    if not np.isfinite(action).all():
        raise ValueError("its action holds NaN or infinity")
    if not spec.continuous and not (spec.in_bounds(action) and (action == action.astype(spec.dtype)).all()):
        raise ValueError(f"its action {action} is not in the action space")
    return action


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


def _fingerprint(policy_object: Any) -> bytes:
    """Bytes that are equal for equal objects in different processes. It also checks that workers can be sent it."""
    buffer = io.BytesIO()
    try:
        cloudpickle.dumps(policy_object)
        _StablePickler(buffer).dump(policy_object)
    except Exception as error:
        raise InputError(f"The policy cannot be sent to workers: {one_line(error)}. Use py:MODULE:FACTORY.") from error
    return buffer.getvalue()
