"""The draws of env.vary, and what a recipe may say of them."""

import math

import gymnasium
import numpy as np
import pytest
from helpers import first_episodes, resolved_for

from rollpack.dataset.schema.variation import plain_value, stored_choices
from rollpack.envs.variation import Choice, LogUniform, Uniform, Variation
from rollpack.errors import InputError
from rollpack.recipes.request import ONLY_TASK, parse_settings, read_request

RANGE = {"uniform": [0.5, 2]}


def draws(distribution, count=4000):
    variation = Variation({"kwargs.g": distribution})
    return [variation.draws(seed)["kwargs.g"] for seed in range(count)]


def test_each_distribution_has_its_shape():
    quarters = [0, 0.25, 0.5, 0.75, 1]
    assert np.quantile(draws(Uniform(-2, 6)), quarters) == pytest.approx([-2, 0, 2, 4, 6], abs=0.25)
    assert np.quantile(np.log10(draws(LogUniform(0.01, 100))), quarters) == pytest.approx([-2, -1, 0, 1, 2], abs=0.12)
    assert np.bincount(draws(Choice([0, 1, 1, 2]))) / 4000 == pytest.approx([0.25, 0.5, 0.25], abs=0.03)
    assert set(draws(Uniform(0.1, 0.1))) == set(draws(LogUniform(0.1, 0.1))) == {0.1}


def test_log_uniform_is_the_power_that_it_stands_for():
    for bits in (0, 2**63, 12345678901234567890, 2**64 - 1):
        assert LogUniform(0.3, 70).draw(bits)[0] == pytest.approx(0.3 * math.pow(70 / 0.3, bits / 2**64), rel=1e-8)


def test_a_draw_follows_from_its_name_and_the_seed_alone():
    both = Variation({"kwargs.a": Uniform(0, 1), "kwargs.g": Uniform(0, 1), "model.x": LogUniform(1, 9)})
    assert [both.draws(seed)["kwargs.g"] for seed in range(9)] == draws(Uniform(0, 1), 9)
    # Stored datasets are replayed from their seeds, so these bits must never change.
    assert list(both.draws(7).values()) == [0.5585151734532658, 0.8208697755838573, 2.0459274355232946]


@pytest.mark.parametrize(
    ("choices", "dtype"),
    [
        ([1, 2], "int64"),
        ([1, 2.5], "float64"),
        ([True, False], "bool"),
        ([[1, 2], [3, 4]], "int64"),
        (["ice", "", "1", "true", "grün"], "S512"),
        ([[1], [1, 2], {"a": [True]}, "x", 3, False], "S512"),
        (["x", "y" * 513], "S4096"),
    ],
)
def test_any_choice_comes_back_as_it_was(choices, dtype):
    rows = stored_choices(choices)
    assert rows.dtype == dtype
    assert [plain_value(row.decode() if rows.dtype.kind == "S" else row) for row in rows] == choices


def test_files_are_stored_by_name_and_namesakes_stay_apart():
    assert stored_choices(["/home/ann/a.xml", "./b.xml"]).tolist() == [b"a.xml", b"b.xml"]
    assert stored_choices(["/home/ann/1/a.xml", "./2/a.xml"]).tolist() == [b"0/a.xml", b"1/a.xml"]


def test_flags_replace_a_whole_draw_and_keep_the_others(tmp_path):
    path = tmp_path / "recipe.toml"
    path.write_text(
        'policy = "random"\n[env.vary]\nkwargs.g = { uniform = [1, 2] }\nmodel."body_mass.foot".choice = [3]'
    )
    flags = ["env.vary.kwargs.g={choice=[5]}", "env.vary.model.body_mass.torso={uniform=[0.5,2]}"]
    flags += ["env.vary.model.body_mass={choice=[2]}", "env.vary.model.body_mass.foot.log_uniform=[1,4]"]
    assert read_request(path, parse_settings(flags)).recipes[ONLY_TASK].document()["env"]["vary"] == {
        "kwargs": {"g": {"choice": [5]}},
        "reset_options": {},
        "model": {"body_mass": {"choice": [2]}, "body_mass.torso": RANGE, "body_mass.foot": {"log_uniform": [1, 4]}},
    }


@pytest.mark.parametrize(
    ("env", "key", "draw", "message"),
    [
        ("Pendulum-v1", "kwargs.g", 3, "g = 3 is not of the form"),
        ("Pendulum-v1", "kwargs.g", {"normal": [0, 1]}, "g.normal = .* is not of the form"),
        ("Pendulum-v1", "kwargs.g", {"choice": []}, "at least one value"),
        ("Pendulum-v1", "kwargs.g", {"uniform": [2, 1]}, "the lower first"),
        ("Pendulum-v1", "kwargs.g", {"uniform": [1, math.inf]}, "only finite numbers"),
        ("Pendulum-v1", "kwargs.g", {"log_uniform": [0, 1]}, "both ends above 0"),
        ("Pendulum-v1", "kwargs.g", {"choice": [1], **RANGE}, "both choice and uniform"),
        ("Pendulum-v1", "kwarg.g", RANGE, "Did you mean kwargs"),
        ("Pendulum-v1", "kwargs.gravity", RANGE, "unexpected keyword argument 'gravity'"),
        ("Pendulum-v1", "reset_options.xinit", RANGE, "never reads that option. Did you mean x_init"),
        ("Pendulum-v1", "reset_options.x_init", {"choice": [1, 1, "far"]}, "fails with env.vary.reset_.* = 'far'"),
        ("Pendulum-v1", "kwargs.max_episode_steps", {"choice": [5, 9]}, "cannot vary. Set one time limit"),
        ("FrozenLake-v1", "reset_options.start", {"choice": [0, 1]}, "never reads that option"),
        pytest.param(
            "Hopper-v5", "kwargs.frame_skip", {"uniform": [2, 5]}, "fails with .*frame_skip", marks=pytest.mark.current
        ),
        ("Pendulum-v1", "model.body_mass", RANGE, "run on MuJoCo"),
        ("FrozenLake-v1", "kwargs.map_name", {"choice": ["4x4", "8x8"]}, "changes the observation space"),
        ("atari_pong", "kwargs.mode", {"choice": [0, 1]}, "env.vary does not apply"),
        ("Hopper-v4", "model.body_mas", RANGE, "no array body_mas. Did you mean body_mass"),
        ("Hopper-v4", "model.opt.gravty", RANGE, "Did you mean opt.gravity"),
        ("Hopper-v4", "model.body_mass.torsoo", RANGE, "no body torsoo. Did you mean torso"),
        ("Hopper-v4", "model.dof_damping.thigh", RANGE, "Did you mean thigh_joint"),
        ("Hopper-v4", "model.body_subtreemass", RANGE, "follows from others"),
        ("Hopper-v4", "model.geom_type", RANGE, "cannot safely be scaled"),
        ("Hopper-v4", "model.dof_frictionloss", RANGE, "only zeros"),
        ("Hopper-v4", "model.geom_size.floor", RANGE, "only spheres"),
        ("Hopper-v4", "model.body_mass.torso", {"uniform": [0, 1]}, "should be above 0"),
        ("Hopper-v4", "model.dof_damping", {"uniform": [-1, 1]}, "should be at least 0"),
        ("Hopper-v4", "model.body_mass", {"choice": ["heavy"]}, "should be numbers"),
    ],
)
def test_bad_keys_are_refused(env, key, draw, message):
    with pytest.raises(InputError, match=message):
        resolved_for("random", **{"env.id": env, f"env.vary.{key}": draw})


def test_a_key_is_not_both_fixed_and_drawn():
    with pytest.raises(InputError, match=r"env\.kwargs\.g and env\.vary\.kwargs\.g set the same value"):
        resolved_for("random", env__id="Pendulum-v1", env__kwargs__g=3, env__vary__kwargs__g=RANGE)


class Picky(gymnasium.Env):
    """Uses its option in one way, without keeping it, and forbids any action."""

    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, use):
        self.use = use

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.use(options["level"])
        return 0, {}

    def step(self, action):
        raise ValueError("That move is not allowed.")


@pytest.mark.parametrize("use", [bool, str, {1: 0}.get, lambda level: level == 1, lambda level: isinstance(level, int)])
def test_the_trial_accepts_any_use_of_an_option_and_a_ban_on_random_actions(monkeypatch, use):
    monkeypatch.setitem(
        gymnasium.registry, "Picky-v0", gymnasium.envs.registration.EnvSpec("Picky-v0", lambda: Picky(use))
    )
    resolved = resolved_for("random", env__id="Picky-v0", env__vary__reset_options__level={"choice": [0, 1]})
    assert "variation/reset_options.level" in resolved.header.layout.columns


class Echo(gymnasium.Env):
    """Observes its arguments and its options, and counts how often it is made."""

    observation_space = gymnasium.spaces.Box(-9, 9, (4,))
    action_space = gymnasium.spaces.Discrete(2)
    made = 0

    def __init__(self, world, reads="at once"):
        Echo.made += 1
        self.world, self.reads = world, reads

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = {"at once": dict, "from a copy": lambda given: given.copy(), "later": lambda given: given}[
            self.reads
        ](options)
        return np.zeros(4, np.float32), {}

    def step(self, action):
        values = [self.world["fixed"], self.world["drawn"], self.options["fixed"], self.options["cell"][1]]
        return np.array(values, np.float32), 0.0, True, False, {}


@pytest.mark.parametrize("reads", ["at once", "from a copy", "later"])
def test_draws_join_the_fixed_values_in_an_environment_that_is_made_once(monkeypatch, reads):
    spec = gymnasium.envs.registration.EnvSpec("Echo-v0", Echo, kwargs={"world": {"fixed": 1, "drawn": 0}})
    monkeypatch.setitem(gymnasium.registry, "Echo-v0", spec)
    vary = {"kwargs": {"world": {"drawn": RANGE}}, "reset_options": {"cell": {"choice": [[0, 3], [0, 4]]}}}
    env = {"id": "Echo-v0", "kwargs": {"reads": reads}, "reset_options": {"fixed": 2}, "vary": vary, "reuse": True}
    resolved = resolved_for("random", env=env)
    before = Echo.made
    episodes = first_episodes(resolved, 8, lanes=2)
    assert Echo.made - before == 8
    for columns in (episode.arrays for episode in episodes):
        drawn, cell = columns["variation/kwargs.world.drawn"][0], columns["variation/reset_options.cell"][0]
        assert columns["observations"][1].tolist() == [1, np.float32(drawn), 2, cell[1]]
    assert {episode.arrays["observations"][1, 3] for episode in episodes} == {3, 4}
