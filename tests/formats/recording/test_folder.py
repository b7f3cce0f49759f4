"""What a recording leaves in its folder, however its run ends."""

import errno
import gc
import multiprocessing
import os
import pickle
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import gymnasium
import numpy as np
import pytest
from helpers import ROOT, cli, info, shards, snapshot, wait_for, with_mounts
from recorded_envs import Diarist, assert_as_in_diaries, play
from wayward_envs import Ticker

import rollpack
from rollpack.dataset.storage import publishing, recording_writer
from rollpack.dataset.storage.shard import Shard
from rollpack.dataset.storage.verify import verify
from rollpack.errors import CollectionError, DatasetError, InputError
from rollpack.formats.hub.push import push
from rollpack.formats.recording import writer_thread

PLAYING = f"""
import os, sys, time
sys.path.append({str(ROOT / "tests/support")!r})
import gymnasium, rollpack
from recorded_envs import play
env = play(rollpack.record(gymnasium.make("Pendulum-v1", max_episode_steps=10), sys.argv[1]), 35)
"""
# It prints the number of shards just before h5py shuts down, by when all writing must be over.
BEFORE_H5PY_EXITS = """
import atexit, multiprocessing.util, h5py
atexit.register(lambda: print(len(os.listdir(sys.argv[1] + "/shards"))))
"""


def pendulum(**kwargs):
    return gymnasium.make("Pendulum-v1", **{"max_episode_steps": 10, **kwargs})


@pytest.fixture
def hasty(monkeypatch):
    monkeypatch.setattr(writer_thread, "SAVE_AFTER_SECONDS", 0)
    monkeypatch.setattr(writer_thread, "_PAUSE_SECONDS", 0.005)


def add_episode(env, folder):
    """Plays one episode of `pendulum`, and waits until it is on disk."""
    count = len(rollpack.load(folder))
    play(env, 10)
    wait_for(lambda: len(rollpack.load(folder)) > count)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The folder of a run that stood idle after three and a half episodes, until it was killed."""
    folder = tmp_path_factory.mktemp("killed") / "data"
    with subprocess.Popen([sys.executable, "-c", PLAYING + "time.sleep(600)", folder]) as process:
        try:
            wait_for(lambda: shards(folder))
        finally:
            process.kill()
    return folder


def test_a_killed_run_leaves_an_ordinary_dataset(killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "data")
    data = rollpack.load(folder)
    assert data.complete and data.run_steps.tolist() == [10, 20, 30]
    assert next(data.sampler(4))["next_observations"].shape == (4, 3)
    assert data.make_env().reset(seed=0)[0].tolist() == data[0].observations[0].tolist()
    rollpack.export(folder, tmp_path / "out-v0")
    imported = rollpack.import_dataset(tmp_path / "out-v0", tmp_path / "imported")
    assert imported.digest == data.digest and imported.run_steps.tolist() == [10, 20, 30]
    saved = data[data.run_steps <= 25][::-1].save(tmp_path / "early")
    assert saved.run_steps.tolist() == [20, 10]
    with pytest.raises(InputError, match="has not been closed"):
        push(folder, "someone/data", public=False)
    assert "brought up to date" in verify(folder).notes[0]
    assert data.digest in (folder / "README.md").read_text() and not verify(folder).notes


@pytest.mark.slow
def test_the_commands_take_what_a_killed_run_has_left(killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "data")
    assert {key: info(folder)[key] for key in ("steps", "env")} == {"steps": 30, "env": "Pendulum-v1"}
    assert "rollpack.record" in cli("info", folder).stdout
    cli("report", folder, "-o", tmp_path / "page.html")
    assert "sound (3 episodes" in cli("verify", folder).stdout


def test_a_later_run_adds_to_it_and_leaves_its_shards_alone(killed, tmp_path):
    folder = shutil.copytree(killed, tmp_path / "data")
    before = rollpack.load(folder)
    for _ in range(2):
        play(rollpack.record(pendulum(), folder, compression="zstd"), 12).close()
    data = rollpack.load(folder)
    assert data.run_steps.tolist() == [10, 20, 30, 40, 42, 52, 54] and [each.id for each in data] == list(range(7))
    assert data[:3].digest == before.digest and before[2].observations.shape == (11, 3)
    assert not verify(folder).problems and not list(folder.glob(".*"))
    (folder / "manifest.json").unlink()
    assert rollpack.load(folder).digest == data.digest
    shards(folder)[0].unlink()
    assert not rollpack.load(folder).complete


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("", 0),
        pytest.param("raise ValueError", 1, marks=pytest.mark.slow),
        pytest.param("os.kill(os.getpid(), 2); time.sleep(60)", -signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("os.fork() and os.wait()", 0, marks=pytest.mark.slow),
    ],
)
def test_a_script_that_does_not_close_it(tmp_path, ending, status):
    done = subprocess.run([sys.executable, "-c", BEFORE_H5PY_EXITS + PLAYING + ending, tmp_path], capture_output=True)
    assert done.returncode == status and done.stdout.split()[-1] == b"1"
    assert rollpack.load(tmp_path).lengths.tolist() == [10, 10, 10, 5]
    assert len(shards(tmp_path)) == 1 and not verify(tmp_path).notes


def test_a_worker_that_is_terminated_as_its_script_ends(tmp_path):
    has_played = multiprocessing.get_context("fork").Event()

    def in_worker():
        _env = play(rollpack.record(pendulum(), tmp_path), 15)
        has_played.set()
        time.sleep(60)

    worker = multiprocessing.get_context("fork").Process(target=in_worker, daemon=True)
    worker.start()
    has_played.wait(60)
    worker.terminate()
    worker.join()
    assert rollpack.load(tmp_path).lengths.tolist() == [10, 5]


def test_an_environment_that_is_dropped_finishes_its_dataset(tmp_path):
    play(rollpack.record(pendulum(), tmp_path), 5)
    gc.collect()
    play(rollpack.record(pendulum(), tmp_path), 3).close()
    assert rollpack.load(tmp_path).lengths.tolist() == [5, 3]


def test_small_shards_are_replaced_as_the_run_goes_on(tmp_path, hasty, monkeypatch):
    monkeypatch.setattr(recording_writer, "MOST_RECENT_SHARDS", 2)
    monkeypatch.setattr(recording_writer, "SHARD_BYTES", 6000)  # Five episodes make a shard.
    env = rollpack.record(pendulum(), tmp_path)
    add_episode(env, tmp_path)
    early = rollpack.load(tmp_path)
    for count in (2, 1, 2, 1, 2):
        add_episode(env, tmp_path)
        wait_for(lambda count=count: len(shards(tmp_path)) == count)
    assert verify(tmp_path).notes == ["It is still being recorded."]
    with pytest.raises(DatasetError, match="load it again"):
        early[0]
    env.close()
    assert [path.name[:9] for path in shards(tmp_path)] == ["000000000", "000000005"]
    assert rollpack.load(tmp_path).lengths.tolist() == [10] * 6


def test_a_kill_before_the_small_shards_are_removed_doubles_no_episode(tmp_path, hasty):
    env = rollpack.record(pendulum(), tmp_path / "data")
    add_episode(env, tmp_path / "data")
    copy = shutil.copytree(tmp_path / "data", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    play(env, 10).close()
    shutil.copy(*shards(tmp_path / "data"), copy / "shards")
    assert rollpack.load(copy).digest == rollpack.load(tmp_path / "data").digest and not verify(copy).problems


def test_a_run_that_verify_took_for_killed_keeps_the_shards_that_are_now_listed(tmp_path, hasty, monkeypatch):
    monkeypatch.setattr(recording_writer, "MOST_RECENT_SHARDS", 1)
    env = rollpack.record(pendulum(), tmp_path)
    add_episode(env, tmp_path)
    os.utime(next(tmp_path.glob(".*.run")), (0, 0))
    assert "brought up to date" in verify(tmp_path).notes[0]
    add_episode(env, tmp_path)
    env.close()
    assert len(rollpack.load(tmp_path)) == 2 and len(shards(tmp_path)) == 2


def test_it_opens_even_as_its_small_shards_are_replaced(tmp_path, hasty, monkeypatch):
    env = rollpack.record(pendulum(), tmp_path)
    add_episode(env, tmp_path)
    check_size = Shard.check_size

    def close_first(shard):
        monkeypatch.setattr(Shard, "check_size", check_size)
        env.close()
        check_size(shard)

    monkeypatch.setattr(Shard, "check_size", close_first)
    assert rollpack.load(tmp_path)[0].length == 10


def test_a_recording_without_episodes_opens_and_binds_nothing(tmp_path):
    rollpack.record(pendulum(), tmp_path).close()
    assert len(rollpack.load(tmp_path)) == 0 and not verify(tmp_path).problems
    play(rollpack.record(Ticker(), tmp_path, authors="Ada", license="MIT"), 3).close()
    assert len(rollpack.load(tmp_path)) == 1 and "authors: Ada" in (tmp_path / "README.md").read_text()


def test_a_folder_that_holds_something_else_is_refused_and_untouched(tmp_path):
    recorded, notes = tmp_path / "recorded", tmp_path / "notes"
    play(rollpack.record(pendulum(), recorded), 10).close()
    collected = shutil.copytree(ROOT / "tests/dataset/frozen/v1/hopper", tmp_path / "collected")
    selected = rollpack.load(recorded).save(tmp_path / "selected").path
    notes.mkdir()
    (notes / "README.md").write_text("Mine.")
    before = snapshot(tmp_path)
    for env, folder, message in [
        (Ticker(), recorded, r"with the spaces float32\[3\] -> float32\[1\], and this run has float64\[1\]"),
        (pendulum(g=2.0), recorded, "with the arguments .*'g': 2.0"),
        (pendulum(max_episode_steps=9), recorded, "with the time limit 10, and this run has 9"),
        (pendulum(), collected, "holds a dataset that was not recorded"),
        (pendulum(), selected, "holds a dataset that was not recorded"),
        (pendulum(), notes, "is not a recording, and is not empty"),
        (pendulum(), notes / "README.md", "is a file"),
    ]:
        with pytest.raises(InputError, match=message):
            rollpack.record(env, folder)
    with pytest.raises(InputError, match="other authors"):
        rollpack.record(pendulum(), recorded, authors=["Ada"])
    with pytest.raises(InputError, match="cannot grow"):
        rollpack.collect("random", recorded, env="Pendulum-v1")
    with pytest.raises(InputError, match="no run_steps"):
        rollpack.load(collected).run_steps  # noqa: B018
    assert snapshot(tmp_path) == before


def test_settings_are_compared_even_where_make_env_cannot_make_the_environment(tmp_path):
    def record(kind, wrapper=gymnasium.wrappers.TransformReward, **kwargs):
        env = kind([lambda: wrapper(pendulum(**kwargs), lambda reward: reward)])
        try:
            play(rollpack.record(env, tmp_path), 3).close()
        finally:
            env.close()

    record(gymnasium.vector.SyncVectorEnv)
    with pytest.raises(InputError, match="with the arguments"):
        record(gymnasium.vector.SyncVectorEnv, g=2.0)
    with pytest.raises(InputError, match=r"with the wrappers \['TransformReward'\], and this run has \[\]"):
        record(gymnasium.vector.AsyncVectorEnv, lambda env, _function: env)
    record(gymnasium.vector.AsyncVectorEnv)
    assert rollpack.load(tmp_path).lengths.tolist() == [3, 3]


def test_a_second_recorder_a_copy_and_a_fork_are_refused(tmp_path):
    bare = Diarist()
    env = play(rollpack.record(bare, tmp_path / "data"), 4)
    with pytest.raises(InputError, match="Another run is writing"):
        rollpack.record(Diarist(), tmp_path / "data")
    with pytest.raises(InputError, match="cannot be copied or pickled"):
        pickle.dumps(env)

    def in_child():
        with pytest.raises(InputError, match="belongs to the process that this one was forked from"):
            env.reset()
        env.close()
        global unclosed
        unclosed = play(rollpack.record(Ticker(), tmp_path / "of_child"), 4)

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    play(env, 4).close()
    assert child.exitcode == 0 and rollpack.load(tmp_path / "of_child").lengths.tolist() == [3, 1]
    assert_as_in_diaries(rollpack.load(tmp_path / "data"), [bare.diary])


def test_a_run_whose_folder_was_taken_over_writes_nothing_more(tmp_path):
    env = play(rollpack.record(pendulum(), tmp_path), 10)
    next(tmp_path.glob(".*.run")).unlink()
    with pytest.raises(CollectionError, match="another run has taken it over"):
        env.close()
    assert not shards(tmp_path)


def test_a_failure_to_write_is_raised_by_every_later_call(tmp_path, hasty, monkeypatch):
    bare = pendulum()
    env = rollpack.record(bare, tmp_path)
    add_episode(env, tmp_path)
    writers, closings = [], []

    def fail(*_):
        writers.append(threading.current_thread())
        raise OSError(errno.EIO, "")

    monkeypatch.setattr(publishing, "write_file", fail)
    bare.close = lambda: closings.append(True)
    for call in (lambda: wait_for(lambda: not play(env, 10)), env.reset, env.close):
        with pytest.raises(CollectionError, match=r"Input/output error\. The episodes that were written are kept"):
            call()
    assert closings and threading.current_thread() not in writers
    assert len(rollpack.load(tmp_path)) == 1


def test_steps_wait_for_a_disk_that_hangs(tmp_path, hasty, monkeypatch):
    monkeypatch.setattr(writer_thread, "_LONGEST_ROUND_SECONDS", 0)
    env = rollpack.record(pendulum(), tmp_path)
    hangs, disk, write_file = threading.Event(), threading.Event(), publishing.write_file

    def write_slowly(*arguments):
        hangs.set()
        disk.wait()
        write_file(*arguments)

    monkeypatch.setattr(publishing, "write_file", write_slowly)
    player = threading.Thread(target=lambda: play(env, 10) and hangs.wait() and play(env, 20))
    player.start()
    assert hangs.wait(60)
    player.join(0.5)
    has_waited = player.is_alive()
    disk.set()
    player.join()
    env.close()
    assert has_waited and rollpack.load(tmp_path).lengths.tolist() == [10] * 3


@pytest.mark.slow
def test_a_full_disk(tmp_path):
    script = PLAYING + "env.close()\nenv = play(rollpack.record(env.env, sys.argv[1]), 10_000)\nenv.close()"
    python = shlex.quote(sys.executable)
    done = with_mounts(
        f'mount -t tmpfs -o size=200k none "$0" && {python} -c {shlex.quote(script)} "$0"; '
        f'echo $?; {python} -m rollpack verify "$0"',
        tmp_path,
    )
    assert "No space left on device" in done.stderr.splitlines()[-1]
    assert done.stdout.startswith("1\n") and "sound (" in done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_an_episode_that_is_larger_than_the_memory_that_it_may_take(tmp_path, dtype):
    class Noise(Ticker):
        def observe(self):
            return np.roll(noise, self.steps)

    noise = np.frombuffer(np.random.default_rng(0).bytes(2**20), dtype).reshape(512, -1)
    bare = Noise(length=400)
    bare.observation_space = gymnasium.spaces.Box(0, 255, noise.shape, dtype)
    tracemalloc.start()
    try:
        play(rollpack.record(bare, tmp_path, compression="zstd"), 400).close()
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    last = next(rollpack.load(tmp_path).sampler(1, where="last"))["next_observations"]
    assert last.tobytes() == np.roll(noise, 400).tobytes() and peak < 200 * 2**20
