"""The manual's examples run, and the code describes all that its reference lists. `make docs` checks the links."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import click
import pytest
from helpers import DEMOS, ROOT

import rollpack
from rollpack.cli import rollpack as commands
from rollpack.recipes.request import read_request
from rollpack.recipes.schema import json_schema

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- Not run by the tests: .+ -->\n)?```(\w+)\n((?s:.*?))^```", re.MULTILINE)
# Only the first is quick enough for `make test`.
MARKS = {"training.md": pytest.mark.current, "robots.md": pytest.mark.lerobot}


class Block(NamedTuple):
    is_exempt: bool
    language: str
    text: str


def blocks(page):
    return [Block(bool(comment), language, text) for comment, language, text in BLOCK.findall(page.read_text())]


def as_script(page, for_metaworld):
    """The page's examples as one Python script, from top to bottom, in which a failing shell command raises."""
    lines = ["import pathlib, subprocess"]
    for is_exempt, language, text in blocks(page):
        file_name = re.match(r"# (\S+\.(?:toml|py))\n", text)
        if page.name != "robots.md" and ("metaworld" in text) != for_metaworld:
            continue
        if file_name:
            lines.append(f"pathlib.Path({file_name[1]!r}).write_text({text!r})")
        elif language == "python" and not is_exempt:
            lines.append(text)
        elif language == "sh" and not is_exempt:
            lines.append(f"subprocess.run(['bash', '-euo', 'pipefail', '-c', {text!r}], check=True)")
    return "\n".join(lines)


def has_examples(page):
    return any(block.language in ("python", "sh") and not block.is_exempt for block in blocks(page))


@pytest.fixture(scope="module")
def demo_dataset(tmp_path_factory):
    """The first episodes of those that `make demo` collects."""
    return rollpack.collect("demo:hopper", tmp_path_factory.mktemp("demo"), episodes=8).path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=MARKS.get(page.name, pytest.mark.slow))
        for page in filter(has_examples, PAGES)
    ]
    + [pytest.param(ROOT / "docs/tasks.md", id="Meta-World", marks=pytest.mark.metaworld)],
)
def test_the_examples_run(page, tmp_path, demo_dataset, hub, request):
    clone = tmp_path / "clone"
    shutil.copytree(demo_dataset, clone / "datasets/hopper")
    shutil.copytree(DEMOS / "hopper", clone / "train_dir/my_experiment")
    shutil.copytree(ROOT / "configs", clone / "configs")
    for_metaworld = request.node.get_closest_marker("metaworld") is not None
    script = as_script(page, for_metaworld)
    (clone / "page.py").write_text(script)
    environment = hub.environment | {"HOME": str(tmp_path)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if "--executor slurm" in script:
        request.getfixturevalue("slurm")
        environment["SLURM_CONF"] = os.environ["SLURM_CONF"]
    done = subprocess.run([sys.executable, "page.py"], cwd=clone, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if page.name == "environments.md":
        assert re.search(r"expert: \d episodes, .* success 100.0%", done.stdout)
    if for_metaworld:
        assert re.search(r"success +100.0%", done.stdout)
    if page.name == "reproducibility.md":
        [digest] = re.findall(r"digest +(\w+)\n +expected digest +confirmed", done.stdout)
        assert f'expected_digest = "{digest}"' in page.read_text()
    if page.name == "dagger.md":
        assert int(re.findall(r"With noise 0, student5 scores (\d+)", done.stdout)[0]) > 1500
        assert len(rollpack.load(clone / "datasets/dagger").sources) == 5
    if page.name == "robots.md":
        assert (clone / "runs/act/checkpoints/000003/pretrained_model/model.safetensors").is_file()
        assert int(re.findall(r"It succeeds in (\d+) of 20", done.stdout)[0]) >= 14
    if page.name == "tutorial.md":
        scores = [int(score) for score in re.findall(r"The model scores (\d+)", done.stdout)]
        assert len(scores) == 5 and sum(scores) / 5 > 2000


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_is_not_run_is_at_least_valid(page, tmp_path):
    for is_exempt, language, text in blocks(page):
        if language == "toml":
            (tmp_path / "example.toml").write_text(text)
            assert read_request(tmp_path / "example.toml", {}).recipes
        for line in text.replace("\\\n", " ").splitlines() if is_exempt else []:
            if line.startswith("rollpack "):
                _, name, *arguments = shlex.split(line, comments=True)
                assert commands.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_for_developers_names_exist(page):
    paths = re.findall(r"`([\w/]+/[\w.]*)`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not any(ROOT.glob(f"rollpack/**/{path}"))] == []


def test_the_pages_that_the_code_names_exist():
    pages = {page for file in ROOT.glob("rollpack/**/*.py") for page in re.findall(r"docs/\S+\.md", file.read_text())}
    assert pages
    assert [page for page in pages if not (ROOT / page).exists()] == []


def test_every_command_and_flag_has_a_help_text():
    for command in commands.commands.values():
        assert command.help
        assert [each.name for each in command.params if isinstance(each, click.Option) and not each.help] == []


def test_every_recipe_key_has_a_description():
    fields = [each for table in json_schema()["$defs"].values() for each in table["properties"].items()]
    assert [key for key, field in fields if not field.get("description") and "$ref" not in field] == []


def test_every_public_name_is_in_the_reference_and_has_a_docstring(hopper):
    reference = (ROOT / "docs/reference/api.md").read_text()
    assert [name for name in rollpack.__all__ if f"rollpack.{name}" not in reference] == []
    returned = [hopper, hopper[0], hopper.sampler(1, priorities=True), hopper.windows(1, length=1)]
    returned += [hopper.episode_sampler(1), hopper.specs["actions"]]
    members = [(name, getattr(rollpack, name)) for name in rollpack.__all__]
    for value in returned:
        members += [(name, getattr(type(value), name, None)) for name in dir(value) if not name.startswith("_")]
    for name, member in members:
        if callable(member) or isinstance(member, property):
            assert member.__doc__, name


@pytest.mark.slow
def test_behaviour_cloning_reaches_70_percent(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "examples/behaviour_cloning.py", tmp_path], text=True)
    assert int(re.search(r"(\d+)%", output)[1]) >= 70
