"""Observations with an `action_mask`, which Sample Factory applies to the logits after its version 2.1.1."""

import lab_envs  # noqa: F401 - registers them
import numpy as np
import pytest
import torch
from helpers import LAB, cli, first_columns, random_weights, resolved_for, save_experiment

import rollpack

CONFIG = {"env": "Masked-v0", "use_rnn": False, "encoder_mlp_layers": [16]}


def experiment(folder, keys):
    layout = resolved_for("random", env__id="Masked-v0").header.layout
    seen = {key: layout.observation_space[key] for key in keys}
    return save_experiment(folder, CONFIG, random_weights(CONFIG, seen, layout.action_space))


def assert_masked(logits, masks, actions, log_probs):
    weights = np.exp(logits) * masks[:-1]
    np.testing.assert_allclose(np.exp(log_probs), weights[range(len(actions)), actions] / weights.sum(1), rtol=1e-5)


def test_a_model_that_never_saw_the_mask_is_masked(tmp_path):
    columns = first_columns(experiment(tmp_path, ["obs"]), record__distribution=True, env__max_episode_steps=50)
    assert_masked(
        *(columns[path] for path in ("infos/distribution", "observations/action_mask", "actions", "log_probs"))
    )


def test_a_model_that_took_the_mask_as_an_input_is_not(tmp_path):
    with pytest.raises(rollpack.CollectionError, match="the action was not allowed"):
        first_columns(experiment(tmp_path, ["action_mask", "obs"]), env__max_episode_steps=50)


CUSTOM_MODEL = """
from custom_experiment import SineEncoder, global_model_factory
global_model_factory().register_encoder_factory(SineEncoder)
"""


@pytest.mark.sample_factory
def test_a_custom_model_is_masked_too(tmp_path):
    weights = torch.load(next(experiment(tmp_path / "run", ["obs"]).rglob("*.pth")))["model"]
    weights = {key.replace("encoders.obs.mlp_head.0", "waves"): tensor for key, tensor in weights.items()}
    save_experiment(tmp_path / "run", CONFIG | {"normalize_returns": False}, weights)
    (tmp_path / "masked_model.py").write_text(CUSTOM_MODEL)
    imports = ["--import", LAB, "--import", tmp_path / "masked_model.py"]
    cli(
        "collect", tmp_path / "run", *imports, "--set", "record.distribution=true", "--workers", 1, "-o", tmp_path / "d"
    )
    for episode in rollpack.load(tmp_path / "d"):
        assert_masked(
            episode.infos["distribution"], episode.observations["action_mask"], episode.actions, episode.log_probs
        )
