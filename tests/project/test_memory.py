"""Every command gets through an episode that is larger than a cap on its memory."""

import os
import subprocess
import sys

import pytest
from helpers import ROLLPACK, UNRULY, shards, unruly

CAP_BYTES = 500 * 10**6
# The cap is on each process's private writable memory, so shared libraries do not count.
CAPPED = ["prlimit", f"--data={CAP_BYTES}"]
# Each picture has 786 kB, so an episode has 550 MB.
LENGTH = 700
READ = f"""
import sys, rollpack
data = rollpack.load(sys.argv[1])
assert data[0].rewards.shape == ({LENGTH},)
assert len(list(data.sampler(16, batches=3))) == len(list(data.windows(4, length=4, batches=3))) == 3
"""


def run_capped(*command):
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    return subprocess.run([*CAPPED, *map(str, command)], capture_output=True, text=True, env=environment)


def succeeds(*command):
    done = run_capped(*command)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("images", [{"side": 512}, {"side": 256, "dtype": "float32", "nested": True}], ids=str)
def test_every_command(tmp_path, images):
    data, code = tmp_path / "data", ["--import", UNRULY, "--trust"]
    collect = [*ROLLPACK, "collect", *unruly("Camera-v0", length=LENGTH, **images), "-o", data, "--compression", "zstd"]
    assert "reproducible  yes" in succeeds(*collect, "--episodes", 1)
    assert "all match" in succeeds(*ROLLPACK, "verify", data, "--replay", "all", *code)
    succeeds(
        *ROLLPACK,
        "replay",
        data,
        "-o",
        tmp_path / "copy",
        "--set",
        "record.pixels=true",
        "--compression",
        "zstd",
        *code,
    )
    succeeds(*ROLLPACK, "video", data, "-o", tmp_path / "video.mp4", *code)
    succeeds(*ROLLPACK, "report", data, "-o", tmp_path / "page.html", *code)
    assert (tmp_path / "page.html").read_text().count("<img") == 3
    for export in ("minari", "d4rl") if "nested" in images else ("minari", "d4rl", "ogbench"):
        succeeds(*ROLLPACK, "export", data, "--to", export, "-o", tmp_path / f"{export}-v0")
        succeeds(*ROLLPACK, "import", tmp_path / f"{export}-v0", "-o", tmp_path / export, "--compression", "zstd")
    succeeds(*ROLLPACK, "select", data, "-o", tmp_path / "selection")
    succeeds(sys.executable, "-c", READ, data)
    whole_episode = run_capped(sys.executable, "-c", READ + "data[0].observations", data)
    assert "MemoryError" in whole_episode.stderr, "the cap does not work"


@pytest.mark.slow
def test_images_that_do_not_compress(tmp_path):
    job = unruly("Camera-v0", length=LENGTH, side=512, noisy_rows=512)
    succeeds(*ROLLPACK, "collect", *job, "-o", tmp_path, "--compression", "zstd", "--episodes", 1)
    [shard] = shards(tmp_path)
    assert shard.stat().st_size > CAP_BYTES
    shard.unlink()


@pytest.mark.slow
def test_many_lanes_of_float_images(tmp_path):
    job = unruly("Camera-v0", side=74, dtype="float32", length=500)
    succeeds(*ROLLPACK, "collect", *job, "--episodes", 31, "--workers", 1, "-o", tmp_path)
    succeeds(sys.executable, "-c", "import sys, rollpack; next(rollpack.load(sys.argv[1]).sampler(256))", tmp_path)
