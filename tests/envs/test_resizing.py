import platform

import cv2
import numpy as np
import pytest

from rollpack.envs.resizing import resize


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize(("old_height", "height"), [(210, 84), (214, 84), (230, 84), (250, 84), (5, 2), (85, 34)])
def test_it_gives_opencvs_atari_frames(old_height, height, channels):
    random = np.random.default_rng(0)
    # OpenCV's builds for other processors round a few pixels in ten thousand the other way.
    tolerance = 0 if platform.machine() == "x86_64" else 1
    for _ in range(20):
        screen = random.integers(256, size=(old_height, 160, *channels), dtype=np.uint8)
        found, expected = resize(screen, height, 84), cv2.resize(screen, (84, height), interpolation=cv2.INTER_AREA)
        assert found.dtype == np.uint8
        np.testing.assert_allclose(found.astype(int), expected, rtol=0, atol=tolerance)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="OpenCV rounds otherwise here")
@pytest.mark.parametrize("size", [(64, 64), (105, 80), (70, 84), (210, 100), (224, 224), (128, 200)])
def test_it_gives_opencvs_pictures_of_any_size(size):
    screen = np.random.default_rng(0).integers(256, size=(210, 160, 3), dtype=np.uint8)
    assert np.array_equal(resize(screen, *size), cv2.resize(screen, size[::-1], interpolation=cv2.INTER_AREA))


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (6, 10), (4, 7)])
def test_any_smaller_size_has_the_means_of_its_areas(size):
    image = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    height, width = size
    means = image.repeat(height, axis=0).repeat(width, axis=1).reshape(height, 6, width, 10, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(resize(image, *size), means, rtol=0, atol=0.501)
