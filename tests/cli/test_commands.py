import json
import os
import pty
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import DEMOS, ROLLPACK, cli, info, toy

import rollpack

LATEST = "checkpoint_p0/checkpoint_000014680_3006464.pth"


@pytest.mark.parametrize("job", [["demo:pong"], ["random", "--env", "mujoco_halfcheetah"], ["demo:hopper"]], ids=str)
def test_a_run_leaves_nothing_but_its_dataset_and_says_nothing_stray(tmp_path, job):
    for name in ("home", "work", "temporary"):
        (tmp_path / name).mkdir()
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("ORT_", "XDG_", "CI"))}
    environment |= {"HOME": str(tmp_path / "home"), "TMPDIR": str(tmp_path / "temporary")}
    flags = ["-o", "~/é [a]* b", "--episodes", 2, "--set", "env.max_episode_steps=30"]
    done = cli("collect", *job, *flags, cwd=tmp_path / "work", env=environment)
    assert all(re.fullmatch(r"[\w-]+: (\d+%, )?\d+ episodes, .*", line) for line in done.stderr.splitlines())
    folder = tmp_path / "home" / "é [a]* b"
    assert done.stdout.startswith(f"{folder}: complete\n") and info(folder)["digest"] in done.stdout
    assert list(tmp_path.glob("*/*")) == [folder]
    assert sorted(os.listdir(folder)) == ["README.md", "index.h5", "manifest.json", "recipe.toml", "shards"]


@pytest.mark.slow
def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "120", "rows", "24"], stdin=theirs, check=True)
    flags = ["collect", *toy("Counter-v0", delay=0.001), "--steps", "2000", "-o", tmp_path]
    process = subprocess.Popen([*ROLLPACK, *flags], stdout=subprocess.DEVNULL, stderr=theirs)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output"):  # which is how a pseudo-terminal ends
        while True:
            shown += os.read(ours, 4096)
    assert process.wait() == 0
    assert re.search(r"\rCounter-v0 +\d+%\|.*\| [\d,]+ steps/s, return [\d,.]+, \d\d:\d\d left", shown.decode())


def test_help_imports_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *ROLLPACK[1:], "collect", "--help"], capture_output=True, text=True
    )
    assert "--episodes" in done.stdout
    assert not re.search(r"\| +(numpy|torch|h5py|pydantic|gymnasium)$", done.stderr, re.MULTILINE)


def test_info(hopper):
    facts = info(hopper.path)
    assert (facts["episodes"], facts["steps"], facts["digest"], facts["complete"]) == (
        8,
        hopper.total_steps,
        hopper.digest,
        True,
    )
    assert (facts["return_mean"], facts["return_std"]) == (hopper.returns.mean(), hopper.returns.std())
    assert facts["bytes"] == sum(path.stat().st_size for path in hopper.path.glob("shards/*"))
    assert hopper.digest in cli("info", hopper.path).stdout


def test_list():
    words = cli("list").stdout.split()
    assert sum(word.startswith(("atari_", "mujoco_")) for word in words) == 68 and "demo:pong" in words


@pytest.mark.slow
def test_list_an_experiment(tmp_path):
    rows = [line.split() for line in cli("list", "demo:hopper", "--episodes", 4).stdout.splitlines()[1:]]
    assert [row[1] for row in rows] == ["208,896", "446,464", "3,006,464"]
    assert len({row[2] for row in rows}) == 3
    for name, steps, score, *_ in rows:
        data = rollpack.collect("demo:hopper", tmp_path / steps, checkpoint=name, episodes=4, workers=1)
        assert score == f"{data.returns.mean():,.1f}"


@pytest.mark.slow
def test_list_scores_the_experiments_own_checkpoint_and_not_a_namesake_in_the_working_folder(tmp_path):
    (tmp_path / LATEST).parent.mkdir()
    (tmp_path / LATEST).write_text("other weights")
    command = ["list", "demo:hopper", "--episodes", 1]
    done = cli(*command, cwd=tmp_path)
    assert not done.stderr and done.stdout == cli(*command).stdout


def checkpoint(content):
    return lambda folder: (folder / LATEST).write_bytes(content((folder / LATEST).read_bytes()))


def config(**changes):
    return lambda folder: (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def config_text(text):
    return lambda folder: (folder / "config.json").write_text(text)


BAD_INPUT = {
    "no such folder": (None, "experimnet", "Did you mean experiment?"),
    "the folder above": (None, ".", "Did you mean"),
    "no checkpoint": (
        lambda folder: shutil.rmtree(folder / "checkpoint_p0"),
        "experiment",
        "no checkpoint for policy 0",
    ),
    "no such checkpoint": (None, "experiment --checkpoint bset", "Did you mean best?"),
    "empty": (checkpoint(lambda _: b""), "experiment", "is empty"),
    "truncated": (checkpoint(lambda content: content[:50_000]), "experiment", "truncated or damaged"),
    "flipped": (
        checkpoint(lambda content: content[:60_000] + b"ab" + content[60_002:]),
        "experiment",
        "truncated or damaged",
    ),
    "lfs": (checkpoint(lambda _: b"version https://git-lfs.github.com/spec/v1\n"), "experiment", "git lfs pull"),
    "code": (checkpoint(lambda _: b"\x80\x02cos\nmkdir\n(Vout\ntR."), "experiment", "would run os.mkdir"),
    "no model": (lambda folder: torch.save({}, folder / LATEST), "experiment", "not a Sample Factory checkpoint"),
    "other config": (config(rnn_size=32), "experiment", "core.core.weight_ih_l0 is [192, 64], not [96, 64]"),
    "other environment": (None, "experiment --env mujoco_walker", "running_mean is [11], not [17]"),
    "bad config value": (config(nonlinearity="gelu"), "experiment", "nonlinearity should be 'elu', 'relu' or 'tanh'"),
    "broken config": (config_text("{"), "experiment", "not valid JSON"),
    "deep config": (config_text('{"a":' * 65 + "1" + "}" * 65), "experiment", "limit of 64"),
    "large config": (config_text(" " * 2**21), "experiment", "limit of 1 MiB"),
    "task": (None, "random --env atari_brekout", "Did you mean atari_breakout?"),
    "no task": (None, "random", "--env"),
    "demo": (None, "demo:hoper", "Did you mean demo:hopper?"),
    "key": (None, "demo:pong --set env.noop_mx=0", "Did you mean noop_max?"),
    "key in the wrong table": (None, "demo:pong --set noop_max=0", "Did you mean env.noop_max?"),
    "key of another family": (None, "demo:hopper --set env.noop_max=0", "does not apply to"),
    "value": (None, "demo:pong --set env.pipeline=dopamine", "'sample-factory', 'sb3' or 'gymnasium'"),
    "flag": (None, "demo:pong --episode 3", "--episodes"),
    "zero": (None, "demo:pong --episodes 0", "episodes should be a whole number of at least 1"),
    "negative": (None, "demo:pong --steps -5", "steps should be a whole number of at least 1"),
    "part": (None, "demo:pong --part 3/3", "I from 0"),
    "module": (None, "demo:pong --import nowhere", "No module named 'nowhere'"),
}


@pytest.mark.parametrize("case", BAD_INPUT)
def test_bad_input(tmp_path, case):
    spoil, arguments, message = BAD_INPUT[case]
    experiment = shutil.copytree(DEMOS / "hopper", tmp_path / "experiment")
    if spoil:
        spoil(experiment)
    done = cli("collect", *arguments.split(), "-o", "out", status=2, cwd=tmp_path)
    assert message in done.stderr and len(done.stderr.splitlines()) <= 2 and not done.stdout
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_cuda_without_a_gpu(tmp_path):
    flags = ["collect", "demo:hopper", "--episodes", 1, "-o", tmp_path / "out", "--device"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert "needs a GPU" in cli(*flags, "cuda", status=2, env=environment).stderr
    assert not (tmp_path / "out").exists()
    assert "complete" in cli(*flags, "auto", env=environment).stdout
