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

from rollpack.dataset import spaces
from rollpack.dataset.gym_spaces import to_gymnasium
from rollpack.dataset.layout import Column
from rollpack.dataset.spaces import Arrays, Spec
from rollpack.errors import InputError, LaneError, one_line, require, suggestion
from rollpack.plugins import import_module
from rollpack.policies.base import ActorRequest, Exploration


class _Fingerprinter(cloudpickle.CloudPickler):
    """Leaves out what differs from one process to the next: addresses, random class ids and the order of sets."""

    def persistent_id(self, value: Any) -> Any:
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return value.detach().cpu().double().numpy().tobytes()
        if isinstance(value, type) and value.__module__ == "__main__":
            return value.__qualname__, [each.__code__ for each in vars(value).values() if hasattr(each, "__code__")]
        return tuple(sorted(map(repr, value))) if type(value) in (set, frozenset) else None


class CodePolicy:
    training_return = None

    def __init__(self, reference: str, supplied: Any = None) -> None:
        self._reference, self._supplied = reference, supplied
        if reference.startswith("object:"):
            require(callable(supplied), f"{reference} was an object in Python. Pass it to rollpack.collect again")
            version = getattr(supplied, "version", None)
            try:
                cloudpickle.dumps(supplied)
                _Fingerprinter(buffer := io.BytesIO()).dump(supplied)
            except Exception as error:
                raise InputError(
                    f"The policy cannot be sent to workers: {one_line(error)}. Use py:MODULE:FACTORY."
                ) from error
            content = buffer.getvalue() if version is None else b""
        else:
            module, factory = self._factory()
            version, content = getattr(factory, "version", None), Path(module.__file__).read_bytes()
            content = content.replace(b"\r\n", b"\n") + reference.rpartition(":")[2].encode()
        self.sha256 = hashlib.sha256(content + str(version).encode()).hexdigest()

    def _factory(self) -> tuple[Any, Callable[..., Any]]:
        target, _, name = self._reference.removeprefix("py:").rpartition(":")
        require(target and name, f"{self._reference} is not of the form py:MODULE:FACTORY")
        module = import_module(target)
        if not callable(factory := getattr(module, name, None)):
            raise InputError(f"{target} has no function {name}.{suggestion(name, dir(module))}")
        return module, factory

    @property
    def trained_on(self) -> dict[str, Any]:
        return {}

    def actor(self, request: ActorRequest) -> "CodeActor":
        require(
            not request.extras,
            f"A policy in Python has no network, so record.{min(request.extras, default='')} must be off",
        )
        require(
            request.exploration == Exploration(),
            "A policy in Python explores by itself, with the generator it is given",
        )
        if self._supplied is not None:
            return CodeActor(self._supplied, request)
        try:
            policy = self._factory()[1](to_gymnasium(request.observation_space), to_gymnasium(request.action_space))
        except Exception as error:
            raise InputError(f"{self._reference} failed: {one_line(error)}") from error
        return CodeActor(policy, request)

    def libraries(self, device: str) -> list[str]:
        return []


class CodeActor:
    """A row at a time, which makes any policy independent of how many lanes there are."""

    tile = 1

    def __init__(self, policy: Callable[..., Any], request: ActorRequest) -> None:
        self.columns: dict[str, Column] = {}
        self._policy, self._observation_space, self._action_space = (
            policy,
            request.observation_space,
            request.action_space,
        )
        self._specs = spaces.leaves(request.action_space, "actions")
        self._states: dict[int, Any] = {}
        self._generators: dict[int, np.random.Generator] = {}

    def begin(self, lane: int, seed: int) -> None:
        self._states[lane], self._generators[lane] = None, np.random.default_rng(seed)

    def forget(self, lanes: np.ndarray) -> None:
        self._states.update(dict.fromkeys(lanes.tolist()))

    def act(self, lanes: np.ndarray, observations: Arrays) -> Arrays:
        decision = {path: np.empty((len(lanes), *spec.shape), spec.dtype) for path, spec in self._specs.items()}
        decision["log_probs"] = np.full(len(lanes), np.nan)
        for row, lane in enumerate(lanes.tolist()):
            seen = spaces.nest(
                self._observation_space, "observations", {p: each[row] for p, each in observations.items()}
            )
            try:
                result = self._policy(seen, self._states[lane], self._generators[lane])
                if not isinstance(result, tuple) or len(result) not in (2, 3):
                    raise ValueError("it must return (action, state) or (action, state, log_prob)")
                action, self._states[lane], log_prob = (*result, np.nan)[:3]
                if np.size(log_prob) != 1:
                    raise ValueError("its log_prob is not one number; sum it over the action's dimensions")
                decision["log_probs"][row] = np.asarray(log_prob).item()
                for path, value in spaces.flatten(self._action_space, "actions", action).items():
                    decision[path][row] = _checked(np.asarray(value), self._specs[path])
            except Exception as error:
                raise LaneError(lane, f"the policy failed with {one_line(error)}") from error
        return decision


def _checked(action: np.ndarray, spec: Spec) -> np.ndarray:
    if action.shape != spec.shape:
        raise ValueError(f"its action has shape {action.shape}, not {spec.shape}")
    if not np.isfinite(action).all():
        raise ValueError("its action holds NaN or infinity")
    if not spec.continuous and not (spec.in_bounds(action) and (action == action.astype(spec.dtype)).all()):
        raise ValueError(f"its action {action} is not in the action space")
    return action
