"""Training crops. Each pixel holds its own row and column, so a crop shows where it was cut."""

from collections import Counter
from itertools import product

import numpy as np
import pytest
from PIL import Image

from pipeline.config.schema import NetSpec, Views
from pipeline.encoding import features_key
from pipeline.images.transforms import random_view, resize

CROPS = 2000


def crops(side, crop, **settings):
    """[CROPS, crop, crop, (row, column)] with any mirroring undone, and which were mirrored."""
    image = np.dstack([*np.indices((side, side)), np.zeros((side, side))]).astype(np.uint8)
    views, net = Views(resize=side, crop=crop), NetSpec(arch="any", **settings)
    rng = np.random.default_rng(0)
    found = np.stack([random_view(image, views, net, rng) for _ in range(CROPS)])
    assert found.shape == (CROPS, crop, crop, 3) and found.dtype == np.uint8
    mirrored = found[:, 0, 0, 1] > found[:, 0, -1, 1]
    found[mirrored] = found[mirrored, :, ::-1]
    return found[..., :2].astype(int), mirrored


@pytest.mark.parametrize(
    ("augment", "corners"),
    [
        ("crop", list(product(range(5), repeat=2))),
        ("ten-crop", [(0, 0), (0, 4), (4, 0), (4, 4), (2, 2)]),
    ],
)
def test_each_allowed_window_and_its_mirror_image_are_equally_likely(augment, corners):
    found, mirrored = crops(20, 16, augment=augment)
    assert (found - found[:, :1, :1] == np.dstack(np.indices((16, 16)))).all()
    counts = Counter(zip(map(tuple, found[:, 0, 0].tolist()), mirrored.tolist(), strict=True))
    assert set(counts) == set(product(corners, [False, True]))
    expected = CROPS / len(counts)
    assert all(abs(count - expected) < 4 * expected**0.5 for count in counts.values())


def test_mirroring_can_be_switched_off():
    assert not crops(20, 16, mirror=False)[1].any()


def test_rescaling_takes_a_uniform_share_of_the_area_at_an_aspect_up_to_four_thirds():
    found, mirrored = crops(128, 16, augment="rescale", min_area=0.2)
    # The centres of pixels 1 and 14 lie 13/16 of the box apart, clear of the image's border.
    first, last = found[:, 1, 1] + 0.5, found[:, 14, 14] + 0.5
    sides, centres = (last - first) * 16 / 13 / 128, (first + last) / 2 / 128
    areas, aspects = sides.prod(1), sides[:, 1] / sides[:, 0]
    assert np.quantile(areas, [0, 0.25, 0.5]) == pytest.approx([0.2, 0.4, 0.6], abs=0.025)
    assert areas.max() == pytest.approx(1, abs=0.02)
    assert np.quantile(aspects, [0, 0.5, 1]) == pytest.approx([3 / 4, 1, 4 / 3], abs=0.04)
    # A small box lies anywhere in the room that it leaves.
    small = areas < 0.5
    places = (centres - sides / 2)[small] / (1 - sides[small])
    for axis in places.T:
        assert np.quantile(axis, [0, 0.25, 0.75, 1]) == pytest.approx([0, 0.25, 0.75, 1], abs=0.06)
    assert mirrored.mean() == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize("is_tall", [False, True])
def test_a_panorama_is_folded_with_its_middle_whole(is_tall):
    views = Views(resize=32, crop=32, fit="fold")
    turned = (lambda x: x.swapaxes(0, 1)) if is_tall else (lambda x: x)
    quarters = np.broadcast_to(np.repeat(np.uint8([10, 20, 30, 40]), 16)[:, None], (16, 64, 3))
    folded = turned(resize(Image.fromarray(turned(quarters)), views))
    assert folded[::16, ::16, 0].tolist() == [[20, 30], [40, 10]]
    assert resize(Image.new("RGB", (3, 1)), views).shape == (32, 32, 3)

    wide, warp = Image.fromarray(turned(quarters[:, :47])), Views(resize=32, crop=32)
    assert np.array_equal(resize(wide, views), resize(wide, warp))
    assert features_key("net", views, "int8") == features_key("net", warp, "int8")
