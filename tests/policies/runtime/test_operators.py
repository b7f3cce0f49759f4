"""Each ONNX operator, on torch and with portable arithmetic, against ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest
from helpers import ROOT, TORCH_DEVICES
from onnx import helper, numpy_helper

from rollpack.errors import InputError
from rollpack.policies.onnx.model_file import graph_of
from rollpack.policies.runtime.graph import PICK
from rollpack.policies.runtime.on_onnxruntime import open_session
from rollpack.policies.runtime.on_torch import OPERATORS, TorchInterpreter
from rollpack.policies.runtime.portable.network import PortableNetwork, PortableTorchNetwork, portable_operators
from rollpack.policies.runtime.portable.products import Products

pytestmark = pytest.mark.current
RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def ints(*values):
    return np.array(values, np.int64)


def case(operator, *inputs, results=1, opset=20, **attributes):
    """The first input is given at each call, and the others are weights. None leaves one out."""
    return pytest.param(operator, inputs, results, opset, attributes, id=operator)


X, IMAGES, FLAGS = 3 * floats(4, 5, 7), floats(2, 3, 9, 8), floats(4, 7) > 0
ONE_INPUT = "Abs Elu Erf Exp Floor Gelu Identity LeakyRelu LogSoftmax Neg Reciprocal Relu Sigmoid Sign Softmax Softplus"
TWO_INPUTS = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub"
CASES = [
    *(case(name, X) for name in f"{ONE_INPUT} Tanh Flatten Shape Transpose ArgMax".split()),
    *(case(name, X, X[0]) for name in TWO_INPUTS.split()),
    *(case(name, abs(X)) for name in ("Log", "Sqrt")),
    *(case(name, FLAGS, FLAGS[0]) for name in ("And", "Or")),
    *(case(f"Reduce{name}", X, ints(-1, 0), keepdims=0) for name in ("LogSumExp", "Max", "Mean", "Min", "Sum")),
    case("ReduceMean", X, axes=[1], opset=13),
    case("ReduceSum", X.astype(np.int64)),
    case("ArgMax", X.round(), axis=-1, keepdims=0),
    case("ArgMax", X.round(), axis=1, select_last_index=1),
    case("BatchNormalization", IMAGES, floats(3), floats(3), floats(3), abs(floats(3)), epsilon=0.1),
    case("Cast", X, to=onnx.TensorProto.INT32),
    case("Cast", X.round(), to=onnx.TensorProto.BOOL),
    case("CastLike", FLAGS, X),
    case("Clip", X, None, np.float32(0.5)),
    case("Clip", X, min=-1.0, max=2.0, opset=10),
    case("Concat", X, X[:, :2], axis=-2),
    case("ConstantOfShape", ints(2, 3)),
    case("ConstantOfShape", ints(2), value=numpy_helper.from_array(ints(7))),
    case("Conv", IMAGES, floats(5, 3, 3, 2), floats(5), strides=[2, 3], pads=[1, 0, 2, 1], kernel_shape=[3, 2]),
    case("Conv", X, floats(2, 5, 3), dilations=[2]),
    case("Div", ints(7, -7, 7, -7, 0), ints(2, 2, -2, -2, 3)),
    case("Elu", X, alpha=0.3),
    case("Expand", X[:, :1], ints(2, 1, 3, 1)),
    case("Flatten", X, axis=2),
    case("Gather", X, ints(-1, 0, 0), axis=1),
    case("Gather", ints(4, 5), np.int64(1)),
    case("GatherElements", X, RANDOM.integers(-5, 5, (3, 2, 7)), axis=1),
    case("Gelu", X, approximate="tanh"),
    case("Gemm", X[0], floats(3, 7), floats(3), transB=1),
    case("Gemm", X[0], floats(5, 3), floats(7, 1), transA=1, alpha=0.3, beta=-2.0),
    case("GlobalAveragePool", IMAGES),
    case("GRU", X, floats(1, 9, 7), floats(1, 9, 3), floats(1, 18), results=2, hidden_size=3, linear_before_reset=1),
    case("LSTM", X, floats(1, 8, 7), floats(1, 8, 2), None, None, *floats(2, 1, 5, 2), results=3, hidden_size=2),
    case("LayerNormalization", X, floats(5, 7), floats(5, 7), axis=1),
    case("MatMul", X, floats(7, 3)),
    case("MatMul", X, floats(4, 7, 2)),
    case("MatMul", X, floats(7)),
    case("MatMul", floats(5), X),
    case("MatMul", floats(7), floats(7)),
    case("MaxPool", IMAGES - 5, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 1, 1, 0]),
    case("Not", FLAGS),
    case("OneHot", ints(0, 2, -1), np.int64(3), np.array([-1, 4], np.float32), axis=0),
    case("Pow", np.array([[-2.5], [0], [3]], np.float32), np.array([2, 3, 0, 0.5, -1], np.float32)),
    case("Pow", X, np.int64(2)),
    case("Reshape", X, ints(0, -1)),
    case("Slice", X, ints(1, -3), ints(2**62, -1), ints(0, 2), ints(2, 1)),
    case("Softmax", X, axis=1),
    case("Softmax", X, opset=11),
    case("Split", X, ints(2, 5), results=2, axis=-1),
    case("Split", X, results=3, axis=2, num_outputs=3),
    case("Squeeze", X[:1, :1], ints(1)),
    case("Transpose", X, perm=[2, 0, 1]),
    case("Unsqueeze", X, ints(-1, 1)),
    case("Where", X > 0, X[0], np.float32(-np.inf)),
]


def model_of(operator, inputs, results=1, opset=20, attributes=None):
    names = ["" if array is None else f"input{position}" for position, array in enumerate(inputs)]
    weights = [
        numpy_helper.from_array(np.asarray(each), name) for name, each in zip(names, inputs, strict=True) if name
    ]
    outputs = [f"output{position}" for position in range(results)]
    graph = helper.make_graph(
        [helper.make_node(operator, names, outputs, **attributes or {})],
        operator,
        [helper.make_tensor_value_info("input0", weights[0].data_type, inputs[0].shape)],
        [onnx.ValueInfoProto(name=name) for name in outputs],
        weights[1:],
    )
    return helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", opset)]).SerializeToString()


def run_portably(operator, *inputs, **attributes):
    return PortableNetwork(graph_of(model_of(operator, inputs, attributes=attributes)))({"input0": inputs[0]})[
        "output0"
    ]


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize(("operator", "inputs", "results", "opset", "attributes"), CASES)
def test_every_runtime_agrees(operator, inputs, results, opset, attributes, device):
    content, feed = model_of(operator, inputs, results, opset, attributes), {"input0": inputs[0].copy()}
    names = [f"output{position}" for position in range(results)]
    expected = open_session(content).run(names, feed)
    portable = PortableNetwork(graph_of(content))(feed)
    portable_on_torch = PortableTorchNetwork(graph_of(content), device)(feed)
    on_torch = TorchInterpreter(graph_of(content), device)(feed)
    for name, theirs in zip(names, expected, strict=True):
        for ours in (on_torch[name], portable[name], portable_on_torch[name]):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5)
        np.testing.assert_array_equal(portable_on_torch[name], portable[name])
    np.testing.assert_array_equal(feed["input0"], inputs[0])


def test_every_portable_operator_has_a_case():
    portable = portable_operators(Products()).keys()
    assert portable - {PICK} == {each.values[0] for each in CASES}


def test_the_manual_lists_the_operators():
    table = (ROOT / "docs/reproducibility.md").read_text().partition("\n## ONNX operators")[2]
    portable = portable_operators(Products()).keys()
    assert set(re.findall(r"`(\w+)`", table)) == portable - {PICK} | {"Constant"}
    assert OPERATORS.keys() == portable | {"Sin", "Cos"}


def test_what_ieee_leaves_to_the_processor_has_one_result():
    wild = np.array([np.nan, np.inf, -np.inf, 300, -1.5], np.float32)
    assert run_portably("Cast", wild, to=onnx.TensorProto.UINT8).tolist() == [0, 255, 0, 255, 0]
    assert run_portably("Cast", wild, to=onnx.TensorProto.INT64).tolist() == [0, 2**63 - 1024, -(2**63), 300, -1]
    zeros = np.array([0, -0.0], np.float32)
    assert run_portably("Max", zeros, -zeros).tobytes() == run_portably("Neg", zeros).tobytes() == bytes(8)
    assert run_portably("Reciprocal", zeros).tolist() == [np.inf, np.inf]


@pytest.mark.parametrize(
    ("operator", "inputs", "attributes", "message"),
    [
        ("Sin", [X], {}, "the operator Sin with portable arithmetic"),
        ("Conv", [IMAGES, floats(3, 1, 2, 2)], {"group": 3}, "this Conv .* groups"),
        ("Conv", [IMAGES, floats(3, 3, 2, 2)], {"auto_pad": "SAME_UPPER"}, "this Conv .* SAME_UPPER"),
        ("MaxPool", [IMAGES], {"kernel_shape": [2, 2], "ceil_mode": 1}, "this MaxPool .* ceil_mode"),
        ("MatMul", [ints(1, 2), ints(3, 4)], {}, "this MatMul .* integers"),
        ("Cast", [X], {"to": onnx.TensorProto.FLOAT16}, "this Cast .* type 10"),
        ("Cast", [X], {"to": onnx.TensorProto.BFLOAT16}, "this Cast .* type 16"),
    ],
)
def test_what_it_lacks_is_refused_by_name(operator, inputs, attributes, message):
    with pytest.raises(InputError, match=message):
        run_portably(operator, *inputs, **attributes)
