"""`load("hf:...")` gives the files of one commit."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hub_server import files_of

import rollpack

pytestmark = pytest.mark.current

LOAD = """
import sys, rollpack
for line in sys.stdin:
    try:
        print(rollpack.load(line.strip()).digest, flush=True)
    except rollpack.RollpackError as error:
        print(error, flush=True)
"""


@pytest.fixture
def load(hub):
    """Gives the digest, or the error. The client reads its address at import, so it has a process of its own."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", LOAD], env=hub.environment, **pipes) as process:

        def load(reference):
            print(reference, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield load


def replace_content(hub, files):
    commits = hub.repositories["lab/data"].commits
    commits[f"{len(commits):040x}"] = files


def test_a_repository_whose_content_is_replaced(hub, load, hopper, tmp_path):
    copy = Path(hub.environment["HF_HOME"], "rollpack/lab--data@main")
    first, second = hopper[:1].save(tmp_path / "suite/first"), hopper[1:3].save(tmp_path / "second")
    rollpack.export(hopper, tmp_path / "thin/episodes.thin", "thin")
    hub.add("lab/data", files_of(tmp_path / "thin"))
    assert load("hf:lab/data") == hopper.digest
    for data in (first, second):
        replace_content(hub, files_of(data.path))
        assert load("hf:lab/data") == data.digest
        assert {name for name in files_of(copy) if not name.startswith(".")} == files_of(data.path).keys()
    replace_content(hub, files_of(tmp_path / "suite"))
    assert load("hf:lab/data/first") == first.digest and "holds several datasets" in load("hf:lab/data")
    replace_content(hub, files_of(second.path))
    assert "has no task first" in load("hf:lab/data/first")
    del hub.repositories["lab/data"]
    assert "does not exist" in load("hf:lab/data")


def test_a_new_commit_keeps_its_shards_and_the_users_own_files(hub, load, hopper):
    copy = Path(hub.environment["HF_HOME"], "rollpack/lab--data@main")
    hub.add("lab/data", files_of(hopper.path))
    assert load("hf:lab/data") == hopper.digest
    shutil.copy(copy / "README.md", copy / "notes.md")
    hub.downloads.clear()
    hub.repositories["lab/data"].commit({"README.md": b"New"})
    assert load("hf:lab/data") == hopper.digest and (copy / "README.md").read_text() == "New"
    assert (copy / "notes.md").exists() and not any(name.startswith("shards/") for name in hub.downloads)
