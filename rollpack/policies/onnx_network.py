"""Runs a graph with ONNX Runtime, on one CPU thread.

The `onnx` package takes longer to import than all the rest of start-up, so the few protobuf messages of a model are
encoded here. Field numbers are those of onnx.proto.
"""

import os
from typing import Any

import numpy as np

from rollpack.dataset.spaces import Arrays
from rollpack.policies.graph import ELEMENT_TYPES, Graph, Node

# Read once, on import. Otherwise the library reports usage to its maker and writes an id under ~/.cache.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_IR_VERSION, _OPSET = 8, 17
_INT_ATTRIBUTE, _INTS_ATTRIBUTE = 2, 7


class OnnxNetwork:
    def __init__(self, graph: Graph) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # failures arrive as exceptions
        self._session = onnxruntime.InferenceSession(_model(graph), options, providers=["CPUExecutionProvider"])
        self._dtypes = {name: spec.dtype for name, spec in graph.needed_inputs().items()}
        self._outputs = list(graph.outputs)
        self._output_names = [_output_name(name) for name in graph.outputs]
        self.state_size = graph.state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        feed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._dtypes.items()}
        return dict(zip(self._outputs, self._session.run(self._output_names, feed), strict=True))


def _output_name(name: str) -> str:
    return f"output:{name}"


def _varint(number: int) -> bytes:
    groups = [number >> shift & 0x7F for shift in range(0, max(number.bit_length(), 1), 7)]
    return bytes([group | 0x80 for group in groups[:-1]] + groups[-1:])


def _message(fields: dict[int, Any]) -> bytes:
    """Values are non-negative integers, strings, bytes, nested messages (dicts) or lists of them."""
    parts = []
    for number, values in fields.items():
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                parts += [_varint(number << 3), _varint(value)]
            else:
                content = (
                    _message(value) if isinstance(value, dict) else value.encode() if isinstance(value, str) else value
                )
                parts += [_varint(number << 3 | 2), _varint(len(content)), content]
    return b"".join(parts)


def _node(node: Node) -> dict[int, Any]:
    attributes = [
        {1: name, 8: value, 20: _INTS_ATTRIBUTE} if isinstance(value, list) else {1: name, 3: value, 20: _INT_ATTRIBUTE}
        for name, value in node.attributes.items()
    ]
    return {1: list(node.inputs), 2: node.output, 4: node.operator, 5: attributes}


def _model(graph: Graph) -> bytes:
    nodes = graph.needed_nodes()
    nodes += [Node("Identity", (value,), _output_name(name), {}) for name, value in graph.outputs.items()]
    used = {name for node in nodes for name in node.inputs}
    constants = [
        {1: list(array.shape), 2: ELEMENT_TYPES[array.dtype.name], 8: name, 9: array.tobytes()}
        for name, array in graph.constants.items()
        if name in used
    ]
    inputs = [
        {1: name, 2: {1: {1: ELEMENT_TYPES[spec.dtype.name], 2: {1: [{2: "rows"}, *({1: n} for n in spec.shape)]}}}}
        for name, spec in graph.needed_inputs().items()
    ]
    outputs = [{1: _output_name(name)} for name in graph.outputs]
    body = {1: list(map(_node, nodes)), 2: "policy", 5: constants, 11: inputs, 12: outputs}
    return _message({1: _IR_VERSION, 7: body, 8: {2: _OPSET}})
