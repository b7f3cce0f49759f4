"""An episode that goes through a temporary file, and a shard that is built on disk, are like any others."""

import h5py
import numpy as np
import pytest
import unruly_envs  # noqa: F401 - registers them
from helpers import first_episodes, resolved_for, shards

import rollpack
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.dataset.storage.verify import verify


@pytest.fixture
def little_memory(monkeypatch):
    def apply():
        monkeypatch.setattr("rollpack.collectors.recorder._HELD_BYTES", 20_000)
        monkeypatch.setattr("rollpack.collectors.recorder._MOST_BUFFER_STEPS", 7)
        monkeypatch.setattr("rollpack.dataset.storage.shard_writer._LARGEST_IN_MEMORY", 0)
        monkeypatch.setattr("rollpack.dataset.storage.content_checks._WHOLE_COLUMN_BYTES", 0)
        monkeypatch.setattr("rollpack.dataset.storage.shard._BLOCK_BYTES", 30_000)

    return apply


def camera(**kwargs):
    return resolved_for(
        "random", env__id="Camera-v0", episodes=3, env__kwargs={"length": 40, "noisy_rows": 9, **kwargs}
    )


def store(resolved, folder):
    (folder / "shards").mkdir(parents=True)
    writer, episodes = ShardWriter(folder, resolved.header, "default", "gzip", {}), first_episodes(resolved, 3)
    for episode in episodes:
        writer.add(episode)
    writer.seal()
    return episodes


@pytest.mark.parametrize(
    ("dtype", "side"), [("uint8", 32), ("uint8", 110), ("float32", 11), ("float16", 64), ("int16", 20)]
)
@pytest.mark.parametrize("nested", [False, True])
def test_the_content_is_the_same(tmp_path, little_memory, dtype, side, nested):
    resolved = camera(dtype=dtype, side=side, nested=nested)
    assert not any(episode.spooled for episode in store(resolved, tmp_path / "usual"))
    expected = next(rollpack.load(tmp_path / "usual").sampler(64))
    little_memory()
    for episode in store(resolved, tmp_path / "spooled"):
        [large] = [*episode.spooled.values(), *episode.images.values()]
        assert getattr(large, "_blocks", large)._spool._file is not None

    result = verify(tmp_path / "spooled")
    assert not result.problems and result.dataset.digest == rollpack.load(tmp_path / "usual").digest
    np.testing.assert_equal(next(rollpack.load(tmp_path / "spooled").sampler(64)), expected)
    with h5py.File(*shards(tmp_path / "usual")) as usual, h5py.File(*shards(tmp_path / "spooled")) as spooled:
        for path in resolved.header.layout.columns:
            np.testing.assert_array_equal(usual[path], spooled[path])
    assert len(list((tmp_path / "spooled/shards").iterdir())) == 1


@pytest.mark.parametrize("row", [3, 25, 40])
def test_nan_is_still_found(little_memory, row):
    little_memory()
    with pytest.raises(rollpack.CollectionError, match=f"episode 0, step .*: row {row} of observations holds NaN"):
        first_episodes(camera(dtype="float32", side=16, nan_at=row), 1)


def test_a_streamed_column_that_is_wrong_is_found(tmp_path, little_memory):
    little_memory()
    resolved = camera(dtype="float32", side=16)
    [episode] = first_episodes(resolved, 1)
    [other] = first_episodes(camera(dtype="float32", side=16, noisy_rows=8), 1)
    episode.spooled = other.spooled
    (tmp_path / "shards").mkdir()
    writer = ShardWriter(tmp_path, resolved.header, "default", "gzip", {})
    writer.add(episode)
    writer.seal()
    assert "does not match its digest" in verify(tmp_path).problems[0]
