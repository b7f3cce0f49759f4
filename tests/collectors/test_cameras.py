"""A list of cameras, from collecting to replays, selections and thin files."""

import gymnasium
import mujoco
import numpy as np
import pytest
from helpers import assert_same, cli, replayed

import rollpack
from rollpack.envs.mujoco.camera import Camera

CAMERAS = ["track", 1]


def collect(folder, camera, env="Humanoid-v4", **keys):
    settings = {"env.max_episode_steps": 4, "record.sim_state": True, **keys}
    settings["record.pixels"] = {"camera": camera, "size": [32, 48]} if camera is not None else False
    return rollpack.collect("random", folder, env=env, episodes=2, workers=1, settings=settings)


@pytest.fixture(scope="module")
def two_views(tmp_path_factory, opengl):
    return collect(tmp_path_factory.mktemp("cameras") / "data", CAMERAS)


@pytest.mark.parametrize("keys", [{}, {"env.fast_path": False, "env.reuse": False}])
@pytest.mark.slow
def test_a_picture_shows_the_instant_of_its_observation(tmp_path, opengl, keys):
    """MuJoCo's own poses lag by a substep, which is a fifth of a step on this task."""
    episode = collect(tmp_path / "list", ["track"], "HalfCheetah-v4", **keys)[1]
    lagging = collect(tmp_path / "single", "track", "HalfCheetah-v4", **keys)[1]
    env = gymnasium.make("HalfCheetah-v4").unwrapped
    camera = Camera(env, [32, 48])
    for picture, state in zip(episode.pixels["track"], episode.sim_state, strict=True):
        env.data.qpos[:] = state[: env.model.nq]
        mujoco.mj_forward(env.model, env.data)
        np.testing.assert_array_equal(picture, camera(env.data, "track"))
    assert not np.array_equal(episode.pixels["track"], lagging.pixels)


def test_make_env_observes_each_camera(two_views):
    env, episode = two_views.make_env(pixels=True), two_views[1]
    seen = [env.reset(seed=episode.seed)[0], *(env.step(action)[0] for action in episode.actions)]
    assert all(views in env.observation_space for views in seen)
    assert_same({name: np.stack([views[name] for views in seen]) for name in ("track", "1")}, episode.pixels)
    assert not np.array_equal(*seen[0].values())
    assert env.render().shape == (32, 96, 3)


@pytest.mark.slow
def test_a_replay_adds_cameras_and_they_change_nothing_else(tmp_path, two_views):
    """Humanoid's reward depends on the poses that lag."""
    plain = collect(tmp_path / "plain", None)
    assert_same(plain[1].rewards, two_views[1].rewards)
    one = replayed(plain, tmp_path / "one", "--set", "record.pixels={camera='track', size=[32, 48]}")
    two = replayed(one, tmp_path / "two", "--set", "record.pixels.camera=['track', 1]")
    assert two.digest == two_views.digest


@pytest.mark.parametrize("columns", [["pixels"], ["pixels/track"], []])
@pytest.mark.slow
def test_a_selection_of_cameras_is_thinned_and_expanded(tmp_path, two_views, columns):
    saved = two_views[::-1].select(["observations", "actions", *columns]).save(tmp_path / "saved")
    rollpack.export(saved, tmp_path / "saved.thin", "thin")
    assert rollpack.import_dataset(tmp_path / "saved.thin", tmp_path / "again", workers=1).digest == saved.digest


@pytest.mark.slow
def test_verify_replays_each_camera(two_views):
    cli("verify", two_views.path, "--replay", 2)


@pytest.mark.parametrize(
    ("camera", "env", "message"),
    [
        ([], "Humanoid-v4", "at least one camera"),
        (["track", "track"], "Humanoid-v4", "each only once"),
        (["track", "trak"], "Humanoid-v4", "no camera trak. Did you mean track"),
        (["track"], "CartPole-v1", "for MuJoCo alone"),
    ],
)
def test_a_bad_list_is_refused(tmp_path, opengl, camera, env, message):
    with pytest.raises(rollpack.InputError, match=message):
        collect(tmp_path / "data", camera, env, **{"record.sim_state": False})
    assert not (tmp_path / "data").exists()
