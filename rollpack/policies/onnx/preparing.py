"""Ties a model to an observation space, and makes it take whole tiles if that leaves its results as they were."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from rollpack.dataset.schema.spaces import Space
from rollpack.errors import blaming_input, one_line
from rollpack.policies.acting.model_outputs import ModelResult
from rollpack.policies.acting.output_roles import ModelMismatchError, require_outputs
from rollpack.policies.acting.tiles import random_inputs
from rollpack.policies.base import ActorRequest
from rollpack.policies.onnx import model_file
from rollpack.policies.onnx.binding import Binding, BoundModel, Port, agree, bind_inputs, pair_states
from rollpack.policies.runtime.on_onnxruntime import model_runner

# The count is prime, so that no axis of a layer is likely to be mistaken for the batch.
_TRIAL_ROWS = 13
_ROUNDING = 1e-4
# Unity ML-Agents gives this input to every model with discrete actions. It is all ones where nothing is masked.
_ML_AGENTS_MASKS = "action_masks"
_ML_AGENTS_VERSION = "version_number"  # Each of its models has this output.


def bind(model: Any, request: ActorRequest) -> Binding:
    """Ties the model to the request's observation space, or raises ModelMismatchError."""
    space = request.observation_space
    masks = [port for port in model_file.inputs_of(model) if port.name == _ML_AGENTS_MASKS]
    is_of_ml_agents = any(port.name == _ML_AGENTS_VERSION for port in model_file.outputs_of(model))
    if masks and is_of_ml_agents and not isinstance(space, dict) and not request.has_action_masks:
        model = _with_ones_for(model, masks[0])
    as_exported = _as_exported(model, space)
    if request.output_names:
        require_outputs(request.output_names, as_exported.outputs)
        model = _with_outputs(model, [*request.output_names, *as_exported.next_states])
        as_exported = _as_exported(model, space)
    batch_axes = {feed.port.name: feed.batch_axis for feed in as_exported.observations + as_exported.states}
    known_axes = {name: axis for name, axis in batch_axes.items() if axis is not None}
    if known_axes != batch_axes:
        return as_exported
    # A model that claims to take any batch is tried too, as exporters often leave a batch of one somewhere inside.
    exposed = _with_scores_exposed(model)
    expected = _trial(exposed, as_exported, space)
    for rows_in_reshapes in (None, as_exported.fixed_rows):
        with suppress(Exception):
            widened = _for_any_batch(exposed, known_axes, rows_in_reshapes)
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
        run = model_runner(content)
    example = random_inputs(space, 0, rows)
    feed = {feed.port.name: feed.filled(example[feed.path]) for feed in observations}
    feed |= {state.port.name: state.filled(np.zeros((rows, *state.row_shape))) for state in states}
    try:
        shapes = {name: array.shape for name, array in run(feed).items()}
    except Exception as error:
        raise ModelMismatchError(f"it failed with {one_line(error)}") from error
    next_states = pair_states(states, rows, shapes)
    return Binding(
        content, observations, states, next_states, [name for name in names if name not in next_states], rows
    )


def _trial(model: Any, binding: Binding, space: Space) -> ModelResult:
    outputs = [value.name for value in model.graph.output if value.name not in binding.next_states]
    bound = BoundModel(replace(binding, outputs=outputs), model_runner(model.SerializeToString()), "")
    return bound(random_inputs(space, bound.state_size, _TRIAL_ROWS))


def _with_outputs(model: Any, names: Collection[str]) -> Any:
    """A copy that has only these outputs, and only the nodes that they need."""
    pruned, needed, nodes = _copy(model), set(names), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            # A branch or a loop may use any value of the graph around it.
            inner = [part for part in model_file.all_parts(node) if isinstance(part, onnx.NodeProto)]
            needed.update(name for each in (node, *inner) for name in each.input if name)
    del pruned.graph.node[:], pruned.graph.output[:]
    pruned.graph.node.extend(reversed(nodes))
    pruned.graph.output.extend(value for value in model.graph.output if value.name in names)
    return pruned


def _with_ones_for(model: Any, port: Port) -> Any:
    """A copy in which this input is one row of ones."""
    filled = _copy(model)
    filled.graph.input.remove(next(value for value in filled.graph.input if value.name == port.name))
    ones = np.ones([size if isinstance(size, int) else 1 for size in port.shape], port.dtype)
    filled.graph.initializer.append(onnx.numpy_helper.from_array(ones, port.name))
    return filled


def _with_scores_exposed(model: Any) -> Any:
    """A copy that also gives what each ArgMax looks at. A choice hides errors that those numbers show."""
    exposed = _copy(model)
    known = {value.name for value in model.graph.output}
    for name in sorted({node.input[0] for node in model.graph.node if node.op_type == "ArgMax"} - known):
        exposed.graph.output.add(name=name)
    return exposed


def _for_any_batch(model: Any, batch_axes: Mapping[str, int], fixed_rows: int | None) -> Any:
    """A copy that takes any number of rows. The caller must check that it still gives the same results.

    An exporter may have written its example's batch size into Reshape nodes too. Those that begin with `fixed_rows`
    are made to follow the batch.
    """
    widened = _copy(model)
    graph = widened.graph
    for value in graph.input:
        if value.name in batch_axes:
            value.type.tensor_type.shape.dim[batch_axes[value.name]].dim_param = "rows"
    del graph.value_info[:]
    for value in graph.output:
        if value.HasField("type"):
            value.type.tensor_type.ClearField("shape")
    constants = {tensor.name: tensor for tensor in graph.initializer}
    for number, node in enumerate(graph.node):
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
        elif node.op_type == "Reshape" and node.input[-1] in constants:
            shape = onnx.numpy_helper.to_array(constants[node.input[1]]).copy()
            if shape[:1].tolist() == [fixed_rows]:
                # A 0 keeps the size that the axis has, and a -1 takes what is left over. There can be only one -1.
                shape[0] = 0 if -1 in shape else -1
                node.input[1] = f"rollpack:shape{number}"
                del node.attribute[:]
                graph.initializer.append(onnx.numpy_helper.from_array(shape, node.input[1]))
    return widened


def _copy(model: Any) -> Any:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy
