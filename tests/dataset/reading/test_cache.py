"""`load(cache=...)` gives the batches that plain reading gives, whatever happens to its folder."""

import errno
import fcntl
import itertools
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import synthetic
import torch
from helpers import assert_same, shards, wait_for, with_mounts
from hypothesis import example, given, settings

import rollpack
from rollpack.common.trees import leaves, map_leaves
from rollpack.dataset.reading import cache as cache_module
from rollpack.dataset.reading.cache import CacheFolder

LENGTHS = [1, 2, 7, 30, 10, 4, 19]
VECTORS = synthetic.layout_of(synthetic.VECTOR)
DERIVED = ["returns_to_go", "tail_discounts", "terminations", "previous_actions", "final_observations", "infos"]
SAMPLERS = {
    "transitions": lambda data: data.sampler(16, seed=1, n_step=3, batches=3),
    "goals": lambda data: data.sampler(16, goals="geometric", random_goals=0.3, batches=3),
    "priorities": lambda data: data.sampler(16, priorities=np.arange(data.total_steps), batches=3),
    "derived": lambda data: data.sampler(16, columns=DERIVED, batches=3),
    "another gamma": lambda data: data.sampler(16, columns=DERIVED, gamma=0.5, batches=3),
    "clipped": lambda data: data.sampler(16, columns=DERIVED, clip_rewards=True, batches=3),
    "lost lives": lambda data: data.sampler(16, columns=DERIVED, life_loss_terminal=True, batches=3),
    "windows": lambda data: data.windows(4, length=5, history=2, end="pad", batches=3),
    "pass": lambda data: data.windows(8, length=4, stride=3, end="tile"),
    "episodes": lambda data: data.episode_sampler(3, batches=3),
}
VIEWS = {
    "whole": lambda data: data,
    "reversed": lambda data: data[::-1],
    "selected": lambda data: data.best(50).select(["observations", "rewards"]),
    "joined": lambda data: data[4:].join(data[:4]),
    "joined the other way": lambda data: data[:4].join(data[4:]),
    "with repeats": lambda data: data[[3, 3]].join(data[[2]]),
}
KEY, OTHER_KEY = "0" * 64, "1" * 64
CHECKSUM_BYTES = 4


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vectors")
    synthetic.write(folder, VECTORS, LENGTHS)
    return folder


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "deep" / "cache"


def batches(data):
    return tuple(data.sampler(64, batches=2))


def files_in(cache):
    """Rewriting a file would change its inode or its time."""
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.glob("*.rows")}


def assert_as_without_cache(folder, cache):
    assert_same(batches(rollpack.load(folder, cache=cache)), batches(rollpack.load(folder)))


def test_every_sampler_of_every_view_gives_the_same_batches_and_then_needs_no_shard(folder, cache, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    for shard in shards(copy):
        shard.write_bytes(bytes(shard.stat().st_size))
    plain = rollpack.load(folder)
    first, later = (rollpack.load(path, memory=0, cache=cache) for path in (folder, copy))
    for view, make in itertools.product(VIEWS.values(), SAMPLERS.values()):
        expected = tuple(make(view(plain)))
        assert_same(tuple(make(view(first))), expected)
        assert_same(tuple(make(view(later))), expected)


@settings(max_examples=15)
@given(synthetic.any_layout)
@example(VECTORS.with_stacked_observations(3))
def test_any_layout_gives_the_same_batches(layout):
    with tempfile.TemporaryDirectory() as scratch:
        synthetic.write(Path(scratch, "data"), layout, [1, 5, 3, 2])
        assert_as_without_cache(Path(scratch, "data"), Path(scratch, "cache"))


def test_views_and_joins_of_a_whole_dataset_add_no_files(folder, cache):
    data = rollpack.load(folder, cache=cache)
    batches(data)
    before = files_in(cache)
    train, test = data.split(0.5)
    for view in (train, test.join(train), rollpack.load(folder).join(data, allow_repeats=True)):
        batches(view)
    assert len(before) == 5 and files_in(cache) == before


def test_images_stay_out_of_the_cache_and_cause_no_warning(tmp_path, cache, caplog):
    images = {name: synthetic.Spec((32, 32), np.dtype(name)) for name in ("uint8", "float32")}
    synthetic.write(tmp_path / "data", synthetic.layout_of(images), LENGTHS)
    expected = batches(rollpack.load(tmp_path / "data", memory=5000))
    assert_same(batches(rollpack.load(tmp_path / "data", memory=0, cache=cache)), expected)
    assert sum(path.stat().st_size - CHECKSUM_BYTES for path in files_in(cache)) == sum(LENGTHS) * (8 + 4 + 1 + 1)
    assert not caplog.records


def written(folder, dtype, infos):
    """It has one episode of three steps."""
    ends = np.array([False, False, True])
    episode = {"observations": np.arange(4, dtype=dtype)[:, None] / 3, "actions": np.arange(3), "rewards": np.ones(3)}
    return rollpack.write([episode | {"terminations": ends, "truncations": ends, "infos": infos}], folder)


def test_a_join_that_widens_columns_has_files_of_its_own(tmp_path, cache):
    narrow = written(tmp_path / "narrow", "f4", {"tag": np.array(["a", "b", "c"])})
    wide = written(tmp_path / "wide", "f8", {"tag": np.array(["long", "longer", ""])})
    cached = rollpack.load(narrow.path, cache=cache)
    for view in (lambda data: data, lambda data: data.join(wide), lambda data: wide.join(data)):
        found, expected = (next(view(data).sampler(32, columns=["observations", "infos"])) for data in (cached, narrow))
        assert_same(found, expected)


def test_datasets_of_one_digest_but_other_dtypes_are_kept_apart(tmp_path, cache):
    both = [written(tmp_path / dtype, "f4", {"count": np.arange(3, dtype=dtype)}) for dtype in ("i8", "f8")]
    assert both[0].digest == both[1].digest
    for data in both:
        cached = rollpack.load(data.path, cache=cache)
        assert_same(next(cached.sampler(8, columns=["infos"])), next(data.sampler(8, columns=["infos"])))


def test_a_dataset_that_is_grown_or_replaced_is_not_served_old_data(tmp_path, cache):
    folder = tmp_path / "data"
    settings = {"env.max_episode_steps": 5}  # The replacement then has columns of the very same sizes.
    for episodes in (2, 3):
        data = rollpack.collect("random", folder, env="Pendulum-v1", episodes=episodes, workers=1, settings=settings)
        assert_as_without_cache(folder, cache)
    columns = ("observations", "actions", "rewards", "terminations", "truncations")
    episodes = [{name: getattr(episode, name) for name in columns} for episode in data]
    for factor in (2, 3):
        shutil.rmtree(folder)
        rollpack.write([episode | {"rewards": episode["rewards"] * factor} for episode in episodes], folder)
        assert_as_without_cache(folder, cache)


def test_an_altered_shard_is_not_unpacked_even_without_checksums(folder, cache, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    shard = shards(copy)[0]
    shard.write_bytes(shard.read_bytes()[:-1] + bytes([shard.read_bytes()[-1] ^ 1]))
    with pytest.raises(rollpack.DatasetError, match="SHA-256"):
        rollpack.load(copy, cache=cache, checksums=False).sampler(4)
    assert {path.suffix for path in cache.iterdir()} == {".lock"}


def flip_a_bit(path, position):
    with path.open("r+b") as file:
        [byte] = os.pread(file.fileno(), 1, position)
        os.pwrite(file.fileno(), bytes([byte ^ 1]), position)


DAMAGE = {
    "removed": os.remove,
    "emptied": lambda path: os.truncate(path, 0),
    "truncated": lambda path: os.truncate(path, path.stat().st_size - 1),
    "extended": lambda path: os.truncate(path, path.stat().st_size + 1),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "first bit": lambda path: flip_a_bit(path, 0),
    "last bit": lambda path: flip_a_bit(path, path.stat().st_size - CHECKSUM_BYTES - 1),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_unpacked_again(folder, cache, damage, monkeypatch):
    monkeypatch.setattr(cache_module, "_READ_BYTES", 50)  # Checking a file then takes several reads.
    batches(rollpack.load(folder, cache=cache))
    contents = {path: path.read_bytes() for path in files_in(cache)}
    assert len(contents) == 5
    for path in contents:
        DAMAGE[damage](path)
    assert_as_without_cache(folder, cache)
    assert {path: path.read_bytes() for path in files_in(cache)} == contents


def blocks_of(content):
    return lambda: [np.frombuffer(content, "u1")]


def test_a_sound_file_under_another_key_is_not_served(cache):
    CacheFolder(cache).mapped(KEY, 3, blocks_of(b"abc"))
    shutil.copy(cache / f"{KEY}.rows", cache / f"{OTHER_KEY}.rows")
    assert CacheFolder(cache).mapped(OTHER_KEY, 3, blocks_of(b"xyz")) == b"xyz"


def test_a_pickle_checks_again_only_the_files_that_have_changed(folder, cache, monkeypatch):
    data = rollpack.load(folder, cache=cache)
    expected = batches(data)
    has_right_checksum, checked_keys = cache_module._has_right_checksum, set()

    def noting_the_key(file, key, size):
        checked_keys.add(key)
        return has_right_checksum(file, key, size)

    monkeypatch.setattr(cache_module, "_has_right_checksum", noting_the_key)
    damaged = min(files_in(cache))
    before = damaged.stat()
    flip_a_bit(damaged, 0)

    def hide_the_write():
        os.utime(damaged, ns=(before.st_atime_ns, before.st_mtime_ns))
        return damaged.stat().st_ctime_ns != before.st_ctime_ns

    wait_for(hide_the_write)  # A file system's clock moves in ticks.
    assert_same(batches(pickle.loads(pickle.dumps(data))), expected)
    assert checked_keys == {damaged.stem}


def test_changing_a_batch_or_an_episode_leaves_the_cache_alone(folder, cache):
    data = rollpack.load(folder, cache=cache)
    for array in [*leaves(batches(data)), data[3].observations, data[3].rewards]:
        assert type(array) is np.ndarray
        array[...] = 1
    assert_same(batches(data), batches(rollpack.load(folder)))


def test_a_pickle_has_no_mapped_data_and_outlives_the_working_folder(tmp_path, monkeypatch):
    synthetic.write(tmp_path / "data", VECTORS, [20_000])
    monkeypatch.chdir(tmp_path)
    data = rollpack.load("data", cache="cache")
    sampler = data[:1].sampler(4)
    expected, pickled = sampler[0], pickle.dumps((data, sampler))
    assert len(pickled) < 10_000
    monkeypatch.chdir(tmp_path / "data")
    assert_same(pickle.loads(pickled)[1][0], expected)
    assert not (tmp_path / "data/cache").exists()


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_the_workers_of_a_data_loader_read_the_cache_alone(folder, cache, tmp_path, context):
    copy = shutil.copytree(folder, tmp_path / "copy")
    options = {"columns": ["observations", "returns_to_go"], "batches": 4}
    sampler = rollpack.load(copy, memory=0, cache=cache)[1:].sampler(8, **options)
    before = files_in(cache)
    shutil.rmtree(copy)
    loader = torch.utils.data.DataLoader(sampler, batch_size=None, num_workers=2, multiprocessing_context=context)
    found = map_leaves(lambda tensor: tensor.numpy(), tuple(loader))
    assert_same(found, tuple(rollpack.load(folder)[1:].sampler(8, **options)))
    assert files_in(cache) == before


@pytest.mark.parametrize("context", ["fork", "spawn"])
@pytest.mark.slow
def test_the_workers_of_a_data_loader_hold_no_copy(folder, cache, context):
    sampler = rollpack.load(folder, cache=cache).sampler(8, columns=["observations"], batches=4)
    loader = torch.utils.data.DataLoader(
        sampler, batch_size=None, num_workers=2, multiprocessing_context=context, persistent_workers=True
    )
    assert [bool(batch["observations"].any()) for batch in loader] == [True] * 4
    # Only workers that map the file itself can see it change.
    for path in files_in(cache):
        with path.open("r+b") as file:
            file.write(bytes(path.stat().st_size))
    assert [bool(batch["observations"].any()) for batch in loader] == [False] * 4


RANK = """
import sys, rollpack
from rollpack.dataset.reading.cache import CacheFolder

write = CacheFolder._write
def noting_the_key(folder, key, blocks):
    print(key, file=sys.stderr)
    write(folder, key, blocks)
CacheFolder._write = noting_the_key

data = rollpack.load(sys.argv[1], cache=sys.argv[2])
print("ready", flush=True)
rank = int(input())
print(next(data.sampler(8, rank=rank, world_size=4))["observations"].tolist())
"""


def test_ranks_that_start_together_unpack_each_column_once(folder, cache):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    ranks = [subprocess.Popen([sys.executable, "-c", RANK, folder, cache], text=True, **pipes) for _ in range(4)]
    for process in ranks:
        assert process.stdout.readline() == "ready\n"
    for rank, process in enumerate(ranks):
        print(rank, file=process.stdin, flush=True)
    written_keys = []
    for process, expected in zip(ranks, rollpack.load(folder).sampler(8, batches=4), strict=True):
        output, errors = process.communicate()
        assert output.strip() == str(expected["observations"].tolist()), errors
        written_keys += errors.split()
    assert sorted(written_keys) == sorted(path.stem for path in files_in(cache))


STALLED_WRITER = """
import sys, pathlib, numpy
from rollpack.dataset.reading.cache import CacheFolder

def blocks():
    yield numpy.ones(100_000, "u1")
    print("halfway", flush=True)
    input()
    yield numpy.ones(100_000, "u1")

CacheFolder(pathlib.Path(sys.argv[1])).mapped(sys.argv[2], 200_000, blocks)
"""
ONES = bytes([1]) * 200_000


@contextmanager
def stalled_writer(cache, key):
    """A process that has written half of `ONES`, and writes the rest once it is given a line."""
    command = [sys.executable, "-c", STALLED_WRITER, cache, key]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        try:
            assert writer.stdout.readline() == b"halfway\n"
            yield writer
        finally:
            writer.kill()


def test_a_file_appears_only_when_it_is_whole_and_other_writers_leave_it_alone(cache):
    with stalled_writer(cache, KEY) as writer:
        assert not files_in(cache)
        assert CacheFolder(cache).mapped(OTHER_KEY, 3, blocks_of(b"abc")) == b"abc"
        writer.communicate(b"\n")
        assert writer.returncode == 0
    assert CacheFolder(cache).mapped(KEY, len(ONES), blocks_of(b"not needed")) == ONES


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_waiting_process_takes_over_only_if_the_writer_is_killed(cache, monkeypatch, is_killed):
    flock, is_waiting = fcntl.flock, threading.Event()

    def announcing(*arguments):
        is_waiting.set()
        flock(*arguments)

    monkeypatch.setattr(fcntl, "flock", announcing)
    own_content = bytes([2]) * len(ONES)  # It differs, to show who wrote the file.
    with ThreadPoolExecutor(1) as pool, stalled_writer(cache, KEY) as writer:
        waiting = pool.submit(CacheFolder(cache).mapped, KEY, len(ONES), blocks_of(own_content))
        assert is_waiting.wait(120)
        if is_killed:
            writer.kill()
        else:
            writer.communicate(b"\n")
        assert waiting.result() == (own_content if is_killed else ONES)
    assert not list(cache.glob("*.tmp"))


def test_the_leftovers_of_killed_writers_do_not_pile_up(folder, cache):
    for key in (KEY, KEY, OTHER_KEY):
        with stalled_writer(cache, key):
            pass
        [leftover] = cache.glob("*.tmp")
        assert leftover.name.startswith(key) and not files_in(cache)
    (cache / "notes.tmp").touch()
    assert_as_without_cache(folder, cache)
    assert list(cache.glob("*.tmp")) == [cache / "notes.tmp"]


def test_only_unpacking_needs_locks(folder, cache, tmp_path, monkeypatch):
    def refuse_to_lock(*_arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    batches(rollpack.load(folder, cache=cache))
    monkeypatch.setattr(fcntl, "flock", refuse_to_lock)
    assert_as_without_cache(folder, cache)
    with pytest.raises(rollpack.RollpackError, match="No locks available"):
        batches(rollpack.load(folder, cache=tmp_path / "empty"))


SAMPLE = """
import sys, rollpack
data = rollpack.load(sys.argv[1], cache=sys.argv[2])
for columns in (["actions"], ["observations"]):
    try:
        print(next(data.sampler(4, columns=columns))[columns[0]].tolist())
    except rollpack.RollpackError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("mount", "cause"),
    [
        ('mount -t tmpfs -o size=400k none "$0/cache"', "No space left on device"),
        ('mount --bind "$0/cache" "$0/cache" && mount -o remount,bind,ro "$0/cache"', "Read-only file system"),
    ],
    ids=["full", "read-only"],
)
def test_a_disk_that_takes_no_more_serves_what_it_has_and_names_the_cause(tmp_path, mount, cause):
    synthetic.write(tmp_path / "data", VECTORS, [20_000])
    data = rollpack.load(tmp_path / "data", cache=tmp_path / "cache")
    expected = next(data.sampler(4, columns=["actions"]))["actions"].tolist()
    (tmp_path / "sample.py").write_text(SAMPLE)
    sample = f'{sys.executable} "$0/sample.py" "$0/data" "$0/cache"'
    done = with_mounts(f'{mount} && {sample} && ls -A "$0/cache"', tmp_path)
    assert done.returncode == 0, done.stderr
    actions, error, *names = done.stdout.splitlines()
    assert actions == str(expected)
    assert [name.rpartition(".")[2] for name in names if not name.endswith(".lock")] == ["rows"] * 4
    assert f"240,012 bytes in the cache {tmp_path / 'cache'}: {cause}" in error


def test_a_cache_must_be_a_folder(folder):
    for cache, message in [(True, "path of a folder"), ("", "empty"), (folder / "index.h5", "is not a folder")]:
        with pytest.raises(rollpack.InputError, match=message):
            rollpack.load(folder, cache=cache)


def test_slow_sampling_is_explained_once(folder, caplog):
    data = rollpack.load(folder, memory=1100)
    data.observation_statistics()
    next(data.sampler(4, columns=["rewards"]))
    assert not caplog.records
    batches(data)
    for again in (data, data[:3], data[:3].join(data[3:]), pickle.loads(pickle.dumps(data))):
        batches(again)
    [message] = caplog.messages
    assert "memory=1,100 has no room for observations" in message and "cache=" in message


def test_a_derived_column_beyond_memory_is_explained_too(folder, caplog):
    data = rollpack.load(folder, memory=sum(LENGTHS) * (4 + 1 + 1))
    data.sampler(4, columns=["returns_to_go"])
    [message] = caplog.messages
    assert "returns_to_go" in message


SLOW_LOADER = """
import sys, rollpack, torch
sampler = rollpack.load(sys.argv[1], memory=0).sampler(4, batches=4)
print(len(list(torch.utils.data.DataLoader(sampler, batch_size=None, num_workers=2, multiprocessing_context="spawn"))))
"""


@pytest.mark.slow
def test_a_script_with_workers_shows_the_warning_once(folder):
    done = subprocess.run([sys.executable, "-c", SLOW_LOADER, folder], capture_output=True, text=True)
    assert done.stdout == "4\n" and done.stderr.count("Sampling will be slow") == 1
