import shlex
from contextlib import nullcontext

import pytest
from helpers import DEMOS, cli, info

import rollpack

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


def test_other_flags_of_enjoy_are_named_as_ignored_and_a_push_needs_a_repository(tmp_path):
    others = "--fps=30 --video_frames 100 --enjoy_script=a.b --train_script c.d --num_workers=8 --rnn_size 3".split()  # noqa: SIM905
    errors = cli(*ENJOY, *others, "--push_to_hub", "--max_num_episodes", 1, "-o", tmp_path).stderr
    assert "ignored: --fps, --video_frames, --enjoy_script, --train_script, --num_workers, --rnn_size." in errors
    assert "Nothing was pushed" in errors and info(tmp_path)["episodes"] == 1


@pytest.mark.parametrize(
    ("words", "has_own_code", "refused"),
    [
        ("--env_frameskip=2", False, "env_frameskip"),
        ("--fps 30 --obs_scale 255", False, "obs_scale"),
        ("--gamma=0.5", True, "gamma"),
        ("--gamma=0.5 --env_frameskip 1 --obs_scale=1", False, None),
        ("--fps=30 --use_rnn=true --encoder_mlp_layers 64 64", True, None),
    ],
)
def test_a_flag_with_which_enjoy_would_play_other_episodes_is_refused(words, has_own_code, refused):
    from rollpack.cli.collect_sf import _refuse_changed_settings

    experiment = f"{DEMOS}/hopper"
    with pytest.raises(rollpack.InputError, match=f"Remove --{refused}") if refused else nullcontext():
        _refuse_changed_settings(words.split(), experiment, has_own_code)


@pytest.mark.sample_factory
def test_no_flag_of_the_real_enjoy_is_refused(caplog):
    from sample_factory.cfg.arguments import parse_sf_args

    from rollpack.cli import collect_sf as command
    from rollpack.cli.collect_sf import _note_ignored_flags

    parser, _ = parse_sf_args(["--env=any"], evaluation=True)
    honoured = [name for option in command.params for name in option.opts]
    others = [flag for action in parser._actions for flag in action.option_strings if flag not in [*honoured, "-h"]]
    _note_ignored_flags(others, honoured)
    assert len(others) > 100 and all(flag in caplog.text for flag in others)


def test_actions_are_not_clipped_unless_the_folder_began_so(tmp_path):
    cli(*ENJOY, "--max_num_episodes=1", "-o", tmp_path / "new")
    [episode] = rollpack.load(tmp_path / "new")
    assert abs(episode.actions).max() > 1 and "raw_actions" not in episode.infos
    rollpack.collect(DEMOS / "hopper", tmp_path / "old", episodes=1)
    cli(*ENJOY, "--max_num_episodes=2", "-o", tmp_path / "old")
    assert [abs(episode.actions).max() for episode in rollpack.load(tmp_path / "old")] == [1, 1]


def test_the_first_budget_reached_wins(tmp_path):
    cli(*ENJOY, "--max_num_frames=1000000000", "--max_num_episodes=2", "--eval_deterministic=False", "-o", tmp_path)
    assert info(tmp_path)["episodes"] == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--max_num_episode=3", "Did you mean --max_num_episodes?"),
        ("stray", "unexpected extra argument"),
        ("--eval_env_frameskip=4", "frame skip of 1"),
        ("--device=gpu", "needs a GPU"),
    ],
)
def test_refused_before_collecting(tmp_path, flag, message, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert message in cli(*ENJOY, flag, status=2, cwd=tmp_path).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.current
@pytest.mark.slow
def test_video_and_push(tmp_path, hub):
    flags = ["--experiment=pong", f"--train_dir={DEMOS}", "--max_num_episodes=1", "--save_video", "--push_to_hub"]
    cli("collect-sf", *flags, "--hf_repository=lab/pong", "--video_name=game", cwd=tmp_path, env=hub.environment)
    assert (tmp_path / "datasets/pong/game.mp4").stat().st_size > 10_000
    assert "manifest.json" in hub.repositories["lab/pong"].files
