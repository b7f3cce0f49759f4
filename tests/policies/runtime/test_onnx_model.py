"""rollpack encodes ONNX models itself, to start faster. They must be what the `onnx` library would have built."""

import numpy as np
import pytest
from helpers import random_weights

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.runtime.on_onnxruntime import IR_VERSION, OPSET, encode_model, output_name, precise_where_needed
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

pytestmark = pytest.mark.current

SPACE = {"obs": Spec((3, 40, 40), np.dtype("u1")), "extra": Spec((5,), np.dtype("f4"))}
ACTIONS = Spec((2,), np.dtype("f4"))


def built_by_the_library(graph):
    from onnx import helper, numpy_helper

    nodes = [helper.make_node(n.operator, n.inputs, [n.output], **n.attributes) for n in graph.needed_nodes()]
    nodes += [helper.make_node("Identity", [value], [output_name(name)]) for name, value in graph.outputs.items()]
    used = {name for node in nodes for name in node.input}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(spec.dtype), ["rows", *spec.shape])
        for name, spec in graph.needed_inputs().items()
    ]
    outputs = [helper.make_empty_tensor_value_info(output_name(name)) for name in graph.outputs]
    constants = [numpy_helper.from_array(array, name) for name, array in graph.constants.items() if name in used]
    model = helper.make_model(
        helper.make_graph(nodes, "policy", inputs, outputs, constants),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    )
    model.opset_import[0].ClearField("domain")  # An absent domain means the same as an empty one.
    return model


@pytest.mark.parametrize("encoder", ["convnet_impala", "resnet_impala"])
def test_the_bytes_are_those_of_onnx_helper(encoder):
    config = {"encoder_conv_architecture": encoder, "rnn_size": 8, "encoder_mlp_layers": [200], "obs_scale": 255.0}
    weights = random_weights(config, SPACE, ACTIONS)
    graph = build_graph(Architecture(**config), weights, SPACE, ACTIONS, frozenset({"values"}))
    for variant in (graph, precise_where_needed(graph)):
        assert encode_model(variant) == built_by_the_library(variant).SerializeToString()
