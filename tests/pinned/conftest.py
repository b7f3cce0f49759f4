"""These tests hold what a release gave. They use the public surface alone, so no refactoring has to touch them."""

import json
from pathlib import Path

import pytest

import rollpack

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def golden():
    """Values that must never change. Add to them, and never make them again."""
    return json.loads((HERE / "golden.json").read_text())


@pytest.fixture(scope="session")
def frozen():
    return HERE.parent / "dataset" / "frozen" / "v1"


@pytest.fixture(scope="session")
def nested(tmp_path_factory):
    return rollpack.collect(
        "random",
        tmp_path_factory.mktemp("nested"),
        env="Pinned-v0",
        imports=[str(HERE / "pinned_env.py")],
        episodes=12,
        seed=3,
        settings={"record.infos": True},
    )
