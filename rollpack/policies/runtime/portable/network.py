"""Runs a graph with portable arithmetic: with NumPy on a CPU, and with torch on a GPU."""

import sys
from collections.abc import Iterable

import numpy as np

from rollpack.dataset.schema.spaces import Arrays
from rollpack.errors import abridged, require
from rollpack.policies.runtime.graph import ELEMENT_TYPES, Graph
from rollpack.policies.runtime.interpreter import Interpreter, Refusal
from rollpack.policies.runtime.operators import without_minus_zero
from rollpack.policies.runtime.portable.operators import portable_operators
from rollpack.policies.runtime.portable.products import Products

_REFUSAL = Refusal("with portable arithmetic", "Set portable = false, or export the model without it.")
# These calls include the trials at start-up, which fill whole tiles.
_COMPARED_CALLS = 8


class PortableNetwork:
    def __init__(self, graph: Graph) -> None:
        # Some libraries that were compiled for speed switch the processor to this mode when they are imported.
        flushes_to_zero = sys.float_info.min / 2 == 0
        require(not flushes_to_zero, "`portable` needs IEEE arithmetic, but a library has turned on flush-to-zero")
        self.state_size = graph.state_size
        products = Products()
        with np.errstate(all="ignore"):
            self._interpreter = Interpreter(graph, portable_operators(products), np.asarray, _REFUSAL)
        products.declare_weights(self._interpreter.constants.values())

    def __call__(self, inputs: Arrays) -> Arrays:
        with np.errstate(all="ignore"):  # The actor reports results that are not finite.
            return _without_minus_zeros(self._interpreter(inputs))


class PortableTorchNetwork:
    """It compares its first results with NumPy's, since a device or its driver may be set up to depart from IEEE."""

    def __init__(self, graph: Graph, device: str) -> None:
        from rollpack.policies.runtime.torch_network import TorchInterpreter

        self.state_size = graph.state_size
        self._output_names = list(graph.outputs)
        self._device = device
        self._reference = PortableNetwork(graph)
        self._calls = 0
        products = Products()
        self._interpreter = TorchInterpreter(graph, portable_operators(products), device, _REFUSAL)
        products.declare_weights(self._interpreter.constants.values())

    def __call__(self, inputs: Arrays) -> Arrays:
        results = self._interpreter.run(self._output_names, inputs)
        outputs = _without_minus_zeros(dict(zip(self._output_names, results, strict=True)))
        self._calls += 1
        if self._calls <= _COMPARED_CALLS:
            expected = self._reference(inputs)
            is_same = all(np.array_equal(outputs[name], expected[name], equal_nan=True) for name in expected)
            require(is_same, f"On {self._device}, portable arithmetic gives other bits than on a CPU. Use --device cpu")
        return outputs


def require_portable_dtypes(graph: Graph, input_dtypes: Iterable[np.dtype]) -> None:
    """NumPy and torch round to 16-bit floats in different ways, and torch can do little with wide unsigned integers."""
    attributes = [value for node in graph.nodes for value in node.attributes.values() if isinstance(value, np.ndarray)]
    dtypes = [*input_dtypes, *(array.dtype for array in [*graph.constants.values(), *attributes])]
    unknown = sorted({dtype.name for dtype in dtypes} - ELEMENT_TYPES.keys())
    require(not unknown, f"`portable` does not cover a model with {abridged(unknown)} in it. Export it as float32")


def portable_network(graph: Graph, device: str) -> PortableNetwork | PortableTorchNetwork:
    return PortableNetwork(graph) if device == "cpu" else PortableTorchNetwork(graph, device)


def _without_minus_zeros(outputs: Arrays) -> Arrays:
    return {name: np.asarray(without_minus_zero(array)) for name, array in outputs.items()}
