import platform

import numpy as np
import pytest

from rollpack.envs.resizing import resize_portably, resize_with_opencv


@pytest.mark.parametrize("channels", [(), (3,)])
@pytest.mark.parametrize(("old_height", "height"), [(210, 84), (214, 84), (230, 84), (250, 84), (5, 2), (85, 34)])
def test_the_portable_resize_gives_opencvs_atari_frames(old_height, height, channels):
    random = np.random.default_rng(0)
    # OpenCV's builds for other processors round a few pixels in ten thousand the other way.
    tolerance = 0 if platform.machine() == "x86_64" else 1
    for _ in range(20):
        screen = random.integers(256, size=(old_height, 160, *channels), dtype=np.uint8)
        found, expected = (resize(screen, height, 84) for resize in (resize_portably, resize_with_opencv))
        assert found.dtype == np.uint8
        np.testing.assert_allclose(found.astype(int), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("size", [(1, 1), (3, 5), (6, 10), (4, 7), (13, 21)])
def test_any_size_has_the_means_of_its_areas(size):
    image = np.random.default_rng(0).integers(256, size=(6, 10, 3), dtype=np.uint8)
    height, width = size
    means = image.repeat(height, axis=0).repeat(width, axis=1).reshape(height, 6, width, 10, 3).mean(axis=(1, 3))
    np.testing.assert_allclose(resize_portably(image, *size), means, rtol=0, atol=0.501)
