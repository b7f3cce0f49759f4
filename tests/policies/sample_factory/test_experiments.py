"""Finding and reading checkpoints."""

import codecs
import json
import pickle
import shutil
import zipfile

import numpy as np
import pytest
import torch
from helpers import DEMOS, first_episodes, public_policy, resolved_for, save_experiment

from rollpack import InputError
from rollpack.dataset.schema.spaces import Spec
from rollpack.policies.base import ActorRequest
from rollpack.policies.safe_loading import TorchFile
from rollpack.policies.sample_factory.policy import SampleFactoryPolicy

LATEST = "checkpoint_p0/checkpoint_000014680_3006464.pth"


@pytest.fixture
def experiment(tmp_path):
    return shutil.copytree(DEMOS / "hopper", tmp_path / "é [x]* run")


def chosen(policy, **overrides):
    return resolved_for(policy, **overrides).recipe.sources["default"].checkpoint_file


def test_latest_best_named_and_policy_index(experiment, tmp_path, caplog):
    older, best = "checkpoint_p0/checkpoint_000000009_99.pth", "checkpoint_p0/best_000000010_100_reward_-3.500.pth"
    other = "checkpoint_p1/best_000000001_1_reward_1.000.pth"
    (experiment / "checkpoint_p1").mkdir()
    for name in (older, best, "checkpoint_p0/best_000000002_20_reward_9.000.pth", other):
        shutil.copy(experiment / LATEST, experiment / name)
    assert chosen(experiment) == chosen(experiment / "config.json") == chosen(experiment, checkpoint="LATEST") == LATEST
    assert chosen(experiment, checkpoint="best") == best
    assert chosen(experiment / older) == chosen(experiment, checkpoint=older.partition("/")[2]) == older
    assert chosen(experiment, checkpoint="checkpoint_000001020_208896.pth").startswith("checkpoint_p0/milestones/")
    outside = str(shutil.copy(experiment / LATEST, tmp_path / "elsewhere.pth"))
    assert chosen(experiment, checkpoint=outside) == outside
    assert not caplog.text
    assert chosen(experiment, policy_index=1) == chosen(experiment / "checkpoint_p1") == other
    assert "no latest checkpoint" in caplog.text
    with pytest.raises(InputError, match="for policy index 0, 1"):
        chosen(experiment, policy_index=2)


def test_a_file_in_the_working_folder_does_not_stand_in_for_its_namesake(experiment, monkeypatch):
    monkeypatch.chdir(experiment)
    assert chosen(experiment, checkpoint=LATEST) == str(experiment / LATEST)
    shutil.copy(experiment / "checkpoint_p0/milestones/checkpoint_000001020_208896.pth", experiment / LATEST)
    with pytest.raises(InputError, match=r"The checkpoint could be .* which differ"):
        chosen("demo:hopper", checkpoint=LATEST)
    monkeypatch.chdir(experiment.parent)
    assert chosen("demo:hopper", checkpoint=str(experiment / LATEST)) == str(experiment / LATEST)


def rewrite_config(experiment, change):
    path = experiment / "config.json"
    path.write_bytes(change(path.read_text()))


def without(*keys):
    return lambda text: json.dumps(
        {k: v for k, v in json.loads(text).items() if k not in keys} | {"new": [{}]}
    ).encode()


@pytest.mark.parametrize(
    "alter",
    [
        lambda folder: rewrite_config(folder, lambda text: codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()),
        lambda folder: rewrite_config(folder, lambda text: text.encode("utf-16")),
        lambda folder: rewrite_config(folder, without("decoder_mlp_layers", "continuous_tanh_scale", "rnn_num_layers")),
        lambda folder: (folder / "config.json").rename(folder / "cfg.json"),
        lambda folder: (
            shutil.rmtree(folder / "checkpoint_p0/milestones"),
            (folder / LATEST).rename(folder / "my best.pth"),
        ),
    ],
    ids=["bom-crlf", "utf-16", "older-and-newer-keys", "cfg.json", "renamed"],
)
def test_ordinary_variations_give_the_same_episode(experiment, alter, monkeypatch):
    alter(experiment)
    monkeypatch.setenv("HOME", str(experiment.parent))
    resolved = [resolved_for(policy, env__max_episode_steps=20) for policy in (f"~/{experiment.name}", "DEMO:Hopper")]
    assert resolved[0].header.identity == resolved[1].header.identity
    assert first_episodes(resolved[0], 1)[0].digest == first_episodes(resolved[1], 1)[0].digest


def test_reader_agrees_with_torch(tmp_path):
    base = torch.arange(24.0).reshape(2, 3, 4)
    model = {"view": base[1, :, 1:].T, "scalar": torch.tensor(3.5, dtype=torch.float64), "empty": torch.zeros(0, 2)}
    model |= {str(dtype): base.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.long, torch.uint8, torch.bool)}
    model["parameter"] = torch.nn.Parameter(base)
    torch.save({"model": model, "best": np.float32(1), "other": np.float64(2), "list": np.ones(2)}, tmp_path / "x.pth")
    file = TorchFile((tmp_path / "x.pth").read_bytes(), tmp_path / "x.pth")
    arrays = file.arrays(file.root["model"])
    assert arrays.keys() == model.keys()
    for key, tensor in model.items():
        assert arrays[key].shape == tensor.shape and arrays[key].tolist() == tensor.tolist()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
def test_no_code_runs(experiment, tmp_path, save):
    save({"model": {}, "extra": Payload(str(tmp_path / "ran"))}, experiment / LATEST)
    with pytest.raises(InputError, match=r"would run _?io\.open"):
        resolved_for(experiment)
    assert not (tmp_path / "ran").exists()


def test_a_tensor_cannot_reach_past_its_storage(tmp_path):
    torch.save({"model": {"w": torch.ones(100)}}, tmp_path / "whole.pth")
    with zipfile.ZipFile(tmp_path / "whole.pth") as source, zipfile.ZipFile(tmp_path / "cut.pth", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name)[: 8 if "/data/" in name else None])
    file = TorchFile((tmp_path / "cut.pth").read_bytes(), tmp_path / "cut.pth")
    with pytest.raises(InputError, match="damaged"):
        file.arrays(file.root["model"])


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda weights: weights.pop("critic_linear.bias"), r"missing critic_linear.bias \[1\]"),
        (lambda weights: weights.update({"decoder.mlp.0.bias": np.ones(2)}), r"unexpected decoder.mlp.0.bias \[2\]"),
        (lambda weights: weights.update({"core.core.bias_hh_l0": np.ones(9)}), r"bias_hh_l0 is \[9\], not \[192\]"),
    ],
)
def test_weights_load_strictly(tmp_path, edit, message):
    policy = resolved_for("demo:hopper").plans["default"].policies[0].policy
    edit(policy.weights)
    with pytest.raises(InputError, match=message):
        resolved_for(save_experiment(tmp_path, policy.config, policy.weights))


def test_a_public_policy_saved_on_cuda_loads_and_runs():
    folder = public_policy("aerial_gym_simulator/lmf2_sim2real_231024")
    path = next(folder.glob("checkpoint_p0/*.pth"))
    policy = SampleFactoryPolicy(folder / "config.json", path.read_bytes(), path)
    for key, tensor in torch.load(path, "cpu", weights_only=False)["model"].items():
        assert np.array_equal(policy.weights[key], tensor)
    actor = policy.actor(ActorRequest(Spec((81,), np.dtype("f4")), Spec((4,), np.dtype("f4"))))
    actor.begin(0, 0, 0)
    assert np.isfinite(actor.act(np.array([0]), {"observations": np.ones((1, 81), "f4")})["log_probs"]).all()


def test_a_public_custom_model_is_refused():
    with pytest.raises(InputError, match=r"custom model .*encoder\.conv_head.*--import MODULE"):
        resolved_for(public_policy("learn-to-follow/follower-lite"))


def test_a_renamed_checkpoint_beside_milestones(tmp_path):
    experiment = shutil.copytree(DEMOS / "hopper", tmp_path / "experiment")
    renamed = next(experiment.glob("checkpoint_p0/*.pth")).rename(experiment / "checkpoint_p0/final.pth")
    assert resolved_for(experiment).recipe.sources["default"].checkpoint_file == "checkpoint_p0/final.pth"
    renamed.rename(renamed.with_suffix(".ckpt"))
    assert resolved_for(experiment, checkpoint="final.ckpt").recipe.sources["default"].checkpoint_file.endswith(".ckpt")
