"""`load(cache=...)` gives the batches that plain reading gives, whatever happens to its folder."""

import errno
import fcntl
import itertools
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import synthetic
import torch
from helpers import assert_same, shards, with_mounts

import rollpack
from rollpack.common.trees import leaves, map_leaves
from rollpack.dataset.reading.cache_folder import mapped_file
from rollpack.dataset.storage.shard import Shard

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
KEY = "0" * 64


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
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in cache.rglob("*") if path.is_file()}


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


def test_views_and_joins_of_a_whole_dataset_add_no_files(folder, cache):
    data = rollpack.load(folder, cache=cache)
    batches(data)
    before = files_in(cache)
    train, test = data.split(0.5)
    for view in (train, test.join(train), rollpack.load(folder).join(data)):
        batches(view)
    assert len(before) == 5 and files_in(cache) == before


def test_images_stay_out_of_the_cache_and_cause_no_warning(tmp_path, cache, caplog):
    images = {name: synthetic.Spec((32, 32), np.dtype(name)) for name in ("uint8", "float32")}
    synthetic.write(tmp_path / "data", synthetic.layout_of(images), LENGTHS)
    expected = batches(rollpack.load(tmp_path / "data", memory=5000))
    assert_same(batches(rollpack.load(tmp_path / "data", memory=0, cache=cache)), expected)
    assert sum(path.stat().st_size for path in files_in(cache)) == sum(LENGTHS) * (8 + 4 + 1 + 1)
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
    assert os.listdir(cache) == []


@pytest.mark.parametrize("damage", [lambda path: os.truncate(path, 7), lambda path: os.truncate(path, 0), os.remove])
def test_a_damaged_file_is_unpacked_again(folder, cache, damage):
    batches(rollpack.load(folder, cache=cache))
    contents = {path: path.read_bytes() for path in files_in(cache)}
    for path in contents:
        damage(path)
    assert_as_without_cache(folder, cache)
    assert {path: path.read_bytes() for path in files_in(cache)} == contents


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


def test_of_ranks_that_start_together_one_unpacks(folder, cache, monkeypatch):
    read_blocks, reads = Shard.read_blocks, []

    def counting(shard, path, *arguments):
        reads.append((shard.name, path))
        return read_blocks(shard, path, *arguments)

    expected = batches(rollpack.load(folder))
    monkeypatch.setattr(Shard, "read_blocks", counting)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _rank: batches(rollpack.load(folder, cache=cache)), range(4)):
            assert_same(found, expected)
    assert len(reads) == len(set(reads)) == 5 * len(shards(folder))
    assert len(os.listdir(cache)) == 5


def refuse_to_lock(*_arguments):
    raise OSError(errno.ENOLCK, "No locks available")


@pytest.mark.parametrize("flock", [refuse_to_lock, lambda *_arguments: None], ids=["refused", "granted to all"])
@pytest.mark.parametrize("first_to_finish", [0, 1])
def test_writers_overlap_safely_where_locks_do_not_work(cache, monkeypatch, flock, first_to_finish):
    monkeypatch.setattr(fcntl, "flock", flock)
    halfway, may_finish = ([threading.Event(), threading.Event()] for _ in range(2))

    def write(writer):
        def blocks():
            yield np.frombuffer(b"abc", "u1")
            halfway[writer].set()
            assert may_finish[writer].wait(60)
            yield np.frombuffer(b"def", "u1")

        return mapped_file(cache, KEY, 6, blocks)[:]

    with ThreadPoolExecutor(2) as pool:
        results = []
        for writer in (0, 1):
            results.append(pool.submit(write, writer))
            assert halfway[writer].wait(60)
        states = []
        for writer in (first_to_finish, 1 - first_to_finish):
            may_finish[writer].set()
            assert results[writer].result() == b"abcdef"
            states.append(files_in(cache / KEY))
    assert states[0] == states[1] and os.listdir(cache) == [KEY]


KILLED_WHILE_UNPACKING = """
import os, signal, sys, rollpack
os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
rollpack.load(sys.argv[1], cache=sys.argv[2]).sampler(4)
"""


def test_what_a_killed_process_left_is_not_read_but_removed(folder, cache, tmp_path):
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_UNPACKING, folder, cache])
    assert killed.returncode == -signal.SIGKILL
    [unfinished] = cache.glob(".*.tmp/*")
    unfinished.write_bytes(bytes(unfinished.stat().st_size))
    other_cache = shutil.copytree(cache, tmp_path / "other")
    assert_as_without_cache(folder, cache)
    assert not list(cache.glob(".*"))

    # Whoever needs other columns cannot tell that the writer is dead, until its file has long been untouched.
    (other_cache / "notes.txt").touch()
    actions_only = rollpack.load(folder, cache=other_cache).select(["actions"])
    actions_only.sampler(4)
    assert len(list(other_cache.glob(".*"))) == 2
    for path in other_cache.rglob("*"):
        os.utime(path, (time.time() - 4000,) * 2)
    pickle.loads(pickle.dumps(actions_only)).sampler(4)
    assert not list(other_cache.glob(".*")) and (other_cache / "notes.txt").exists()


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
    actions, error, *names = done.stdout.splitlines()
    assert actions == str(expected) and len(names) == 4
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
    for again in (data, data[:3], pickle.loads(pickle.dumps(data))):
        batches(again)
    [message] = caplog.messages
    assert "memory=1,100 has no room for observations" in message and "cache=" in message


def test_a_derived_column_beyond_memory_is_explained_too(folder, caplog):
    data = rollpack.load(folder, memory=sum(LENGTHS) * (4 + 1 + 1))
    data.sampler(4, columns=["returns_to_go"])
    [message] = caplog.messages
    assert "returns_to_go" in message
