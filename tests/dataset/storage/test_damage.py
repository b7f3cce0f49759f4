"""`verify`, and reading what is damaged or hostile."""

import hashlib
import json
import shutil
from dataclasses import replace

import h5py
import numpy as np
import pytest
from helpers import assert_same, cli, first_episodes, resolved_for, shards, snapshot

import rollpack
from rollpack.dataset.schema import digests
from rollpack.dataset.schema.compatibility import FORMAT_VERSION
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage import manifest
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.shard_writer import ShardWriter
from rollpack.dataset.storage.verify import verify
from rollpack.replay.verifying import compare_with_replay


@pytest.fixture
def copy(hopper, tmp_path):
    return shutil.copytree(hopper.path, tmp_path / "copy")


def flip(path, position):
    content = bytearray(path.read_bytes())
    content[position] ^= 0x10
    path.write_bytes(content)


def edit_manifest(folder, change):
    """As someone would who knows how the checksum is made."""
    document = json.loads((folder / "manifest.json").read_text())
    change(document)
    (folder / "manifest.json").write_text(json.dumps(document | {"checksum": manifest.checksum(document)}))


def rename_by_content(path):
    return path.rename(path.with_name(f"0-{hashlib.sha256(path.read_bytes()).hexdigest()}.h5"))


@pytest.mark.slow
def test_verify_names_each_bad_shard_and_collect_makes_only_those_again(hopper, copy):
    missing, truncated, altered, *sound = shards(copy)
    missing.unlink()
    truncated.write_bytes(truncated.read_bytes()[:-100])
    flip(altered, -3000)
    before = snapshot(copy)
    report = cli("verify", copy, status=1).stdout
    for path, word in [(missing, "missing"), (truncated, "truncated"), (altered, "altered")]:
        assert f"{path.name} is {word}" in report
    assert sound and sound[0].name not in report and snapshot(copy) == before

    kept = int(verify(copy).dataset.episodes["length"].sum())
    assert f"{hopper.total_steps - kept:,} steps simulated" in cli("collect", copy / "recipe.toml", "-o", copy).stdout
    assert hopper.digest in cli("verify", copy).stdout
    assert {path.name for path in (copy / "damaged").iterdir()} == {truncated.name, altered.name}


@pytest.mark.parametrize("checksums", [True, False])
def test_a_flipped_bit_raises_or_changes_nothing(hopper, copy, checksums):
    expected = [vars(episode) for episode in hopper]
    targets, random, raised = [shards(copy)[0], copy / "index.h5", copy / "manifest.json"], np.random.default_rng(0), 0
    for path in [targets[0]] * 60 + targets[1:] * 5:
        flip(path, position := random.integers(path.stat().st_size))
        try:
            found = [vars(episode) for episode in rollpack.load(copy, checksums=checksums)]
        except rollpack.RollpackError:
            raised += 1
        else:
            assert_same(tuple(found), tuple(expected))
        flip(path, position)
    assert raised >= (60 if checksums else 15)


def test_samplers_raise_too(copy):
    flip(shards(copy)[0], -3000)
    for memory in (0, 2**30):
        with pytest.raises(rollpack.DatasetError, match="altered"):
            next(rollpack.load(copy, memory=memory).sampler(512))


@pytest.mark.parametrize("lost", [["manifest.json"], ["index.h5"], ["manifest.json", "index.h5", "recipe.toml"]])
def test_lost_caches_are_rebuilt(hopper, copy, lost):
    for name in lost:
        (copy / name).unlink()
    assert rollpack.load(copy).digest == hopper.digest
    assert "rebuilt" in verify(copy).notes[0]
    for name in ("manifest.json", "index.h5"):
        assert (copy / name).read_bytes() == (hopper.path / name).read_bytes()


def test_a_rebuild_checks_the_digests(copy):
    with h5py.File(shards(copy)[0], "r+") as file:
        file["observations"][3, 0] += 1
    rename_by_content(shards(copy)[0])
    (copy / "manifest.json").unlink()
    with pytest.raises(rollpack.DatasetError, match="does not match its digest"):
        rollpack.load(copy)
    assert "does not match its digest" in verify(copy).problems[0]
    assert not (copy / "manifest.json").exists()


def test_a_copy_of_a_shard_counts_once_and_a_stranger_is_named(hopper, copy, breakout):
    shutil.copy(shards(copy)[0], copy / "shards/a copy.h5")
    (copy / "manifest.json").unlink()
    assert rollpack.load(copy).digest == hopper.digest and not verify(copy).problems
    shutil.copy(shards(breakout.path)[0], copy / "shards")
    assert "belongs to another dataset" in verify(copy).problems[0]


def test_an_index_that_lies_is_found(copy):
    stored = open_dataset(copy)
    stored.episodes["return"][2] += 1
    manifest.write_manifest(copy, stored)
    assert "do not describe the shards" in verify(copy).problems[0]


def forged(folder, change, policy="demo:hopper", **options):
    """A dataset of one episode, changed before its digest and checksums were made."""
    resolved = resolved_for(policy, env__max_episode_steps=30, **options)
    [episode] = first_episodes(resolved, 1)
    change(episode.arrays)
    if not episode.images:
        episode.digest = digests.episode_digest(digests.column_lines(episode.arrays, resolved.header.layout.columns))
    (folder / "shards").mkdir()
    writer = ShardWriter(folder, resolved.header, "default", "gzip", {"mujoco": "0.1"})
    writer.add(episode)
    writer.seal()
    return folder


@pytest.mark.parametrize(
    ("path", "index", "value", "message"),
    [
        ("terminations", 4, True, "does not end on its last step alone"),
        ("truncations", -1, False, "does not end on its last step alone"),
        ("rewards", 0, 5, "do not sum to its return"),
        ("actions", 0, 1.5, "actions out of bounds"),
    ],
)
def test_the_rules_of_the_format(tmp_path, path, index, value, message):
    assert message in verify(forged(tmp_path, lambda arrays: arrays[path].__setitem__(index, value))).problems[0]


def test_the_number_of_rows(tmp_path):
    folder = forged(tmp_path, lambda arrays: arrays.update(observations=arrays["observations"][:-1]))
    assert "wrong number of rows in observations" in verify(folder).problems[0]


def test_replay_reports_the_first_step_that_differs(tmp_path):
    forged(tmp_path, lambda arrays: arrays["actions"].__setitem__(12, 0.123))
    cli("verify", tmp_path)
    report = cli("verify", tmp_path, "--replay", "all", status=1).stdout
    assert "episode 0 of source default first differs at step 12, in observations, rewards" in report
    assert "mujoco was 0.1 and is now" in report


def test_replay_of_atari(breakout):
    stored = open_dataset(breakout.path)
    assert vars(compare_with_replay(stored, 2)) == {"episodes": 2, "differences": [], "changes": []}
    recipe = stored.provenance.recipe
    altered = Provenance.from_recipe({**recipe, "env": {**recipe["env"], "frame_skip": 3}})
    stored.header = replace(stored.header, provenance=altered)
    stored.versions[0]["rom_sha256"] = "0" * 64
    verdict = compare_with_replay(stored, 1)
    assert "first differs at step" in verdict.differences[0] and "rom_sha256 was 000" in verdict.changes[0]


def test_a_newer_format_is_refused_by_name_and_left_alone(copy):
    newer = FORMAT_VERSION + 1
    edit_manifest(copy, lambda document: document.update(format_version=newer, shards="a new idea"))
    before = snapshot(copy)
    for command in (["info", copy], ["verify", copy], ["collect", copy / "recipe.toml", "-o", copy]):
        assert f"format version {newer}" in cli(*command, status=2).stderr
    assert snapshot(copy) == before


@pytest.mark.parametrize("name", ["../../outside.h5", "{}/outside.h5", "..", "a/b.h5"])
def test_a_manifest_cannot_point_outside(copy, tmp_path, name):
    outside = shutil.copy(shards(copy)[0], tmp_path / "outside.h5")
    edit_manifest(copy, lambda document: document["shards"][0].update(name=name.format(tmp_path), bytes=1))
    for action in (rollpack.load, verify, lambda folder: rollpack.collect(folder / "recipe.toml", folder)):
        with pytest.raises(rollpack.InputError, match="outside it"):
            action(copy)
    assert outside.exists()


@pytest.mark.parametrize("name", ["index.h5", "manifest.json", "one shard"])
def test_a_symbolic_link_cannot_either(copy, tmp_path, name):
    path = shards(copy)[0] if name == "one shard" else copy / name
    path.symlink_to(path.rename(tmp_path / "outside"))
    with pytest.raises(rollpack.InputError, match="leads out of the dataset"):
        rollpack.load(copy)


@pytest.mark.parametrize("trick", ["external link", "virtual dataset", "external storage"])
def test_hdf5_cannot_either(copy, tmp_path, trick):
    outside = shutil.copy(path := shards(copy)[0], tmp_path / "outside.h5")
    with h5py.File(path, "r+") as file:
        shape = file["rewards"].shape
        del file["rewards"]
        if trick == "external link":
            file["rewards"] = h5py.ExternalLink(outside, "rewards")
        elif trick == "external storage":
            file.create_dataset("rewards", shape, "f4", external=[(outside, 0, 4 * shape[0])])
        else:
            layout = h5py.VirtualLayout(shape, "f4")
            layout[:] = h5py.VirtualSource(outside, "rewards", shape)
            file.create_virtual_dataset("rewards", layout)
    entry = {"bytes": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    edit_manifest(copy, lambda document: document["shards"][0].update(entry))
    with pytest.raises(rollpack.DatasetError, match=r"rewards is (a link|not stored in checksummed chunks)"):
        [episode.rewards for episode in rollpack.load(copy)]


@pytest.mark.parametrize(
    "change",
    [
        lambda recipe: recipe["env"].update(id="trap:Trap-v0"),
        lambda recipe: recipe.update(imports=["trap"], env={"id": "Trap-v0"}),
        lambda recipe: recipe["env"].update(kwargs={"xml_file": "/elsewhere/model.xml"}),
    ],
)
def test_a_manifest_cannot_import_a_module_or_name_a_file(copy, tmp_path, change):
    (tmp_path / "trap.py").write_text("open('sprung', 'w')")
    edit_manifest(copy, lambda document: change(document["recipe"]))
    assert "If you trust" in cli("verify", copy, "--replay", 1, status=2, cwd=tmp_path).stderr
    cli("collect", "demo:hopper", "-o", copy, status=2, cwd=tmp_path)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("content", "limit"), [("[" * 10**6, "nested deeper"), (" " * (2**26 + 1), "64 MiB")], ids=["deep", "large"]
)
def test_limits_on_a_manifest(copy, content, limit):
    (copy / "manifest.json").write_text(content)
    with pytest.raises(rollpack.InputError, match=limit):
        rollpack.load(copy)
