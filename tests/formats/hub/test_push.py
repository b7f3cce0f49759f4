import shutil
import subprocess
import sys

import pytest
from helpers import cli, shards
from hub_server import files_of

pytestmark = pytest.mark.current


def loaded_digest(reference, environment):
    script = "import rollpack, sys; data = rollpack.load(sys.argv[1]); list(data); print(data.digest)"
    return subprocess.check_output([sys.executable, "-c", script, reference], env=environment, text=True).strip()


def test_an_interrupted_push_resumes_and_reads_back(hub, hopper, tmp_path):
    folder = shutil.copytree(hopper.path, tmp_path / "data")
    (folder / "policies").mkdir()
    (folder / "policies/secret.pth").write_text("weights")
    hub.uploads_until_failure = 2
    cli("push", folder, "lab/data", status=1, env=hub.environment)
    assert "manifest.json" not in hub.repositories["lab/data"].files
    hub.uploads_until_failure = None
    cli("push", folder, "lab/data", env=hub.environment)
    assert len(hub.uploads) == len(set(hub.uploads)) == len(shards(folder)) + 1  # and the index
    assert hub.repositories["lab/data"].private and hub.repositories["lab/data"].files == files_of(hopper.path)
    assert loaded_digest("hf:lab/data", hub.environment) == hopper.digest
    assert loaded_digest("hf:lab/data", hub.environment | {"HF_HUB_OFFLINE": "1"}) == hopper.digest


def test_nothing_becomes_public_unasked(hub, hopper):
    hub.add("lab/open", {})
    assert "is public" in cli("push", hopper.path, "lab/open", status=2, env=hub.environment).stderr
    assert not hub.repositories["lab/open"].files
    cli("push", hopper.path, "lab/new", "--public", env=hub.environment)
    assert not hub.repositories["lab/new"].private


def test_a_suite_and_an_export(hub, hopper, breakout, tmp_path):
    for name, data in ("hopper", hopper), ("breakout", breakout):
        shutil.copytree(data.path, tmp_path / "suite" / name)
    cli("push", tmp_path / "suite", "lab/suite", env=hub.environment)
    assert loaded_digest("hf:lab/suite/breakout", hub.environment) == breakout.digest
    assert all(path.startswith("breakout/") for path in hub.downloads)
    cli("export", tmp_path / "suite", "--to", "d4rl", "-o", tmp_path / "flat")
    cli("push", tmp_path / "flat", "lab/flat", env=hub.environment)
    assert hub.repositories["lab/flat"].files.keys() == {"hopper.hdf5", "breakout.hdf5", "README.md"}


def test_a_folder_with_anything_else_in_it_is_not_pushed(hub, hopper, tmp_path):
    shutil.copytree(hopper.path, tmp_path / "project/datasets/mine")
    (tmp_path / "project/notes.txt").write_text("private")
    errors = cli("push", tmp_path / "project", "lab/all", status=2, env=hub.environment).stderr
    assert "neither a dataset nor an export" in errors and not hub.repositories


@pytest.mark.slow
def test_a_dataset_may_grow_in_its_repository_but_nothing_may_replace_it(hub, hopper, breakout, tmp_path):
    cli("push", hopper.path, "lab/data", env=hub.environment)
    cli("export", hopper.path, "--to", "minari", "-o", tmp_path / "hopper-v0")
    for other in (breakout.path, tmp_path / "hopper-v0"):
        assert "holds other data" in cli("push", other, "lab/data", status=2, env=hub.environment).stderr
    assert hub.repositories["lab/data"].files == files_of(hopper.path)
    cli("push", tmp_path / "hopper-v0", "lab/minari", env=hub.environment)
    grown = shutil.copytree(hopper.path, tmp_path / "grown")
    summary = cli("collect", grown / "recipe.toml", "-o", grown, "--episodes", 9).stdout
    cli("push", grown, "lab/data", env=hub.environment)
    assert loaded_digest("hf:lab/data", hub.environment) in summary
