import shutil

import pytest
from helpers import DARTS, cli, shards, snapshot

import rollpack
from rollpack.common import announcements
from rollpack.dataset.storage.verify import verify

FIRST = 'sources.second = { policy = "random", keep = "success" }\n'
# Its name sorts before the first one's, so the sources' positions change.
ADDED = f'sources.added = {{ policy = "py:student.py:make", teacher = "py:{DARTS}:aiming" }}\n'
STUDENT = "def make(observations, actions):\n    return lambda observation, state, rng: ([{}], None)\n"


def collect(tmp_path, sources, name="data", action="0.25"):
    """It runs in a process of its own, since the student's file changes."""
    (tmp_path / "student.py").write_text(STUDENT.format(action))
    (tmp_path / "recipe.toml").write_text(f'imports = ["{DARTS}"]\nenv.id = "Darts-v0"\nepisodes = 4\n{sources}')
    return ["collect", tmp_path / "recipe.toml", "-o", tmp_path / name, "--workers", 1]


@pytest.fixture(scope="module")
def begun(tmp_path_factory):
    folder = tmp_path_factory.mktemp("begun")
    cli(*collect(folder, FIRST))
    return folder / "data"


@pytest.fixture
def folder(begun, tmp_path):
    return shutil.copytree(begun, tmp_path / "data")


@pytest.mark.slow
def test_a_recipe_that_gains_a_source_adds_it(tmp_path, folder):
    before = shards(folder)
    assert "warning" not in cli(*collect(tmp_path, FIRST + ADDED)).stderr
    cli(*collect(tmp_path, FIRST + ADDED, "at-once"))
    digest = rollpack.load(tmp_path / "at-once").digest
    assert rollpack.load(folder).digest == digest and set(before) < set(shards(folder))
    assert "sound (8 episodes" in cli("verify", folder).stdout
    assert "sources (['added', 'second'] there" in cli(*collect(tmp_path, FIRST), status=2).stderr
    for name in ("manifest.json", "index.h5", "recipe.toml"):
        (folder / name).unlink()
    assert not verify(folder).problems and rollpack.load(folder).digest == digest


def test_the_other_keys_must_stay_as_they_were(tmp_path, folder):
    before = snapshot(folder)
    refusal = cli(*collect(tmp_path, FIRST + ADDED), "--seed", 1, status=2).stderr
    assert "seed (0 there, 1 here)" in refusal and snapshot(folder) == before


def test_no_source_is_added_while_another_run_is_at_work(tmp_path, folder):
    with announcements.announced(folder, "0" * 64):
        assert "Another recipe is being collected" in cli(*collect(tmp_path, FIRST + ADDED), status=2).stderr
    assert rollpack.load(folder).sources == ["second"]


@pytest.mark.slow
def test_a_new_source_that_has_stored_nothing_can_be_mended_or_taken_back(tmp_path, begun, folder):
    assert "NaN" in cli(*collect(tmp_path, FIRST + ADDED, action="float('nan')"), status=1).stderr
    hopeless = ADDED.replace(" }", ", keep.min_return = 100, max_attempts = 5 }")
    assert "run out of attempts" in cli(*collect(tmp_path, FIRST + hopeless), status=1).stderr
    cli(*collect(tmp_path, FIRST))
    assert rollpack.load(folder).digest == rollpack.load(begun).digest and not (folder / "damaged").exists()
    cli(*collect(tmp_path, FIRST + ADDED))
    assert [episode.id for episode in rollpack.load(folder).filter(source="added")] == [0, 1, 2, 3]
    assert "has been edited" in cli(*collect(tmp_path, FIRST + ADDED, action="0.125"), status=2).stderr


@pytest.mark.slow
def test_copies_that_have_gained_different_sources_do_not_mix(tmp_path, begun, folder):
    other = shutil.copytree(begun, tmp_path / "other")
    cli(*collect(tmp_path, FIRST + ADDED))
    cli(*collect(tmp_path, FIRST + ADDED, "other", action="0.125"))
    shutil.copytree(other / "shards", folder / "shards", dirs_exist_ok=True)
    assert any("belongs to another dataset" in problem for problem in verify(folder).problems)
