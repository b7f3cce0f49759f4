"""The real client, against a server on loopback."""

import tomllib

import pytest
from helpers import DEMOS, cli, info
from hub_server import files_of

pytestmark = pytest.mark.current

LATEST = "checkpoint_p0/checkpoint_000014680_3006464.pth"
JOB = ["--episodes", 8, "--workers", 2, "--set", "env.max_episode_steps=120"]


@pytest.mark.slow
def test_fetches_two_files_once_and_then_works_offline(hub, tmp_path, hopper):
    sha = hub.add("lab/hopper", files_of(DEMOS / "hopper") | {"replay.mp4": b"large"})
    cli("collect", "hf:lab/hopper", "-o", tmp_path / "online", *JOB, env=hub.environment)
    assert sorted(hub.downloads) == [LATEST, "config.json"]
    assert tomllib.loads((tmp_path / "online/recipe.toml").read_text())["sources"]["default"]["revision"] == sha
    cli("collect", "hf:lab/hopper", "-o", tmp_path / "offline", *JOB, env=hub.environment | {"HF_HUB_OFFLINE": "1"})
    hub.stop()
    cli("collect", "hf:lab/hopper", "-o", tmp_path / "unreachable", *JOB, env=hub.environment)
    assert {info(tmp_path / name)["digest"] for name in ("online", "offline", "unreachable")} == {hopper.digest}


@pytest.mark.slow
def test_a_revision_is_pinned(hub, tmp_path, hopper):
    files = files_of(DEMOS / "hopper")
    sha = hub.add("lab/hopper", files)
    cli("collect", "hf:lab/hopper", "-o", tmp_path / "first", *JOB, env=hub.environment)
    recipe = (tmp_path / "first/recipe.toml").rename(tmp_path / "checked-in.toml")
    hub.repositories["lab/hopper"].commit({LATEST: files["checkpoint_p0/milestones/checkpoint_000001020_208896.pth"]})
    environment = hub.environment | {"HF_HOME": str(tmp_path / "another cache")}
    digests = []
    for index, policy in enumerate([recipe, f"hf:lab/hopper@{sha}", "hf:lab/hopper"]):
        cli("collect", policy, "-o", tmp_path / str(index), *JOB, env=environment)
        digests.append(info(tmp_path / str(index))["digest"] == hopper.digest)
    assert digests == [True, True, False]


@pytest.mark.parametrize(
    ("policy", "status", "message"),
    [
        ("hf:lab/nothing", 2, "does not exist, or is private"),
        ("hf:lab/gated", 2, "is gated"),
        ("hf:lab/gated@v9", 2, "no such revision"),
        ("hf:lab", 2, "not of the form"),
        ("hf:lab/gated/runs/3", 2, "not of the form"),
        ("hf:lab/unreachable", 1, "Cannot reach the Hub"),
    ],
)
def test_errors(hub, tmp_path, policy, status, message):
    hub.add("lab/gated", files_of(DEMOS / "hopper"), gated=True)
    if "unreachable" in policy:
        hub.stop()
    errors = cli("collect", policy, "-o", tmp_path / "out", *JOB, status=status, env=hub.environment).stderr
    assert message in errors and len(errors.splitlines()) == 1 and not (tmp_path / "out").exists()


@pytest.mark.slow
def test_a_revision_holds_for_every_source_and_cannot_change_unnoticed(hub, tmp_path):
    first = hub.add("lab/hopper", files := files_of(DEMOS / "hopper"))
    second = hub.repositories["lab/hopper"].commit({LATEST: files[next(f for f in files if "milestones" in f)]})
    text = f"policy = 'hf:lab/hopper'\nrevision = '{first}'\nsources.named.checkpoint = '{LATEST}'"
    (tmp_path / "pinned.toml").write_text(text)
    command = ["collect", tmp_path / "pinned.toml", "-o", tmp_path / "out", "--episodes", 1]
    cli(*command, env=hub.environment)
    assert tomllib.loads((tmp_path / "out/recipe.toml").read_text())["sources"]["named"]["revision"] == first
    assert "checkpoint_sha256" in cli(*command, "--set", f"revision={second}", status=2, env=hub.environment).stderr
