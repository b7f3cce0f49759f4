"""A worker never unpickles a network onto a GPU.

Without a GPU, pickles are only labelled as coming from one. A process that took them at their word would fail.
"""

import sys

import pytest
import torch
from helpers import GPU, WATCHED

import rollpack
from rollpack.run import gpus

FACTORY = """
import rollpack
import torch


def make(observation_space, action_space, weights):
    module = torch.nn.Linear(4, 2)
    module.load_state_dict(torch.load(weights))
    return rollpack.Network(module, outputs="logits")
"""


@pytest.fixture(params=["labelled", GPU])
def module(request, monkeypatch):
    module = torch.nn.Linear(4, 2)
    if request.param == "cuda":
        return module.cuda()
    # This process plays one that has a GPU. It labels what it saves, and can load that again.
    as_if_on_a_gpu = (5, lambda _storage: "cuda:0", lambda storage, _location: storage)
    registry = torch.serialization._package_registry
    registry.insert(0, as_if_on_a_gpu)
    request.addfinalizer(lambda: registry.remove(as_if_on_a_gpu))
    monkeypatch.setattr(gpus, "listed_gpus", lambda _choice: ["cpu:0"])
    return module


def assert_no_worker_opens_a_gpu(policy, tmp_path, device, **settings):
    settings |= {"env.kwargs": {"note": str(tmp_path / "notes")}}
    options = {"env": "Watched-v0", "imports": WATCHED, "episodes": 2, "workers": 1, "settings": settings}
    assert len(rollpack.collect(policy, tmp_path / "out", device=device, **options)) == 2
    [note] = tmp_path.glob("notes/*")
    assert note.name.endswith(f"torch={device == 'cpu'}") and note.read_text() == "cuda=False"


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_module_that_is_on_a_gpu(module, tmp_path, device):
    place = module.weight.device
    module.neither_weight_nor_buffer = torch.ones(3, device=place)
    assert_no_worker_opens_a_gpu(rollpack.Network(module, outputs="logits"), tmp_path, device)
    assert module.weight.device == place


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_checkpoint_that_was_saved_from_a_gpu(module, tmp_path, device):
    torch.save(module.state_dict(), tmp_path / "weights.pt")
    (tmp_path / "loading_policy.py").write_text(FACTORY)
    try:
        policy, kwargs = f"py:{tmp_path}/loading_policy.py:make", {"weights": str(tmp_path / "weights.pt")}
        assert_no_worker_opens_a_gpu(policy, tmp_path, device, kwargs=kwargs)
    finally:
        del sys.modules["loading_policy"]
        sys.path.remove(str(tmp_path))
