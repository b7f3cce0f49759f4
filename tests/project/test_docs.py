"""The manual's examples are run, and its lists are complete."""

import re
import shlex
import subprocess
import sys
import tomllib

import pytest
from helpers import ROOT

import rollpack
from rollpack.cli import rollpack as commands
from rollpack.recipes.request import read_request
from rollpack.recipes.schema import json_schema

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.current
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path, hopper):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/hopper").symlink_to(hopper.path)
    (tmp_path / "page.py").write_text("\n".join(blocks(page, "python")))
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_recipes_and_command_lines_are_valid_and_links_lead_somewhere(page, tmp_path):
    for text in blocks(page, "toml"):
        (tmp_path / "example.toml").write_text(text)
        assert tomllib.loads(text) and read_request(tmp_path / "example.toml", {}).recipes
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("rollpack "):
            _, name, *arguments = shlex.split(line, comments=True)
            assert commands.commands[name].make_context(name, arguments)
    for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists()


def test_every_flag_and_recipe_key_is_documented():
    manual = (ROOT / "docs/commands.md").read_text()
    for name, command in commands.commands.items():
        flags = [option.opts[-1] for option in command.params if option.opts[-1].startswith("--")]
        assert f"rollpack {name}" in manual and not [
            flag for flag in flags if flag not in manual and flag not in ("--help", "--output")
        ]
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("recipes", "clusters"))
    keys = {key for table in json_schema()["$defs"].values() for key in table["properties"]}
    assert not [key for key in keys if not re.search(rf"[`\[.]{key}[`\].]", manual)]


def test_the_public_names():
    assert set(rollpack.__all__) >= {"collect", "load", "make_env", "InputError", "DatasetError", "CollectionError"}


@pytest.mark.slow
def test_behaviour_cloning_reaches_70_percent(tmp_path):
    output = subprocess.check_output([sys.executable, ROOT / "examples/behaviour_cloning.py", tmp_path], text=True)
    assert int(re.search(r"(\d+)%", output)[1]) >= 70
