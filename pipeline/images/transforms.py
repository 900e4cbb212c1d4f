"""From an image to a square resized image, and from that to the crops that nets see."""

import math

import numpy as np
from PIL import Image

from pipeline.config.schema import NetSpec, Views
from pipeline.images.decode import ImageSource, open_image

FOLDED_FROM = 3  # a longer side over a shorter; phones' screenshots and cinema frames stay under it


def read_resized(source: ImageSource, views: Views, strict: bool = True) -> np.ndarray:
    """`source`, decoded as by `decode_for` and resized: uint8 [resize, resize, 3]."""
    return resize(decode_for(source, views, strict), views)


def decode_for(source: ImageSource, views: Views, strict: bool = True) -> Image.Image:
    """An upright RGB image. A JPEG may come reduced, but not below what `views` needs.

    Args:
        source: anything that `open_image` takes.
        views: gives the size, and whether colour profiles apply.
        strict: whether corrupt JPEG data is an error. It is not for the rows of a split: a user's
            were checked when it was made, and a benchmark's must all be used as they are.
    """
    # Caffe samples the full-size image, so JPEG's reduced decoding would change its pixels.
    at_least = None if views.filter == "caffe" else views.resize
    return open_image(source, at_least, views.colour_profiles, strict)


def resize(image: Image.Image, views: Views) -> np.ndarray:
    """An RGB `image` with the fit and filter of `views`: uint8 [resize, resize, 3]."""
    side, image = views.resize, _folded(image) if views.fit == "fold" else image
    box = (0.0, 0.0, float(image.width), float(image.height))
    if views.fit == "centre":
        left, top = ((length - min(image.size)) / 2 for length in image.size)
        box = (left, top, image.width - left, image.height - top)
    if views.filter == "caffe":  # cv::resize: bilinear with no antialiasing
        resized = image.transform(
            (side, side), Image.Transform.EXTENT, box, Image.Resampling.BILINEAR
        )
    else:
        resized = image.resize((side, side), Image.Resampling[views.filter.upper()], box)
    return np.asarray(resized)


def _folded(image: Image.Image) -> Image.Image:
    """A long `image` as two halves that share their long side: its middle, and its two ends."""
    if max(image.size) < FOLDED_FROM * max(2, min(image.size)):
        return image
    along, quarter = int(image.width > image.height), max(image.size) // 4
    start, middle, end, _ = np.split(np.asarray(image), quarter * np.array([1, 3, 4]), along)
    return Image.fromarray(np.concatenate([middle, np.concatenate([end, start], along)], 1 - along))


def corners(views: Views) -> list[tuple[int, int]]:
    """(top, left) of the five crops, in Caffe's order: the centre is last."""
    far = views.resize - views.crop
    return [(0, 0), (0, far), (far, 0), (far, far), (far // 2, far // 2)]


def centre_view(count: int) -> int:
    """The index of the unmirrored centre crop among `count` views."""
    return 4 if count == 10 else 0


def random_view(
    resized: np.ndarray, views: Views, net: NetSpec, rng: np.random.Generator
) -> np.ndarray:
    """One training crop, [crop, crop, 3].

    Args:
        resized: [resize, resize, 3]; uint8, or for a plain crop also float32.
        views: gives the two sizes.
        net: gives the kind of augmentation, and whether to mirror.
        rng: the only source of randomness.
    """
    if net.augment == "rescale":
        view = _rescaled(resized, views.crop, net.min_area, rng)
    else:
        anywhere = rng.integers(0, views.resize - views.crop + 1, size=2)
        top, left = corners(views)[rng.integers(5)] if net.augment == "ten-crop" else anywhere
        view = resized[top : top + views.crop, left : left + views.crop]
    return view[:, ::-1] if net.mirror and rng.random() < 0.5 else view


def _rescaled(
    resized: np.ndarray, crop: int, min_area: float, rng: np.random.Generator
) -> np.ndarray:
    """Inception's augmentation: a random share of the area, at an aspect from 3:4 to 4:3."""
    side = len(resized)
    area, aspect = rng.uniform(min_area, 1), (4 / 3) ** rng.uniform(-1, 1)
    width, height = (side * min(1, math.sqrt(area * ratio)) for ratio in (aspect, 1 / aspect))
    left, top = rng.uniform(0, side - width), rng.uniform(0, side - height)
    box = (left, top, min(side, left + width), min(side, top + height))
    return np.asarray(Image.fromarray(resized).resize((crop, crop), Image.Resampling.BILINEAR, box))
