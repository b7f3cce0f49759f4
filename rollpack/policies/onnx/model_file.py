"""Reads and edits the protobuf of an ONNX model. Importing `onnx` takes a second, so workers on a CPU do without."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from rollpack.common.documents import refuse_lfs_pointer
from rollpack.errors import InputError, RefusedError, abridged, one_line, require
from rollpack.policies.acting.model_outputs import Ending
from rollpack.policies.onnx.binding import MOST_BYTES, Port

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
    nodes = [part for part in _all_parts(model.graph) if isinstance(part, onnx.NodeProto)]
    custom = sorted({f"{node.domain}.{node.op_type}" for node in nodes if node.domain not in _STANDARD_DOMAINS})
    if custom:
        raise RefusedError(
            f"{path} has custom operators ({abridged(custom):.200}), and rollpack runs standard ones only."
        )
    return model


def inputs_of(model: Any) -> list[Port]:
    """Older exporters list the weights among the inputs. Those are left out."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return [_port(value) for value in model.graph.input if value.name not in weights]


def outputs_of(model: Any) -> list[Port]:
    return [_port(value) for value in model.graph.output]


def endings_of(model: Any) -> dict[str, Ending]:
    """By the name of the output."""
    weights = {tensor.name for tensor in model.graph.initializer}
    endings: dict[str, Ending] = {}
    for node in model.graph.node:  # A node comes after those that it takes its inputs from.
        if node.op_type in _MOVING_OPERATORS:
            ending = endings.get(node.input[0], Ending())
        else:
            ending = Ending(node.op_type, " ".join(name for name in node.input if name in weights))
        endings |= dict.fromkeys(node.output, ending)
    return {value.name: endings.get(value.name, Ending()) for value in model.graph.output}


def with_outputs(model: Any, names: Collection[str]) -> Any:
    """A copy that has only these outputs, and only the nodes that they need."""
    pruned, needed, nodes = _copy(model), set(names), []
    for node in reversed(model.graph.node):
        if needed.intersection(node.output):
            nodes.append(node)
            # A branch or a loop may use any value of the graph around it.
            inner = [part for part in _all_parts(node) if isinstance(part, onnx.NodeProto)]
            needed.update(name for each in (node, *inner) for name in each.input if name)
    del pruned.graph.node[:], pruned.graph.output[:]
    pruned.graph.node.extend(reversed(nodes))
    pruned.graph.output.extend(value for value in model.graph.output if value.name in names)
    return pruned


def with_ones_for(model: Any, port: Port) -> Any:
    """A copy in which this input is one row of ones."""
    filled = _copy(model)
    filled.graph.input.remove(next(value for value in filled.graph.input if value.name == port.name))
    ones = np.ones([size if isinstance(size, int) else 1 for size in port.shape], port.dtype)
    filled.graph.initializer.append(onnx.numpy_helper.from_array(ones, port.name))
    return filled


def with_scores_exposed(model: Any) -> Any:
    """A copy that also gives what each ArgMax looks at. A choice hides errors that those numbers show."""
    exposed = _copy(model)
    known = {value.name for value in model.graph.output}
    for name in sorted({node.input[0] for node in model.graph.node if node.op_type == "ArgMax"} - known):
        exposed.graph.output.add(name=name)
    return exposed


def for_any_batch(model: Any, batch_axes: Mapping[str, int], fixed_rows: int | None) -> Any:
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


def _port(value: Any) -> Port:
    require(value.type.HasField("tensor_type") or not value.HasField("type"), f"The model's {value.name} is no tensor")
    tensor = value.type.tensor_type
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type or onnx.TensorProto.FLOAT)
    shape = tuple(axis.dim_value if axis.dim_value > 0 else axis.dim_param or "?" for axis in tensor.shape.dim)
    return Port(value.name, np.dtype(dtype), shape)


def _all_parts(message: Any) -> Iterator[Any]:
    """Every message within it, so that nothing in a branch, a loop or an attribute is overlooked."""
    for field, value in message.ListFields():
        if field.message_type is not None:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield part
                if not isinstance(part, onnx.TensorProto):
                    yield from _all_parts(part)


def _external_tensors(model: Any) -> list[Any]:
    tensors = (part for part in _all_parts(model) if isinstance(part, onnx.TensorProto))
    return [tensor for tensor in tensors if tensor.data_location == onnx.TensorProto.EXTERNAL]


def _external_entries(tensor: Any) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}
