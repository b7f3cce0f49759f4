import base64
import io
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import cli
from PIL import Image, ImageSequence

import rollpack
from rollpack.dataset.reading.column_reader import ColumnReader
from rollpack.dataset.schema.origin import Origin
from rollpack.dataset.storage.opening import open_dataset
from rollpack.formats.foreign.episodes import ForeignDataset, ForeignEpisode
from rollpack.formats.importing import ImportOptions, write_foreign
from rollpack.report.health import warnings_about
from rollpack.report.page import render_page
from rollpack.report.stored_frames import StoredFrames
from rollpack.report.suite_page import render_suite_page

RED, BLUE = np.array([1, 0, 0], np.uint8), np.array([0, 0, 1], np.uint8)


def episode(length=5, reward=1.0, **fields):
    rewards = None if reward is None else np.full(length, reward)
    ends = np.arange(length) == length - 1
    plain = {"observations": np.zeros((length + 1, 2)), "actions": np.zeros((length, 1)), "terminations": ends}
    return ForeignEpisode("an episode", rewards=rewards, **plain | fields)


def imported(folder, episodes, frame_rate=0):
    source = ForeignDataset("a robot", lambda _: iter(episodes), Origin(frame_rate=frame_rate))
    write_foreign(source, folder, ImportOptions())
    return open_dataset(folder)


def brightening(count, colour=RED, size=(32, 48)):
    """Plain pictures of the brightness 50, 70, 90 and so on."""
    levels = (50 + 20 * np.arange(count)).astype(np.uint8)
    return np.broadcast_to(levels[:, None, None, None] * colour, (count, *size, 3))


def page_of(dataset):
    return render_page(dataset, [], trust=False)


def clips_in(page):
    """The frames of each clip, with the milliseconds of each, by its caption."""
    clips = {}
    for caption, data in re.findall(r'<img alt="([^"]*)" src="data:image/webp;base64,([^"]*)"', page):
        frames = ImageSequence.Iterator(Image.open(io.BytesIO(base64.b64decode(data))))
        clips[caption] = [(np.array(frame.convert("RGB"), int), frame.info.get("duration")) for frame in frames]
    return clips


def test_cameras_are_side_by_side_under_their_names(tmp_path):
    pixels = {"wrist <left>": brightening(6, BLUE, (16, 16)), "front": brightening(6)}
    page = page_of(imported(tmp_path / "data", [episode(pixels=pixels)], frame_rate=10))
    assert '<span style="flex: 48">front</span><span style="flex: 32">wrist &lt;left&gt;</span>' in page
    frames = clips_in(page)["Best: episode 0, 5 steps, return 5, 1.0&times; speed"]
    assert [(frame.shape, milliseconds) for frame, milliseconds in frames] == [((32, 80, 3), 100)] * 6
    for step, (frame, _) in enumerate(frames):
        assert np.abs(frame[16, [24, 64]] - (50 + 20 * step) * np.array([RED, BLUE], int)).max() < 8


def test_a_success_and_a_failure_are_shown_with_their_instructions(tmp_path):
    episodes = [
        episode(reward=reward, pixels=brightening(6), metadata={"success": success, "instruction": f"Lift <{reward}>"})
        for reward, success in [(4, True), (1, False), (9, True), (5, True)]
    ]
    dataset = imported(tmp_path / "suite" / "lift", episodes)
    page = page_of(dataset)
    assert list(clips_in(page)) == [
        "Success: episode 3, 5 steps, return 25",
        "Failure: episode 1, 5 steps, return 5",
        "Best: episode 2, 5 steps, return 45",
    ]
    assert re.findall(r"Lift &lt;(\d)&gt;", page) == ["5", "1", "9"]
    suite = render_suite_page(tmp_path / "suite", [], trust=False, clips=True)
    assert [caption[:24] for caption in clips_in(suite)] == ["lift, success: episode 3", "lift, failure: episode 1"]
    assert "No episode is known to have failed." in page_of(replace(dataset, episodes=dataset.episodes[[0, 2]]))


def stacked(frames, depth):
    return frames[(np.arange(len(frames))[:, None] + np.arange(1 - depth, 1)).clip(0)]


COLOUR = np.random.default_rng(0).integers(256, size=(6, 32, 40, 3), dtype=np.uint8)
GREY = COLOUR[..., 0]
FIRST = COLOUR.transpose(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("observations", "is_colour"),
    [
        (COLOUR, True),
        (FIRST, True),
        (FIRST.astype("f4") / 255, True),
        (stacked(COLOUR, 2), True),
        ({"camera": stacked(FIRST, 3).reshape(6, 9, 32, 40), "joints": np.zeros((6, 3))}, True),
        (np.concatenate([COLOUR, np.full((6, 32, 40, 1), 255, np.uint8)], axis=3), True),
        (GREY, False),
        (GREY[..., None], False),
        (stacked(GREY, 3), False),
        ({"screen": stacked(GREY, 4)}, False),
        (stacked(GREY, 4).transpose(0, 2, 3, 1), False),
    ],
)
def test_image_observations_show_their_newest_frame(tmp_path, observations, is_colour):
    frames = StoredFrames(imported(tmp_path / "data", [episode(observations=observations)]))
    expected = COLOUR if is_colour else np.stack([GREY] * 3, axis=3)
    assert np.array_equal(list(frames.pictures(0, 2, frames.sizes())), expected[[0, 2, 4, 5]])


@pytest.mark.parametrize("observations", [COLOUR[:, :7, :7], COLOUR % 11, np.ones((6, 1024, 3), "f4")])
def test_grids_of_symbols_and_clouds_of_points_are_no_pictures(tmp_path, observations):
    page = page_of(imported(tmp_path / "data", [episode(observations=observations)]))
    assert "<img" not in page and "has no stored pictures" in page


def test_a_long_clip_is_small_reads_only_its_frames_and_states_its_speed(tmp_path, monkeypatch):
    noise = np.random.default_rng(0).integers(256, size=(3, 120, 160, 3), dtype=np.uint8)
    dataset = imported(tmp_path / "data", [episode(600, pixels=noise[np.arange(601) % 3])], frame_rate=30)
    read, gather = [], ColumnReader.gather

    def watched(reader, path, rows, steps):
        read.extend(steps.tolist() if path == "pixels" else [])
        return gather(reader, path, rows, steps)

    monkeypatch.setattr(ColumnReader, "gather", watched)
    page = page_of(dataset)
    frames = clips_in(page)["Best: episode 0, 600 steps, return 600, 2.0&times; speed"]
    assert sum(milliseconds for _, milliseconds in frames) == pytest.approx(20_000 / 2, rel=0.03)
    assert len(page) < 2_200_000 and set(read) <= set(range(0, 601, 4))


def test_pages_without_rewards(tmp_path):
    def without_rewards(length):
        infos = {"gave_up": np.full(length, length == 3), "lives": np.ones(length, int)}
        ends = {"terminations": None, "truncations": np.arange(length) == length - 1}
        pixels = brightening(length + 1, size=(4, 4))
        return episode(length, None, pixels=pixels, infos=infos, variation={"mass": length / 2}, **ends)

    dataset = imported(tmp_path / "suite" / "real", list(map(without_rewards, [7, 3, 2000])))
    imported(tmp_path / "suite" / "simulated", [episode()])
    page, suite = page_of(dataset), render_suite_page(tmp_path / "suite", [], trust=False, clips=True)
    assert warnings_about(dataset) == ["The expert gave up in 1 of 3 episodes, which infos/gave_up marks."]
    assert [caption.partition(",")[0] for caption in clips_in(page)] == [
        "Shortest: episode 1",
        "Median: episode 0",
        "Longest: episode 2",
    ]
    page, suite = (re.sub(r'base64,[^"]*', "", each) for each in (page, suite))
    assert "has no rewards" in page and "Return" not in page and "Length by episode" in page
    assert "no rewards, and so no returns, in real." in suite
    assert "Returns of simulated" in suite and "Returns of real" not in suite
    assert not re.search(r"\bnan\b", page + suite, re.IGNORECASE)


def test_a_game_that_cannot_be_replayed_shows_its_observations(breakout, monkeypatch):
    dataset = open_dataset(breakout.path)
    dataset.episodes = dataset.episodes[:1]
    recipe = dataset.provenance.recipe
    monkeypatch.setitem(recipe, "env", recipe["env"] | {"id": "Unknown-v0"})
    [(caption, frames), *_] = clips_in(page_of(dataset)).items()
    assert "speed" not in caption
    assert np.abs(frames[-1][0][..., 0] - breakout[0].observations[-1, -1]).mean() < 4


@pytest.mark.current
def test_the_video_of_an_import_has_each_stored_frame_at_its_rate(tmp_path):
    import imageio_ffmpeg

    pixels = {"front": brightening(5), "wrist": brightening(5, BLUE, size=(32, 47))}
    without_final = episode(observations=np.zeros((5, 2)), pixels=pixels)
    imported(tmp_path / "data", [without_final], frame_rate=20)
    rollpack.load(tmp_path / "data")[[0, 0]].save(tmp_path / "selection")
    assert not cli("video", tmp_path / "selection", "--episode", 1, "-o", tmp_path / "video.mp4").stderr
    facts, *frames = imageio_ffmpeg.read_frames(str(tmp_path / "video.mp4"))
    assert (facts["size"], facts["fps"], len(frames)) == ((96, 32), 20, 5)
    pictures = np.frombuffer(b"".join(frames), np.uint8).reshape(5, 32, 96, 3)[:, :, :95].astype(int)
    assert np.abs(pictures - np.concatenate(list(pixels.values()), axis=2)).mean() < 4
