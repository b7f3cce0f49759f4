"""A row's result must not depend on which other rows go through the network with it."""

import numpy as np
import pytest
from helpers import random_weights

from rollpack.dataset.schema.spaces import Spec
from rollpack.errors import InputError
from rollpack.policies.acting.network_actor import IMAGE_TILE, NetworkActor
from rollpack.policies.acting.tiles import TiledNetwork
from rollpack.policies.base import ActorRequest
from rollpack.policies.runtime import on_torch
from rollpack.policies.runtime.engines import cpu_network
from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

VECTOR, ACTIONS = Spec((5,), np.dtype("f4")), Spec((2,), np.dtype("f4"))
SPACE = {"obs": Spec((3, 40, 40), np.dtype("u1")), "extra": VECTOR}
ODD_WIDTHS = {"rnn_size": 13, "encoder_mlp_layers": [7], "encoder_conv_mlp_layers": [9]}
USUAL_WIDTHS = {"rnn_size": 32, "encoder_mlp_layers": [64], "encoder_conv_mlp_layers": [64]}


def with_torch(graph):
    return on_torch.from_graph(graph, "cpu")


# With odd widths torch treats the last rows of a tile otherwise, and rollpack then runs it one row at a time. That
# would prove nothing here, so torch gets the usual widths.
@pytest.mark.parametrize(
    ("runtime", "widths"), [(OnnxNetwork, ODD_WIDTHS), (cpu_network, ODD_WIDTHS), (with_torch, USUAL_WIDTHS)]
)
def test_a_row_gives_the_same_bits_in_any_company(runtime, widths):
    config = {"rnn_type": "lstm", "obs_scale": 255.0, **widths}
    weights = random_weights(config, SPACE, ACTIONS)
    network = runtime(build_graph(Architecture(**config), weights, SPACE, ACTIONS, frozenset()))
    tiled = TiledNetwork(network, SPACE, IMAGE_TILE)  # It raises, rather than falling back to a smaller tile.
    random = np.random.default_rng(1)
    batch = {
        "observations/obs": random.integers(256, size=(37, 3, 40, 40), dtype=np.uint8),
        "observations/extra": random.standard_normal((37, 5), np.float32),
        "state": random.standard_normal((37, network.state_size), np.float32),
    }
    together = tiled(batch)
    assert len(np.unique(together["parameters"], axis=0)) == 37
    for rows in ([5], [36, 0], list(range(3, 12)), list(range(36, 15, -1))):
        apart = tiled({name: array[rows] for name, array in batch.items()})
        for name in together:
            np.testing.assert_array_equal(apart[name], together[name][rows])


class Fickle:
    state_size = 0

    def __init__(self, offset):
        self.offset = offset

    def __call__(self, batch):
        rows = batch["observations"][:, :4]
        return {"parameters": rows + np.float32(1e-6) * self.offset(rows)}


def test_a_network_that_depends_on_batch_size_is_always_padded():
    tiled = TiledNetwork(Fickle(len), VECTOR, 8)
    assert tiled({"observations": np.zeros((3, 5), "f4")})["parameters"][0, 0] == np.float32(1e-6) * 8


def test_a_network_that_depends_on_position_is_caught():
    network = Fickle(lambda rows: np.arange(len(rows), dtype="f4")[:, None])
    with pytest.raises(InputError, match="tile=1"):
        NetworkActor(network, ActorRequest(VECTOR, ACTIONS, tile=8))
    assert NetworkActor(network, ActorRequest(VECTOR, ACTIONS)).tile == 1
