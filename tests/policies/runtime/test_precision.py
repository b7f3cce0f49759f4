import numpy as np
import pytest
from helpers import random_weights

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.acting.tiles import TiledNetwork
from rollpack.policies.runtime.engines import cpu_network
from rollpack.policies.runtime.graph import Graph
from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

VECTOR, IMAGE, ACTIONS = Spec((5,), np.dtype("f4")), Spec((3, 48, 48), np.dtype("u1")), Spec((2,), np.dtype("f4"))
WIDE = {"rnn_size": 13, "encoder_mlp_layers": [301], "encoder_conv_mlp_layers": [301], "obs_scale": 255.0}


def graph(space, extras=("values",), **choices):
    config = WIDE | choices
    return build_graph(
        Architecture(**config), random_weights(config, space, ACTIONS), space, ACTIONS, frozenset(extras)
    )


def test_a_long_sum_into_the_state_loses_no_term():
    summing = Graph({"state": Spec((65,), np.dtype("f4"))})
    summing.outputs["state"] = summing.add("Gemm", "state", np.ones((1, 65), "f4"), np.zeros(1, "f4"), transB=1)
    terms = np.array([[2**24, *[1] * 64]] * 2, np.float32)  # in float32, 2**24 + 1 is 2**24
    assert cpu_network(summing)({"state": terms})["state"].tolist() == [[2**24 + 64]] * 2


@pytest.mark.parametrize("choices", [{"use_rnn": False}, {"encoder_mlp_layers": [64]}], ids=str)
def test_other_networks_keep_the_speed_of_float32(choices):
    batch = {"observations": np.ones((1, 5)), "state": np.ones((1, 13))}
    assert "products" not in cpu_network(graph(VECTOR, **choices))(batch)


@pytest.mark.parametrize("space", [VECTOR, IMAGE], ids=["vector", "image"])
def test_a_row_depends_on_neither_its_company_nor_the_critic(space):
    random = np.random.default_rng(0)
    batch = {
        "observations": random.integers(256, size=(21, *space.shape)).astype(space.dtype),
        "state": random.standard_normal((21, 13), np.float32),
    }
    full, lean = (TiledNetwork(cpu_network(graph(space, extras)), space, 16) for extras in (["values"], []))
    assert full.trial_outputs["products"].dtype == np.float64, "the probe must see the bits that rounding drops"
    together, apart = full(batch), lean({name: rows[[20, 3, 7]] for name, rows in batch.items()})
    for name in ("parameters", "state"):
        np.testing.assert_array_equal(apart[name], together[name][[20, 3, 7]])
        np.testing.assert_allclose(together[name], OnnxNetwork(graph(space))(batch)[name], atol=1e-5)
