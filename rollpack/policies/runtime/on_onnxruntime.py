"""Runs a graph or an ONNX model with ONNX Runtime, on one CPU thread."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Arrays, Spec
from rollpack.policies.runtime.graph import ELEMENT_TYPES, Graph, Node

# ONNX Runtime reads this when it is imported. Otherwise it reports usage to its maker and writes an id under ~/.cache.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_LOG_FATAL_ERRORS_ONLY = 4
# A recurrent network with a longer sum than this gets float64 products.
_LONGEST_FLOAT32_SUM = 64

IR_VERSION = 8
OPSET = 17

# These are the numbers that onnx.proto gives to the fields of each message.
_FIELD_NUMBERS = {
    "Model": {"ir_version": 1, "graph": 7, "opset_import": 8},
    "OperatorSetId": {"version": 2},
    "Graph": {"node": 1, "name": 2, "initializer": 5, "input": 11, "output": 12},
    "Node": {"input": 1, "output": 2, "op_type": 4, "attribute": 5},
    "Attribute": {"name": 1, "i": 3, "ints": 8, "type": 20},
    "Tensor": {"dims": 1, "data_type": 2, "name": 8, "raw_data": 9},
    "ValueInfo": {"name": 1, "type": 2},
    "Type": {"tensor_type": 1},
    "TensorType": {"elem_type": 1, "shape": 2},
    "Shape": {"dim": 1},
    "Dimension": {"dim_value": 1, "dim_param": 2},
}
_INTEGER_ATTRIBUTE, _INTEGER_LIST_ATTRIBUTE = 2, 7
_WIRE_INTEGER, _WIRE_BYTES = 0, 2


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_FATAL_ERRORS_ONLY  # Other failures arrive as exceptions anyway.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def model_runner(model: bytes) -> Callable[[Arrays], Arrays]:
    """A function from the inputs of an ONNX model to its outputs, both by name."""
    session = open_session(model)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True))


class OnnxNetwork:
    """Runs a graph that rollpack has built."""

    def __init__(self, graph: Graph) -> None:
        self._session = open_session(encode_model(graph))
        self._input_dtypes = {name: spec.dtype for name, spec in graph.needed_inputs().items()}
        self._outputs = list(graph.outputs)
        self._outputs_in_model = [output_name(name) for name in graph.outputs]
        self.state_size = graph.state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        feed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._input_dtypes.items()}
        return dict(zip(self._outputs, self._session.run(self._outputs_in_model, feed), strict=True))


def precise_where_needed(graph: Graph) -> Graph:
    """Gives the graph float64 matrix products, if float32 would take it too far from Sample Factory's results.

    ONNX Runtime adds a product's terms one after another, so it rounds a long sum several times worse than torch does.
    A recurrent state carries that from step to step: a trained GRU behind a layer of 256 drifts by 3e-5 in 50 steps.
    """
    # The critic counts here even if it is not run, so that recording values never changes an action.
    sum_lengths = [graph.constants[node.inputs[1]].shape[-1] for node in graph.nodes if node.operator == "Gemm"]
    if not graph.state_size or max(sum_lengths) <= _LONGEST_FLOAT32_SUM:
        return graph
    precise = replace(graph, outputs=dict(graph.outputs), constants=dict(graph.constants), nodes=[])
    products = []
    for node in graph.needed_nodes():
        if node.operator == "Gemm":
            rows, product = f"{node.output}:rows", f"{node.output}:product"
            for name in node.inputs[1:]:
                precise.constants[name] = np.ascontiguousarray(graph.constants[name].T, np.float64)
            precise.nodes += [
                Node("Cast", node.inputs[:1], rows, {"to": ELEMENT_TYPES["float64"]}),
                Node("Gemm", (rows, *node.inputs[1:]), product, {}),
                Node("Cast", (product,), node.output, {"to": ELEMENT_TYPES["float32"]}),
            ]
            products.append(product)
        else:
            precise.nodes.append(node)
    # acting/tiles.py checks that no output depends on the batch. Rounding to float32 would hide nearly all such
    # differences from its few trial rows, so the unrounded products are made an output too.
    precise.nodes.append(Node("Concat", tuple(products), "products", {"axis": 1}))
    precise.outputs["products"] = "products"
    return precise


def output_name(name: str) -> str:
    """An output's name in the model. It needs one of its own, since `state` is both an input and an output."""
    return f"output:{name}"


def encode_model(graph: Graph) -> bytes:
    """Encodes a graph as the bytes of an ONNX model.

    `onnx.helper` could do this, but importing it takes 0.6 s, nearly all of it in ml_dtypes 0.7. The parent and then
    each worker would pay that, which would delay the first step by over a second. So the few protobuf messages are
    encoded here, and a test checks that they equal what `onnx.helper` builds.
    """
    nodes = graph.needed_nodes()
    nodes += [Node("Identity", (value,), output_name(name), {}) for name, value in graph.outputs.items()]
    used = {name for node in nodes for name in node.inputs}
    body = _message(
        "Graph",
        node=[_node(node) for node in nodes],
        name="policy",
        initializer=[_constant(name, array) for name, array in graph.constants.items() if name in used],
        input=[_input(name, spec) for name, spec in graph.needed_inputs().items()],
        output=[_message("ValueInfo", name=output_name(name)) for name in graph.outputs],
    )
    return _message("Model", ir_version=IR_VERSION, graph=body, opset_import=_message("OperatorSetId", version=OPSET))


def _node(node: Node) -> bytes:
    attributes = [_attribute(name, value) for name, value in sorted(node.attributes.items())]
    return _message("Node", input=list(node.inputs), output=node.output, op_type=node.operator, attribute=attributes)


def _attribute(name: str, value: int | list[int]) -> bytes:
    if isinstance(value, list):
        return _message("Attribute", name=name, ints=value, type=_INTEGER_LIST_ATTRIBUTE)
    return _message("Attribute", name=name, i=value, type=_INTEGER_ATTRIBUTE)


def _constant(name: str, array: np.ndarray) -> bytes:
    element_type = ELEMENT_TYPES[array.dtype.name]
    return _message("Tensor", dims=list(array.shape), data_type=element_type, name=name, raw_data=array.tobytes())


def _input(name: str, spec: Spec) -> bytes:
    dimensions = [_message("Dimension", dim_param="rows")]
    dimensions += [_message("Dimension", dim_value=size) for size in spec.shape]
    tensor = _message("TensorType", elem_type=ELEMENT_TYPES[spec.dtype.name], shape=_message("Shape", dim=dimensions))
    return _message("ValueInfo", name=name, type=_message("Type", tensor_type=tensor))


def _message(kind: str, /, **fields: Any) -> bytes:
    """Encodes a protobuf message.

    A field is an integer of 0 or more, text, bytes (such as an encoded message), or a list of one of those.
    """
    parts = []
    for name, field in fields.items():
        number = _FIELD_NUMBERS[kind][name]
        for value in field if isinstance(field, list) else [field]:
            if isinstance(value, int):
                parts += [_varint(number << 3 | _WIRE_INTEGER), _varint(value)]
            else:
                content = value.encode() if isinstance(value, str) else value
                parts += [_varint(number << 3 | _WIRE_BYTES), _varint(len(content)), content]
    return b"".join(parts)


def _varint(number: int) -> bytes:
    """Encodes a number at seven bits to a byte, lowest first. The top bit of a byte says that another follows."""
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
