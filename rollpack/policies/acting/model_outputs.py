"""Makes an actor of a network whose files do not say what its outputs mean, such as an ONNX model."""

import logging
import math
import re
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Space, Spec
from rollpack.errors import InputError, require
from rollpack.policies.acting.distributions import IMPOSSIBLE, parameter_count, parameters_of_actions
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest, OutputKind

log = logging.getLogger(__name__)

_VALUE_NAME = re.compile(r"v|vf|(state_)?values?(_out\w*|_estimate)?|critic\w*", re.IGNORECASE)
_LOG_PROB_NAME = re.compile(r"\w*log_?prob\w*", re.IGNORECASE)
_PLAIN_DEVIATION_NAME = re.compile(r"(?!.*log)\w*(std|stddev|sigma|scale)s?", re.IGNORECASE)


class ModelResult(NamedTuple):
    outputs: Arrays  # They are in the model's order. Each has the numbers of all rows, or of one row that all share.
    state: np.ndarray | None


class Model(Protocol):
    state_size: int
    description: str  # It says what the model takes and gives, for a message.

    def __call__(self, inputs: Arrays) -> ModelResult: ...


class MisfitError(InputError):
    """The message is the cause alone. `misfit` puts it beside the model and the spaces."""


def misfit(cause: object, description: str, request: ActorRequest) -> InputError:
    observations, actions = spaces.describe(request.observation_space), spaces.describe(request.action_space)
    return InputError(
        f"The model does not fit the environment: {cause}. {description} The environment gives {observations}, and "
        f"takes {actions}."
    )


def actor_for(model: Model, request: ActorRequest) -> NetworkActor:
    example = model(random_inputs(request.observation_space, model.state_size, rows=1)).outputs
    try:
        kind = request.outputs or _default_kind(example, request.action_space)
        network = _InterpretedModel(model, example, kind, request)
    except MisfitError as error:
        sizes = ", ".join(f"{name} has {array.size}" for name, array in example.items())
        raise misfit(error, f"{model.description} Of numbers for each step, {sizes}.", request) from None
    exploration = request.exploration
    if kind == "actions":
        require(exploration.temperature == 1, "This network gives actions, so temperature does not apply. Set noise")
        require("distribution" not in request.extras, "This network gives actions, so record.distribution must be off")
    if kind == "actions" or (kind == "q_values" and exploration.temperature == 1):
        exploration = replace(exploration, deterministic=True)
    gives_choices = kind == "actions" and not all(spec.continuous for spec in trees.leaves(request.action_space))
    request, squashed = replace(request, exploration=exploration), kind == "squashed_gaussian"
    return NetworkActor(network, request, squashed, outputs=kind, always_whole_tiles=gives_choices)


def _action_size(action_space: Space) -> int:
    return sum(math.prod(spec.shape) for spec in trees.leaves(action_space))


def _is_bits(action_space: Space) -> bool:
    return isinstance(action_space, Spec) and action_space.kind == "MultiBinary"


def _policy_outputs(example: Arrays) -> dict[str, int]:
    """The sizes of the outputs that may describe the action."""
    return {name: array.size for name, array in example.items() if not _VALUE_NAME.fullmatch(name)}


def _default_kind(example: Arrays, action_space: Space) -> OutputKind:
    sizes = _policy_outputs(example)
    size = _action_size(action_space)
    fitting = [name for name in sizes if sizes[name] == size and not _LOG_PROB_NAME.fullmatch(name)]
    continuous = [spec.continuous for spec in trees.leaves(action_space)]
    if not any(continuous):
        if any(example[name].dtype.kind in "biu" for name in fitting):
            return "actions"
        return "logits"
    # Two outputs of the action's size are probably its means and deviations. With one number each, the second may as
    # well be a value, unless it is named otherwise.
    has_deviations = len(fitting) > 1 and (size > 1 or re.search("std|sigma|scale", fitting[1], re.IGNORECASE))
    if all(continuous) and fitting and not has_deviations:
        return "actions"
    raise MisfitError(
        f"it has no single output of the action's size, {size}. If it gives means and then the logarithms of "
        "deviations, set outputs to gaussian or squashed_gaussian"
    )


def _require_kind_fits(kind: OutputKind, action_space: Space) -> None:
    continuous = [spec for spec in trees.leaves(action_space) if spec.continuous]
    if kind in ("logits", "q_values") and continuous:
        raise MisfitError(f"outputs = {kind} is for discrete actions")
    if kind in ("gaussian", "squashed_gaussian") and not continuous:
        raise MisfitError(f"outputs = {kind} is for continuous actions")
    if kind == "squashed_gaussian" and not all(np.isfinite(spec.bounds()).all() for spec in continuous):
        raise MisfitError("outputs = squashed_gaussian needs actions with bounds")


def _first_run(sizes: dict[str, int], total: int) -> list[str] | None:
    """The first outputs in a row that have this many numbers together."""
    names = list(sizes)
    for start in range(len(names)):
        for stop in range(start + 1, len(names) + 1):
            if sum(sizes[name] for name in names[start:stop]) == total:
                return names[start:stop]
    return None


class _InterpretedModel:
    """A model as a `Network`."""

    def __init__(self, model: Model, example: Arrays, kind: OutputKind, request: ActorRequest) -> None:
        self.state_size = model.state_size
        self._model = model
        self._kind = kind
        self._action_space = action_space = request.action_space
        self._sizes = {name: array.size for name, array in example.items()}
        self._wants_values = "values" in request.extras
        _require_kind_fits(kind, action_space)

        candidates = _policy_outputs(example)
        if kind == "actions":
            whole_numbers = {name: size for name, size in candidates.items() if example[name].dtype.kind in "biu"}
            is_discrete = not any(spec.continuous for spec in trees.leaves(action_space))
            candidates = whole_numbers if is_discrete and whole_numbers else candidates
        has_one_logit_per_bit = kind == "logits" and _is_bits(action_space)
        size = (
            _action_size(action_space) if kind == "actions" or has_one_logit_per_bit else parameter_count(action_space)
        )
        names = _first_run(candidates, size)
        if names is None:
            raise MisfitError(f"as {kind}, it must give {size} numbers for each step")
        self._names = names
        self._value_name = self._find_value()
        if self._wants_values and self._value_name is None and kind != "q_values":
            raise MisfitError("record.values needs an output with one number for each step")
        if any(name not in names and self._sizes[name] == self._sizes[names[0]] for name in candidates):
            log.warning("The model has several outputs of one size. Its %s are taken from %s.", kind, ", ".join(names))

    def _find_value(self) -> str | None:
        single = [name for name, size in self._sizes.items() if size == 1 and name not in self._names]
        named = [name for name in single if _VALUE_NAME.fullmatch(name)]
        return next(iter(named or [name for name in single if not _LOG_PROB_NAME.fullmatch(name)]), None)

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = len(next(iter(inputs.values())))
        result = self._model(inputs)
        parts = [self._rows_of(result.outputs, name, rows) for name in self._names]
        if self._kind.endswith("gaussian") and len(parts) == 2 and _PLAIN_DEVIATION_NAME.fullmatch(self._names[1]):
            with np.errstate(invalid="ignore", divide="ignore"):  # The actor reports what is not finite.
                parts[1] = np.log(parts[1])
        numbers = np.concatenate(parts, axis=1)
        outputs = {"parameters": self._parameters(numbers)}
        if self._wants_values:
            is_own = self._value_name is not None
            values = self._rows_of(result.outputs, str(self._value_name), rows) if is_own else numbers
            outputs["values"] = values.max(axis=1).astype(np.float32)
        if result.state is not None:
            outputs["state"] = result.state
        return outputs

    def _rows_of(self, outputs: Arrays, name: str, rows: int) -> np.ndarray:
        array, size = outputs[name], self._sizes[name]
        if array.size == rows * size:
            return array.reshape(rows, size)
        # Learned deviations are often one row, whatever the batch.
        if array.size != size or name == self._names[0]:
            raise InputError(f"For {rows} observations, the model's output {name} has the shape {list(array.shape)}.")
        return np.broadcast_to(array.reshape(1, size), (rows, size))

    def _parameters(self, numbers: np.ndarray) -> np.ndarray:
        if self._kind == "actions":
            specs = spaces.specs_by_path(self._action_space, "actions")
            ends = np.cumsum([math.prod(spec.shape) for spec in specs.values()])
            actions = dict(zip(specs, np.split(numbers, ends[:-1], axis=1), strict=True))
            return parameters_of_actions(self._action_space, actions)
        numbers = numbers.astype(np.float32)
        if self._kind == "logits" and _is_bits(self._action_space):
            # As a choice between 0 and 1, a bit has the logits 0 and its own.
            numbers = np.stack([np.zeros_like(numbers), numbers], axis=2).reshape(len(numbers), -1)
        # A network rules out a choice by giving it minus infinity.
        return np.maximum(numbers, np.float32(IMPOSSIBLE)) if self._kind in ("logits", "q_values") else numbers
