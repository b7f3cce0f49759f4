import numpy as np
import pytest
from helpers import random_weights

from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.runtime.engines import cpu_network
from rollpack.policies.runtime.incremental import IncrementalNetwork, _Layer, with_incremental_encoders
from rollpack.policies.runtime.on_onnxruntime import OnnxNetwork
from rollpack.policies.sample_factory.builtin import Architecture, build_graph

ACTIONS = Spec((), np.dtype("i8"), np.array(0), np.array(5), "Discrete")


def graph(shape=(4, 84, 84), dtype="u1", **config):
    config = {"use_rnn": False, "obs_scale": 255.0, "encoder_conv_mlp_layers": [32], **config}
    space = Spec(shape, np.dtype(dtype))
    weights = random_weights(config, space, ACTIONS)
    return build_graph(Architecture(**config), weights, space, ACTIONS, frozenset({"values"}))


@pytest.mark.parametrize(
    ("shape", "config"),
    [
        ((4, 84, 84), {"encoder_conv_architecture": "convnet_atari", "nonlinearity": "relu"}),
        ((4, 84, 84), {"encoder_conv_architecture": "convnet_impala", "actor_critic_share_weights": False}),
        ((3, 72, 128), {"nonlinearity": "tanh", "normalize_input": False, "obs_subtract_mean": 128.0}),
    ],
)
def test_the_result_depends_on_the_image_alone(shape, config):
    network, plain = cpu_network(graph(shape, **config)), OnnxNetwork(graph(shape, **config))
    assert isinstance(network, IncrementalNetwork)
    random = np.random.default_rng(0)
    images, history = random.integers(256, size=(6, *shape), dtype=np.uint8), []
    corners = [(0, 0, 0, 0), (1, -1, -1, -1), (2, 1, 0, -1), (0, -1, -1, 0)]
    for step, rows in enumerate([3, 3, 3, 3, 3, 6, 2, 6, 6, 1, 5, 5]):
        images[corners[step % 4]] += 1
        images.reshape(-1)[random.integers(images.size, size=step % 3 * 10)] += 77
        history += [{"observations": images[:rows].copy()}] * (1 + step % 2)  # now and then nothing changes
    for batch, found in zip(history, map(network, history), strict=True):
        fresh, expected = cpu_network(graph(shape, **config))(batch), plain(batch)
        for name in ("parameters", "values"):
            np.testing.assert_array_equal(found[name], fresh[name])
            np.testing.assert_allclose(found[name], expected[name], atol=1e-5)


def test_only_the_places_that_changed_are_computed(monkeypatch):
    network, counts = cpu_network(graph(encoder_conv_architecture="convnet_atari")), []
    network({"observations": (images := np.zeros((1, 4, 84, 84), np.uint8))})
    update = _Layer.update

    def spy(self, below, places):
        counts.append(len(places))
        update(self, below, places)

    monkeypatch.setattr(_Layer, "update", spy)
    images[0, 3, 41, 41] = 200
    network({"observations": images})
    assert counts == [1, 2 * 2, 3 * 3, 5 * 5]


@pytest.mark.parametrize(
    "options", [{"shape": (4, 86, 84)}, {"dtype": "f4"}, {"encoder_conv_architecture": "resnet_impala"}], ids=str
)
def test_other_encoders_run_whole(options):
    assert isinstance(cpu_network(graph(**options)), OnnxNetwork)


def test_a_library_whose_bits_depend_on_the_number_of_rows_is_not_relied_on():
    class Fickle(OnnxNetwork):
        def __call__(self, inputs):
            return {name: each + np.float32(1e-7 * len(each)) for name, each in super().__call__(inputs).items()}

    assert isinstance(with_incremental_encoders(graph(), Fickle), Fickle)
