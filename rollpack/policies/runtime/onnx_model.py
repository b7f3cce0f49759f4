"""Encodes a graph as the bytes of an ONNX model.

`onnx.helper` could do this, but importing it takes 0.6 s, nearly all of it in ml_dtypes 0.7. The parent and then each
worker would pay that, which would delay the first step by over a second. So the few protobuf messages are encoded
here, and a test checks that they equal what `onnx.helper` builds.
"""

from typing import Any

import numpy as np

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.runtime.graph import ELEMENT_TYPES, Graph, Node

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


def output_name(name: str) -> str:
    """An output needs a name of its own in the model, since `state` is both an input and an output."""
    return f"output:{name}"


def encode_model(graph: Graph) -> bytes:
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
    """A field is an integer of 0 or more, text, bytes (such as an encoded message), or a list of one of those."""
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
    """Seven bits to a byte, lowest first. The top bit of a byte says that another follows."""
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)
