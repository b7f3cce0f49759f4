"""A network as a list of ONNX operators, which ONNX Runtime runs on a CPU and torch on a GPU."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from rollpack.dataset.schema.spaces import Spec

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


class Node(NamedTuple):
    operator: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


@dataclass
class Graph:
    """Each input, constant and result is a value with a name. Inputs and outputs have the batch as their first axis."""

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
