"""`rollpack replay`, which adds columns to a dataset afterwards."""

import shutil

import pytest
from helpers import TOYS, cli, info, shards, toy

import rollpack


@pytest.mark.slow
def test_a_replay_is_what_collecting_would_have_given_and_resumes(opengl, tmp_path):
    job = ["demo:hopper", "--steps", 50, "--set", "env.max_episode_steps=12", "--set", "record.values=true"]
    extras = ["--set", "record.pixels.size=[40, 56]", "--set", "record.sim_state=true", "--set", "record.infos=true"]
    cli("collect", *job, "-o", tmp_path / "plain")
    cli("collect", *job, *extras, "-o", tmp_path / "direct")
    again = [
        "replay",
        tmp_path / "plain",
        "-o",
        tmp_path / "copy",
        *extras,
        "--workers",
        2,
        "--set",
        "run.shard_mb=0.001",
    ]
    cli(*again)
    shards(tmp_path / "copy")[0].unlink()
    assert "12 steps simulated" in cli(*again).stdout
    assert info(tmp_path / "copy")["digest"] == info(tmp_path / "direct")["digest"]
    pixels = rollpack.load(tmp_path / "copy")[0].pixels
    assert pixels.shape == (13, 40, 56, 3) and pixels[0].std() > 10 and (pixels[0] != pixels[-1]).any()


@pytest.mark.current
@pytest.mark.slow
def test_a_replay_draws_from_another_camera_at_the_same_size(opengl, tmp_path):
    job = ["random", "--env", "Humanoid-v5", "--episodes", 1, "--set", "env.max_episode_steps=2"]
    cli("collect", *job, "--set", "record.pixels.size=48", "-o", tmp_path / "first")
    cli("replay", tmp_path / "first", "--set", "record.pixels.camera=1", "-o", tmp_path / "second")
    first, second = (rollpack.load(tmp_path / name)[0].pixels for name in ("first", "second"))
    assert first.shape == second.shape == (3, 48, 48, 3) and (first != second).mean() > 0.5


@pytest.mark.slow
def test_a_replay_that_strays_stores_nothing_of_that_episode(tmp_path):
    cli("collect", *toy("Unseeded-v0"), "--episodes", 1, "-o", tmp_path / "a")
    done = cli("replay", tmp_path / "a", "-o", tmp_path / "b", "--set", "record.infos=true", "--import", TOYS, status=1)
    assert "episode 0 first differs at step 0, in rewards" in done.stderr
    assert info(tmp_path / "b")["episodes"] == 0


@pytest.mark.slow
def test_the_recipe_of_a_copy_can_be_collected_from_anywhere(tmp_path):
    (tmp_path / "for_the_policy.py").write_text("")
    cli("collect", *toy("Counter-v0"), "--import", "for_the_policy.py", "--episodes", 6, "-o", "a", cwd=tmp_path)
    (tmp_path / "moved").mkdir()
    shutil.copy(TOYS, tmp_path / "moved")
    cli("replay", "a", "-o", "b", "--import", "moved/toy_envs.py", cwd=tmp_path)
    cli("collect", tmp_path / "b/recipe.toml", "-o", tmp_path / "c")
    again = rollpack.load(tmp_path / "c")
    assert again.digest == rollpack.load(tmp_path / "a").digest == rollpack.load(tmp_path / "b").digest
    assert any(episode.terminations[-1] for episode in again)
    assert again.recipe["imports"] == ["./toy_envs.py", "./for_the_policy.py"]


def test_a_replay_cannot_change_the_episodes(hopper, tmp_path):
    for setting in ("seed=1", "record.values=true"):
        assert "can change" in cli("replay", hopper.path, "-o", tmp_path / "b", "--set", setting, status=2).stderr
