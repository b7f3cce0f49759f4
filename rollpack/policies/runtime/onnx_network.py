"""Runs a graph with ONNX Runtime, on one CPU thread."""

import os

import numpy as np

from rollpack.dataset.schema.spaces import Arrays
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.onnx_model import encode_model, output_name

# ONNX Runtime reads this when it is imported. Otherwise it reports usage to its maker and writes an id under ~/.cache.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime

_LOG_FATAL_ERRORS_ONLY = 4


def open_session(model: bytes) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.log_severity_level = _LOG_FATAL_ERRORS_ONLY  # Other failures arrive as exceptions anyway.
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


class OnnxNetwork:
    def __init__(self, graph: Graph) -> None:
        self._session = open_session(encode_model(graph))
        self._input_dtypes = {name: spec.dtype for name, spec in graph.needed_inputs().items()}
        self._outputs = list(graph.outputs)
        self._outputs_in_model = [output_name(name) for name in graph.outputs]
        self.state_size = graph.state_size

    def __call__(self, inputs: Arrays) -> Arrays:
        feed = {name: np.ascontiguousarray(inputs[name], dtype) for name, dtype in self._input_dtypes.items()}
        return dict(zip(self._outputs, self._session.run(self._outputs_in_model, feed), strict=True))
