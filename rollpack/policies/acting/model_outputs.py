"""Makes an actor of a network whose files do not say what its outputs mean, such as an ONNX model."""

import math
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from rollpack.common import trees
from rollpack.dataset.schema import spaces
from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.errors import InputError, require
from rollpack.policies.acting import output_roles
from rollpack.policies.acting.distributions import IMPOSSIBLE, parameters_of_actions
from rollpack.policies.acting.maths import maths_for
from rollpack.policies.acting.network_actor import NetworkActor
from rollpack.policies.acting.output_roles import MisfitError
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest, OutputKind


class ModelResult(NamedTuple):
    outputs: Arrays  # They are in the model's order. Each has the numbers of all rows, or of one row that all share.
    state: np.ndarray | None


class Model(Protocol):
    state_size: int
    description: str  # It says what the model takes and gives, for a message.

    def __call__(self, inputs: Arrays) -> ModelResult: ...


def misfit(cause: object, description: str, request: ActorRequest) -> InputError:
    observations, actions = spaces.describe(request.observation_space), spaces.describe(request.action_space)
    return InputError(
        f"The model does not fit the environment: {cause}. {description} The environment gives {observations}, and "
        f"takes {actions}."
    )


def actor_for(model: Model, request: ActorRequest) -> NetworkActor:
    example = model(random_inputs(request.observation_space, model.state_size, rows=1)).outputs
    try:
        kind = request.outputs or output_roles.default_kind(example, request.action_space)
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


class _InterpretedModel:
    """A model as a `Network`."""

    def __init__(self, model: Model, example: Arrays, kind: OutputKind, request: ActorRequest) -> None:
        self.state_size = model.state_size
        self._model = model
        self._kind = kind
        self._maths = maths_for(request.portable)
        self._action_space = action_space = request.action_space
        self._sizes = {name: array.size for name, array in example.items()}
        self._names = output_roles.action_outputs(example, kind, action_space)
        self._wants_values = "values" in request.extras
        self._value_name = output_roles.value_output(example, self._names) if self._wants_values else None
        if self._wants_values and self._value_name is None and kind != "q_values":
            raise MisfitError("record.values needs an output with one number for each step")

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
        if self._kind == "logits" and output_roles.is_bits(self._action_space):
            # As a choice between 0 and 1, a bit has the logits 0 and its own.
            numbers = np.stack([np.zeros_like(numbers), numbers], axis=2).reshape(len(numbers), -1)
        if self._kind.endswith("gaussian"):
            return numbers
        # A network rules out a choice by giving it minus infinity. If it rules out all, the actor reports that.
        has_a_choice = (numbers > -np.inf).any(axis=1, keepdims=True)
        return np.where(has_a_choice, np.maximum(numbers, np.float32(IMPOSSIBLE)), numbers)
