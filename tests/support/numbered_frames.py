"""Datasets whose pictures show the running number of their frame, for the tests of LeRobot's exports."""

import numpy as np

import rollpack
from rollpack.formats.lerobot import table_writer, video_writer

_BITS = 20
_SQUARE = 8
# Among flat squares, SVT-AV1 3.0 at LeRobot's preset sometimes takes one for another.
_TEXTURE = np.random.default_rng(0).integers(0, 64, (5 * _SQUARE, 4 * _SQUARE, 1), np.uint8)


def pictures_of(numbers):
    """Each bit is a dark or a bright square, which lossy codecs keep too."""
    bits = (np.asarray(numbers)[:, None] >> np.arange(_BITS) & 1).astype(np.uint8).reshape(-1, 5, 4)
    return (192 * bits).repeat(_SQUARE, 1).repeat(_SQUARE, 2)[..., None].repeat(3, 3) + _TEXTURE


def number_in(picture):
    bits = np.asarray(picture)[_SQUARE // 2 :: _SQUARE, _SQUARE // 2 :: _SQUARE, 1].ravel() > 127
    return int((bits << np.arange(_BITS)).sum())


def episode(length, **more):
    random = np.random.default_rng(length)
    return {
        "observations": random.normal(size=(length + 1, 3)).astype(np.float32),
        "actions": random.uniform(-1, 1, (length, 2)).astype(np.float32),
        "rewards": random.random(length, np.float32),
        "terminations": np.arange(length) == length - 1,
        "truncations": np.zeros(length, bool),
    } | more


def numbered(folder, lengths, with_noise=False):
    """The camera `noise` makes larger files than the camera `count`, so the two move on to new ones out of step."""

    def episodes():
        for number, (first, length) in enumerate(zip(np.cumsum(lengths) - lengths, lengths, strict=True)):
            pixels = {"count": pictures_of(first + np.arange(length + 1))}
            if with_noise:
                pixels["noise"] = np.random.default_rng(number).integers(0, 256, (length + 1, 32, 48, 3), np.uint8)
            yield episode(length, pixels=pixels, instruction=f"Task {number % 3}, für dich.")

    return rollpack.write(episodes(), folder)


def use_small_files(monkeypatch):
    monkeypatch.setattr(table_writer, "FILES_PER_CHUNK", 2)
    monkeypatch.setattr(table_writer, "TABLE_MEGABYTES", 0.002)
    monkeypatch.setattr(video_writer, "VIDEO_MEGABYTES", 0.002)
    monkeypatch.setattr("rollpack.formats.lerobot.writer._LISTED_VALUES", 2500)
