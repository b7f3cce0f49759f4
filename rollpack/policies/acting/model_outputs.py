"""Makes an actor of a network whose files do not say what its outputs mean, such as an ONNX model."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, require
from rollpack.policies.acting import output_roles
from rollpack.policies.acting.chunks import GIVES_ONE_ACTION, SET_CHUNK, too_few_actions
from rollpack.policies.acting.distributions import IMPOSSIBLE, parameters_of_actions
from rollpack.policies.acting.maths import maths_for
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.output_roles import ModelMismatchError
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest, OutputKind

_TRIAL_ROWS = 16
# Inputs that are this much larger than usual drive a network's outputs to their limits.
_MAGNIFICATION = 1000


class ModelResult(NamedTuple):
    """What a model gives for a batch: its outputs by name, and its next state if it has one."""

    outputs: Arrays  # They are in the model's order. Each has the numbers of all rows, or of one row that all share.
    state: np.ndarray | None


class LastOperation(NamedTuple):
    """The last step in computing an output, apart from those that only move or convert numbers."""

    operator: str | None = None  # Activations have the names that ONNX gives them, such as Tanh.
    weights: str = ""  # These are the names of its weights, such as "value_net.weight".


class Model(Protocol):
    """A network whose outputs have names, but no known meaning yet."""

    state_size: int
    description: str  # It says what the model takes and gives, for a message.

    def __call__(self, inputs: Arrays) -> ModelResult: ...


def explained_mismatch(cause: object, description: str, request: ActorRequest) -> InputError:
    observations, actions = spaces.describe(request.observation_space), spaces.describe(request.action_space)
    return InputError(
        f"The model does not fit the environment: {cause}. {description} The environment gives {observations}, and "
        f"takes {actions}."
    )


def actor_for(model: Model, request: ActorRequest, last_operations: Mapping[str, LastOperation]) -> NetworkActor:
    """Works out what a model's outputs mean, and makes its actor.

    `last_operations` has those that are known, by the output's name.
    """
    example = model(random_inputs(request.observation_space, model.state_size, rows=1)).outputs
    steps = _steps_by_output(example, request)
    if request.chunk:  # The meaning of an output is read from its first step.
        example |= {name: example[name].reshape(count, -1)[:1] for name, count in steps.items()}
    try:
        output_roles.require_outputs(request.output_names, list(example))
        used = {name: example[name] for name in request.output_names or example}
        last_operations = {name: last_operations.get(name, LastOperation()) for name in used}
        critics = [
            name for name in used if used[name].size == 1 and output_roles.is_critic(last_operations[name].weights)
        ]
        of_the_actor = {name: array for name, array in used.items() if name not in critics} or used
        kind = request.outputs or _kind_of(model, of_the_actor, last_operations, request)
        names = output_roles.action_outputs(of_the_actor, kind, request.action_space, bool(request.output_names))
        output_roles.require_named_as(kind, names)
        if request.chunk:
            _require_whole_chunk(request.chunk, steps, names, kind)
        network = _InterpretedModel(model, used, steps if request.chunk else {}, names, kind, request)
    except ModelMismatchError as error:
        sizes = ", ".join(f"{name} has {array.size}" for name, array in example.items())
        cause = _with_advice_on_chunk(str(error), steps, request)
        raise explained_mismatch(cause, f"{model.description} Of numbers for each step, {sizes}.", request) from None
    exploration = request.exploration
    gives_actions = kind.endswith("actions")
    if gives_actions:
        require(exploration.temperature == 1, "This network gives actions, so temperature does not apply. Set noise")
        require("distribution" not in request.extras, "This network gives actions, so record.distribution must be off")
    if gives_actions or (kind == "q_values" and exploration.temperature == 1):
        exploration = replace(exploration, deterministic=True)
    gives_choices = gives_actions and not all(spec.continuous for spec in trees.leaves(request.action_space))
    request, squashed = replace(request, exploration=exploration), kind == "squashed_gaussian"
    return NetworkActor(network, request, squashed, outputs=kind, always_whole_tiles=gives_choices)


def _steps_by_output(example: Arrays, request: ActorRequest) -> dict[str, int]:
    """How many steps each output is for. Those that have no axis for steps are left out."""
    counts = {
        name: output_roles.steps_in(array, request.outputs, request.action_space) for name, array in example.items()
    }
    return {name: count for name, count in counts.items() if count}


def _require_whole_chunk(chunk: int, steps: Mapping[str, int], names: list[str], kind: OutputKind) -> None:
    for name in names:
        is_deviation = kind.endswith("gaussian") and name != names[0]
        if is_deviation and steps.get(name, 1) == 1:  # All steps share it.
            continue
        require(name in steps, f"This network {GIVES_ONE_ACTION}")
        require(steps[name] >= chunk, too_few_actions(steps[name], chunk))


def _with_advice_on_chunk(cause: str, steps: Mapping[str, int], request: ActorRequest) -> str:
    if request.chunk:
        return f"{cause}. With chunk, an output has the shape (batch, steps, ...)"
    for name in request.output_names or steps:
        if steps.get(name, 1) > 1:
            return f"{cause}. If {name} holds {steps[name]} actions at once, {SET_CHUNK}"
    return cause


def _kind_of(
    model: Model, example: Arrays, last_operations: Mapping[str, LastOperation], request: ActorRequest
) -> OutputKind:
    """What a model gives, where the recipe does not say. It is refused if that could be either of two things."""
    action_space = request.action_space
    kind = output_roles.default_kind(example, action_space)
    names = output_roles.action_outputs(example, kind, action_space, bool(request.output_names))
    if kind not in ("logits", "actions"):
        return kind
    if kind == "logits" and output_roles.is_q_network(last_operations[names[0]].weights):
        return "q_values"
    numbers = _trial_numbers(model, {name: example[name].size for name in names}, request)
    operators = {last_operations[name].operator for name in names}
    if kind == "logits" and example[names[0]].dtype.kind in "iu":
        output_roles.require_no_choices(numbers, action_space)
    if kind == "logits" and output_roles.are_probabilities(numbers, operators, action_space):
        return "probabilities"
    if kind == "actions":
        output_roles.require_plain_actions(numbers, operators, action_space)
    return kind


def _trial_numbers(model: Model, sizes: Mapping[str, int], request: ActorRequest) -> np.ndarray:
    """A row of these outputs for each of some inputs, both usual and extreme. Rows with a NaN are left out.

    `sizes` says how many numbers each output has for one step.
    """
    inputs = random_inputs(request.observation_space, model.state_size, _TRIAL_ROWS)

    def numbers_for(row: int, scale: int) -> np.ndarray:
        one_row = {path: array[row : row + 1] for path, array in inputs.items()}
        scaled = {path: array * scale if array.dtype.kind == "f" else array for path, array in one_row.items()}
        outputs = model(scaled).outputs
        return np.concatenate([outputs[name].ravel()[:size] for name, size in sizes.items()], dtype=np.float64)

    rows = [numbers_for(row, 1) for row in range(_TRIAL_ROWS)]
    with np.errstate(all="ignore"), suppress(Exception):  # A model need not take what lies outside the space.
        rows += [numbers_for(row, _MAGNIFICATION) for row in range(_TRIAL_ROWS)]
    numbers = np.stack(rows)
    return numbers[~np.isnan(numbers).any(axis=1)]


class _InterpretedModel:
    """A model as a `BatchFunction`, once the meaning of its outputs is known."""

    def __init__(
        self,
        model: Model,
        example: Arrays,
        steps: Mapping[str, int],
        names: list[str],
        kind: OutputKind,
        request: ActorRequest,
    ) -> None:
        """`example` has each output for one step, and `steps` says which outputs have how many."""
        self.state_size = model.state_size
        self._model = model
        self._kind = kind
        self._maths = maths_for(request.portable)
        self._action_space = request.action_space
        self._sizes = {name: array.size for name, array in example.items()}
        self._steps = steps
        self._chunk = request.chunk
        self._names = names
        self._wants_values = "values" in request.extras
        self._value_name = output_roles.value_output(example, self._names) if self._wants_values else None
        if self._wants_values and self._value_name is None and kind != "q_values":
            raise ModelMismatchError("record.values needs an output with one number for each step")

    def __call__(self, inputs: Arrays) -> Arrays:
        rows = len(next(iter(inputs.values())))
        result = self._model(inputs)
        parts = [self._rows_of(result.outputs, name, rows) for name in self._names]
        if self._kind.endswith("gaussian") and len(parts) == 2 and output_roles.is_plain_deviation(self._names[1]):
            with np.errstate(invalid="ignore", divide="ignore"):  # The actor reports what is not finite.
                parts[1] = self._maths.log(parts[1])
        numbers = np.concatenate(parts, axis=1)
        outputs = {"parameters": self._parameters(numbers)}
        if self._kind in ("logits", "q_values") and isinstance(self._action_space, Spec):
            outputs["allowed"] = outputs["parameters"] > np.float32(IMPOSSIBLE)
        if self._wants_values:
            is_own = self._value_name is not None
            values = self._rows_of(result.outputs, str(self._value_name), rows) if is_own else numbers
            outputs["values"] = values.max(axis=1).astype(np.float32)
        if self._chunk:
            outputs = {name: array.reshape(rows, self._chunk, *array.shape[1:]) for name, array in outputs.items()}
        if result.state is not None:
            outputs["state"] = result.state
        return outputs

    def _rows_of(self, outputs: Arrays, name: str, rows: int) -> np.ndarray:
        """An output with a row for each observation, or with a row for each step of each observation's chunk."""
        array, steps, size = outputs[name], self._steps.get(name, 1), self._sizes[name]
        if not self._chunk and array.size == rows * size:
            return array.reshape(rows, size)
        # Learned deviations are often one row, whatever the batch.
        is_shared = array.size == steps * size and name != self._names[0]
        if array.size != rows * steps * size and not is_shared:
            raise InputError(f"For {rows} observations, the model's output {name} has the shape {list(array.shape)}.")
        taken = self._chunk or 1
        return np.broadcast_to(array.reshape(-1, steps, size)[:, :taken], (rows, taken, size)).reshape(-1, size)

    def _parameters(self, numbers: np.ndarray) -> np.ndarray:
        if self._kind.endswith("actions"):
            specs = spaces.specs_by_path(self._action_space, "actions")
            ends = np.cumsum([math.prod(spec.shape) for spec in specs.values()])
            actions = dict(zip(specs, np.split(numbers, ends[:-1], axis=1), strict=True))
            if self._kind == "unit_actions":
                actions = {path: _stretched(actions[path], spec) for path, spec in specs.items()}
            return parameters_of_actions(self._action_space, actions)
        if self._kind == "probabilities":
            return self._logits_of(numbers.astype(np.float64))
        numbers = numbers.astype(np.float32)
        if self._kind == "logits" and output_roles.is_bits(self._action_space):
            # As a choice between 0 and 1, a bit has the logits 0 and its own.
            numbers = np.stack([np.zeros_like(numbers), numbers], axis=2).reshape(len(numbers), -1)
        if self._kind.endswith("gaussian"):
            return numbers
        # A network rules out a choice by giving it minus infinity. If it rules out all, the actor reports that.
        has_a_choice = (numbers > -np.inf).any(axis=1, keepdims=True)
        return np.where(has_a_choice, np.maximum(numbers, np.float32(IMPOSSIBLE)), numbers)

    def _logits_of(self, chances: np.ndarray) -> np.ndarray:
        if output_roles.is_bits(self._action_space):
            chances = np.stack([1 - chances, chances], axis=2).reshape(len(chances), -1)
        # What is no probability becomes NaN, which the actor reports.
        logits = np.where(chances == 0, IMPOSSIBLE, np.nan)
        logits[chances > 0] = self._maths.log(chances[chances > 0])
        return logits.astype(np.float32)


def _stretched(values: np.ndarray, spec: Spec) -> np.ndarray:
    """Takes numbers from -1 to 1 to the spec's bounds."""
    if not spec.continuous:
        return values
    low, high = (bound.astype(np.float64).ravel() for bound in spec.bounds())
    return (high + low) / 2 + (high - low) / 2 * values
