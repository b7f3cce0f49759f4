"""A result takes its final name whole, and never in the place of someone else's."""

import errno
import fcntl
import os
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from helpers import cli

import rollpack
from rollpack.dataset.storage.publishing import appearing_whole

WRITER = """
import pathlib, sys
from rollpack.dataset.storage.publishing import appearing_whole
with appearing_whole(pathlib.Path(sys.argv[1])) as path:
    path.write_text("theirs")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def another_run(target):
    """It is halfway through its work, and finishes at the end."""
    with subprocess.Popen([sys.executable, "-c", WRITER, target], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        assert run.stdout.readline()
        yield run


def fall_silent(parent):
    [announcement] = parent.glob(".*/.*.run")
    os.utime(announcement, (0, 0))


def make(path, kind, text):
    file = path if kind == "file" else path / text
    file.parent.mkdir(exist_ok=True)
    file.write_text(text)
    return file


@pytest.mark.parametrize("theirs", ["file", "folder"])
@pytest.mark.parametrize("ours", ["file", "folder"])
def test_what_appears_there_meanwhile_is_kept(tmp_path, ours, theirs):
    with pytest.raises(rollpack.InputError, match="by someone else"), appearing_whole(tmp_path / "out") as path:
        make(path, ours, "ours")
        file = make(tmp_path / "out", theirs, "theirs")
    assert file.read_text() == "theirs" and set(tmp_path.rglob("*")) == {tmp_path / "out", file}


def test_an_empty_folder_that_is_used_meanwhile_is_kept(tmp_path):
    with pytest.raises(rollpack.InputError, match="by someone else"), appearing_whole(tmp_path) as path:
        make(path, "folder", "ours")
        make(tmp_path, "folder", "theirs")
    assert os.listdir(tmp_path) == ["theirs"]


def test_a_live_run_keeps_its_target_and_its_work(hopper, tmp_path):
    with another_run(tmp_path / "out"):
        with pytest.raises(rollpack.InputError, match="Another run is writing"):
            rollpack.export(hopper, tmp_path / "out", "d4rl")
        rollpack.export(hopper, tmp_path / "beside", "d4rl")
    assert (tmp_path / "out").read_text() == "theirs" and sorted(os.listdir(tmp_path)) == ["beside", "out"]


@pytest.mark.parametrize(
    "run_again",
    [
        lambda data, target: data.save(target),
        lambda data, target: rollpack.write(data[:1], target),
        lambda data, target: rollpack.export(data, target, "minari"),
    ],
    ids=["select", "import", "export"],
)
@pytest.mark.parametrize("is_empty_folder", [False, True])
def test_the_next_run_removes_what_a_killed_one_left(hopper, tmp_path, run_again, is_empty_folder):
    if is_empty_folder:
        (tmp_path / "out-v0").mkdir()
    with another_run(tmp_path / "out-v0") as run:
        run.kill()
    assert list(tmp_path.rglob(".*"))
    run_again(hopper, tmp_path / "out-v0")
    assert not list(tmp_path.rglob(".*"))


def test_work_on_another_target_is_removed_only_by_its_own_machine(hopper, tmp_path, monkeypatch):
    with another_run(tmp_path / "killed") as run:
        run.kill()
    fall_silent(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "elsewhere")
        hopper[:1].save(tmp_path / "first")
    assert list(tmp_path.glob(".*"))
    hopper[:1].save(tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_a_suspended_run_keeps_its_work_on_another_target(hopper, tmp_path):
    with another_run(tmp_path / "out"):
        fall_silent(tmp_path)
        hopper[:1].save(tmp_path / "beside")
    assert (tmp_path / "out").read_text() == "theirs"


def test_a_run_on_another_machine_keeps_its_target_until_it_falls_silent(hopper, tmp_path, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "elsewhere")
    with pytest.raises(rollpack.InputError, match="has taken over"), appearing_whole(tmp_path / "out") as path:
        monkeypatch.undo()
        with pytest.raises(rollpack.InputError, match="Another run is writing"):
            hopper[:1].save(tmp_path / "out")
        fall_silent(tmp_path)
        hopper[:1].save(tmp_path / "out")
        path.mkdir(parents=True)
    assert os.listdir(tmp_path) == ["out"] and len(rollpack.load(tmp_path / "out")) == 1


def test_a_file_system_without_locks(hopper, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "no locks")

    monkeypatch.setattr(fcntl, "flock", flock)
    with appearing_whole(tmp_path / "first") as path:
        path.write_text("first")
        hopper[:1].save(tmp_path / "second")
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_into_the_working_folder(hopper, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".git").mkdir()
    cli("select", hopper.path, "-o", ".")
    assert rollpack.load(".").digest == hopper.digest and list(map(str, Path().glob(".*"))) == [".git"]


def test_through_a_link(hopper, tmp_path):
    link = tmp_path / "link"
    link.symlink_to("disk")
    with pytest.raises(rollpack.InputError, match="exists"):
        hopper.save(link)
    (tmp_path / "disk").mkdir()
    hopper.save(link)
    assert link.is_symlink() and rollpack.load(tmp_path / "disk").digest == hopper.digest
