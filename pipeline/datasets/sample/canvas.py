"""A seeded canvas for the sample's scenes. Places and sizes are fractions of its sides."""

import math
import random
from collections.abc import Sequence

from PIL import Image, ImageChops, ImageDraw, ImageEnhance

Colour = tuple[int, ...]
Point = tuple[float, float]
SHAPES = ((256, 256), (320, 240), (340, 256), (300, 224), (240, 300))
OVERSAMPLING = 2  # Pillow draws without anti-aliasing
# Top of the sky, horizon, and the tint of the whole image. All classes share these.
LIGHTS = (
    ((60, 130, 220), (200, 228, 250), (255, 255, 255)),
    ((95, 165, 230), (235, 242, 245), (255, 252, 240)),
    ((145, 155, 170), (222, 225, 228), (225, 230, 238)),
    ((95, 95, 175), (255, 185, 120), (255, 215, 180)),
    ((45, 60, 125), (215, 155, 175), (185, 185, 230)),
)


def mix(first: Colour, second: Colour, share: float) -> Colour:
    """The colour `share` (0..1) of the way from `first` to `second`."""
    return tuple(round(a + (b - a) * share) for a, b in zip(first, second, strict=True))


def darker(colour: Colour, share: float) -> Colour:
    """`colour` mixed with a `share` of near black."""
    return mix(colour, (10, 12, 24), share)


def lighter(colour: Colour, share: float) -> Colour:
    """`colour` mixed with a `share` of white."""
    return mix(colour, (255, 255, 255), share)


class Canvas:
    """A surface to draw on. Its shape, light and every random choice follow from `seed`."""

    def __init__(self, seed: str) -> None:
        self.random = random.Random(seed)
        self.between = self.random.uniform
        self.width, self.height = (side * OVERSAMPLING for side in self.random.choice(SHAPES))
        self.zenith, self.haze, self.tint = self.random.choice(LIGHTS)
        self.image = Image.new("RGB", (self.width, self.height))
        self.pen = ImageDraw.Draw(self.image)

    def times(self, least: int, most: int) -> range:
        """A range of random length, from `least` to `most`."""
        return range(self.random.randint(least, most))

    def chance(self, probability: float) -> bool:
        """True with this `probability`."""
        return self.random.random() < probability

    def colour(self, *choices: Colour, spread: int = 14) -> Colour:
        """One of the `choices`, up to `spread` levels lighter or darker."""
        shift = self.random.randint(-spread, spread)
        nearby = (c + shift + self.random.randint(-6, 6) for c in self.random.choice(choices))
        return tuple(min(255, max(0, channel)) for channel in nearby)

    def polygon(self, points: Sequence[Point], colour: Colour) -> None:
        """Fill the polygon through `points` with `colour`."""
        self.pen.polygon(self._pixels(points), colour)

    def line(self, points: Sequence[Point], colour: Colour, width: float) -> None:
        """Draw a line through `points`. Its `width` is a fraction of the height."""
        self.pen.line(self._pixels(points), colour, math.ceil(width * self.height), "curve")

    def box(self, left: float, top: float, width: float, height: float, colour: Colour) -> None:
        """Fill the rectangle whose corner is (`left`, `top`) with `colour`."""
        self.pen.rectangle(self._pixels([(left, top), (left + width, top + height)]), colour)

    def oval(self, x: float, y: float, across: float, up: float, colour: Colour) -> None:
        """Both radii are fractions of the height, so that equal ones give a circle."""
        across *= self.height / self.width
        self.pen.ellipse(self._pixels([(x - across, y - up), (x + across, y + up)]), colour)

    def gradient(self, top: float, bottom: float, first: Colour, last: Colour) -> None:
        """Fill the rows from `top` to `bottom`, shading from `first` to `last`."""
        rows = range(int(top * self.height), math.ceil(bottom * self.height))
        for step, y in enumerate(rows):
            self.pen.line([(0, y), (self.width, y)], mix(first, last, step / len(rows)))

    def wave(self, level: float, swing: float, slope: float = 0) -> list[Point]:
        """A smooth curve from the left edge to the right."""
        phase, speed = self.between(0, 7), self.between(4, 9)

        def height(x: float) -> float:
            ripple = math.sin(phase + speed * x) + 0.3 * math.sin(2.3 * speed * x)
            return level + swing * ripple + slope * (x - 0.5)

        return [(step / 48, height(step / 48)) for step in range(49)]

    def fill_below(self, curve: Sequence[Point], colour: Colour) -> None:
        """Fill all that lies under `curve` with `colour`."""
        self.polygon([*curve, (1, 1), (0, 1)], colour)

    def finish(self) -> Image.Image:
        """The drawing as an RGB image, randomly cropped, tinted, grained and mirrored."""
        # As among real photos, some are close-ups that show little of their scene.
        share = self.between(0.2, 0.5) if self.chance(0.4) else 1
        left, top = self.between(0, 1 - share), self.between(0.4, 1) * (1 - share)
        corner, opposite = self._pixels([(left, top), (min(1, left + share), min(1, top + share))])
        size = (self.width // OVERSAMPLING, self.height // OVERSAMPLING)
        image = self.image.resize(size, Image.Resampling.BILINEAR, (*corner, *opposite))
        image = ImageChops.multiply(image, Image.new("RGB", image.size, self.tint))
        image = ImageEnhance.Color(image).enhance(self.between(0.55, 1.2))
        grain = self.random.randbytes(image.width * image.height)
        image = Image.blend(image, Image.frombytes("L", image.size, grain).convert("RGB"), 0.03)
        return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if self.chance(0.5) else image

    def _pixels(self, points: Sequence[Point]) -> list[Point]:
        return [(x * self.width, y * self.height) for x, y in points]
