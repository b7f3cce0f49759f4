import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from helpers import cli, info, needs, shards, untrained_experiment

import rollpack
from rollpack.collectors.registry import reference_scores
from rollpack.dataset.schema.provenance import Provenance
from rollpack.dataset.storage.opening import open_dataset
from rollpack.report.health import warnings_about
from rollpack.report.page import render_page

HOSTILE = "<img src=x onerror=\"document.title='run'\">```"


@pytest.fixture(scope="module")
def browser():
    from selenium import webdriver

    needs(shutil.which("chromium") and shutil.which("chromedriver"), "Chromium and its driver")
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [
        *quiet.split(),
        "disable-sync",
        "host-resolver-rules=MAP * ~NOTFOUND",
        *["no-sandbox"] * (os.geteuid() == 0),
    ]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


def y_labels(browser):
    return browser.execute_script(
        "return [...document.querySelectorAll('svg')].map(svg => svg.querySelector('.y-axis g text').textContent)"
    )


@pytest.mark.current
@pytest.mark.slow
def test_the_page(browser, opengl, tmp_path):
    experiment = untrained_experiment(tmp_path / HOSTILE, "Hopper-v4")
    data = rollpack.collect(experiment, tmp_path / "data", episodes=5)
    cli("report", data.path, "-o", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    text = browser.execute_script("return document.body.innerText")
    assert browser.title == "Hopper-v4: a rollpack dataset" and HOSTILE in text and data.digest in text
    normalised = 100 * (data.returns.mean() + 20.272305) / (3234.3 + 20.272305)
    assert f"\t{normalised:.1f}\t" in text and "v2 tasks" in text and "observations[10]" in text
    assert f"Best: episode {data.returns.argmax()}," in text and f"Worst: episode {data.returns.argmin()}," in text
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [240] * 3
    assert browser.execute_script("return document.querySelectorAll('svg').length") == 2 + 2 + 3
    assert y_labels(browser) == ["Episodes", "Episodes", "Return", "Length", "Steps", "Steps", "Steps"]
    assert browser.execute_script("return performance.getEntriesByType('resource').length") == 0
    assert not browser.get_log("browser")
    card = (data.path / "README.md").read_text()
    assert card.index("````toml") < card.index("<img") < card.rindex("\n````\n")


@pytest.mark.current
@pytest.mark.slow
def test_the_page_of_a_suite(browser, opengl, hopper, breakout, tmp_path):
    suite = tmp_path / HOSTILE
    shutil.copytree(breakout.path, suite / "breakout")
    breakout[[0, 0]].save(suite / f"twice {HOSTILE}")
    shutil.copytree(hopper.path, suite / "damaged")
    shards(suite / "damaged")[0].unlink()
    (tmp_path / "two.toml").write_text("policy = 'demo:hopper'\nepisodes = 1\nsources.a.noise = 0.5\nsources.b = {}")
    rollpack.collect(tmp_path / "two.toml", suite / "hopper", workers=1, settings={"env.max_episode_steps": 5})
    cli("report", suite, "-o", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    text = browser.execute_script("return document.body.innerText")
    assert browser.title == f"{HOSTILE}: a rollpack suite" and breakout.digest in text
    assert f"twice {HOSTILE}: 1 of 2 episodes are exact copies" in text and "damaged is left out" in text
    headings, *rows = browser.execute_script(
        "return [...document.querySelector('table').rows].map(row => [...row.cells].map(cell => cell.innerText))"
    )
    table = {(row[0], row[1]): dict(zip(headings, row, strict=True)) for row in rows}
    scores = breakout.normalized_score([breakout.returns.mean(), breakout.returns[0]])
    assert table["breakout", "default"]["Human-normalised"] == f"{scores[0]:.1f}"
    assert f"Over its 2 tasks, the median is {scores.mean():.1f}" in text
    assert [table["hopper", name]["Exploration"] for name in "ab"] == ["noise 0.5", "the policy's own"]
    assert browser.execute_script("return [...document.images].filter(image => image.naturalWidth).length") == 3
    assert y_labels(browser) == ["Episodes"] * 3 + ["Return"] * 3 + ["Episodes"] * 3
    assert not browser.get_log("browser")


@pytest.mark.current
@pytest.mark.slow
def test_the_page_of_an_import(browser, tmp_path):
    steps = {"observations": np.zeros((3, 2)), "actions": np.zeros((2, 1)), "rewards": [0, 1], "terminations": [0, 1]}
    pixels = {name: np.zeros((3, 480, 640, 3), np.uint8) for name in ("front", HOSTILE)}
    rollpack.write([steps | {"pixels": pixels, "instruction": f"{HOSTILE} \ud800"}], tmp_path / "data")
    cli("report", tmp_path / "data", "-o", tmp_path / "page.html")
    browser.get((tmp_path / "page.html").as_uri())
    assert browser.execute_script("return [...document.images].map(image => image.naturalWidth)") == [480] * 3
    assert browser.execute_script("return document.querySelector('.instruction').textContent") == f"{HOSTILE} ?"
    assert browser.execute_script("return document.querySelector('.views').textContent") == f"{HOSTILE}front"
    assert not browser.get_log("browser")


def test_info_shows_exploration_and_repeats_the_warnings(tmp_path):
    settings = {"env.noop_max": 0, "env.max_episode_steps": 5, "run.lanes": 1, "epsilon": 1e-9}
    rollpack.collect("demo:pong", tmp_path / "pong", episodes=2, deterministic=True, workers=1, settings=settings)
    summary, warning = cli("info", tmp_path / "pong").stdout, "1 of 2 episodes are exact copies of others."
    assert "exploration   deterministic, epsilon 1e-09\n" in summary and f"  warning: {warning}" in summary
    assert f"pong: warning: {warning}" in cli("info", tmp_path).stdout
    facts = info(tmp_path / "pong")
    assert facts["sources"]["default"]["exploration"] == {"deterministic": True, "epsilon": 1e-9}
    assert [text[: len(warning)] for text in facts["warnings"]] == [warning]


@pytest.mark.slow
def test_an_atari_page(breakout, tmp_path):
    cli("report", breakout.path, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count("data:image/webp") == 3 and "Human-normalised" in page and "all 28,224 entries" in page


def test_human_scores_have_their_signs():
    assert [reference_scores(f"atari_{game}").high for game in ("tennis", "doubledunk", "fishingderby")] == [
        -8.3,
        -16.4,
        -38.7,
    ]


@pytest.mark.slow
def test_collect_warns_of_identical_episodes(tmp_path):
    flags = ["--episodes", 3, "--set", "env.noop_max=0", "--set", "env.max_episode_steps=20"]
    assert (
        "2 of 3 episodes are exact copies"
        in cli("collect", "demo:pong", "-o", tmp_path / "a", *flags, "--deterministic").stdout
    )
    assert "copies" not in cli("collect", "demo:pong", "-o", tmp_path / "b", *flags).stdout


@pytest.mark.slow
def test_saturated_actions(tmp_path):
    healthy, wild = (
        rollpack.collect("demo:hopper", tmp_path / str(n), episodes=4, settings={"noise": n}) for n in (0, 9)
    )
    assert not warnings_about(open_dataset(healthy.path))
    [saturated] = warnings_about(open_dataset(wild.path))
    assert "of action values are saturated" in saturated


def with_recipe(data, env=None, **source):
    """The dataset, as if its recipe had said otherwise."""
    stored = open_dataset(data.path)
    recipe = stored.provenance.recipe
    sources = {"default": recipe["sources"]["default"] | source}
    provenance = Provenance.from_recipe(recipe | {"env": recipe["env"] | (env or {}), "sources": sources})
    return replace(stored, header=replace(stored.header, provenance=provenance))


def test_a_low_return_gets_a_warning_unless_the_recipe_explains_it(hopper, breakout):
    usual_limit = {"max_episode_steps": 1000}
    assert "that the policy reached in training" in warnings_about(with_recipe(hopper, usual_limit))[0]
    assert not warnings_about(with_recipe(hopper))
    for exploration in ({"noise": 0.3}, {"epsilon": 0.1}, {"temperature": 2.0}):
        assert not warnings_about(with_recipe(hopper, usual_limit, **exploration))
    assert "that the policy reached" in warnings_about(with_recipe(breakout, training_return=400.0))[0]
    for harder in ({"sticky_actions": 0.25}, {"max_episode_steps": 500}):
        assert not warnings_about(with_recipe(breakout, harder, training_return=400.0))


def test_the_advice_on_identical_episodes_fits_the_task_and_the_policy(hopper, breakout, tmp_path):
    def advice(stored):
        stored.episodes = stored.episodes[[0, 0, 1]]
        return warnings_about(stored)[0].partition("copies of others. ")[2]

    lake = rollpack.collect("random", tmp_path, env="FrozenLake-v1", episodes=2, workers=1)
    assert advice(with_recipe(lake)).startswith("Episodes all start alike.")
    assert advice(with_recipe(breakout)) == "env.sticky_actions=0.25 makes games differ."
    assert advice(with_recipe(hopper, deterministic=True)) == (
        "For more variety, drop `deterministic`, or set epsilon. "
        "A task with few possible starts repeats itself by chance."
    )


@pytest.mark.slow
def test_stalled_games(tmp_path, breakout):
    options = {"env.auto_fire": False, "env.max_episode_steps": 2000, "env.frame_skip": 1}
    data = rollpack.collect(lambda *_: (0, None), tmp_path, env="atari_breakout", episodes=1, settings=options)
    assert "1 of 1 games stalled" in warnings_about(open_dataset(data.path))[0]
    assert not warnings_about(open_dataset(breakout.path))


@pytest.mark.current
def test_video(breakout, tmp_path):
    import imageio_ffmpeg

    cli("video", breakout.path, "--episode", 1, "-o", tmp_path / "é 1.mp4")
    reader = imageio_ffmpeg.read_frames(str(tmp_path / "é 1.mp4"))
    facts, *frames = reader
    assert (facts["size"], facts["fps"], len(frames)) == ((160, 210), 15, len(breakout[1]) + 1)
    env = breakout.make_env(render_mode="rgb_array")
    env.reset(seed=breakout[1].seed)
    assert np.abs(np.frombuffer(frames[0], np.uint8).reshape(210, 160, 3) - env.render().astype(int)).mean() < 5
    assert "no episode 3" in cli("video", breakout.path, "--episode", 3, "-o", tmp_path / "x.mp4", status=2).stderr


@pytest.mark.slow
def test_the_clips_of_a_mixture_are_of_its_collected_episodes(opengl, hopper, tmp_path):
    mixed = rollpack.write(hopper[:2], tmp_path / "written").join(hopper[2:3]).save(tmp_path / "mixed")
    cli("report", mixed.path, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "Best: episode 2" in page and "Worst: episode 2" in page and "Imported episodes cannot be filmed" in page


@pytest.mark.slow
def test_a_mixture_with_pictures_shows_its_imported_episodes_too(breakout, tmp_path):
    mixed = rollpack.write(breakout[:1], tmp_path / "written").join(breakout[:1], allow_repeats=True)
    mixed = mixed.save(tmp_path / "mixed")
    cli("report", mixed.path, "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert page.count('<figure class="stored"') == 1 and page.count("<img") == 3
    assert "Worst: episode 0" in page and "Best: episode 1" in page


@pytest.mark.current
@pytest.mark.slow
def test_a_selection_with_two_cameras(opengl, tmp_path):
    settings = {"record.pixels": {"camera": ["track", 1], "size": 32}, "env.max_episode_steps": 8}
    data = rollpack.collect("random", tmp_path / "data", env="Humanoid-v4", episodes=2, workers=1, settings=settings)
    selection = data[1:].save(tmp_path / "selection")
    page = render_page(open_dataset(selection.path), [], trust=False)
    assert page.count(">track</span>") == 3 and "1.0&times; speed" in page
    assert not cli("video", selection.path, "--size", 32, "-o", tmp_path / "replayed.mp4").stderr


NOISY = """
import os, gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Noisy(CartPoleEnv):
    def step(self, action):
        observation, _, *rest = super().step(1 - action if os.environ.get("MIRRORED") else action)
        return observation, float(os.urandom(1)[0]), *rest

gymnasium.register("Noisy-v0", Noisy)
"""


@pytest.mark.slow
@pytest.mark.current
def test_a_video_needs_the_stored_observations_but_not_the_rewards(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY)
    cli("collect", "random", "--env", "Noisy-v0", "--import", "noisy.py", "--episodes", 1, "-o", "d", cwd=tmp_path)
    video = ["video", "d", "--episode", 0, "--import", "noisy.py", "-o"]
    cli(*video, "true.mp4", cwd=tmp_path)
    error = cli(*video, "false.mp4", cwd=tmp_path, env=os.environ | {"MIRRORED": "1"}, status=1).stderr
    assert "first differs at step 0, in observations" in error
    assert [path.name for path in tmp_path.glob("*.mp4")] == ["true.mp4"]
