"""Reads someone's ONNX model as a `Graph`, which can be pickled and run without importing `onnx`."""

from typing import Any

import numpy as np
import onnx

from rollpack.policies.runtime.graph import PICK, Graph, Node

_WITH_SEVERAL_RESULTS = ("GRU", "LSTM", "Split")
_FIRST_OPSET_WITH_SOFTMAX_OVER_ONE_AXIS = 13


def graph_of(content: bytes) -> Graph:
    """Its inputs and outputs keep the model's names. `inputs` stays empty, as the caller shapes those itself."""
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
