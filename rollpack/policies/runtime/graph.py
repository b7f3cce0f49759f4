"""A network as a list of ONNX operators, and an interpreter that runs one with a function for each operator."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import InputError, abridged, one_line

# These are the numbers by which ONNX knows the dtypes.
ELEMENT_TYPES = {
    "float32": 1,
    "uint8": 2,
    "int8": 3,
    "int16": 5,
    "int32": 6,
    "int64": 7,
    "bool": 9,
    "float64": 11,
}
# This operator is not one of ONNX's. It takes one result of a node that has several.
PICK = "rollpack:Pick"

Array: TypeAlias = Any  # It is a NumPy array or a torch tensor.
Operators: TypeAlias = dict[str, Callable[..., Any]]


class Node(NamedTuple):
    """One use of an operator, with the names of the values that it takes and gives."""

    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


@dataclass
class Graph:
    """A network as a list of ONNX operators.

    Each input, constant and result is a value with a name. Inputs and outputs have the batch as their first axis.
    """

    inputs: dict[str, Spec] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)  # Each output is one of the values, named here.
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    nodes: list[Node] = field(default_factory=list)

    @property
    def state_size(self) -> int:
        return self.inputs["state"].shape[0] if "state" in self.inputs else 0

    def add(self, operator: str, *inputs: str | np.ndarray | float, **attributes: Any) -> str:
        """Adds a node, and returns the name of its result. An input that is not a name becomes a constant."""
        names = tuple(value if isinstance(value, str) else self._constant(value) for value in inputs)
        self.nodes.append(Node(operator, names, f"node{len(self.nodes)}", attributes))
        return self.nodes[-1].output

    def _constant(self, value: np.ndarray | float) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        return name

    def columns(self, value: str, start: int, stop: int) -> str:
        starts, stops, axes = (np.array([number], np.int64) for number in (start, stop, 1))
        return self.add("Slice", value, starts, stops, axes)

    def join(self, values: list[str]) -> str:
        return values[0] if len(values) == 1 else self.add("Concat", *values, axis=1)

    def needed_nodes(self) -> list[Node]:
        """The nodes that some output depends on. That leaves out a critic whose values are not stored."""
        needed = set(self.outputs.values())
        kept = []
        for node in reversed(self.nodes):
            if node.output in needed:
                needed.update(node.inputs)
                kept.append(node)
        return kept[::-1]

    def needed_inputs(self) -> dict[str, Spec]:
        used = {name for node in self.needed_nodes() for name in node.inputs}
        return {name: spec for name, spec in self.inputs.items() if name in used}


class Refusal(NamedTuple):
    """The words with which to refuse an operator."""

    manner: str  # It completes "rollpack cannot run this ...".
    remedy: str


class Interpreter:
    """Runs a graph one node after another. An operator raises NotImplementedError for an option that it lacks."""

    def __init__(
        self, graph: Graph, operators: Operators, from_numpy: Callable[[np.ndarray], Array], refusal: Refusal
    ) -> None:
        """Refuses unknown operators, and computes all that depends on constants alone."""
        self._operators = operators
        self._refusal = refusal
        self._outputs = graph.outputs
        needed = graph.needed_nodes()
        unknown = sorted({node.operator for node in needed} - operators.keys())
        if unknown:
            raise InputError(f"rollpack cannot run the operator {abridged(unknown)} {refusal.manner}. {refusal.remedy}")

        used = {*graph.outputs.values(), *(name for node in needed for name in node.inputs)}
        # An input that is left out has an empty name.
        self.constants: dict[str, Any] = {"": None}
        self.constants |= {name: from_numpy(array) for name, array in graph.constants.items() if name in used}
        self._nodes = []
        for node in needed:
            arrays = {key: from_numpy(value) for key, value in node.attributes.items() if isinstance(value, np.ndarray)}
            node = node._replace(attributes=node.attributes | arrays)
            # Exporters leave work on weights in the graph, such as transposing them. That is done once, here.
            if all(name in self.constants for name in node.inputs):
                self.constants[node.output] = self._result_of(node, self.constants)
            else:
                self._nodes.append(node)

    def __call__(self, inputs: dict[str, Array]) -> dict[str, Array]:
        values = self.constants | inputs
        for node in self._nodes:
            values[node.output] = self._result_of(node, values)
        return {name: values[value] for name, value in self._outputs.items()}

    def _result_of(self, node: Node, values: dict[str, Any]) -> Any:
        try:
            return self._operators[node.operator](*[values[name] for name in node.inputs], **node.attributes)
        except (TypeError, NotImplementedError) as error:
            manner, remedy = self._refusal
            operator = node.attributes.get("of", node.operator)
            raise InputError(f"rollpack cannot run this {operator} {manner} ({one_line(error)}). {remedy}") from error
