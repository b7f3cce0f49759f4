"""ViZDoom's tasks as Gymnasium environments. tests/policies/sample_factory compares them with the real library."""

import gc
import os
import shlex
import tempfile
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from helpers import ROLLPACK, assert_same, children_of, with_mounts

import rollpack
from rollpack.envs.doom.env import DoomEnv


def play(env, seed, action, steps):
    rows = [env.reset(seed=seed)]
    while len(rows) <= steps and not any(rows[-1][2:4]):
        rows.append(env.step(action))
    return tuple(rows)


def test_a_used_game_gives_the_episode_of_a_new_one():
    action = (0, 1, 1, 0)  # Running makes the weapon sway, which a plain restart would carry over.
    with closing(DoomEnv("doom_deadly_corridor", frame_skip=2)) as env:
        expected = play(env, 5, action, 30)
        game = children_of(os.getpid(), "viz_instance_id")
        for steps_before in (0, 7, 12, 1000):
            other = play(env, 6, action, steps_before)
            assert_same(play(env, 5, action, 30), expected)
        assert children_of(os.getpid(), "viz_instance_id") == game != []
    with pytest.raises(AssertionError):
        assert_same(other[:31], expected)


def test_the_time_limit_truncates_with_a_true_picture_and_the_games_end_is_black():
    with closing(DoomEnv("doom_basic", frame_skip=7)) as env:
        idle = play(env, 1, 0, 1000)
        won = next(rows for seed in range(100) if (rows := play(env, seed, 3, 5))[-1][2])
        with pytest.raises(ValueError, match="The action -1 is not in Discrete"):
            env.step(-1)
    observation, _, terminated, truncated, _ = idle[-1]
    assert observation.any() and (terminated, truncated) == (False, True)
    assert [row[4]["game_reward"] for row in idle[1:]] == [-7] * 42 + [-6]
    assert sum(row[1] for row in idle[1:]) == pytest.approx(-3)
    assert not won[-1][0].any() and won[-1][1] > 0.9 and not won[-1][3]


@pytest.mark.parametrize("is_closed", [True, False])
def test_a_game_leaves_nothing_behind(tmp_path, monkeypatch, is_closed):
    temporary = tmp_path / "it's temporary"
    temporary.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    monkeypatch.chdir(tmp_path)
    Path("doom2.wad").write_text("ViZDoom would prefer this to its own graphics.")
    before = children_of(os.getpid())
    env = DoomEnv("doom_basic")
    assert children_of(os.getpid()) == before, "no game runs until the first reset"
    env.reset(seed=0)
    shared_files = f"ViZDoom*{env._game.get_instance_id()}"
    assert list(Path("/dev/shm").glob(shared_files))
    if is_closed:
        env.close()
    else:
        del env
        gc.collect()
    assert children_of(os.getpid()) == before
    assert not list(Path("/dev/shm").glob(shared_files))
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "doom2.wad", temporary]


def test_a_file_that_would_override_the_task_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("_vizdoom.cfg").write_text("living_reward = 5")
    with pytest.raises(rollpack.InputError, match=r"_vizdoom\.cfg in the working folder"):
        DoomEnv("doom_basic")


@pytest.mark.slow
def test_a_temporary_folder_where_nothing_may_run_is_refused(tmp_path):
    collect = f"{shlex.join(ROLLPACK)} collect random --env doom_basic -o $0/data"
    done = with_mounts(f"mount -t tmpfs -o noexec none $0 && TMPDIR=$0 {collect}", tmp_path)
    assert done.returncode == 2 and "mounted noexec. Set TMPDIR" in done.stderr


def test_an_unseeded_reset_follows_from_the_last_seed():
    with closing(DoomEnv("doom_basic")) as env:
        starts = np.array([env.reset(seed=seed)[0] for seed in (3, None, None, 3, None, None)])
    assert (starts[:3] == starts[3:]).all() and len(np.unique(starts, axis=0)) == 3
