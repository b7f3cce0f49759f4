"""env.vary.model, against plain Gymnasium on a model that is changed by hand."""

import gymnasium
import mujoco
import numpy as np
import pytest
from helpers import assert_replays, first_episodes, resolved_for

from rollpack.envs.mujoco import model_arrays
from rollpack.envs.mujoco.model_factors import EnvironmentModel, ModelFactors
from rollpack.envs.mujoco.tasks import BATCHED_TASKS
from rollpack.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

RANGE = {"uniform": [0.6, 1.5]}
FLOAT64 = {"record__float64": True}


def draws_of(episode):
    prefix = "variation/model."
    return {path.removeprefix(prefix): rows[0] for path, rows in episode.arrays.items() if path.startswith(prefix)}


def assert_plain_gymnasium_agrees(env_id, episode, change):
    env = gymnasium.make(env_id).unwrapped
    change(env.model, draws_of(episode))
    mujoco.mj_setConst(env.model, env.data)
    first, _ = env.reset(seed=episode.seed)
    observations, rewards, terminations, *_ = zip(*map(env.step, episode.arrays["actions"]), strict=True)
    assert np.array_equal(episode.arrays["observations"], [first, *observations])
    assert episode.arrays["rewards"] == pytest.approx(rewards, rel=1e-9, abs=1e-12)
    assert episode.arrays["terminations"].tolist() == list(terminations)


@pytest.mark.current
@pytest.mark.parametrize(
    "env_id", [f"{name}-v{version}" for name in BATCHED_TASKS for version in (4, 5) if (name, version) != ("Pusher", 4)]
)
def test_the_fast_path_equals_gymnasium(env_id):
    element = gymnasium.make(env_id).unwrapped.model.body(2).name or "2"
    vary = dict.fromkeys(["body_mass", f"body_mass.{element}", "actuator_gear", "geom_friction"], RANGE)
    if env_id != "Pusher-v5":  # It has no gravity.
        vary["opt.gravity"] = RANGE
    resolved = resolved_for("random", env__id=env_id, env__vary__model=vary, env__max_episode_steps=25, **FLOAT64)
    assert resolved.collector.on_fast_path

    def change(model, draws):
        model.body_mass[:] *= draws["body_mass"]
        model.body_mass[2] *= draws[f"body_mass.{element}"]
        model.actuator_gear[:] *= draws["actuator_gear"]
        model.opt.gravity[:] *= draws.get("opt.gravity", 1)
        model.geom_friction[:] *= draws["geom_friction"]

    for episode in first_episodes(resolved, 4, lanes=2):
        assert_plain_gymnasium_agrees(env_id, episode, change)


@pytest.mark.parametrize("settings", [{}, {"env__fast_path": False}, {"env__reuse": False}])
def test_elements_and_sizes_on_every_path(settings):
    vary = {"dof_damping.leg_joint": RANGE, "geom_size.foot_geom": RANGE, "body_inertia.torso": RANGE}
    resolved = resolved_for("random", env__id="Hopper-v4", env__vary__model=vary, **FLOAT64, **settings)

    def change(model, draws):
        model.joint("leg_joint").damping[:] *= draws["dof_damping.leg_joint"]
        model.geom("foot_geom").size[:] *= draws["geom_size.foot_geom"]
        model.body("torso").inertia[:] *= draws["body_inertia.torso"]

    for episode in first_episodes(resolved, 4, lanes=2):
        assert_plain_gymnasium_agrees("Hopper-v4", episode, change)


SCENE = """<mujoco><option density="{0}"/><worldbody><body name="ball" pos="0 0 1"><freejoint name="free"/>
<inertial pos="0 0 0" mass="{0}" diaginertia="1 1 1"/><geom size="{0}"/></body></worldbody></mujoco>"""


def test_derived_quantities_are_those_of_a_model_compiled_with_the_values():
    model, compiled = (mujoco.MjModel.from_xml_string(SCENE.format(value)) for value in (1, 3))
    varied = EnvironmentModel(model, ["body_mass.ball", "geom_size", "opt.density"])
    for factor in (7, 3):
        varied.scale([factor] * 3)
    for name in ("body_subtreemass", "body_invweight0", "dof_invweight0", "dof_M0", "geom_rbound", "bvh_aabb"):
        assert np.array_equal(getattr(model, name), getattr(compiled, name)), name
    assert model.opt.density == 3


def test_every_listed_array_exists_and_is_not_recomputed():
    model = gymnasium.make("Humanoid-v4").unwrapped.model
    for name in model_arrays.ARRAYS:
        owner, field = (model.opt, name[4:]) if name.startswith("opt.") else (model, name)
        if np.size(getattr(owner, field)):
            setattr(owner, field, getattr(owner, field) + 0.5)
            before, factors = np.array(getattr(owner, field)), ModelFactors(model, [name])
            factors.scale(model, mujoco.MjData(model), [1.5])
            expected = np.atleast_1d(before)[-1] * (np.float32([1.5, 1.5, 1.5, 1]) if name.endswith("rgba") else 1.5)
            assert np.array_equal(np.atleast_1d(getattr(owner, field))[-1], expected), name


@pytest.mark.current
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({"env__id": "dm_control/cartpole-swingup-v0"}, marks=pytest.mark.slow),
        {"env__id": "Hopper-v5", "env__wrappers": ["TimeAwareObservation"], "env__frame_skip": 2},
        pytest.param({"env__id": "PointMaze_UMaze-v3", "imports": ["gymnasium_robotics"]}, marks=pytest.mark.slow),
    ],
)
def test_other_environments_change_with_a_factor_and_only_with_it(settings):
    def observations(episode):
        return np.concatenate([rows.ravel() for path, rows in episode.arrays.items() if path.startswith("obs")])

    settings = settings | {"env__max_episode_steps": 5}
    [plain] = first_episodes(resolved_for("random", **settings), 1)
    [same] = first_episodes(resolved_for("random", env__vary__model__body_mass={"choice": [1]}, **settings), 1)
    resolved = resolved_for("random", env__vary__model__body_mass={"choice": [2]}, **settings)
    [heavy] = first_episodes(resolved, 1)
    assert np.array_equal(observations(same), observations(plain))
    assert not np.array_equal(observations(heavy), observations(plain))
    assert_replays(resolved, heavy)


@pytest.mark.slow
@pytest.mark.current
def test_a_factor_that_the_task_would_undo_is_refused():
    with pytest.raises(InputError, match=r"geom_size\.target would be undone"):
        resolved_for("random", env__id="dm_control/reacher-easy-v0", env__vary__model={"geom_size.target": RANGE})


@pytest.mark.metaworld
@pytest.mark.filterwarnings("ignore")
def test_metaworld_and_its_older_mujoco():
    settings = {"env__id": "metaworld_push", "env__max_episode_steps": 20}
    [plain] = first_episodes(resolved_for("expert", **settings), 1)
    resolved = resolved_for("expert", env__vary__model={"dof_damping": {"uniform": [2, 3]}}, **settings)
    first, second = first_episodes(resolved, 2)
    assert not np.array_equal(first.arrays["observations"], plain.arrays["observations"])
    # One object gives both episodes, although each reset moves the model's bodies about.
    env = resolved.collector.make_env()
    extent = env.unwrapped.model.stat.extent
    for episode in (second, first):
        env.reset(seed=episode.seed)
        assert np.array_equal(
            [env.step(each)[0] for each in episode.arrays["actions"]], episode.arrays["observations"][1:]
        )
    assert env.unwrapped.model.stat.extent == extent
    with pytest.raises(InputError, match="does not recompute the bounds"):
        resolved_for("expert", env__vary__model={"geom_size": RANGE}, **settings)
