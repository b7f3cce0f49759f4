"""An export that cannot finish says so in one line, and leaves nothing behind."""

import shlex
import signal

import numpy as np
import pytest
import synthetic
from helpers import ROLLPACK, cli, start_cli, wait_for, with_mounts

import rollpack
from rollpack.common.signals import handling_stop_signals, postponing_stop_signals
from rollpack.dataset.schema.spaces import Spec

FORMATS = ["minari", "d4rl", "ogbench", *(pytest.param(name, marks=pytest.mark.peers) for name in ("jat", "rlds"))]


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    """Exporting it to Minari takes seconds."""
    folder = tmp_path_factory.mktemp("many")
    layout = synthetic.layout_of(Spec((30,), np.dtype("f4")), Spec((2,), np.dtype("f4")))
    synthetic.write(folder, layout, [5] * 3000, per_shard=3000)
    return folder


@pytest.mark.parametrize("limit", [1, 200])
@pytest.mark.parametrize("name", FORMATS)
def test_a_limit_on_the_size_of_files(many, tmp_path, name, limit):
    prefix = ["sh", "-c", f'ulimit -f {limit}; exec "$@"', "sh"]
    done = cli("export", many, "--to", name, "-o", tmp_path / "x-v0", prefix=prefix, status=1)
    [line] = done.stderr.splitlines()
    assert line.startswith(f"error: Cannot write {tmp_path}/x-v0: ") and "File too large" in line
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", FORMATS)
def test_a_full_disk(many, tmp_path, name):
    export = shlex.join([*ROLLPACK, "export", str(many), "--to", name])
    done = with_mounts(f'mount -t tmpfs -o size=300k none "$0" && {export} -o "$0/x-v0"; echo $?; ls -A "$0"', tmp_path)
    [line] = done.stderr.splitlines()
    assert done.stdout == "1\n" and "No space left on device" in line


@pytest.mark.parametrize("command", ["import", "select"])
def test_a_full_disk_while_a_dataset_is_made(many, tmp_path, tmp_path_factory, command):
    source = tmp_path_factory.mktemp("source") / "flat.hdf5" if command == "import" else many
    if command == "import":
        rollpack.export(many, source, "d4rl")
    line = shlex.join([*ROLLPACK, command, str(source)])
    done = with_mounts(f'mount -t tmpfs -o size=300k none "$0" && {line} -o "$0/x"; echo $?; ls -A "$0"', tmp_path)
    [error] = done.stderr.splitlines()
    assert done.stdout == "1\n" and "No space left on device. Nothing was left behind" in error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("sizes", [[0], pytest.param(range(100_000, 500_000, 100_000), marks=pytest.mark.slow)])
def test_a_signal(many, tmp_path, number, sizes):
    for size in sizes:
        process = start_cli("export", many, "--to", "minari", "-o", tmp_path / "x-v0")
        wait_for(lambda size=size: any(path.stat().st_size >= size for path in tmp_path.rglob("*.hdf5")))
        process.send_signal(number)
        assert process.communicate(timeout=60) == ("", "Stopped.\n") and process.returncode == 128 + number
        assert not list(tmp_path.iterdir())


def test_a_postponed_signal_is_never_lost():
    handled = []
    with handling_stop_signals(lambda number, _: handled.append(number)):
        with postponing_stop_signals() as deliver:
            signal.raise_signal(signal.SIGTERM)
            assert handled == []
            deliver()
            signal.raise_signal(signal.SIGINT)
            assert handled == [signal.SIGTERM]
        assert handled == [signal.SIGTERM, signal.SIGINT]
