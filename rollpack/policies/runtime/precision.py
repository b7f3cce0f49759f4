"""Float64 matrix products for the networks that float32 takes too far from Sample Factory's results.

ONNX Runtime adds a product's terms one after another, so it rounds a long sum several times worse than torch does. A
recurrent state carries that from step to step: a trained GRU behind a layer of 256 drifts by 3e-5 in 50 steps.
"""

from dataclasses import replace

import numpy as np

from rollpack.policies.runtime.graph import ELEMENT_TYPES, Graph, Node

_LONGEST_FLOAT32_SUM = 64


def precise_where_needed(graph: Graph) -> Graph:
    # The critic counts here even if it is not run, so that recording values never changes an action.
    sum_lengths = [graph.constants[node.inputs[1]].shape[-1] for node in graph.nodes if node.operator == "Gemm"]
    if not graph.state_size or max(sum_lengths) <= _LONGEST_FLOAT32_SUM:
        return graph
    precise = replace(graph, outputs=dict(graph.outputs), constants=dict(graph.constants), nodes=[])
    products = []
    for node in graph.needed_nodes():
        if node.operator == "Gemm":
            rows, product = f"{node.output}:rows", f"{node.output}:product"
            for name in node.inputs[1:]:
                precise.constants[name] = np.ascontiguousarray(graph.constants[name].T, np.float64)
            precise.nodes += [
                Node("Cast", node.inputs[:1], rows, {"to": ELEMENT_TYPES["float64"]}),
                Node("Gemm", (rows, *node.inputs[1:]), product, {}),
                Node("Cast", (product,), node.output, {"to": ELEMENT_TYPES["float32"]}),
            ]
            products.append(product)
        else:
            precise.nodes.append(node)
    # acting/tiles.py checks that no output depends on the batch. Rounding to float32 would hide nearly all such
    # differences from its few trial rows, so the unrounded products are made an output too.
    precise.nodes.append(Node("Concat", tuple(products), "products", {"axis": 1}))
    precise.outputs["products"] = "products"
    return precise
