"""rollpack's own arithmetic may move a bit only together with NUMERICS_REVISION.

A network's last bits depend on the processor, so no stored digest can check that. Instead, the commit that
introduced today's revision is run on this very machine, and must give the same digests.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import h5py
import pytest
from helpers import needs, untrained_experiment

ROOT = Path(__file__).parents[2]
EXPLORING = {"epsilon": 0.1, "temperature": 1.3, "record.values": True, "record.distribution": True}

COLLECT = """
import json, sys, rollpack
jobs, output = json.loads(sys.argv[1]), sys.argv[2]
digests = {
    name: rollpack.collect(policy, f"{output}/{name}", episodes=3, workers=1, settings=settings).digest
    for name, (policy, settings) in jobs.items()
}
print(json.dumps([rollpack.__file__, digests]))
"""


@pytest.fixture(scope="module")
def revision(nested):
    with h5py.File(next(nested.path.glob("shards/*.h5"))) as shard:
        return json.loads(shard.attrs["versions"])["numerics"]


def git(*arguments):
    return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True).stdout


def digests_with(checkout, jobs, output):
    command = [sys.executable, "-P", "-c", COLLECT, json.dumps(jobs), output]
    package, digests = json.loads(subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout)}))
    assert Path(package).is_relative_to(checkout)
    return digests


def test_the_manifest_records_the_revision(nested, revision):
    versions = json.loads((nested.path / "manifest.json").read_text())["versions"]
    assert int(revision) >= 1 and [each["numerics"] for each in versions] == [revision]


def test_one_revision_gives_one_digest(tmp_path, revision):
    needs(git("rev-parse", "--is-shallow-repository") == b"false\n", "a clone with its whole history")
    commits = git("log", "--reverse", "--format=%H", f"-G^NUMERICS_REVISION = {revision}$", "--", "rollpack").split()
    needs(commits, "the new NUMERICS_REVISION to be committed")
    (tmp_path / "first").mkdir()
    subprocess.run(["tar", "-x"], input=git("archive", commits[0], "rollpack"), cwd=tmp_path / "first", check=True)

    wide = untrained_experiment(tmp_path / "wide", "HalfCheetah-v4", use_rnn=True, rnn_type="lstm", rnn_size=96)
    jobs = {
        "convolutions": ["demo:pong", {**EXPLORING, "env.max_episode_steps": 60}],
        "narrow GRU": ["demo:hopper", {**EXPLORING, "noise": 0.1, "env.max_episode_steps": 100}],
        "wide LSTM": [str(wide), {"env.max_episode_steps": 50, "record.float64": True}],
        "random": ["random", {"env.id": "Ant-v4", "env.max_episode_steps": 50, "record.float64": True}],
    }
    then, now = digests_with(tmp_path / "first", jobs, tmp_path / "then"), digests_with(ROOT, jobs, tmp_path / "now")
    assert now == then, "the arithmetic has changed, so raise NUMERICS_REVISION in rollpack/version.py"
