"""Datasets with env.vary, through everything that is done with a dataset."""

import copy
import json
import pickle
import shutil
from pathlib import Path

import gymnasium
import h5py
import mujoco
import numpy as np
import pytest
from helpers import DEMOS, cli, first_episodes, resolved_for

import rollpack
from rollpack.dataset.storage.opening import open_dataset
from rollpack.envs.mujoco.camera import Camera
from rollpack.errors import InputError, RefusedError
from rollpack.report.page import all_warnings_about, render_page

pytestmark = pytest.mark.filterwarnings("ignore:.*out of date")

G, START, SPEED = "kwargs.g", "reset_options.x_init", "reset_options.y_init"
PENDULUM = {
    f"env.vary.{G}": {"uniform": [2, 12]},
    f"env.vary.{START}": {"choice": [1, 2]},
    f"env.vary.{SPEED}": {"log_uniform": [0.001, 1]},
    "env.max_episode_steps": 10,
}
HOPPER = {"env.vary.model.body_mass.torso": {"uniform": [0.5, 2]}, "env.max_episode_steps": 3}
LOOKS = {"env.vary.model.geom_size.torso_geom": {"uniform": [1, 3]}, "env.vary.model.geom_rgba": {"uniform": [0.3, 1]}}
MAPS = [["SF", "FG"], ["SH", "FG"]]
PICTURES = {"record.pixels.size": 24}


def collect(folder, env="Pendulum-v1", settings=PENDULUM, episodes=12, workers=1):
    return rollpack.collect("random", folder, env=env, episodes=episodes, workers=workers, settings=settings)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return collect(tmp_path_factory.mktemp("varied") / "data")


def last_observation(env, episode):
    return [env.step(action) for action in episode.actions][-1][0].astype(np.float32).tolist()


def test_plain_gymnasium_gives_the_episodes_from_their_stored_draws(data):
    for episode in data:
        draws = episode.variation
        assert [type(draws[name]) for name in (G, START, SPEED)] == [float, int, float]
        env = gymnasium.make("Pendulum-v1", g=draws[G])
        env.reset(seed=episode.seed, options={"x_init": draws[START], "y_init": draws[SPEED]})
        assert last_observation(env, episode) == episode.observations[-1].tolist()
    assert len(set(data.variation[G])) == len(data)


def test_growing_with_other_workers_gives_one_digest_and_other_ranges_are_refused(data, tmp_path):
    collect(tmp_path / "grown", episodes=5, settings=dict(reversed(PENDULUM.items())))
    assert collect(tmp_path / "grown", workers=2).digest == data.digest
    with pytest.raises(InputError, match=r"env\.vary\.kwargs\.g .*13"):
        collect(tmp_path / "grown", episodes=20, settings=PENDULUM | {f"env.vary.{G}": {"uniform": [2, 13]}})


@pytest.mark.slow
def test_parts_give_the_same_digest(data, tmp_path):
    for part in ("1/2", "0/2"):
        rollpack.collect("random", tmp_path, env="Pendulum-v1", episodes=12, workers=1, settings=PENDULUM, part=part)
    assert rollpack.load(tmp_path).digest == data.digest


def test_filters_and_samplers(data):
    gravities = np.array([episode.variation[G] for episode in data])
    starts = np.array([episode.variation[START] for episode in data])
    chosen = data.filter(variation={G: (5, 12), START: 2})
    assert 0 < len(chosen) < len(data)
    assert chosen.variation[G].tolist() == gravities[(gravities >= 5) & (starts == 2)].tolist()
    batch = next(chosen.sampler(64, columns=["variation", f"variation/{G}", "episode_index"]))
    assert batch["variation"][G].tolist() == chosen.variation[G][batch["episode_index"]].tolist()
    assert batch[f"variation/{G}"].tolist() == batch["variation"][G].tolist()
    assert data.select(["actions"])[0].variation == data.select(["actions"]).variation == {}
    with pytest.raises(InputError, match=r"Did you mean kwargs\.g"):
        data.filter(variation={"kwarg.g": 3})
    with pytest.raises(InputError, match="the lower limit first"):
        data.filter(variation={G: (8, 5)})


def test_make_env_sets_the_draws_again(data):
    episode, other = data[3], data[4]
    held = data.make_env(episode=episode)
    assert held.unwrapped.g == episode.variation[G]
    held.reset()
    assert last_observation(held, episode) == episode.observations[-1].tolist()
    held.reset(seed=other.seed)
    assert held.unwrapped.g == episode.variation[G]

    drawing, later = data.make_env(), []
    for each in (episode, other, episode):
        drawing.reset(seed=each.seed)
        assert last_observation(drawing, each) == each.observations[-1].tolist()
        drawing.reset()
        later.append(drawing.unwrapped.g)
    assert later[0] == later[2] != later[1]
    assert rollpack.make_env(data.path, episode=episode, g=1.5).unwrapped.g == 1.5


@pytest.mark.slow
def test_a_join_keeps_the_draws_that_all_have_and_knows_each_episodes_environment(data, tmp_path):
    heavy = collect(tmp_path / "heavy", settings={f"env.vary.{G}": {"choice": [20.0]}}, episodes=2)
    saved = data[:2].join(heavy).save(tmp_path / "saved")
    assert list(saved.variation) == [G]
    assert [saved.make_env(episode=episode).unwrapped.g for episode in saved] == [*data.variation[G][:2], 20, 20]
    with pytest.raises(InputError, match="not an episode of this dataset"):
        data.make_env(episode=heavy[0])
    cli("verify", saved.path, "--replay", "all")


@pytest.mark.parametrize("name", ["minari", "d4rl", "thin"])
def test_exports_carry_the_draws_there_and_back(data, tmp_path, name):
    target = tmp_path / "varied-v0"
    rollpack.export(data.path, target, to=name)
    again = rollpack.import_dataset(target, tmp_path / "again")
    assert again.digest == data.digest
    assert again.make_env(episode=again[2]).unwrapped.g == data[2].variation[G]
    if name == "minari":
        assert "env_spec" not in json.loads((target / "data/metadata.json").read_text())
        with h5py.File(target / "data/main_data.hdf5") as file:
            assert file[f"episode_2/infos/variation/{G}"][:].tolist() == [data[2].variation[G]] * 11


@pytest.mark.parametrize("name", ["minari", "d4rl", pytest.param("rlds", marks=pytest.mark.peers)])
@pytest.mark.slow
def test_text_lists_and_tables_come_back_from_an_export(tmp_path, name):
    vary = {"desc": {"choice": MAPS}, "is_slippery": {"choice": [True, False]}, "map_name": {"choice": ["4x4", "a/b"]}}
    data = collect(tmp_path / "data", "FrozenLake-v1", {"env.vary.kwargs": vary}, episodes=6)
    assert sorted(data.filter(variation={"kwargs.desc": each})[0].variation["kwargs.desc"] for each in MAPS) == MAPS
    # TensorFlow and torch do not always get along in one process.
    cli("export", data.path, "--to", name, "-o", tmp_path / "lakes-v0")
    cli("import", tmp_path / "lakes-v0", "-o", tmp_path / "again", "--trust")
    assert [each.variation for each in rollpack.load(tmp_path / "again")] == [each.variation for each in data]
    assert rollpack.load(tmp_path / "again").digest == data.digest


@pytest.fixture(scope="module")
def lakes(tmp_path_factory):
    vary = {"desc": {"choice": MAPS}, "map_name": {"choice": ["4x4", "wide", "/maps/lake.txt"]}}
    return collect(tmp_path_factory.mktemp("lakes") / "data", "FrozenLake-v1", {"env.vary.kwargs": vary})


@pytest.mark.parametrize("name", ["minari", "d4rl", "ogbench"])
def test_text_keeps_the_digest_through_an_export(lakes, tmp_path, name):
    rollpack.export(lakes.path, tmp_path / "lakes-v0", to=name, trust=True)
    assert rollpack.import_dataset(tmp_path / "lakes-v0", tmp_path / "again", trust=True).digest == lakes.digest


def test_filters_by_texts_and_files(lakes):
    def kept(view, name, wanted):
        return [episode.variation[name] for episode in view.filter(variation={name: wanted})]

    name = "kwargs.map_name"
    names, maps = lakes.variation[name].tolist(), [episode.variation["kwargs.desc"] for episode in lakes]
    for path in ("lake.txt", "/maps/lake.txt", "./maps/lake.txt", "../lake.txt", "~/lake.txt", Path("/maps/lake.txt")):
        assert kept(lakes, name, path) == ["lake.txt"] * names.count("lake.txt") != []
    assert kept(lakes, name, ["4x4", "wide"]) == [each for each in names if each != "lake.txt"]
    assert kept(lakes, "kwargs.desc", MAPS[0]) == [MAPS[0]] * maps.count(MAPS[0])
    assert kept(lakes, "kwargs.desc", MAPS) == maps
    assert kept(lakes.filter(variation={name: "wide"}), name, "4x4") == []
    with pytest.raises(
        InputError, match=r"No episode has kwargs\.map_name = '4X4'\. They have '4x4', 'lake\.txt', 'wide'"
    ):
        lakes.filter(variation={name: ["wide", "4X4"]})


def test_select_names_the_columns_that_it_leaves_out(data, tmp_path):
    plain = collect(tmp_path / "plain", settings={f"env.vary.{G}": {"choice": [20.0]}}, episodes=1)
    summary = cli("select", plain.path, data.path, "-o", tmp_path / "both").stdout
    assert f"have them alike: variation/{START}, variation/{SPEED}." in summary
    assert "left out" not in cli("select", data.path, "-o", tmp_path / "one").stdout


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
@pytest.mark.parametrize(("env_id", "settings"), [("Pendulum-v1", PENDULUM), ("Hopper-v4", HOPPER)])
def test_a_copy_of_a_varied_environment_gives_the_episodes(tmp_path, duplicate, env_id, settings):
    data = collect(tmp_path, env_id, settings, episodes=2)
    held, drawing = duplicate(data.make_env(episode=data[1])), duplicate(data.make_env())
    held.reset()
    drawing.reset(seed=data[1].seed)
    for env in (held, drawing):
        assert last_observation(env, data[1]) == data[1].observations[-1].tolist()


def test_a_varied_task_may_score_below_training(tmp_path):
    settings = {"env.vary.model.body_mass": {"uniform": [4, 5]}}
    heavy = rollpack.collect(DEMOS / "hopper", tmp_path, episodes=2, workers=1, settings=settings)
    assert heavy.returns.max() < heavy.recipe["sources"]["default"]["training_return"] / 4
    assert not any("far below" in warning for warning in all_warnings_about(open_dataset(tmp_path)))


def test_write_keeps_the_draws_and_cannot_set_them_again(data, tmp_path):
    written = rollpack.write(data, tmp_path / "written", env="Pendulum-v1")
    assert written[5].variation == data[5].variation
    with pytest.raises(InputError, match=r"drew kwargs\.g, .* cannot be set again"):
        written.make_env(episode=written[5])


def test_the_report_plots_each_draw_against_the_return(data):
    page = render_page(open_dataset(data.path), (), False, clips=False)
    chart = page.split(f'aria-label="Return against {G}"')[1].split("</svg>")[0]
    points = [point.split('"') for point in chart.split("<circle")[1:]]
    assert np.corrcoef([float(point[1]) for point in points], data.variation[G])[0, 1] > 0.999
    assert np.corrcoef([float(point[3]) for point in points], data.returns)[0, 1] < -0.999
    assert f">{G}</text>" in chart
    assert ">Return</text>" in chart
    assert f">{SPEED} (log scale)</text>" in page


@pytest.mark.slow
def test_each_task_of_a_suite_may_draw_otherwise(tmp_path):
    recipe = tmp_path / "suite.toml"
    recipe.write_text(
        'policy = "random"\nepisodes = 2\nenv = { id = "Pendulum-v1", vary.kwargs.g.uniform = [1, 2] }\n'
        "[tasks]\nlight = {}\nheavy.env.vary.kwargs.g.choice = [20]"
    )
    rollpack.collect(recipe, tmp_path / "suite", workers=1)
    assert rollpack.load(tmp_path / "suite/light").variation[G].max() < 2
    assert rollpack.load(tmp_path / "suite/heavy").variation[G].tolist() == [20, 20]


@pytest.mark.usefixtures("opengl")
def test_pictures_show_each_episodes_model():
    resolved = resolved_for("random", **{"env.id": "Hopper-v4"} | HOPPER | LOOKS | PICTURES)
    assert resolved.collector.on_fast_path
    for episode in first_episodes(resolved, 3, lanes=2):
        env = gymnasium.make("Hopper-v4").unwrapped
        env.model.body("torso").mass[:] *= episode.arrays["variation/model.body_mass.torso"][0]
        env.model.geom("torso_geom").size[:] *= episode.arrays["variation/model.geom_size.torso_geom"][0]
        env.model.geom_rgba[:, :3] *= episode.arrays["variation/model.geom_rgba"][0]
        mujoco.mj_setConst(env.model, env.data)
        env.reset(seed=episode.seed)
        stored = next(
            episode.blocks("pixels", resolved.header.layout.columns["pixels"], resolved.recipe.run.compression)
        )[0]
        assert np.array_equal(stored, Camera(env, [24, 24])(env.data, None))


@pytest.mark.slow
@pytest.mark.usefixtures("opengl")
def test_replays_thin_files_and_videos_with_pictures(tmp_path):
    drawn = collect(tmp_path / "drawn", "Hopper-v4", HOPPER | LOOKS | PICTURES, episodes=4)
    bare = collect(tmp_path / "bare", "Hopper-v4", HOPPER | LOOKS, episodes=4)
    cli("replay", bare.path, "-o", tmp_path / "copy", "--set", "record.pixels.size=24", "--workers", 1)
    assert rollpack.load(tmp_path / "copy").digest == drawn.digest
    rollpack.export(drawn.path, tmp_path / "drawn.thin", to="thin")
    assert rollpack.import_dataset(tmp_path / "drawn.thin", tmp_path / "expanded").digest == drawn.digest
    cli("video", bare.path, "-o", tmp_path / "film.mp4")
    assert np.array_equal(drawn.make_env(episode=drawn[2], pixels=True).reset()[0], drawn[2].pixels[0])


@pytest.mark.slow
@pytest.mark.current
@pytest.mark.usefixtures("opengl")
def test_a_choice_of_files_needs_trust_leaks_no_folder_and_shows_in_pictures(tmp_path):
    original = Path(gymnasium.make("Hopper-v5").unwrapped.fullpath)
    shutil.copy(original, tmp_path / "plain.xml")
    (tmp_path / "blue.xml").write_text(original.read_text().replace("0.8 0.6 .4 1", "0 0 1 1"))
    (tmp_path / "recipe.toml").write_text(
        'policy = "random"\nepisodes = 6\nrecord.pixels.size = 24\n[env]\nid = "Hopper-v5"\nmax_episode_steps = 2\n'
        'vary.kwargs.xml_file.choice = ["./plain.xml", "./blue.xml"]'
    )
    data = rollpack.collect(tmp_path / "recipe.toml", tmp_path / "data", workers=1)
    blue = data.filter(variation={"kwargs.xml_file": "blue.xml"})
    assert 0 < len(blue) < len(data)
    for episode in data:
        red, _, blueness = np.moveaxis(episode.pixels[0].astype(int), -1, 0)
        assert (blueness - red > 80).any() == (episode.variation["kwargs.xml_file"] == "blue.xml")
    stored = b"".join(path.read_bytes() for path in data.path.rglob("*") if path.is_file())
    assert str(tmp_path).encode() not in stored
    with pytest.raises(RefusedError, match="--trust"):
        data.make_env()
    assert data.make_env(episode=blue[0], trust=True).unwrapped.fullpath == str(tmp_path / "blue.xml")
    cli("verify", data.path, "--replay", "all", "--trust")
    assert "<td>blue.xml</td>" in render_page(open_dataset(data.path), (), False, clips=False)


@pytest.mark.slow
@pytest.mark.current
@pytest.mark.usefixtures("opengl")
def test_pictures_of_models_with_other_parts_are_thinned_only_apart(tmp_path):
    original = Path(gymnasium.make("Hopper-v5").unwrapped.fullpath).read_text()
    files = [tmp_path / "plain.xml", tmp_path / "ball.xml"]
    files[0].write_text(original)
    files[1].write_text(original.replace("<worldbody>", '<worldbody><geom size="0.2" pos="0.6 0 1"/>'))
    settings = {"env.vary.kwargs.xml_file": {"choice": list(map(str, files))}, "env.max_episode_steps": 2}
    data = collect(tmp_path / "data", "Hopper-v5", settings | PICTURES, episodes=4)
    with pytest.raises(InputError, match="different MuJoCo models"):
        rollpack.export(data.path, tmp_path / "all.thin", to="thin", trust=True)
    for file in files:
        alike = data.filter(variation={"kwargs.xml_file": file}).save(tmp_path / file.stem)
        thin = file.with_suffix(".thin")
        rollpack.export(alike.path, thin, to="thin", trust=True)
        assert rollpack.import_dataset(thin, file.with_suffix(".again"), trust=True, workers=1).digest == alike.digest
