"""What an output folder may hold, whose it is, and what `verify` says of the files beside the shards."""

import os
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import UNRULY, cli, info, shards, snapshot, start_cli, toy, untrained_experiment, wait_for

import rollpack
from rollpack.collectors.seeds import Seeds
from rollpack.common import announcements
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage.card import new_card, updated_card
from rollpack.dataset.storage.manifest import write_manifest
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.recipes.audit import audit

SHORT = {"env.max_episode_steps": 120}

FROZEN = Path(__file__).parents[1] / "dataset/frozen"


@pytest.fixture
def copy(hopper, tmp_path):
    return shutil.copytree(hopper.path, tmp_path / "copy")


def grow(folder, episodes=9):
    return rollpack.collect("demo:hopper", folder, episodes=episodes, workers=1, settings=SHORT)


def findings(folder):
    return audit(folder, open_dataset(folder))


@pytest.mark.slow
def test_a_folder_without_episodes_takes_the_mended_policy(tmp_path):
    def poison(weights):
        weights["action_parameterization.distribution_linear.bias"][0] = float("nan")

    with pytest.raises(rollpack.CollectionError, match="step 0"):
        rollpack.collect(untrained_experiment(tmp_path / "policy", "CartPole-v1", poison), tmp_path / "data")
    mended = untrained_experiment(tmp_path / "policy", "CartPole-v1")
    data = rollpack.collect(mended, tmp_path / "data", episodes=2, settings={"tile": 1})
    assert (
        len(data) == 2 and not verify(data.path).problems and vars(findings(data.path)) == {"problems": [], "notes": []}
    )


@pytest.mark.slow
def test_it_belongs_to_a_run_that_is_at_work_but_not_to_a_killed_one(tmp_path):
    bad_seed = Seeds(0, "default").start_of(5).env_seed
    hanging = toy("Counter-v0", fault="hang", bad_seed=bad_seed, once=tmp_path / "struck")
    process = start_cli("collect", *hanging, "-o", tmp_path / "data", "--workers", 1)
    wait_for((tmp_path / "struck").exists)
    with pytest.raises(rollpack.InputError, match="holds another dataset"):
        grow(tmp_path / "data")
    process.kill()
    process.communicate(timeout=60)
    assert not shards(tmp_path / "data") and len(grow(tmp_path / "data")) == 9
    assert not list((tmp_path / "data").glob(".*"))


def test_a_run_on_another_machine_counts_until_it_falls_silent(tmp_path, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node-7")
    with announcements.announced(tmp_path, "a" * 64) as path:
        monkeypatch.undo()
        assert announcements.identities_at_work(tmp_path) == {"a" * 64}
        os.utime(path, (0, 0))
        assert announcements.identities_at_work(tmp_path) == set()


def test_what_tools_leave_in_a_folder_is_ignored_and_kept(tmp_path):
    for name in (".git", ".ipynb_checkpoints"):
        (tmp_path / name).mkdir()
    for name in ("._x", "desktop.ini", ".gitattributes"):
        (tmp_path / name).write_text("mine")
    assert len(grow(tmp_path, 1)) == 1 and (tmp_path / "._x").read_text() == "mine"


@pytest.mark.slow
def test_the_recipe_has_the_budget_of_the_run_that_ends_last(tmp_path):
    job = ["collect", *toy("Counter-v0", delay=0.001), "-o", tmp_path, "--workers", 1]
    longer = start_cli(*job, "--episodes", 40)
    wait_for((tmp_path / "manifest.json").exists)
    longer.send_signal(signal.SIGSTOP)
    cli(*job, "--episodes", 10)
    longer.send_signal(signal.SIGCONT)
    longer.communicate(timeout=200)
    recipe = tomllib.loads((tmp_path / "recipe.toml").read_text())
    assert recipe["sources"]["default"]["episodes"] == info(tmp_path)["episodes"] == 40


def test_the_shards_alone_give_all_of_a_grown_dataset(copy, tmp_path):
    grown = grow(copy, 20)
    shutil.copytree(copy / "shards", tmp_path / "alone/shards")
    alone = rollpack.load(tmp_path / "alone")
    assert (len(alone), alone.complete, alone.digest) == (20, True, grown.digest)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("episodes = 8", "episodes = 3", "sources.default.episodes (8 in the dataset, 3 in it)"),
        ("seed = 0", "seed = 4", "seed (0 in the dataset, 4 in it)"),
        ("seed = 0", "seed = ", "not valid TOML"),
    ],
)
@pytest.mark.slow
def test_a_recipe_file_that_is_not_the_datasets_is_found_and_mended(copy, old, new, message):
    path = copy / "recipe.toml"
    path.write_text(path.read_text().replace(old, new))
    assert message in cli("verify", copy, status=1).stdout
    grow(copy, 8)
    assert not findings(copy).problems


def test_a_recipe_file_that_would_run_other_code_is_noted(copy):
    path = copy / "recipe.toml"
    path.write_text(path.read_text().replace("seed = 0", 'seed = 0\nimports = ["surprise"]'))
    assert "names other imports" in findings(copy).notes[0]


def test_a_manifest_with_another_recipe_than_the_shards_is_found(copy):
    stored = open_dataset(copy)
    stored.provenance.shareable_recipe["seed"] = 4
    write_manifest(copy, stored)
    assert "is not the shards' own: seed (0 in the shards, 4 in it)" in findings(copy).problems[0]


def test_the_kept_weights_are_checked_and_mended(tmp_path):
    experiment, folder = untrained_experiment(tmp_path / "policy", "CartPole-v1"), tmp_path / "data"
    rollpack.collect(experiment, folder, episodes=1)
    [weights], [config] = folder.glob("policies/*/*.pth"), folder.glob("policies/*/config.json")
    for path, content, message in [
        (weights, weights.read_bytes()[:-1] + b"!", "they have been altered"),
        (config, config.read_bytes().replace(b"{", b'{"nonlinearity": "tanh", '), "are not those that source default"),
        (config, b"", "is damaged"),
    ]:
        path.write_bytes(content)
        assert message in findings(folder).problems[0]
        rollpack.collect(experiment, folder, episodes=1)
        assert not findings(folder).problems
    shutil.rmtree(folder / "policies")
    assert not findings(folder).problems and "no copy of the weights" in findings(folder).notes[0]


class TestTheCard:
    ADDITIONS = (
        "---\nlicense: mit\n---\n",
        "Made by our lab.\n\n```toml\nseed = 42\n```\n\n```json\n[1]\n```\n\n",
        "\n## Licence\n\nMIT, é\n",
    )

    @pytest.mark.parametrize("line_end", ["\n", "\r\n"])
    def test_what_its_owner_adds_is_kept_where_it_is(self, copy, tmp_path, line_end):
        def with_additions(card):
            front, middle, end = self.ADDITIONS
            return front + card.replace("## Columns", middle + "## Columns") + end

        plain = shutil.copytree(copy, tmp_path / "plain")
        (copy / "README.md").write_text(with_additions((copy / "README.md").read_text()), newline=line_end)
        for folder in (copy, plain):
            stored = open_dataset(folder)
            stored.episodes, stored.digest, stored.not_reproducible = stored.episodes[:3], "f" * 64, "A ``` cause."
            if folder is plain:
                (plain / "README.md").unlink()
            write_manifest(folder, stored)
            write_manifest(folder, stored)
        assert (copy / "README.md").read_text() == with_additions((plain / "README.md").read_text())

    def test_growing_keeps_a_card_that_is_wholly_its_owners(self, copy):
        (copy / "README.md").write_text("# Ours\n")
        digest = grow(copy).digest
        card = (copy / "README.md").read_text()
        assert card.startswith("# Ours\n") and card.count(digest) == 1

    def test_a_passage_that_its_owner_has_edited_is_kept(self, copy):
        edited = (copy / "README.md").read_text().replace("It is complete.", "It is our best.")
        (copy / "README.md").write_text(edited)
        for count in (3, 2):
            stored = open_dataset(copy)
            stored.episodes, stored.digest = stored.episodes[:count], str(count) * 64
            write_manifest(copy, stored)
        card = (copy / "README.md").read_text()
        assert card.endswith(edited[edited.index("<!-- rollpack summary") :])
        assert card.count("2" * 64) == 1 and "3" * 64 not in card
        assert card.index("2" * 64) < card.index("was edited") < card.index("It is our best.")

    @pytest.mark.parametrize("path", sorted(FROZEN.glob("*/*/README.md")), ids=lambda path: path.parent.name)
    def test_one_of_any_version_is_brought_up_to_date_with_what_its_owner_has_added(self, path):
        stored = open_dataset(path.parent)
        card = updated_card(path.read_text() + "\n## Licence\n\nMIT\n", stored)
        assert card.endswith("\n## Licence\n\nMIT\n")
        assert card.count(stored.digest) == card.count("```json") == card.count("Whole episodes") == 1
        assert new_card(stored).partition("## How it was made\n\n")[2] in card

    def test_the_local_paths_in_an_unmarked_one_are_not_passed_on(self):
        folder = FROZEN / "v2/babyai"
        secret = 'imports = ["/home/ada/e.py"]'
        code = "Collecting its recipe imports and runs this code, so read it first:\n\n```text\n/home/ada/e.py\n```"
        old = (folder / "README.md").read_text().replace("```toml\n", f"{code}\n\n```toml\n{secret}\n")
        assert old.count("/home/ada") == 2 and "/home/ada" not in updated_card(old, open_dataset(folder))

    def test_it_names_the_code_that_the_recipe_would_run(self, copy):
        assert "runs this code" not in (copy / "README.md").read_text()
        recipe = open_dataset(copy).provenance.recipe
        recipe = recipe | {
            "imports": ["lab.envs"],
            "sources": {"default": {"policy": "py:mine.py:make", "episodes": 8}},
        }
        assert Provenance.from_recipe(recipe).code == ["lab.envs", "py:mine.py:make"]

    def test_it_shows_that_code(self, tmp_path):
        cli("collect", *toy("Counter-v0"), "--import", UNRULY, "--episodes", 1, "-o", tmp_path, cwd=tmp_path)
        assert (
            "runs this code, so read it first:\n\n```text\n./toy_envs.py\n./unruly_envs.py\n```"
            in (tmp_path / "README.md").read_text()
        )


class TestLinks:
    @pytest.mark.slow
    def test_the_shards_may_lie_on_another_disk(self, hopper, tmp_path):
        for name in ("data", "disk"):
            (tmp_path / name).mkdir()
        (tmp_path / "data/shards").symlink_to(tmp_path / "disk")
        grow(tmp_path / "data", 2)
        assert grow(tmp_path / "data", 8).digest == hopper.digest and not verify(tmp_path / "data").problems
        (tmp_path / "disk").rename(tmp_path / "unmounted")
        with pytest.raises(rollpack.InputError, match="Is its disk mounted"):
            grow(tmp_path / "data", 8)

    def test_a_link_does_not_lead_to_another_datasets_shards(self, copy, breakout, tmp_path):
        victim = shutil.copytree(breakout.path, tmp_path / "victim")
        moved = shutil.copytree(victim / "shards", tmp_path / "moved")
        shutil.rmtree(copy / "shards")
        for target in (victim / "shards", moved):
            before = snapshot(target)
            (copy / "shards").symlink_to(target)
            with pytest.raises(rollpack.InputError, match="is a link"):
                grow(copy)
            assert snapshot(target) == before
            (copy / "shards").unlink()

    def test_nor_to_files_that_are_no_shards(self, copy, tmp_path):
        (copy / "shards").symlink_to((copy / "shards").rename(tmp_path / "results"))
        (tmp_path / "results/thesis.h5").write_text("mine")
        with pytest.raises(rollpack.InputError, match="leads out of the dataset"):
            grow(copy)
        assert (tmp_path / "results/thesis.h5").read_text() == "mine"

    @pytest.mark.slow
    def test_a_task_of_a_suite_may_lie_on_another_disk(self, tmp_path):
        for name in ("suite", "disk"):
            (tmp_path / name).mkdir()
        (tmp_path / "suite/mujoco_hopper").symlink_to(tmp_path / "disk")
        (tmp_path / "suite.toml").write_text('policy = "random"\nepisodes = 2\ntasks = ["mujoco_hopper"]\n')
        for _ in range(2):
            rollpack.collect(tmp_path / "suite.toml", tmp_path / "suite")
        assert info(tmp_path / "suite")["mujoco_hopper"]["episodes"] == 2 == len(rollpack.load(tmp_path / "disk"))
        cli("verify", tmp_path / "suite")

    @pytest.mark.current
    @pytest.mark.slow
    def test_a_snapshot_in_the_hubs_cache(self, hopper, hub, tmp_path):
        cli("push", hopper.path, "lab/hopper", env=hub.environment)
        script = "import huggingface_hub as hub; print(hub.snapshot_download('lab/hopper', repo_type='dataset'))"
        folder = subprocess.check_output([sys.executable, "-c", script], env=hub.environment, text=True).strip()
        assert all(path.is_symlink() for path in shards(folder)) and hopper.digest in cli("verify", folder).stdout
        assert len(rollpack.load(folder)[7].rewards) == hopper.lengths[7]
        shards(folder)[0].unlink()
        (shards(folder)[0].parent / shards(hopper.path)[0].name).symlink_to(shards(hopper.path)[0])
        with pytest.raises(rollpack.InputError, match="leads out of the dataset"):
            rollpack.load(folder)

    @pytest.mark.current
    def test_a_push_follows_no_link_out_of_a_suite(self, hopper, hub, tmp_path):
        (tmp_path / "suite").mkdir()
        (tmp_path / "suite/task").symlink_to(hopper.path)
        assert "by its own path" in cli("push", tmp_path / "suite", "lab/all", env=hub.environment, status=2).stderr
