"""examples/feed_reverb.py against a real Reverb server."""

import os
import pickle
import shutil
import subprocess
import sys
import sysconfig

import numpy as np
import pytest
from helpers import ROOT, assert_same, needs

import rollpack

pytestmark = pytest.mark.oldest

SERVE_FEED_AND_SAMPLE = """
import pickle, subprocess, sys
import reverb, tensorflow as tf
example, dataset, result = sys.argv[1:]
shapes = {"observations": [11], "next_observations": [11], "actions": [3], "rewards": [], "discounts": []}
signature = {name: tf.TensorSpec([5, *shape], tf.float32) for name, shape in shapes.items()}
signature |= {name: tf.TensorSpec([5], tf.bool) for name in ("terminations", "truncations")}
server = reverb.Server([reverb.Table.queue("windows", 10_000, signature=signature)], port=8000)
flags = ["--table=windows", "--length=5", "--stride=2"]
subprocess.run([sys.executable, example, dataset, "localhost:8000", *flags], check=True)
count = server.localhost_client().server_info()["windows"].current_size
samples = reverb.TrajectoryDataset.from_table_signature("localhost:8000", "windows", 1, num_workers_per_iterator=1)
pickle.dump([sample.data for sample in samples.take(count).as_numpy_iterator()], open(result, "wb"))
"""


def test_every_window_is_sampled_back(tmp_path):
    data = rollpack.collect(
        "random", tmp_path / "data", env="Hopper-v4", episodes=40, settings={"env.max_episode_steps": 21}
    )
    assert {bool(episode.terminations[-1]) for episode in data} == {True, False}
    # A Reverb server listens on every interface, so it gets a network of its own, which has loopback alone.
    isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    needs(shutil.which("ip") and subprocess.run([*isolated, "true"]).returncode == 0, "ip, and network namespaces")
    command = [
        sys.executable,
        "-c",
        SERVE_FEED_AND_SAMPLE,
        ROOT / "examples/feed_reverb.py",
        data.path,
        tmp_path / "out",
    ]
    environment = os.environ | {"LD_LIBRARY_PATH": sysconfig.get_config_var("LIBDIR")}
    subprocess.run([*isolated, *command], env=environment, check=True, timeout=300)

    expected = []
    for episode in data:
        for start in range(0, len(episode) - 4, 2):
            rows = slice(start, start + 5)
            window = {
                name: getattr(episode, name)[rows]
                for name in ("observations", "actions", "rewards", "terminations", "truncations")
            }
            discounts = np.float32(1) - window["terminations"]
            expected.append(window | {"next_observations": episode.observations[1:][rows], "discounts": discounts})
    assert len(expected) > 256  # That is more than one batch.
    assert_same(tuple(pickle.loads((tmp_path / "out").read_bytes())), tuple(expected))
