"""Thin files: written, expanded, interrupted, damaged and refused."""

import json
import os
import shutil
import signal
import zipfile
from pathlib import Path

import pytest
from helpers import TOYS, assert_same, cli, info, snapshot, start_cli, toy, wait_for

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.replay.thin import thinning
from rollpack.replay.thin.file import THIN_VERSION, ThinReader, read_thin

FROZEN = Path(__file__).parents[2] / "dataset/frozen"
# Without these instructions, the C library's maths rounds otherwise, and a replay of MuJoCo goes astray.
OTHER_LIBM = {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-FMA,-AVX2,-FMA4"}
ANOTHER_REWARD = """
def step(env, action, original=Nested.step):
    observation, _, *rest = original(env, action)
    return observation, 7.5, *rest
Nested.step = step
"""


@pytest.fixture(scope="module")
def thin(breakout, tmp_path_factory):
    path = tmp_path_factory.mktemp("thin") / "breakout.thin"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(thinning, "_BLOCK_BYTES", 3000)
        rollpack.export(breakout, path, "thin")
    assert read_thin(path)[""].stored.episodes["shard"].max() > 0
    return path


def rewritten(path, target, name, change):
    """A copy in which `change` has edited the JSON of one entry."""
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(target, "w") as new:
        for entry in old.namelist():
            content = old.read(entry)
            if entry == name:
                change(document := json.loads(content))
                content = json.dumps(document)
            new.writestr(entry, content)
    return target


@pytest.mark.slow
def test_it_expands_to_the_original_which_can_then_grow(thin, breakout, tmp_path):
    assert set(read_thin(thin)[""].kept) == {"actions", "log_probs", "infos/lives", "infos/forced"}
    assert breakout.digest in cli("import", thin, "-o", tmp_path, "--workers", 1).stdout
    assert not verify(tmp_path).problems and rollpack.load(tmp_path).recipe == breakout.recipe
    for name in ("recipe.toml", "README.md"):
        assert (tmp_path / name).read_text() == (breakout.path / name).read_text()
    before = snapshot(tmp_path)
    assert rollpack.import_dataset(thin, tmp_path).digest == breakout.digest and snapshot(tmp_path) == before
    assert rollpack.collect(tmp_path / "recipe.toml", tmp_path, episodes=4, workers=1)[:3].digest == breakout.digest


@pytest.mark.slow
def test_a_trained_policy_takes_under_five_bytes_a_step_and_is_not_needed(tmp_path):
    policy = shutil.copytree(Path(rollpack.__file__).parent / "policies/demos/pong", tmp_path / "policy")
    data = rollpack.collect(policy, tmp_path / "data", episodes=2, settings={"env.sticky_actions": 0.25})
    with (data.path / "README.md").open("a") as card:
        card.write("\nLicensed to all.\n")
    cli("export", data.path, "--to", "thin", "-o", tmp_path / "file")
    assert (tmp_path / "file").stat().st_size <= 5 * data.total_steps
    shutil.rmtree(policy)
    shutil.rmtree(data.path)
    assert rollpack.import_dataset(tmp_path / "file", tmp_path / "again").digest == data.digest
    assert (tmp_path / "again/README.md").read_text().endswith("\nLicensed to all.\n")
    assert "sound" in cli("verify", tmp_path / "again").stdout


@pytest.mark.slow
@pytest.mark.parametrize("is_selection", [False, True])
def test_an_interrupted_expansion_goes_on(tmp_path, is_selection):
    settings = {"run.lanes": 1, "run.shard_mb": 1e-3, "env.max_episode_steps": 100}
    data = rollpack.collect("random", tmp_path / "data", env="atari_breakout", episodes=40, settings=settings)
    data = data[::-1] if is_selection else data
    rollpack.export(data, tmp_path / "file", "thin")
    command = ["import", tmp_path / "file", "-o", tmp_path / "out/again", "--workers", 1]
    process = start_cli(*command)
    wait_for(lambda: any((tmp_path / "out").rglob("shards/*.h5")))
    process.send_signal(signal.SIGTERM)
    assert "the same command goes on" in process.communicate(timeout=60)[1]
    summary = cli(*command).stdout
    assert data.digest in summary and f" {data.total_steps:,} steps simulated" not in summary
    assert os.listdir(tmp_path / "out") == ["again"]


def test_a_difference_names_the_episode_and_what_has_changed(thin, tmp_path):
    def change(document):
        document["recipe"]["env"]["noop_max"] = 5
        document["versions"][0] |= {"ale-py": "0.8.1", "rom_sha256": "abc"}

    altered = rewritten(thin, tmp_path / "altered", "0/dataset.json", change)
    with pytest.raises(
        rollpack.CollectionError,
        match=r"episode \d does not come out .* ale-py was 0.8.1 and is now .* rom_sha256 was abc",
    ):
        rollpack.import_dataset(altered, tmp_path / "data", workers=1)
    assert not rollpack.load(tmp_path / "data").complete


def test_a_folder_with_other_episodes_of_the_same_recipe_is_refused(thin, breakout, tmp_path, monkeypatch):
    monkeypatch.setattr("rollpack.importing.read_thin", lambda path: datasets)
    datasets = read_thin(thin)
    datasets[""].stored.episodes["digest"][1] = b"0" * 64
    folder = shutil.copytree(breakout.path, tmp_path / "data")
    before = snapshot(folder)
    with pytest.raises(rollpack.InputError, match="holds another episode 1 of source default"):
        rollpack.import_dataset(thin, folder)
    assert snapshot(folder) == before


def test_damage_is_found_before_anything_is_written(thin, tmp_path):
    content = thin.read_bytes()
    for position in [*range(60, len(content), 97), None]:
        damaged = bytearray(content[: len(content) // 2] if position is None else content)
        damaged[position or 0] ^= 0 if position is None else 0xFF
        (tmp_path / "damaged").write_bytes(damaged)
        try:
            found = read_thin(tmp_path / "damaged")[""]
            actions = [ThinReader(found).as_stored("actions", row) for row in range(3)]
        except rollpack.DatasetError:
            with pytest.raises(rollpack.DatasetError, match="is damaged, or was cut short"):
                rollpack.import_dataset(tmp_path / "damaged", tmp_path / "data")
        else:  # The byte was one that means nothing, such as a date.
            assert_same(
                tuple(actions), tuple(ThinReader(read_thin(thin)[""]).as_stored("actions", row) for row in range(3))
            )
    assert os.listdir(tmp_path) == ["damaged"]


@pytest.mark.parametrize(
    ("change", "message"), [({"thin_version": THIN_VERSION + 1}, "Upgrade rollpack"), ({"tasks": [".."]}, "outside it")]
)
def test_a_file_that_is_too_new_or_leads_elsewhere(thin, tmp_path, change, message):
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.import_dataset(
            rewritten(thin, tmp_path / "f", "thin.json", lambda old: old.update(change)), tmp_path / "d"
        )


def test_what_is_not_reproducible_is_refused(tmp_path):
    cli("collect", *toy("Unseeded-v0"), "--episodes", 1, "-o", tmp_path / "a")
    selection = rollpack.load(tmp_path / "a").save(tmp_path / "b")
    for data in (tmp_path / "a", selection):
        with pytest.raises(rollpack.InputError, match=r"marked as not reproducible\. Unseeded-v0 depends on"):
            rollpack.export(data, tmp_path / "file", "thin", imports=[TOYS])
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


@pytest.mark.slow
def test_a_custom_environment_needs_its_module_and_must_still_replay(tmp_path):
    module = Path(shutil.copy(TOYS, tmp_path / "own_envs.py"))
    job = [str(module) if word == TOYS else word for word in toy("Nested-v0")]
    cli("collect", *job, "--episodes", 3, "--set", "record.infos=true", "-o", tmp_path / "a")
    export = ["export", tmp_path / "a", "--to", "thin", "-o"]
    assert "pass --import" in cli(*export, tmp_path / "file", status=2).stderr
    assert cli(*export, tmp_path / "file", "--import", module).stderr == ""
    assert "pass --import" in cli("import", tmp_path / "file", "-o", tmp_path / "b", status=2).stderr
    cli("import", tmp_path / "file", "-o", tmp_path / "b", "--import", module)
    assert info(tmp_path / "b")["digest"] == info(tmp_path / "a")["digest"]
    with module.open("a") as file:
        file.write(ANOTHER_REWARD)
    assert (
        "cannot be thinned. In a trial, episode"
        in cli(*export, tmp_path / "other", "--import", module, status=2).stderr
    )
    assert not (tmp_path / "other").exists()


@pytest.mark.slow
def test_no_file_appears_if_even_the_longest_episode_alone_does_not_replay(tmp_path):
    data = rollpack.collect("random", tmp_path / "data", env="CartPole-v1", episodes=20, workers=1)
    second_longest = sorted(set(data.lengths))[-2]
    (tmp_path / "late_change.py").write_text(f"""
from gymnasium.wrappers import TimeLimit
step = TimeLimit.step
def late(self, action):
    observation, reward, *rest = step(self, action)
    return observation, reward + (self._elapsed_steps > {second_longest}), *rest
TimeLimit.step = late
""")
    done = cli("export", "data", "--to", "thin", "-o", "file", "--import", "late_change.py", cwd=tmp_path, status=2)
    assert f"In a trial, episode {data.lengths.argmax()} of" in done.stderr and not (tmp_path / "file").exists()


def test_other_physics_gets_a_warning(tmp_path, caplog):
    data = rollpack.collect("random", tmp_path / "data", env="Pendulum-v1", episodes=1, workers=1)
    rollpack.export(data, tmp_path / "file", "thin")
    assert (
        "Pendulum-v1 computes with floats" in caplog.text
        and "observations" not in read_thin(tmp_path / "file")[""].kept
    )


@pytest.mark.slow
def test_a_suite_with_a_selection_of_mixed_recipes(hopper, breakout, tmp_path):
    settings = {"env.sticky_actions": 0.25, "env.max_episode_steps": 30, "record.sim_state": True, "run.lanes": 1}
    sticky = rollpack.collect(
        "random", tmp_path / "sticky", env="atari_breakout", episodes=2, workers=1, settings=settings
    )
    mixed = sticky[[1, 1]].join(breakout[2:]).save(tmp_path / "suite/mixed")
    shutil.copytree(hopper.path, tmp_path / "suite/hopper")
    rollpack.export(tmp_path / "suite", tmp_path / "file", "thin")
    again = rollpack.import_dataset(tmp_path / "file", tmp_path / "again", workers=1)
    assert {task: data.digest for task, data in again.items()} == {"hopper": hopper.digest, "mixed": mixed.digest}
    assert [(each.source, each.id, each.seed) for each in again["mixed"]] == [
        (each.source, each.id, each.seed) for each in mixed
    ]
    assert not verify(tmp_path / "again/mixed").problems and sorted(os.listdir(tmp_path / "again")) == [
        "hopper",
        "mixed",
    ]


PICTURED = {
    "Hopper": ("demo:hopper", None, {"record.sim_state": True, "record.infos": True}),
    "HalfCheetah": ("random", "HalfCheetah-v4", {"env.max_episode_steps": 150, "env.frame_stack": 2}),
    "Humanoid": ("random", "Humanoid-v4", {}),
    "dm_control": ("random", "dm_control/reacher-easy-v0", {"record.pixels.camera": 0}),
}


@pytest.mark.slow
@pytest.mark.current
@pytest.mark.parametrize("name", PICTURED)
def test_mujoco_drops_only_its_pictures_and_expands_under_another_libm(opengl, tmp_path, name):
    policy, env, settings = PICTURED[name]
    settings = {"env.max_episode_steps": 20, "record.pixels.size": 40, **settings}
    data = rollpack.collect(policy, tmp_path / "data", env=env, episodes=2, workers=1, settings=settings)
    cli("export", data.path, "--to", "thin", "-o", tmp_path / "file")
    kept = read_thin(tmp_path / "file")[""].kept
    assert open_dataset(data.path).layout.columns.keys() - kept.keys() == {"pixels"}
    cli("import", tmp_path / "file", "-o", tmp_path / "again", "--workers", 1, env=os.environ | OTHER_LIBM)
    again = rollpack.load(tmp_path / "again")
    assert again.digest == data.digest and again[1].metadata == data[1].metadata
    assert (again[1].pixels[0] != again[1].pixels[-1]).any() and not verify(again.path).problems


@pytest.mark.parametrize("name", ["pong", "hopper"])
def test_frozen_thin_files_expand(name, tmp_path):
    """Never write these again: they stand for what users have stored."""
    expected = rollpack.load(FROZEN / "v1" / name)
    assert rollpack.import_dataset(FROZEN / f"thin1/{name}.thin", tmp_path, workers=1).digest == expected.digest


@pytest.mark.slow
@pytest.mark.parametrize("name", ["restarting", "halved"])
def test_so_do_those_of_an_environment_that_resets_itself_and_of_portable_pictures(name, tmp_path):
    """Both would be collected otherwise today."""
    path = FROZEN / f"thin1/{name}.thin"
    data = rollpack.import_dataset(path, tmp_path, workers=1, imports=["wayward_envs"])
    assert data.digest == read_thin(path)[""].stored.digest
