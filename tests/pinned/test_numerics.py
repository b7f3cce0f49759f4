"""rollpack's own arithmetic may move a bit only together with NUMERICS_REVISION.

A network's last bits depend on the processor and the libraries, so numerics.json has each digest with the versions that
gave it, and a difference is excused only on another type of machine. test_episodes.py holds the actions on all.

Run as a script, with tests/support on the path, this prints the file for a new revision or for new libraries.
"""

import json
import tempfile
from pathlib import Path

import h5py
import pytest
from helpers import untrained_experiment

import rollpack
from rollpack.common import versions
from rollpack.version import NUMERICS_REVISION

PINNED = Path(__file__).with_name("numerics.json")
EXPLORING = {"epsilon": 0.1, "temperature": 1.3, "record.values": True, "record.distribution": True}
RUNS = {
    "convolutions": ("demo:pong", {**EXPLORING, "env.max_episode_steps": 60}),
    "narrow GRU": ("demo:hopper", {**EXPLORING, "noise": 0.1, "env.max_episode_steps": 100}),
    "wide LSTM": (None, {"env.max_episode_steps": 50, "record.float64": True}),
    "random": ("random", {"env.id": "Ant-v4", "env.max_episode_steps": 50, "record.float64": True}),
}


def run(name, folder):
    policy, settings = RUNS[name]
    if policy is None:
        policy = untrained_experiment(folder / "wide", "HalfCheetah-v4", use_rnn=True, rnn_type="lstm", rnn_size=96)
    data = rollpack.collect(policy, folder / "data", episodes=3, workers=1, settings=settings)
    [made_with] = json.loads((data.path / "manifest.json").read_text())["versions"]
    del made_with["rollpack"]
    return {"digest": data.digest, "versions": made_with}


def test_the_shards_and_the_manifest_record_the_revision(nested):
    with h5py.File(next(nested.path.glob("shards/*.h5"))) as shard:
        revision = json.loads(shard.attrs["versions"])["numerics"]
    listed = json.loads((nested.path / "manifest.json").read_text())["versions"]
    assert int(revision) >= 1 and [each["numerics"] for each in listed] == [revision]


@pytest.mark.current
@pytest.mark.parametrize("name", RUNS)
def test_one_revision_gives_one_digest(tmp_path, name):
    pinned = json.loads(PINNED.read_text())[name]
    assert pinned["versions"]["numerics"] == str(NUMERICS_REVISION), "pin the digests of the new revision"
    now = run(name, tmp_path)
    changes = "; ".join(versions.changes([pinned["versions"]], now["versions"]))
    is_another_machine = any(now["versions"].get(key) != pinned["versions"].get(key) for key in ("cpu", "libm"))
    if now["digest"] != pinned["digest"] and is_another_machine:
        pytest.skip(changes)
    assert now["digest"] == pinned["digest"], changes or "the arithmetic has changed, so raise NUMERICS_REVISION"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        print(json.dumps({name: run(name, Path(temporary, name)) for name in RUNS}, indent=1))
