import json
import re
import tomllib

import pytest
from helpers import TOYS, cli, info, shards

import rollpack
from rollpack.recipes.request import ONLY_TASK, read_request

WRONG = "0" * 64
CARTPOLE = 'policy = "random"\nepisodes = 4\nenv.id = "CartPole-v1"\n'
HOPPER = f'policy = "demo:hopper"\nepisodes = 2\nexpected_digest = "{WRONG}"\n'


@pytest.fixture(scope="module")
def right(tmp_path_factory):
    return rollpack.collect("random", tmp_path_factory.mktemp("right"), env="CartPole-v1", episodes=4, workers=1).digest


@pytest.fixture
def recipe(tmp_path):
    def write(text):
        (tmp_path / "recipe.toml").write_text(text)
        return tmp_path / "recipe.toml"

    return write


@pytest.mark.slow
def test_it_is_confirmed_at_the_recipes_own_budget_whatever_the_folder_holds(recipe, right, tmp_path):
    command = ["collect", recipe(f'{CARTPOLE}expected_digest = " {right.upper()}"'), "-o", tmp_path / "data"]
    assert tomllib.loads(cli(*command, "--dry-run").stdout)["expected_digest"] == right
    assert re.search(r"expected digest +not checked yet", cli(*command, "--part", "0/2").stdout)
    assert re.search(r"expected digest +confirmed", cli(*command, "--part", "1/2").stdout)

    grown = cli(*command, "--episodes", 6)
    assert "a flag overrides episodes, so expected_digest is not checked" in grown.stderr
    assert "expected digest" not in grown.stdout and info(tmp_path / "data")["episodes"] == 6
    assert "expected_digest" not in (tmp_path / "data/recipe.toml").read_text()
    assert re.search(r"expected digest +confirmed", cli(*command).stdout)


def test_another_digest_fails_keeps_the_data_and_says_what_may_differ(recipe, tmp_path):
    path = recipe(HOPPER + "env.max_episode_steps = 5")
    message = cli("collect", path, "-o", tmp_path / "data", status=1).stderr
    data, stored = rollpack.load(tmp_path / "data"), shards(tmp_path / "data")
    assert data.complete and f"expected  {WRONG}\n  found     {data.digest}" in message
    [made_with] = json.loads((data.path / "manifest.json").read_text())["versions"]
    for key in ("cpu", "libm", "mujoco", "onnxruntime"):
        assert re.search(rf"{key}\)?: here {re.escape(made_with[key])}", message)
    assert "`portable` is not set" in message and data.recipe["sources"]["default"]["checkpoint_sha256"] in message

    with pytest.raises(rollpack.CollectionError, match="not the one that the recipe expects"):
        rollpack.collect(path, tmp_path / "data")
    assert shards(tmp_path / "data") == stored


def test_hardware_is_no_suspect_for_portable_atari(tmp_path):
    settings = {"portable": True, "expected_digest": WRONG, "env.max_episode_steps": 3}
    with pytest.raises(rollpack.CollectionError) as failure:
        rollpack.collect("demo:pong", tmp_path, episodes=1, settings=settings)
    assert "ale-py: here" in str(failure.value) and "ROM" in str(failure.value)
    assert not re.search("processor|libm|onnxruntime|device", str(failure.value))


@pytest.mark.slow
def test_a_suite_has_a_column_and_one_mismatch_stops_no_other_task(recipe, right, tmp_path):
    tasks = f'[tasks]\nbad.expected_digest = "{WRONG}"\ngood.expected_digest = "{right}"\nother = {{}}'
    command = ["collect", recipe(CARTPOLE + tasks), "-o", tmp_path / "suite", "--workers", 1]
    done = cli(*command, status=1)
    table = [[line.split()[0], *line.split()[-2:]] for line in done.stdout.splitlines()[:4]]
    assert table == [
        ["task", "digest", "state"],
        ["bad", "differs", "complete"],
        ["good", "confirmed", "complete"],
        ["other", "-", "complete"],
    ]
    assert "bad: The digest is not the one" in done.stderr
    assert cli(*command, "--set", f"tasks.bad.expected_digest={right}").stdout.count("confirmed") == 2


@pytest.mark.parametrize(
    ("portable", "flags", "named"),
    [
        (False, {"episodes": 3}, "episodes"),
        (False, {"steps": 100}, "episodes, steps"),
        (False, {"seed": 1}, "seed"),
        (False, {"checkpoint": "best"}, "checkpoint"),
        (False, {"policy": "random"}, "policy"),
        (False, {"checkpoint_sha256": "1" * 64}, "checkpoint_sha256"),
        (False, {"sources.default.noise": 0.1}, "noise"),
        (False, {"env.max_episode_steps": 9}, "env.max_episode_steps"),
        (False, {"record.values": True}, "record.values"),
        (False, {"portable": True}, "portable"),
        (False, {"run.device": "auto"}, "run.device"),
        (False, {"tile": 4}, "tile"),
        (True, {"portable": False}, "portable"),
        (True, {"run.device": "auto", "tile": 4}, None),
        (False, {"episodes": "2", "seed": 0, "checkpoint": "latest", "portable": False}, None),
        (False, {"run.workers": 3, "run.compression": "zstd", "run.executor": "ray", "imports": [TOYS]}, None),
        (False, {"seed": 1, "expected_digest": WRONG}, None),
    ],
    ids=str,
)
def test_only_a_flag_that_changes_the_data_drops_the_check(recipe, caplog, portable, flags, named):
    merged = read_request(recipe(HOPPER + "portable = true" * portable), flags).recipes[ONLY_TASK]
    assert merged.expected_digest == (None if named else WRONG)
    assert re.findall("a flag overrides (.*), so", caplog.text) == ([named] if named else [])


def test_a_file_may_leave_its_policy_to_a_flag(recipe, caplog):
    path = recipe(f'episodes = 2\nexpected_digest = "{WRONG}"')
    for flags, kept in [({}, WRONG), ({"seed": 5}, None)]:
        assert read_request(path, {"policy": "demo:hopper", **flags}).recipes[ONLY_TASK].expected_digest == kept
    assert re.findall("a flag overrides (.*), so", caplog.text) == ["seed"]


def test_a_flag_for_one_task_leaves_the_others_checked(recipe):
    tasks = f'[tasks]\na.expected_digest = "{WRONG}"\nb.expected_digest = "{WRONG}"'
    recipes = read_request(recipe(CARTPOLE + tasks), {"tasks.a.seed": 1}).recipes
    assert [each.expected_digest for each in recipes.values()] == [None, WRONG]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f'{CARTPOLE}expected_digest = "20d6f90c"', "all 64 hexadecimal digits"),
        (f'{CARTPOLE}expected_digest = ""', "all 64 hexadecimal digits"),
        (f'policy = "random"\nexpected_digest = "{WRONG}"', "needs `episodes` or `steps`"),
        (f'{HOPPER}tasks = ["a", "b"]', "tasks.NAME.expected_digest"),
        (f'{CARTPOLE}sources.a.expected_digest = "{WRONG}"', "Did you mean expected_digest"),
    ],
)
def test_a_digest_that_could_not_be_checked_is_refused(recipe, text, message):
    with pytest.raises(rollpack.InputError, match=message):
        read_request(recipe(text), {})
