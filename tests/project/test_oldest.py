"""The commands work with every dependency at the oldest version that pyproject.toml allows."""

import importlib.metadata
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, cli
from packaging.version import Version

import rollpack

pytestmark = pytest.mark.oldest


def test_those_are_the_versions_installed():
    floors = subprocess.check_output([sys.executable, ROOT / "scripts/oldest_versions.py"], text=True).split()
    assert len(floors) > 15
    for name, version in (floor.split("==") for floor in floors):
        assert Version(importlib.metadata.version(name)) == Version(version)


def test_the_command_that_messages_name_for_logging_in_exists():
    subprocess.run([Path(sys.executable).with_name("hf"), "auth", "login", "--help"], check=True, capture_output=True)


@pytest.mark.parametrize("demo", ["pong", "hopper"])
def test_from_a_policy_to_every_light_format_and_back(tmp_path, demo):
    settings = {"env.max_episode_steps": 40, "run.lanes": 2}
    data = rollpack.collect(
        f"demo:{demo}", tmp_path / "data", episodes=2, workers=1, compression="zstd", settings=settings
    )
    assert "all match" in cli("verify", data.path, "--replay", "all").stdout
    for name in ("thin", "minari", "d4rl", "jat"):
        rollpack.export(data[::-1], tmp_path / f"{name}-v0", name)
        again = rollpack.import_dataset(tmp_path / f"{name}-v0", tmp_path / name, workers=1)
        assert again[0].observations[:40].tolist() == data[1].observations[:40].tolist()
    cli("report", data.path, "-o", tmp_path / "page.html")
    cli("video", data.path, "-o", tmp_path / "video.mp4", "--size", 32)


def test_a_policy_that_has_to_be_pickled(tmp_path):
    chosen = 1
    data = rollpack.collect(lambda *_: (chosen, None, 0.0), tmp_path, env="CartPole-v1", episodes=1)
    assert set(data[0].actions) == {chosen}
