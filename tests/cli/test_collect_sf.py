import shlex

import pytest
from helpers import DEMOS, cli, info

ENJOY = [
    "collect-sf",
    "--algo=APPO",
    "--env=mujoco_hopper",
    "--experiment=hopper",
    f"--train_dir={DEMOS}",
    "--no_render",
]


def test_it_prints_a_collect_command_that_does_the_same(tmp_path):
    flags = "--max_num_frames=1e3 --max_num_episodes 5 --eval_deterministic=True --load_checkpoint_kind=latest"
    done = cli(*ENJOY, *flags.split(), "--policy_index=0", "--device=cpu", "--eval_env_frameskip=1", cwd=tmp_path)
    facts = info(tmp_path / "datasets/hopper")
    assert 1000 <= facts["steps"] < 2000 and facts["episodes"] < 5
    (tmp_path / "again").mkdir()
    same = shlex.split(done.stderr.splitlines()[0].removeprefix("Same as: rollpack"))
    assert "--deterministic" in same and facts["digest"] in cli(*same, cwd=tmp_path / "again").stdout


def test_the_first_budget_reached_wins(tmp_path):
    cli(*ENJOY, "--max_num_frames=1000000000", "--max_num_episodes=2", "--eval_deterministic=False", "-o", tmp_path)
    assert info(tmp_path)["episodes"] == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--push_to_hub", "--hf_repository"),
        ("--eval_env_frameskip=4", "frame skip of 1"),
        ("--device=gpu", "needs a GPU"),
    ],
)
def test_refused_before_collecting(tmp_path, flag, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert message in cli(*ENJOY, flag, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.current
def test_video_and_push(tmp_path, hub):
    flags = ["--experiment=pong", f"--train_dir={DEMOS}", "--max_num_episodes=1", "--save_video", "--push_to_hub"]
    cli("collect-sf", *flags, "--hf_repository=lab/pong", cwd=tmp_path, env=hub.environment)
    assert (tmp_path / "datasets/pong/replay.mp4").stat().st_size > 10_000
    assert "manifest.json" in hub.repositories["lab/pong"].files
