"""Runs a graph one node after another, with a Python function for each operator."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rollpack.errors import InputError, abridged, one_line
from rollpack.policies.runtime.arrays import Array
from rollpack.policies.runtime.graph import Graph, Node

Operators: TypeAlias = dict[str, Callable[..., Any]]


class Refusal(NamedTuple):
    """The words with which to refuse an operator."""

    manner: str  # It completes "rollpack cannot run this ...".
    remedy: str


class Interpreter:
    def __init__(
        self, graph: Graph, operators: Operators, from_numpy: Callable[[np.ndarray], Array], refusal: Refusal
    ) -> None:
        """An operator raises NotImplementedError for an option that it lacks."""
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
