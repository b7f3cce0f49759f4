"""Reads the protobuf of an ONNX model. Importing `onnx` takes a second, so workers on a CPU do without this module."""

from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.errors import InputError, RefusedError, abridged, one_line, require
from rollpack.policies.acting.model_outputs import LastOperation
from rollpack.policies.onnx.binding import MOST_BYTES, Port
from rollpack.policies.runtime.graph import PICK, Graph, Node

_STANDARD_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
# These only move or convert the numbers of their first input.
_MOVING_OPERATORS = (
    "Identity",
    "Reshape",
    "Cast",
    "Flatten",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Slice",
    "Split",
    "Dropout",
)

_WITH_SEVERAL_RESULTS = ("GRU", "LSTM", "Split")
_FIRST_OPSET_WITH_SOFTMAX_OVER_ONE_AXIS = 13


def parse(content: bytes, path: Path | str) -> Any:
    refuse_lfs_pointer(content, Path(path))
    try:
        model = onnx.load_model_from_string(content)
        if not model.graph.output:
            raise ValueError("it has no outputs")
    except Exception as error:
        raise InputError(f"{path} is not a whole ONNX model ({one_line(error)}). Copy it again.") from error
    return model


def external_files(model: Any, path: Path | str) -> list[str]:
    """The files that hold its weights, relative to its folder. Any other place is refused."""
    locations = {_external_entries(tensor).get("location", "") for tensor in _external_tensors(model)}
    for location in locations:
        relative = PurePosixPath(location)
        if not relative.parts or relative.is_absolute() or ".." in relative.parts or "\\" in location:
            raise RefusedError(f"{path} would read {location!r:.100}, which is outside its folder, so it was refused.")
    return sorted({PurePosixPath(location).as_posix() for location in locations})


def self_contained(model: Any, external: Mapping[str, bytes], path: Path) -> Any:
    """The model with its weights inside it, and made of standard operators alone. So running it opens no file."""
    total_bytes = 0
    for tensor in _external_tensors(model):
        entries = _external_entries(tensor)
        location = PurePosixPath(entries["location"]).as_posix()
        start = int(entries.get("offset", 0))
        stop = start + int(entries["length"]) if "length" in entries else len(external[location])
        require(0 <= start <= stop <= len(external[location]), f"{location} is too short for {path}. Copy it again")
        total_bytes += stop - start
        require(total_bytes <= MOST_BYTES, f"{path} has more than 2 GB of weights, which is the most that can be run")
        tensor.raw_data = external[location][start:stop]
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")
    if model.functions:
        model = onnx.inliner.inline_local_functions(model)
    nodes = [part for part in all_parts(model.graph) if isinstance(part, onnx.NodeProto)]
    custom = sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain not in _STANDARD_DOMAINS})
    if custom:
        raise RefusedError(
            f"{path} has custom operators ({abridged(custom):.200}), and rollpack runs standard ones only."
        )
    return model


def inputs_of(model: Any) -> list[Port]:
    """The model's inputs, without the weights that older exporters list among them."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [_port(value) for value in model.graph.input if value.name not in weights]


def outputs_of(model: Any) -> list[Port]:
    return [_port(value) for value in model.graph.output]


def last_operations_of(model: Any) -> dict[str, LastOperation]:
    """The last operation behind each output, by the output's name."""
    weights = {tensor.name for tensor in model.graph.initializer}
    last_operations: dict[str, LastOperation] = {}
    for node in model.graph.node:  # A node comes after those that it takes its inputs from.
        if node.op_type in _MOVING_OPERATORS:
            last_operation = last_operations.get(node.input[0], LastOperation())
        else:
            last_operation = LastOperation(node.op_type, " ".join(name for name in node.input if name in weights))
        last_operations |= dict.fromkeys(node.output, last_operation)
    return {value.name: last_operations.get(value.name, LastOperation()) for value in model.graph.output}


def _port(value: Any) -> Port:
    require(value.type.HasField("tensor_type") or not value.HasField("type"), f"The model's {value.name} is no tensor")
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    shape = tuple(axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?" for axis in tensor.shape.dim)
    return Port(value.name, np.dtype(dtype), shape)


def all_parts(message: Any) -> Iterator[Any]:
    """Every message within it, so that nothing in a branch, a loop or an attribute is overlooked."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield part
                if not isinstance(part, onnx.TensorProto):
                    yield from all_parts(part)


def _external_tensors(model: Any) -> list[Any]:
    tensors = (part for part in all_parts(model) if isinstance(part, onnx.TensorProto))
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _external_entries(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def graph_of(content: bytes) -> Graph:
    """Reads a model as a `Graph`, which can be pickled and run without importing `onnx`.

    Its inputs and outputs keep the model's names. `inputs` stays empty, as the caller shapes those itself.
    """
    whole = onnx.load_model_from_string(content)
    opset = max((each.version for each in whole.opset_import if each.domain in ("", "ai.onnx")), default=0)
    model = whole.graph
    graph = Graph(outputs={value.name: value.name for value in model.output})
    graph.constants |= {tensor.name: _plain(tensor) for tensor in model.initializer}
    for node in model.node:
        attributes = {each.name: _plain(onnx.helper.get_attribute_value(each)) for each in node.attribute}
        if node.op_type == "Constant" and "sparse_value" not in attributes:
            [(kind, value)] = attributes.items()
            graph.constants[node.output[0]] = np.asarray(value, np.float32 if "float" in kind else None)
            continue
        if node.op_type == "Split":
            attributes["num_outputs"] = len(node.output)
        inputs = tuple(node.input)
        if node.op_type in ("Softmax", "LogSoftmax") and opset < _FIRST_OPSET_WITH_SOFTMAX_OVER_ONE_AXIS:
            graph.nodes += _over_all_later_axes(node.op_type, inputs[0], node.output[0], attributes.get("axis", 1))
            continue
        if node.op_type not in _WITH_SEVERAL_RESULTS and len(node.output) == 1:
            graph.nodes.append(Node(node.op_type, inputs, node.output[0], attributes))
            continue
        # A node has one result. So several travel as a tuple, from which further nodes pick them.
        results = f"rollpack:results{len(graph.nodes)}"
        graph.nodes.append(Node(node.op_type, inputs, results, attributes))
        for position, name in enumerate(node.output):
            if name:
                graph.nodes.append(Node(PICK, (results,), name, {"position": position, "of": node.op_type}))
    return graph


def _over_all_later_axes(operator: str, value: str, output: str, axis: int) -> list[Node]:
    shape, flat, result = (f"rollpack:{part}:{output}" for part in ("shape", "flat", "result"))
    return [
        Node("Shape", (value,), shape, {}),
        Node("Flatten", (value,), flat, {"axis": axis}),
        Node(operator, (flat,), result, {}),
        Node("Reshape", (result, shape), output, {}),
    ]


def _plain(value: Any) -> Any:
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
