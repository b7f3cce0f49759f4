"""`rollpack import hf:...` gets the revision that LeRobot would."""

import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli
from hub_server import files_of
from robot_demos import LENGTHS

import rollpack

pytestmark = [pytest.mark.current, pytest.mark.slow]

FROZEN = Path(__file__).parent / "frozen"
IMPORT = """
import sys, rollpack
for number, line in enumerate(sys.stdin):
    try:
        data = rollpack.import_dataset(line.strip(), f"{sys.argv[1]}/{number}")
        print(data[0].instruction or data.digest, flush=True)
    except rollpack.RollpackError as error:
        print(error, flush=True)
"""


@pytest.fixture
def import_from(hub, tmp_path):
    """Gives the first instruction, the digest or the error. The client reads its address when it is imported."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", IMPORT, tmp_path], env=hub.environment, **pipes) as process:

        def import_from(reference):
            print(reference, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        yield import_from


def with_task(sentence):
    files = files_of(FROZEN / "v2.1")
    return files | {"meta/tasks.jsonl": files["meta/tasks.jsonl"].replace(b"Lift the cube.", sentence.encode())}


def test_the_newest_version_tag_is_taken_unless_a_revision_is_named(hub, import_from, tmp_path):
    tagged = hub.add("lab/arm", with_task("Tagged."))
    repository = hub.repositories["lab/arm"]
    # A conversion to v3.0 may leave the old files in the repository.
    converted = repository.commit(files_of(FROZEN / "v3.0"))
    repository.commit(with_task("Latest."))
    assert import_from("hf:lab/arm") == "Latest."
    repository.tags["v2.1"] = tagged
    assert import_from("hf:lab/arm") == "Tagged."
    repository.tags["v3.0"] = converted
    assert import_from("hf:lab/arm") == "Lift the cube."
    assert import_from("hf:lab/arm@main") == "Latest."
    assert "has no such revision" in import_from("hf:lab/arm@v9")
    assert "does not exist" in import_from("hf:lab/leg")

    offline = hub.environment | {"HF_HUB_OFFLINE": "1"}
    summary = cli("import", "hf:lab/arm", "-o", tmp_path / "offline", env=offline).stdout
    assert "format v3.0" in summary and "downloaded from hf:lab/arm" in summary
    assert [episode.length for episode in rollpack.load(tmp_path / "offline")] == list(LENGTHS)


def test_a_folder_of_a_repository_and_another_format(hub, import_from, hopper, tmp_path):
    hub.add("lab/many", {f"{task}/{name}": data for task in "ab" for name, data in with_task(task).items()})
    assert import_from("hf:lab/many/b") == "b"
    assert not any(name.startswith("a/") for name in hub.downloads)

    # Only to LeRobot does such a tag mean a version of the format.
    tagged = hub.add("lab/hopper", {"README.md": b""})
    rollpack.export(hopper, tmp_path / "hopper.hdf5", "d4rl")
    hub.repositories["lab/hopper"].commit({"hopper.hdf5": (tmp_path / "hopper.hdf5").read_bytes()})
    hub.repositories["lab/hopper"].tags["v2.0"] = tagged
    assert import_from("hf:lab/hopper") == hopper.digest
    hub.add("lab/deep", {f"v1.5/hop/{name}.hdf5": (tmp_path / "hopper.hdf5").read_bytes() for name in ("ph", "mh")})
    assert import_from("hf:lab/deep/v1.5/hop/ph.hdf5") == hopper.digest
    assert not any("mh" in name for name in hub.downloads)
    assert "has no path v1.5/lift" in import_from("hf:lab/deep/v1.5/lift")
