"""Ties a model to an observation space, and makes it take whole tiles if that leaves its results as they were."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Space
from rollpack.errors import blaming_input, one_line
from rollpack.policies.acting.model_outputs import ModelResult
from rollpack.policies.acting.output_roles import MisfitError, require_outputs
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest
from rollpack.policies.onnx import model_file
from rollpack.policies.onnx.binding import bind_inputs, pair_states
from rollpack.policies.onnx.bound_model import Binding, BoundModel, agree
from rollpack.policies.runtime.onnx_network import open_session

# The count is prime, so that no axis of a layer is likely to be mistaken for the batch.
_TRIAL_ROWS = 13
_ROUNDING = 1e-4
# Unity ML-Agents gives this input to every model with discrete actions. It is all ones where nothing is masked.
_ML_AGENTS_MASKS = "action_masks"
_ML_AGENTS_VERSION = "version_number"  # Each of its models has this output.


def bind(model: Any, request: ActorRequest) -> Binding:
    """Raises MisfitError."""
    space = request.observation_space
    masks = [port for port in model_file.inputs_of(model) if port.name == _ML_AGENTS_MASKS]
    is_of_ml_agents = any(port.name == _ML_AGENTS_VERSION for port in model_file.outputs_of(model))
    if masks and is_of_ml_agents and not isinstance(space, dict) and not request.has_action_masks:
        model = model_file.with_ones_for(model, masks[0])
    as_exported = _as_exported(model, space)
    if request.output_names:
        require_outputs(request.output_names, as_exported.outputs)
        model = model_file.with_outputs(model, [*request.output_names, *as_exported.next_states])
        as_exported = _as_exported(model, space)
    batch_axes = {feed.port.name: feed.batch_axis for feed in as_exported.observations + as_exported.states}
    known_axes = {name: axis for name, axis in batch_axes.items() if axis is not None}
    if known_axes != batch_axes:
        return as_exported
    # A model that claims to take any batch is tried too, as exporters often leave a batch of one somewhere inside.
    exposed = model_file.with_scores_exposed(model)
    expected = _trial(exposed, as_exported, space)
    for rows_in_reshapes in (None, as_exported.fixed_rows):
        with suppress(Exception):
            widened = model_file.for_any_batch(exposed, known_axes, rows_in_reshapes)
            binding = replace(as_exported, content=widened.SerializeToString(), fixed_rows=None)
            if agree(_trial(widened, binding, space), expected, _TRIAL_ROWS, _ROUNDING):
                return binding
    return as_exported


def _as_exported(model: Any, space: Space) -> Binding:
    outputs = model_file.outputs_of(model)
    observations, states = bind_inputs(model_file.inputs_of(model), outputs, space)
    rows = observations[0].fixed_rows or 1
    content, names = model.SerializeToString(), [port.name for port in outputs]
    with blaming_input("ONNX Runtime cannot load the model"):
        session = open_session(content)
    example = random_inputs(space, 0, rows)
    feed = {feed.port.name: feed.filled(example[feed.path]) for feed in observations}
    feed |= {state.port.name: state.filled(np.zeros((rows, *state.row_shape))) for state in states}
    try:
        shapes = {name: array.shape for name, array in zip(names, session.run(names, feed), strict=True)}
    except Exception as error:
        raise MisfitError(f"it failed with {one_line(error)}") from error
    next_states = pair_states(states, rows, shapes)
    return Binding(
        content, observations, states, next_states, [name for name in names if name not in next_states], rows
    )


def _trial(model: Any, binding: Binding, space: Space) -> ModelResult:
    outputs = [value.name for value in model.graph.output if value.name not in binding.next_states]
    bound = BoundModel(replace(binding, outputs=outputs), open_session(model.SerializeToString()).run, "")
    return bound(random_inputs(space, bound.state_size, _TRIAL_ROWS))
