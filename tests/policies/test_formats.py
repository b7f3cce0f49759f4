"""Which format a file has, and what it takes to add one."""

import shutil

import numpy as np
import pytest
from helpers import DEMOS, cli, resolved_for, with_plugged_in

import rollpack


@pytest.mark.parametrize("beside_a_config", [False, True])
def test_an_unknown_file_is_not_taken_for_a_sample_factory_checkpoint(tmp_path, beside_a_config):
    if beside_a_config:
        shutil.copy(DEMOS / "hopper/config.json", tmp_path)
    (tmp_path / "agent.safetensors").write_bytes(bytes(100))
    with pytest.raises(
        rollpack.InputError, match=r"agent\.safetensors is not a policy that rollpack recognises"
    ) as caught:
        resolved_for(tmp_path / "agent.safetensors", env__id="CartPole-v1")
    assert "Sample Factory" in str(caught.value) and "Stable-Baselines3" in str(caught.value)


def test_a_folder_without_a_policy(tmp_path):
    (tmp_path / "notes.txt").write_text("")
    with pytest.raises(rollpack.InputError, match="is not a policy that rollpack recognises"):
        resolved_for(tmp_path, env__id="CartPole-v1")


@pytest.mark.slow
def test_a_new_format_takes_one_module_and_one_registration(tmp_path):
    environment = with_plugged_in(tmp_path, "linear_format.py", "policies/formats.py", "FORMATS", "LinearFormat")
    matrix = np.float32([[0, 0, 0, 0], [0, 0.2, 1, 1]])  # It pushes the cart towards where the pole is falling.
    (tmp_path / "run").mkdir()
    np.save(tmp_path / "run/agent.npy", matrix)
    flags = ["--env", "CartPole-v1", "--deterministic", "-o", "data", "--workers", 1]
    cli("collect", "run/agent.npy", *flags, "--episodes", 1, env=environment, cwd=tmp_path)
    # The dataset keeps a copy of the file, as it does for every format, and so can grow without the original.
    shutil.rmtree(tmp_path / "run")
    cli("collect", "data/recipe.toml", "-o", "data", "--episodes", 2, env=environment, cwd=tmp_path)
    data = rollpack.load(tmp_path / "data")
    assert len(data) == 2 and data.returns.min() > 100
    for episode in data:
        assert episode.actions.tolist() == (episode.observations[:-1] @ matrix.T).argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("shape", "flags", "message"),
    [
        (None, [], "Cannot load"),
        ((2, 5), [], "agent.npy does not fit CartPole-v1: ValueError"),
        ((2, 4), ["--set", "record.values=true"], "has no critic"),
    ],
)
def test_a_new_format_gets_clear_errors_without_checks_of_its_own(tmp_path, shape, flags, message):
    environment = with_plugged_in(tmp_path, "linear_format.py", "policies/formats.py", "FORMATS", "LinearFormat")
    (tmp_path / "agent.npy").write_text("not an array")
    if shape:
        np.save(tmp_path / "agent.npy", np.zeros(shape, np.float32))
    command = ["collect", "agent.npy", "--env", "CartPole-v1", "-o", "data", *flags]
    assert message in cli(*command, status=2, env=environment, cwd=tmp_path).stderr
    assert not (tmp_path / "data").exists()
