import json
import shutil
import tomllib

import jsonschema
import pytest
from helpers import DEMOS, ROOT, TOYS, assert_same, cli, info

import rollpack
from rollpack.collectors import atari_games
from rollpack.collectors.mujoco import TASKS as MUJOCO_TASKS
from rollpack.recipes.request import parse_settings, read_request
from rollpack.recipes.resolve import resolve
from rollpack.recipes.schema import json_schema

CONFIGS = ROOT / "configs"
SHORT = {"env.max_episode_steps": 120}


def recipe(folder, text):
    (folder / "recipe-in.toml").write_text(text)
    return folder / "recipe-in.toml"


@pytest.mark.slow
def test_flags_override_and_paths_are_relative_to_the_recipe(tmp_path, hopper):
    shutil.copytree(DEMOS / "hopper", tmp_path / "lab/runs/a")
    text = '\ufeffpolicy = "runs/a"\r\nsteps = "1M"\r\nseed = 5\r\n[env]\r\nmax_episode_steps = 7\r\n'
    flags = ["--episodes", 8, "--seed", 0, "--set", "env.max_episode_steps=120"]
    cli("collect", recipe(tmp_path / "lab", text).relative_to(tmp_path), "-o", "out", *flags, cwd=tmp_path)
    assert info(tmp_path / "out")["digest"] == hopper.digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("polcy = 'random'", "unknown key polcy. Did you mean policy?"),
        ("[sources.a]\npolicy = 'random'\nepsilon = 2", "sources.a.epsilon should be less than or equal to 1, not 2"),
        ("[tasks.a.run]\ncompression = 'lzf'", "tasks.a.run.compression should be 'gzip' or 'zstd', not 'lzf'"),
        ("[record.pixels]\nsiz = 3", "unknown key record.pixels.siz. Did you mean size?"),
        ("deterministic = 'yes'", "deterministic should be a valid boolean"),
        ("env = 'atari_pong'", "env should be a table"),
        ("[tasks.'../up']", "tasks.../up should be a name of up to 64 letters"),
        ("episodes = 5", "has no `policy`"),
        ("policy = ", "not valid TOML"),
        ("a = " + "[" * 5000, "nested deeper"),
        (".".join("a" * 100_000) + " = 1", "nested deeper"),
    ],
    ids=range(11),
)
def test_errors_name_the_file_the_key_and_what_is_accepted(tmp_path, text, message):
    with pytest.raises(rollpack.InputError) as caught:
        read_request(recipe(tmp_path, text), {})
    assert "recipe-in.toml" in str(caught.value) and message in str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("a=True", True),
        ("a = 0.25", 0.25),
        ("a=.5", 0.5),
        ("a=sb3", "sb3"),
        ("a=[1, 2]", [1, 2]),
        ("slurm.account=12", "12"),
    ],
)
def test_settings_on_the_command_line(text, value):
    assert list(parse_settings([text]).values()) == [value]


@pytest.mark.parametrize("value", ["inf", "nan", "[0.7, inf]", "{ low = -inf }", "2026-01-01"])
def test_an_argument_of_the_environment_that_a_dataset_cannot_record_is_refused(tmp_path, value):
    setting, message = f"env.kwargs.g={value}", "env.kwargs.g should hold only finite numbers"
    with pytest.raises(rollpack.InputError, match=message):
        rollpack.collect("random", tmp_path / "out", env="Pendulum-v1", settings=parse_settings([setting]))
    for text in (f"env.id = 'Pendulum-v1'\n{setting}", f"tasks.Pendulum-v1.{setting}"):
        with pytest.raises(rollpack.InputError, match=f"recipe-in.toml: .*{message}"):
            rollpack.collect(recipe(tmp_path, f"policy = 'random'\n{text}"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_every_key_has_a_description():
    schema = json_schema()
    tables = [schema, *schema["$defs"].values()]
    assert [key for table in tables for key, field in table["properties"].items() if "description" not in field] == []


def test_the_schema_is_current_and_rejects_what_it_should():
    schema = json.loads((CONFIGS / "recipe.schema.json").read_text())
    assert schema["$defs"].keys() >= {"EnvSettings", "Source"}
    for name, table in json_schema()["$defs"].items():
        assert schema["$defs"][name]["properties"].keys() == table["properties"].keys(), "run `rollpack schema` again"
    jsonschema.validate({"tasks": ["a"], "record": {"pixels": {"size": 64}}}, schema)
    for document in ({"env": {"noop": 1}}, {"run": {"device": "tpu"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(document, schema)


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.toml")), ids=lambda path: path.name)
def test_shipped_recipes_are_valid(path):
    jsonschema.validate(tomllib.loads(path.read_text()), json_schema())
    recipes = read_request(path, {}).recipes
    needs_extras = path.name.startswith(("jat", "metaworld", "ogbench"))
    assert recipes and (needs_extras or all(map(resolve, recipes.values())))


def test_the_jat_recipes():
    atari, mujoco = (read_request(CONFIGS / f"jat-{half}.toml", {}).recipes for half in ("atari", "mujoco"))
    assert list(atari) == list(atari_games.ROM_BY_TASK) and list(mujoco) == list(MUJOCO_TASKS)
    pong, ant = atari["atari_pong"], mujoco["mujoco_ant"]
    assert (pong.env.id, pong.env.pipeline, pong.expected_return) == ("atari_pong", "envpool", 20.99)
    assert (pong.sources["default"].policy, pong.sources["default"].budget) == (
        "hf:edbeeching/atari_2B_atari_pong_1111",
        (None, 500_000),
    )
    assert (ant.sources["default"].policy, ant.sources["default"].budget) == (
        "hf:edbeeching/mujoco_ant_1111",
        (10_000, None),
    )
    assert ant.env.clip_actions is False


@pytest.mark.slow
def test_a_mixture_holds_the_very_episodes_of_its_parts(tmp_path):
    tasks = ["medium", "expert", "medium-expert"]
    ladder = rollpack.collect(CONFIGS / "hopper-ladder.toml", tmp_path, episodes=2, tasks=tasks, settings=SHORT)
    assert [(each.source, each.id) for each in ladder["medium-expert"]] == [
        ("expert", 0),
        ("expert", 1),
        ("medium", 0),
        ("medium", 1),
    ]
    assert ladder["medium-expert"].digest == ladder["expert"].join(ladder["medium"]).digest
    assert_same(vars(ladder["medium-expert"][3]), vars(ladder["medium"][1]))


def test_sources_have_their_own_budgets_and_exploration(tmp_path):
    text = """
    policy = "demo:hopper"
    episodes = 3
    deterministic = true
    env.max_episode_steps = 50
    sources.clean = {}
    sources.noisy = { noise = 0.1, steps = 51 }
    sources.wild = { policy = "random", episodes = 1 }
    """
    data = rollpack.collect(recipe(tmp_path, text), tmp_path / "out", settings={"sources.wild.episodes": 4})
    assert [len(data.filter(source=name)) for name in data.sources] == [3, 2, 4]
    clean, noisy, wild = (data.filter(source=name)[0].log_probs for name in data.sources)
    assert (clean != clean).all() and 1.5 < noisy.mean() < 3.5 and wild == pytest.approx(-3 * 0.693147)


@pytest.mark.slow
def test_milestones_share_a_budget_and_later_ones_do_not_disturb_a_resume(tmp_path):
    experiment = shutil.copytree(DEMOS / "hopper", tmp_path / "run")
    data = rollpack.collect(experiment, tmp_path / "out", checkpoint="milestones", episodes=3, settings=SHORT)
    assert [each.source for each in data] == ["default-000000208896"] * 2 + ["default-000000446464"]
    shutil.copy(next(experiment.glob("checkpoint_p0/*.pth")), experiment / "checkpoint_p0/milestones")
    grown = rollpack.collect(experiment, tmp_path / "out", checkpoint="milestones", episodes=4, settings=SHORT)
    assert grown[:3].digest == data.digest and grown.sources == data.sources


@pytest.mark.slow
def test_a_failing_task_does_not_stop_a_suite(tmp_path):
    text = f"""
    policy = "random"
    episodes = 3
    imports = ['{TOYS}']
    tasks.Counter-v0.expected_return = 12345
    tasks.Nothing-v0 = {{}}
    tasks.CartPole-v1 = {{}}
    """
    path, folder = recipe(tmp_path, text), tmp_path / "suite"
    rows = cli("collect", path, "-o", folder, status=2).stdout.splitlines()
    assert "12,345.0" in rows[1] and "failed: Unknown environment" in rows[2] and rows[3].endswith("complete")
    cli("collect", path, "-o", folder, "--tasks", "cartpole-v1", "--episodes", 4)
    (folder / "Nothing-v0").rmdir()
    assert {name: facts["episodes"] for name, facts in info(folder).items()} == {"CartPole-v1": 4, "Counter-v0": 3}
    assert cli("verify", folder).stdout.count("sound") == 2
    next(folder.glob("CartPole-v1/shards/*")).unlink()
    report = cli("verify", folder, status=1).stdout
    assert "CartPole-v1: FAILED" in report and "Counter-v0: sound" in report
    assert "Did you mean Counter-v0" in cli("collect", path, "-o", folder, "--tasks", "Countr-v0", status=2).stderr


@pytest.mark.slow
def test_a_dry_run_prints_the_plan_and_writes_nothing(tmp_path, hopper):
    plan = cli("collect", "demo:hopper", "-o", tmp_path / "out", "--steps", "1M", "--dry-run").stdout
    assert (
        tomllib.loads(plan)["sources"]["default"]["checkpoint_sha256"]
        == hopper.recipe["sources"]["default"]["checkpoint_sha256"]
    )
    assert "lacks about 1,000,000 steps" in plan and not (tmp_path / "out").exists()
    assert 55 < float(plan.rpartition("MB")[0].split()[-1]) < 100  # it takes 64 bytes a step
    again = ["collect", hopper.path / "recipe.toml", "-o", hopper.path, "--dry-run"]
    assert "lacks nothing" in cli(*again).stdout
    assert "has 8 episodes and 960 steps; lacks about 240 steps" in cli(*again, "--episodes", 10).stdout


def test_a_pin_is_dropped_only_for_another_choice_and_never_in_silence(tmp_path, caplog):
    pinned = recipe(tmp_path, f"policy = 'demo:hopper'\ncheckpoint_sha256 = '{'0' * 64}'")
    assert read_request(pinned, {"checkpoint": "latest"}).recipes[""].sources["default"].checkpoint_sha256
    assert not caplog.text
    assert not read_request(pinned, {"policy": "demo:pong"}).recipes[""].sources["default"].checkpoint_sha256
    assert "pin on it is dropped" in caplog.text


def test_a_budget_for_one_task_replaces_that_for_all():
    recipes = read_request(CONFIGS / "hopper-ladder.toml", {"episodes": 1, "tasks.expert.steps": 50}).recipes
    assert [recipes[name].sources[name].budget for name in ("medium", "expert")] == [(1, None), (None, 50)]


@pytest.mark.slow
def test_a_task_that_never_began_shows_as_missing(tmp_path):
    suite = recipe(tmp_path, "policy = 'demo:hopper'\nepisodes = 1\ntasks = ['mujoco_hopper', 'mujoco_ant']")
    assert "is not empty" in cli("collect", suite, "-o", tmp_path, status=2).stderr
    cli("collect", suite, "-o", tmp_path / "suite", status=2)
    for command in ("info", "verify"):
        assert "mujoco_ant" in cli(command, tmp_path / "suite", status=1).stdout
    assert (
        "nothing has been collected"
        in cli("export", tmp_path / "suite", "--to", "d4rl", "-o", tmp_path / "flat", status=2).stderr
    )


@pytest.mark.parametrize("env", ["toy_envs:Tetris-v0", "hopper"])
@pytest.mark.slow
def test_however_the_environment_was_spelt_the_recorded_recipe_runs_again(tmp_path, env):
    cli("collect", "random", "--env", env, "-o", tmp_path, "--episodes", 1, cwd=ROOT / "tests/support")
    cli("collect", tmp_path / "recipe.toml", "-o", tmp_path, "--episodes", 2, cwd=ROOT / "tests/support")
    assert info(tmp_path)["episodes"] == 2 and info(tmp_path)["env"].startswith(("Tetris-v0", "Hopper-v"))
