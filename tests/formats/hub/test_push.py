import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import ROOT, cli, shards, snapshot
from hub_server import FULL_QUOTA, files_of

import rollpack

pytestmark = pytest.mark.current


def loaded_digest(reference, environment):
    script = "import rollpack, sys; data = rollpack.load(sys.argv[1]); list(data); print(data.digest)"
    return subprocess.check_output([sys.executable, "-c", script, reference], env=environment, text=True).strip()


def test_an_interrupted_push_resumes_and_reads_back(hub, hopper, tmp_path):
    folder = shutil.copytree(hopper.path, tmp_path / "data")
    (folder / "policies").mkdir()
    (folder / "policies/secret.pth").write_text("weights")
    hub.uploads_until_failure = 2
    cli("push", folder, "lab/data", status=1, env=hub.environment)
    assert "manifest.json" not in hub.repositories["lab/data"].files
    hub.uploads_until_failure = None
    cli("push", folder, "lab/data", env=hub.environment)
    assert len(hub.uploads) == len(set(hub.uploads)) == len(shards(folder)) + 1  # and the index
    assert hub.repositories["lab/data"].private and hub.repositories["lab/data"].files == files_of(hopper.path)
    assert loaded_digest("hf:lab/data", hub.environment) == hopper.digest
    assert loaded_digest("hf:lab/data", hub.environment | {"HF_HUB_OFFLINE": "1"}) == hopper.digest


def test_a_dataset_with_attempts_and_an_added_source_reads_back(hub):
    folder = ROOT / "tests/dataset/frozen/v3/made_to_order"
    cli("push", folder, "lab/ordered", env=hub.environment)
    assert any("attempts-" in name for name in hub.repositories["lab/ordered"].files)
    assert loaded_digest("hf:lab/ordered", hub.environment) == rollpack.load(folder).digest


def test_nothing_becomes_public_unasked(hub, hopper):
    hub.add("lab/open", {})
    assert "is public" in cli("push", hopper.path, "lab/open", status=2, env=hub.environment).stderr
    assert not hub.repositories["lab/open"].files
    cli("push", hopper.path, "lab/new", "--public", env=hub.environment)
    assert not hub.repositories["lab/new"].private


def test_a_suite_and_an_export(hub, hopper, breakout, tmp_path):
    for name, data in ("hopper", hopper), ("breakout", breakout):
        shutil.copytree(data.path, tmp_path / "suite" / name)
    cli("push", tmp_path / "suite", "lab/suite", env=hub.environment)
    assert loaded_digest("hf:lab/suite/breakout", hub.environment) == breakout.digest
    assert all(path.startswith("breakout/") for path in hub.downloads)
    cli("export", tmp_path / "suite", "--to", "d4rl", "-o", tmp_path / "flat")
    cli("push", tmp_path / "flat", "lab/flat", env=hub.environment)
    assert hub.repositories["lab/flat"].files.keys() == {"hopper.hdf5", "breakout.hdf5", "README.md"}


def test_an_export_replaces_another_only_when_asked(hub, hopper, tmp_path):
    first, second = tmp_path / "first-v0", tmp_path / "second-v0"
    rollpack.export(hopper[:1], first, "minari")
    rollpack.export(hopper[1:2], second, "minari")
    for _ in range(2):
        cli("push", first, "lab/data", env=hub.environment)
    assert not any(name.endswith(".hdf5") for name in hub.downloads)
    pushed = hub.repositories["lab/data"].files
    assert "Pass --replace" in cli("push", second, "lab/data", status=2, env=hub.environment).stderr
    assert hub.repositories["lab/data"].files == pushed
    cli("push", second, "lab/data", "--replace", env=hub.environment)
    assert files_of(second).items() <= hub.repositories["lab/data"].files.items()


def test_a_folder_with_anything_else_in_it_is_not_pushed(hub, hopper, tmp_path):
    shutil.copytree(hopper.path, tmp_path / "project/datasets/mine")
    (tmp_path / "project/notes.txt").write_text("private")
    errors = cli("push", tmp_path / "project", "lab/all", status=2, env=hub.environment).stderr
    assert "neither a dataset nor an export" in errors and not hub.repositories


@pytest.mark.slow
def test_a_dataset_may_grow_in_its_repository_but_nothing_may_replace_it(hub, hopper, breakout, tmp_path):
    cli("push", hopper.path, "lab/data", env=hub.environment)
    cli("export", hopper.path, "--to", "minari", "-o", tmp_path / "hopper-v0")
    for other in (breakout.path, tmp_path / "hopper-v0"):
        assert "holds other data" in cli("push", other, "lab/data", status=2, env=hub.environment).stderr
    assert hub.repositories["lab/data"].files == files_of(hopper.path)
    cli("push", tmp_path / "hopper-v0", "lab/minari", env=hub.environment)
    grown = shutil.copytree(hopper.path, tmp_path / "grown")
    summary = cli("collect", grown / "recipe.toml", "-o", grown, "--episodes", 9).stdout
    cli("push", grown, "lab/data", env=hub.environment)
    assert loaded_digest("hf:lab/data", hub.environment) in summary


@pytest.mark.slow
def test_a_thin_file_is_expanded_once(hub, hopper, breakout, tmp_path):
    shutil.copytree(breakout.path, tmp_path / "suite/breakout")
    hopper[::-2].save(tmp_path / "suite/hopper")
    rollpack.export(tmp_path / "suite", tmp_path / "suite.thin", "thin")
    cli("push", tmp_path / "suite.thin", "lab/suite", env=hub.environment)
    assert hub.repositories["lab/suite"].files.keys() == {"episodes.thin", "README.md"}
    assert loaded_digest("hf:lab/suite/breakout", hub.environment) == breakout.digest
    expanded = snapshot(Path(hub.environment["HF_HOME"], "rollpack/lab--suite@main.expanded"))
    assert loaded_digest("hf:lab/suite/breakout", hub.environment | {"HF_HUB_OFFLINE": "1"}) == breakout.digest
    assert expanded and expanded == snapshot(Path(hub.environment["HF_HOME"], "rollpack/lab--suite@main.expanded"))


@pytest.mark.slow
def test_a_thin_file_may_grow_in_its_repository_and_load_in_several_ranks(hub, hopper, breakout, tmp_path):
    grown = shutil.copytree(hopper.path, tmp_path / "grown")
    rollpack.collect(grown / "recipe.toml", grown, episodes=9)
    for name, folder in {"first": hopper.path, "grown": grown}.items():
        rollpack.export(folder, tmp_path / f"{name}.thin", "thin")
        cli("push", tmp_path / f"{name}.thin", "lab/data", env=hub.environment)
        with ThreadPoolExecutor() as ranks:
            digests = set(ranks.map(loaded_digest, ["hf:lab/data"] * 3, [hub.environment] * 3))
        assert digests == {rollpack.load(folder).digest}
    rollpack.export(breakout, tmp_path / "other.thin", "thin")
    for other in (tmp_path / "other.thin", tmp_path / "first.thin", grown):
        assert "holds other data" in cli("push", other, "lab/data", status=2, env=hub.environment).stderr


def push_with_room_for(shard_count, folder, hub):
    script = (
        "import sys; from pathlib import Path; from rollpack.formats.hub import push;"
        f"push.MOST_SHARDS_IN_A_FOLDER = {shard_count}; push.push(Path(sys.argv[1]), 'lab/data', False)"
    )
    return subprocess.run([sys.executable, "-c", script, folder], env=hub.environment, capture_output=True, text=True)


@pytest.mark.slow
def test_more_shards_than_a_folder_may_hold(hub, tmp_path):
    """The limits are scaled down. scripts/push_many_shards.py does the same at full size."""
    hub.most_entries_in_a_folder = 20 + 256
    settings = {"run.shard_mb": 1e-6, "env.max_episode_steps": 2}
    folder = rollpack.collect("random", tmp_path / "data", env="CartPole-v1", episodes=15, settings=settings).path
    assert push_with_room_for(20, folder, hub).returncode == 0
    data = rollpack.collect(folder / "recipe.toml", folder, episodes=300)
    assert "too many files per directory" in push_with_room_for(1000, folder, hub).stderr
    assert push_with_room_for(20, folder, hub).returncode == 0
    assert sum(name.startswith("shards/") for name in hub.repositories["lab/data"].files) == 300
    assert loaded_digest("hf:lab/data", hub.environment) == data.digest

    copy = Path(hub.environment["HF_HOME"], "rollpack/lab--data@main")
    assert len(shards(copy)) == 15 and "sound" in cli("verify", copy).stdout
    assert (
        rollpack.collect(copy / "recipe.toml", copy, episodes=301)[:300].digest == data.digest
        and len(shards(copy)) == 16
    )


@pytest.mark.slow
def test_a_busy_hub_is_tried_again(hub, hopper):
    hub.busy = [("/api/repos/create", 429), ("/tree/", 503), ("/preupload/", 429), ("/commit/", 429), ("/commit/", 504)]
    warnings = cli("push", hopper.path, "lab/data", env=hub.environment).stderr
    assert "The Hub is busy (status 429: We had to rate limit you)" in warnings and not hub.busy
    hub.busy = [("/revision/", 429), ("/resolve/", 429)]
    assert loaded_digest("hf:lab/data", hub.environment) == hopper.digest and not hub.busy


def test_the_hubs_own_reason_is_printed(hub, hopper):
    hub.busy = [("/api/repos/create", 429)] * 20
    error = cli("push", hopper.path, "lab/data", status=1, env=hub.environment).stderr.splitlines()[-1]
    assert "We had to rate limit you" in error and "again later" in error and "network" not in error
    hub.busy, hub.quota_bytes = [], 1000
    [error] = cli("push", hopper.path, "lab/data", status=2, env=hub.environment).stderr.splitlines()
    assert FULL_QUOTA in error and "login" not in error


def test_a_card_gets_the_hubs_metadata_and_a_private_repository_a_warning(hub):
    from huggingface_hub import DatasetCard

    hub.add("lab/old", {}, private=True)
    old = ROOT / "tests/dataset/frozen/v1/hopper"
    assert "stays private in spite of --public" in cli("push", old, "lab/old", "--public", env=hub.environment).stderr
    card = DatasetCard(hub.repositories["lab/old"].files["README.md"].decode())
    assert card.data.task_categories == ["reinforcement-learning"] and card.data.pretty_name == "Episodes of Hopper-v4"
    assert card.text.strip() == (old / "README.md").read_text().strip()
