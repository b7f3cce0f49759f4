"""The manual's examples run, its links lead somewhere, and its lists are complete."""

import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from helpers import DEMOS, ROOT

import rollpack
from rollpack.cli import rollpack as commands
from rollpack.recipes.request import read_request
from rollpack.recipes.schema import json_schema

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^(<!-- Not run by the tests: .+ -->\n)?```(\w+)\n((?s:.*?))^```", re.MULTILINE)
# These pages are quick enough for `make test`. That of the exports needs the third environment.
MARKS = {"api.md": pytest.mark.current, "training.md": pytest.mark.current, "exports.md": pytest.mark.peers}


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
        if ("metaworld" in text) != for_metaworld:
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
    + [pytest.param(ROOT / "docs/environments.md", id="Meta-World", marks=pytest.mark.metaworld)],
)
def test_the_examples_run(page, tmp_path, demo_dataset, hub, request):
    clone = tmp_path / "clone"
    shutil.copytree(demo_dataset, clone / "datasets/hopper")
    shutil.copytree(DEMOS / "hopper", clone / "train_dir/my_experiment")
    shutil.copytree(ROOT / "configs", clone / "configs")
    script = as_script(page, request.node.get_closest_marker("metaworld") is not None)
    (clone / "page.py").write_text(script)
    environment = hub.environment | {"HOME": str(tmp_path)}
    environment["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    if "--executor slurm" in script:
        request.getfixturevalue("slurm")
        environment["SLURM_CONF"] = os.environ["SLURM_CONF"]
    done = subprocess.run([sys.executable, "page.py"], cwd=clone, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    if page.name == "environments.md":
        assert re.search(r"(clean|expert): \d episodes, .* success 100.0%", done.stdout)
    if page.name in ("tutorial.md", "portable.md"):
        [digest] = re.findall(r"digest +(\w+)\n +expected digest +confirmed", done.stdout)
        assert f'expected_digest = "{digest}"' in page.read_text()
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


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_the_files_that_a_page_for_developers_names_exist(page):
    paths = re.findall(r"`([\w/]+/[\w.]*)`", (ROOT / page).read_text())
    assert paths
    assert [path for path in paths if not (ROOT / path).exists() and not any(ROOT.glob(f"rollpack/**/{path}"))] == []


def test_every_flag_is_documented():
    manual = (ROOT / "docs/commands.md").read_text()
    for name, command in commands.commands.items():
        flags = {option.opts[-1] for option in command.params if option.opts[-1].startswith("--")} - {"--help"}
        assert f"rollpack {name}" in manual
        assert [flag for flag in flags if flag not in manual] == []


def test_every_recipe_key_is_documented():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("recipes", "clusters"))
    keys = {key for table in json_schema()["$defs"].values() for key in table["properties"]}
    assert [key for key in keys if not re.search(rf"[`\[.]{key}[`\].]", manual)] == []


def test_every_public_name_is_in_the_api_page_and_has_a_docstring(hopper):
    returned = [hopper, hopper[0], hopper.sampler(1, priorities=True), hopper.windows(1, length=1)]
    returned += [hopper.episode_sampler(1), hopper.specs["actions"]]
    members = [(name, getattr(rollpack, name)) for name in rollpack.__all__]
    for value in returned:
        members += [(name, getattr(type(value), name, None)) for name in dir(value) if not name.startswith("_")]
    prose = BLOCK.sub("", (ROOT / "docs/api.md").read_text())
    words = {word for code in re.findall(r"`([^`]+)`", prose) for word in re.findall(r"\w+", code)}
    for name, member in members:
        parameters = set(inspect.signature(member).parameters) - {"self"} if inspect.isfunction(member) else set()
        assert {name, *parameters} <= words
        if callable(member) or isinstance(member, property):
            assert member.__doc__, name


@pytest.mark.slow
def test_behaviour_cloning_reaches_70_percent(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "examples/behaviour_cloning.py", tmp_path], text=True)
    assert int(re.search(r"(\d+)%", output)[1]) >= 70
