import shutil
from collections import Counter

import pytest
from helpers import DARTS, cli, collect_darts, info, replayed, resolved_for, shards, snapshot

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.recipes.request import overrides_of, read_request
from rollpack.replay.verifying import compare_with_replay
from rollpack.report.page import render_page


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    return collect_darts(tmp_path_factory.mktemp("all"), episodes=150)


@pytest.fixture(scope="module")
def kept(tmp_path_factory):
    return collect_darts(tmp_path_factory.mktemp("kept"), episodes=12, workers=2, keep="success", run__shard_mb=0.004)


def test_the_passing_episodes_with_the_lowest_ids_are_kept(everything, kept, tmp_path):
    assert kept.complete and kept.digest == everything.filter(successful=True)[:12].digest
    limits = {"min_return": 2, "max_return": 4.5, "min_length": 4, "max_length": 8, "successful": False}
    passing = everything.filter(**limits)
    steps = int(passing.lengths[:7].sum()) - 1
    assert collect_darts(tmp_path, episodes=None, steps=steps, keep=limits).digest == passing[:7].digest


def test_the_attempts_and_the_true_rates_are_shown(everything, kept):
    tried = everything[: kept[-1].id + 1]
    facts = info(kept.path)
    assert (facts["episodes"], facts["attempts"], facts["success_rate"]) == (12, len(tried), 1)
    assert facts["sources"]["default"]["attempts_success_rate"] == 12 / len(tried)
    assert facts["sources"]["default"]["attempts_return_mean"] == pytest.approx(tried.returns.mean())
    stored = open_dataset(kept.path)
    assert stored.attempts_of("default").tried == len(tried) > 24
    for text in (cli("info", kept.path).stdout, (kept.path / "README.md").read_text()):
        assert f"12 kept of {len(tried)} tried" in text and f"success {12 / len(tried):.1%}" in text
    page = render_page(stored, [], trust=False, clips=False)
    assert "Success of attempts" in page and f"{12 / len(tried):.1%}" in page


def test_it_grows_shrinks_and_outlives_its_manifest(everything, kept, tmp_path):
    folder = shutil.copytree(kept.path, tmp_path / "copy")
    before = snapshot(folder)
    assert collect_darts(folder, episodes=12, keep="success").digest == kept.digest and snapshot(folder) == before
    assert collect_darts(folder, episodes=20, keep="success").digest == everything.filter(successful=True)[:20].digest
    for name in ("manifest.json", "index.h5", "recipe.toml"):
        (folder / name).unlink()
    assert not verify(folder).problems and len(rollpack.load(folder)) == 20
    assert collect_darts(folder, episodes=12, keep="success").digest == kept.digest
    assert open_dataset(folder).attempts_of("default") == open_dataset(kept.path).attempts_of("default")
    with pytest.raises(rollpack.InputError, match=r"keep \(\{'successful': True\} there, all here"):
        collect_darts(folder, episodes=12)


def test_a_lost_shard_is_a_gap(kept, tmp_path):
    folder = shutil.copytree(kept.path, tmp_path / "copy")
    with_episodes = [shard for shard in shards(folder) if shard.name[0].isdigit()]
    with_episodes[1].unlink()
    (folder / "manifest.json").unlink()
    before_the_gap = rollpack.load(folder)
    assert not before_the_gap.complete and before_the_gap.digest == kept[: len(before_the_gap)].digest
    assert collect_darts(folder, episodes=12, keep="success").digest == kept.digest


@pytest.mark.slow
def test_at_max_attempts_the_job_fails_and_keeps_what_it_has(everything, kept, tmp_path):
    passing = everything[:20].filter(successful=True)
    with pytest.raises(rollpack.CollectionError, match=f"{len(passing)} kept of 20 tried.*max_attempts"):
        collect_darts(tmp_path, episodes=12, workers=2, keep="success", max_attempts=20)
    assert rollpack.load(tmp_path).digest == passing.digest and info(tmp_path)["attempts"] == 20
    assert collect_darts(tmp_path, episodes=12, keep="success").digest == kept.digest


@pytest.mark.slow
def test_a_hopeless_job_ends_by_default_and_leaves_the_folder_free(kept, tmp_path):
    with pytest.raises(rollpack.CollectionError, match=r"0 kept of 1,000 tried.*loosen `keep`"):
        collect_darts(tmp_path, episodes=10**6, keep__min_return=100)
    assert collect_darts(tmp_path, episodes=12, keep="success").digest == kept.digest
    assert not (tmp_path / "damaged").exists()


@pytest.mark.slow
def test_only_the_last_part_fails_for_lack_of_attempts(tmp_path):
    keys = {"keep__min_return": 100, "max_attempts": 9}
    assert not len(collect_darts(tmp_path, part="0/2", **keys))
    with pytest.raises(rollpack.CollectionError, match="of 9 tried"):
        collect_darts(tmp_path, part="1/2", **keys)


@pytest.mark.parametrize("parts", [[None], ["0/2", "1/2"]])
@pytest.mark.slow
def test_attempts_that_all_failed_are_made_again_once_the_environment_is_mended(kept, tmp_path, monkeypatch, parts):
    monkeypatch.setenv("DARTS_BROKEN", "1")
    with pytest.raises(rollpack.CollectionError, match="has not reported `success`"):
        for part in parts:
            collect_darts(tmp_path, episodes=12, keep="success", max_attempts=9, part=part)
    monkeypatch.delenv("DARTS_BROKEN")
    for part in parts:
        data = collect_darts(tmp_path, episodes=12, keep="success", part=part)
    assert data.digest == kept.digest and not (tmp_path / "damaged").exists()


def test_success_and_other_limits_add_up(tmp_path):
    (tmp_path / "r.toml").write_text('policy = "random"\nkeep = "success"\nsources.a.keep.max_length = 5')
    [recipe] = read_request(tmp_path / "r.toml", {"keep.min_length": 3}).recipes.values()
    assert recipe.document()["sources"]["a"]["keep"] == {"successful": True, "min_length": 3, "max_length": 5}
    [recipe] = read_request("random", overrides_of({"keep.min_length": 3}, keep="success")).recipes.values()
    assert recipe.document()["sources"]["default"]["keep"] == {"successful": True, "min_length": 3}
    with pytest.raises(rollpack.InputError, match="keep cannot be set beside keys within it"):
        read_request("random", {"keep.min_length": 3, "keep": "all"})


@pytest.mark.slow
def test_pictures_are_drawn_only_for_kept_episodes(kept, tmp_path):
    log = tmp_path / "drawn.txt"
    keys = {"keep": "success", "record__pixels": True, "env__kwargs__drawn_log": str(log)}
    data = collect_darts(tmp_path / "data", episodes=12, workers=2, **keys)
    assert [episode.id for episode in data] == [episode.id for episode in kept]
    drawn = Counter(map(int, log.read_text().split()))
    # The set-up draws a picture with seed 0, and the trial of repeatability makes the first three ids.
    assert len(drawn.keys() - {0, *(episode.seed for episode in data)}) <= 3
    copy = replayed(kept, tmp_path / "copy", "--import", DARTS, "--set", "record.pixels=true")
    assert copy.digest == data.digest


@pytest.mark.slow
def test_copies_and_thin_files_have_the_attempts_and_can_grow(everything, kept, tmp_path):
    assert not compare_with_replay(open_dataset(kept.path), None, [DARTS], workers=1).differences
    replayed(kept, tmp_path / "copy", "--import", DARTS)
    cli("export", kept.path, "--to", "thin", "-o", tmp_path / "data.thin", "--import", DARTS)
    cli("import", tmp_path / "data.thin", "-o", tmp_path / "expanded", "--import", DARTS)
    for folder in (tmp_path / "copy", tmp_path / "expanded"):
        stored = open_dataset(folder)
        assert stored.complete and stored.digest == kept.digest and not verify(folder).problems
        assert stored.attempts_of("default") == open_dataset(kept.path).attempts_of("default")
        grown = collect_darts(folder, episodes=15, keep="success")
        assert grown.digest == everything.filter(successful=True)[:15].digest
    selection = kept[[5, 2]].save(tmp_path / "selection")
    assert replayed(selection, tmp_path / "again", "--import", DARTS).digest == selection.digest


def test_a_dry_run_counts_only_the_steps_that_are_kept(tmp_path):
    command = ["collect", "random", "--env", "Darts-v0", "--import", DARTS, "-o", tmp_path, "--dry-run"]
    plan = cli(*command, "--episodes", 1000, "--set", "keep.min_length=9").stdout
    assert "lacks about 9,000 steps" in plan


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"keep": "best"}, "keep should be all, success, or a table"),
        ({"keep__min_retrun": 1}, "unknown key keep.min_retrun. Did you mean min_return"),
        ({"keep__min_return": "high"}, "keep.min_return should be a valid number"),
        ({"keep": {"min_return": 2, "max_return": 1}}, "no episode can meet"),
        ({"keep": "success"}, "Hopper-v4 does not say whether an episode has succeeded"),
        ({"max_attempts": 0}, "max_attempts should be a whole number"),
    ],
)
def test_bad_keys_are_refused(keys, message):
    with pytest.raises(rollpack.InputError, match=message):
        resolved_for("demo:hopper", **keys)
