"""A recipe imports this to have its inference process sleep, as it would while a GPU works, and compute nothing."""

import os
import sys
import time


def sleeping_network(graph, device):
    real = from_graph(graph, device)
    outputs = {}

    class Sleeping:
        state_size = graph.state_size

        def __call__(self, inputs):
            if not outputs:
                outputs.update({name: 0 * array for name, array in real(inputs).items()})
            time.sleep(float(os.environ["TILE_MILLISECONDS"]) / 1000)
            return dict(outputs)

    return Sleeping()


if "rollpack.run.inference_process" in sys.modules:
    from rollpack.policies.runtime import on_torch

    from_graph, on_torch.from_graph = on_torch.from_graph, sleeping_network
