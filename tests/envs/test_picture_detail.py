"""`record.pixels.detail`: the fast pictures look like the full ones, and stored datasets keep what they have."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import mujoco
import numpy as np
import pytest
from helpers import cli, replayed, resolved_for

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.dataset.storage.verify import verify
from rollpack.envs.mujoco.camera import BACKENDS, Camera
from rollpack.envs.mujoco.detail import merge_vertices
from rollpack.replay.verifying import compare_with_replay

pytestmark = pytest.mark.usefixtures("opengl")

FROZEN = Path(__file__).parents[1] / "dataset/frozen"
# This is the command that made the frozen dataset.
AS_FROZEN = {"env.id": "Hopper-v4", "env.max_episode_steps": 3, "record.pixels.size": 32}
SHINY_FLOOR = '<geom type="plane" size="20 20 0.125" material="shiny"/>'


def collect(folder, episodes=2, **keys):
    return rollpack.collect("random", folder, episodes=episodes, workers=1, settings=AS_FROZEN | keys)


def scene_of(world, camera='pos="0 0 2"', assets=""):
    model = mujoco.MjModel.from_xml_string(
        f'<mujoco><asset><material name="shiny" specular="1" shininess="1"/>{assets}</asset>'
        f'<worldbody><camera name="track" {camera}/>{world}</worldbody></mujoco>'
    )
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return SimpleNamespace(model=model, data=data)


def both_pictures(env, size=(64, 64)):
    return [Camera(env, size, fast=fast)(env.data, None).astype(int) for fast in (False, True)]


def ring(thickness):
    """The vertices and faces of a torus of radius 0.5."""
    grid = np.arange(96 * 24).reshape(96, 24)
    around, through = 2 * np.pi * (grid.ravel() // 24) / 96, 2 * np.pi * (grid.ravel() % 24) / 24
    radius = 0.5 + thickness * np.cos(through)
    vertices = np.stack([radius * np.cos(around), radius * np.sin(around), thickness * np.sin(through)], axis=1)
    right, above, across = np.roll(grid, -1, 0), np.roll(grid, -1, 1), np.roll(grid, (-1, -1), (0, 1))
    return vertices, np.stack([grid, right, across, grid, across, above], axis=2).reshape(-1, 3)


def ring_scene(thickness, camera='pos="0 0 2"', place=""):
    vertices, faces = (" ".join(map(str, each.ravel())) for each in ring(thickness))
    mesh = f'<mesh name="ring" vertex="{vertices}" face="{faces}"/>'
    return scene_of(f'<geom type="mesh" mesh="ring" {place}/>', camera, mesh)


@pytest.mark.parametrize("name", ["Hopper", "HalfCheetah", "Ant", "Humanoid", "Reacher", "InvertedPendulum"])
def test_a_task_looks_the_same(name):
    env = gymnasium.make(f"{name}-v4")
    env.reset(seed=0)
    full, fast = both_pictures(env.unwrapped)
    assert 0 < np.abs(full - fast).mean() < 1


@pytest.mark.parametrize(
    ("world", "camera"),
    [
        (SHINY_FLOOR, 'pos="0.7 0.7 2"'),
        (SHINY_FLOOR, 'pos="0 0 1" euler="80 0 0"'),
        (SHINY_FLOOR + '<light pos="0 3 1" dir="0 0 -1"/>', 'pos="0 0 1" euler="80 0 0"'),
        (SHINY_FLOOR + '<light directional="true" dir="0 -1 -0.4"/>', 'pos="0 0 1" euler="80 0 0"'),
        ('<geom type="plane" size="0 0 0.1"/>', 'pos="0 0 1" euler="80 0 0"'),
        ('<geom type="box" size="1 1 0.1" material="shiny"/>', 'pos="0 0 2"'),
        ('<geom type="sphere" size="0.6"/>', 'pos="0 0 2"'),
    ],
    ids=["headlight", "no highlight", "lamp", "low sun", "endless", "box", "large ball"],
)
def test_highlights_lamps_and_large_shapes_stay(world, camera):
    full, fast = both_pictures(scene_of(world, camera))
    assert full.any() and np.abs(full - fast).max() <= 1


@pytest.mark.parametrize("radius", [0.05, 0.12, 0.2, 0.3])  # There is one for each level of detail.
@pytest.mark.parametrize("shape", ["sphere", "capsule", "ellipsoid", "cylinder"])
def test_a_round_shape_is_whole_from_every_side(shape, radius):
    """A mean over the picture would not show that a small object lacks a part."""
    glow = '<material name="glow" emission="1" rgba="1 1 1 1"/>'  # A pixel is then as bright as it is covered.
    for tilt in (0, 45, 90, 180):
        geom = f'<geom type="{shape}" size="{radius} {radius / 2} {radius / 2}" euler="{tilt} 0 0" material="glow"/>'
        full, fast = both_pictures(scene_of(geom, assets=glow))
        assert full.max() == 255 and np.abs(full - fast).max() <= 128, tilt


def test_a_lamp_lights_the_middle_of_a_thin_pole():
    pole = '<geom type="capsule" size="0.05" fromto="-0.7 0 0 0.7 0 0"/>'
    for picture in both_pictures(scene_of(pole + '<light pos="0 0 0.5" dir="0 0 -1"/>')):
        assert picture[31, 32, 0] > 2 * picture[31, 10, 0]


@pytest.mark.parametrize("size", [(32, 96), (96, 32)])
def test_what_reaches_into_the_picture_is_drawn(size):
    x, y = 2 * np.tan(np.pi / 8) * np.array([size[1] / size[0], 1]) + 0.3
    poles = [f"{x} 0 0 {x - 0.5} 0 0", f"{-x} 0 0 {0.5 - x} 0 0", f"0 {y} 0 0 {y - 0.5} 0", f"0 {-y} 0 0 {0.5 - y} 0"]
    for pole in poles:
        full, fast = both_pictures(scene_of(f'<geom type="capsule" size="0.1" fromto="{pole}"/>'), size)
        assert full.any() and fast.sum() == pytest.approx(full.sum(), rel=0.15)


@pytest.mark.parametrize("thickness", [0.15, 0.004])
def test_a_mesh_looks_the_same_even_if_it_is_thinner_than_a_pixel(thickness):
    full, fast = both_pictures(ring_scene(thickness, 'pos="0 0 5"'))
    assert 0 < np.abs(full - fast).mean() < 0.5
    assert fast.sum() == pytest.approx(full.sum(), rel=0.15)


def test_a_mesh_that_is_close_has_all_of_its_triangles():
    np.testing.assert_array_equal(*both_pictures(ring_scene(0.15, 'pos="0.4 0 0.4"')))


def test_vertices_of_one_cell_are_merged():
    vertices = np.array([[0, 0, 0], [0.02, 0, 0], [4, 0, 0], [0, 4, 0]], np.float32)
    moved, kept = merge_vertices(vertices, np.array([[0, 1, 3], [1, 2, 3]]), cell=1)
    np.testing.assert_allclose(moved, [[0.01, 0, 0], [0.01, 0, 0], [4, 0, 0], [0, 4, 0]], rtol=1e-6)
    assert kept.tolist() == [1]


def test_a_picture_does_not_depend_on_those_before_it_and_leaves_the_model_alone():
    env = ring_scene(0.15)
    vertices, used = env.model.mesh_vert.copy(), Camera(env, (48, 48))
    for height in (9, 2, 0.6, 5, 9, 2):
        env.data.cam_xpos[0, 2] = height
        np.testing.assert_array_equal(used(env.data, None), Camera(env, (48, 48))(env.data, None))
    np.testing.assert_array_equal(env.model.mesh_vert, vertices)


RENDERING_BESIDE_A_CAMERA = """
import gc, gymnasium, numpy as np
from rollpack.envs.mujoco.camera import Camera

def started():
    env = gymnasium.make("Hopper-v4", render_mode="rgb_array", width=32, height=32)
    env.reset(seed=0)
    return env

env = started()
seen = env.render()
camera = Camera(env.unwrapped, None)
picture = camera(env.unwrapped.data, None)
assert np.array_equal(env.render(), seen)
assert np.array_equal(Camera(env.unwrapped, None)(env.unwrapped.data, None), picture)
gc.collect()
assert np.array_equal(env.render(), seen)
env.close()
del env
gc.collect()
assert np.array_equal(camera(started().unwrapped.data, None), picture)
"""


@pytest.mark.current
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_camera_and_an_environment_that_renders_leave_each_other_alone(backend):
    variables = os.environ | {"MUJOCO_GL": backend, "PYOPENGL_PLATFORM": backend}
    done = subprocess.run(
        [sys.executable, "-c", RENDERING_BESIDE_A_CAMERA], env=variables, capture_output=True, text=True
    )
    if done.returncode:
        trial = "from rollpack.envs.mujoco.camera import find_driver; find_driver()"
        if subprocess.run([sys.executable, "-c", trial], env=variables, capture_output=True).returncode:
            pytest.skip(f"{backend} cannot render here")
    assert done.returncode == 0, done.stderr


@pytest.mark.current
@pytest.mark.slow
def test_observations_that_the_environment_renders_are_the_same_with_pictures(tmp_path):
    rendering = {
        "env.kwargs": {"render_mode": "rgb_array", "width": 32, "height": 32},
        "env.wrappers": ["AddRenderObservation"],
        "run.lanes": 2,
    }
    settings = AS_FROZEN | rendering
    del settings["record.pixels.size"]
    plain = rollpack.collect("random", tmp_path / "plain", episodes=2, workers=1, settings=settings)
    for episode, expected in zip(collect(tmp_path / "fast", **rendering), plain, strict=True):
        np.testing.assert_array_equal(episode.observations, expected.observations)


def test_the_recipe_records_the_detail_and_make_env_follows_it(tmp_path):
    fast, full = collect(tmp_path / "fast"), collect(tmp_path / "full", **{"record.pixels.detail": "full"})
    for data, detail in ((fast, "fast"), (full, "full")):
        assert f'detail = "{detail}"' in (data.path / "recipe.toml").read_text()
        picture, _ = data.make_env(pixels=True).reset(seed=data[1].seed)
        np.testing.assert_array_equal(picture, data[1].pixels[0])
    np.testing.assert_array_equal(fast[1].observations, full[1].observations)
    assert not np.array_equal(fast[1].pixels, full[1].pixels)
    with pytest.raises(rollpack.InputError, match=r"record\.pixels\.detail \(full there, fast here\)"):
        collect(full.path, episodes=3, **{"record.pixels.detail": "fast"})


def test_pictures_take_few_lanes_so_that_episodes_are_saved_soon():
    keys = {"env__id": "Hopper-v4", "record__pixels": True}
    plan = resolved_for("random", **keys).plans["default"]
    assert (plan.lanes, plan.without_pictures().lanes) == (32, 256)
    assert resolved_for("random", **keys, run__lanes=50).plans["default"].lanes == 50


@pytest.fixture
def stored(tmp_path):
    """A copy of a dataset whose recipe has no `detail`."""
    data = rollpack.load(shutil.copytree(FROZEN / "v1/pictures", tmp_path / "stored"))
    env = gymnasium.make("Hopper-v4")
    env.reset(seed=data[0].seed)
    if not np.array_equal(Camera(env.unwrapped, (32, 32), fast=False)(env.unwrapped.data, None), data[0].pixels[0]):
        pytest.skip("this MuJoCo or this driver draws other pixels than those that made the dataset")
    return data


def test_a_dataset_without_the_key_replays_and_grows_in_full_detail(stored):
    assert not compare_with_replay(open_dataset(stored.path), None, workers=1).differences
    grown = collect(stored.path, episodes=3)
    assert grown[:2].digest == stored.digest and not verify(grown.path).problems
    np.testing.assert_array_equal(grown.make_env(pixels=True).reset(seed=grown[2].seed)[0], grown[2].pixels[0])
    assert 'detail = "full"' in (grown.path / "recipe.toml").read_text()


def test_its_thin_file_expands(stored, tmp_path):
    expanded = rollpack.import_dataset(FROZEN / "thin1/pictures.thin", tmp_path / "expanded", workers=1)
    assert expanded.digest == stored.digest and not verify(expanded.path).problems


@pytest.mark.slow
def test_its_recipe_collects_it_again_and_a_replay_can_change_its_detail(stored, tmp_path):
    assert rollpack.collect(stored.path / "recipe.toml", tmp_path / "again").digest == stored.digest
    redrawn = replayed(stored, tmp_path / "redrawn", "--set", "record.pixels.detail=fast")
    assert redrawn.digest == collect(tmp_path / "fast").digest != stored.digest


@pytest.mark.slow
def test_a_replay_goes_on_in_the_detail_that_its_copy_has(stored, tmp_path):
    plain = replayed(stored, tmp_path / "plain", "--set", "record.pixels=false")
    cli("replay", plain.path, "-o", stored.path, "--workers", 1, "--set", "record.pixels.size=32")
    assert rollpack.load(stored.path).digest == stored.digest


def test_a_join_of_both_details_needs_an_episode_to_draw_like(tmp_path):
    def collected(detail, seed):
        settings = {"record.pixels.detail": detail, "env.max_episode_steps": 2}
        return rollpack.collect("random", tmp_path / detail, env="Hopper-v4", episodes=1, seed=seed, settings=settings)

    joined = collected("full", 0).join(collected("fast", 1))
    with pytest.raises(rollpack.InputError, match=r"differ in record\.pixels"):
        joined.make_env(pixels=True)
    for episode in joined:
        np.testing.assert_array_equal(joined.make_env(episode=episode, pixels=True).reset()[0], episode.pixels[0])
