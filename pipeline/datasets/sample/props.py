"""A seeded canvas, and the things that stand in the sample's scenes.

Places and sizes are fractions of the canvas's sides. Each thing is placed by its foot, at (x, y).
"""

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
GREENS = ((48, 112, 58), (84, 138, 58), (34, 88, 66))
AUTUMN = ((205, 125, 42), (178, 78, 40), (205, 172, 62))
WOOD = ((104, 72, 46), (78, 58, 44), (140, 100, 64))
PAINT = ((200, 66, 58), (58, 112, 182), (232, 184, 66), (66, 146, 122), (146, 92, 156))
WALLS = ((150, 156, 168), (190, 170, 140), (158, 96, 78), (86, 116, 146), (214, 210, 200))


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
        """Fill an ellipse. Its radii are fractions of the height, so equal ones give a circle."""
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


def sky(c: Canvas, horizon: float) -> None:
    """Draw the sky down to `horizon`, perhaps with a sun and clouds."""
    c.gradient(0, horizon, c.zenith, c.haze)
    c.box(0, horizon, 1, 1, c.haze)
    if c.chance(0.5):
        radius = c.between(0.035, 0.07)
        c.oval(c.between(0.1, 0.9), c.between(0.2, 0.7) * horizon, radius, radius, (255, 246, 205))
    for _ in c.times(0, 4):
        x, y, size = c.between(0, 1), c.between(0.1, 0.6) * horizon, c.between(0.04, 0.09)
        for _ in range(6):
            puff = (x + c.between(-1.2, 1.2) * size, y + c.between(-0.25, 0.25) * size)
            c.oval(*puff, size, size * 0.36, lighter(c.haze, 0.65))


def pine(c: Canvas, x: float, y: float, size: float, colour: Colour) -> None:
    """Draw a pine standing at (`x`, `y`), of height `size`."""
    c.line([(x, y), (x, y - size / 2)], darker(c.colour(*WOOD), 0.2), size * 0.05)
    for tier in range(5):
        base, half = y - size * (0.14 + 0.15 * tier), size * (0.18 - 0.028 * tier)
        tip = (x, base - size * 0.28)
        c.polygon([(x - half, base), tip, (x + half, base)], colour)
        c.polygon([(x, base), tip, (x + half, base)], darker(colour, 0.2))


def leafy_tree(c: Canvas, x: float, y: float, size: float, colour: Colour) -> None:
    """Draw a broad-leaved tree standing at (`x`, `y`), of height `size`."""
    bark = c.colour(*WOOD)
    c.line([(x, y), (x, y - size * 0.7)], bark, size * 0.05)
    for side in (-1, 1):
        c.line([(x, y - size * 0.35), (x + side * size * 0.1, y - size * 0.62)], bark, size * 0.02)
    for _ in range(36):
        angle, reach, leaf = c.between(0, 7), c.between(0, 0.2) * size, c.between(0.04, 0.08) * size
        centre = (x + reach * math.cos(angle) * 0.85, y - size * 0.74 + reach * math.sin(angle))
        c.oval(*centre, leaf, leaf * 0.85, c.colour(colour, spread=20))


def palm(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a palm standing at (`x`, `y`), of height `size`."""
    lean = c.between(-0.25, 0.25) * size
    trunk = [(x + lean * (step / 8) ** 2, y - size * step / 8) for step in range(9)]
    c.line(trunk, c.colour(*WOOD), size * 0.045)
    for frond in range(9):
        across, up = math.cos(frond * 0.5 - 0.43), math.sin(frond * 0.5 - 0.43)
        steps = [step / 6 for step in range(7)]
        spine = [
            (x + lean + size * 0.28 * across * t, y - size * (1 + 0.3 * up * t - 0.18 * t * t))
            for t in steps
        ]
        sag = [size * 0.06 * math.sin(math.pi * t) for t in steps]
        edge = [(px, py + drop) for (px, py), drop in zip(spine, sag, strict=True)]
        c.polygon(spine + edge[::-1], c.colour(*GREENS))


def parasol(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a striped parasol standing at (`x`, `y`), of height `size`."""
    colour, top = c.colour(*PAINT), y - size
    c.oval(x + size * 0.1, y, size * 0.5, size * 0.07, c.colour(*PAINT))
    c.line([(x, y), (x, top)], (90, 80, 70), size * 0.04)
    for stripe in range(5):
        left = x + size * (stripe * 0.2 - 0.5)
        rim = [(left, top + size * 0.28), (left + size * 0.2, top + size * 0.28)]
        c.polygon([(x, top), *rim], (248, 246, 240) if stripe % 2 else colour)


def boat(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a sailing boat standing at (`x`, `y`), of height `size`."""
    deck = y - size * 0.15
    hull = [(x - size * 0.4, deck), (x + size * 0.4, deck), (x + size * 0.25, y), (x - size / 4, y)]
    c.polygon(hull, c.colour(*PAINT))
    c.polygon([(x - size * 0.3, deck), (x, y - size * 1.1), (x + size * 0.3, deck)], (250,) * 3)


def cactus(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a cactus standing at (`x`, `y`), of height `size`."""
    colour, thickness = c.colour(*GREENS), size * 0.13
    limbs = [[(x, y), (x, y - size)]]
    for side in (-1, 1):
        elbow, level = x + side * size * 0.18, y - size * c.between(0.3, 0.55)
        limbs.append([(x, level), (elbow, level), (elbow, level - size * 0.3)])
    for limb in limbs:
        c.line(limb, colour, thickness)
        c.oval(*limb[-1], thickness / 2, thickness / 2, colour)


def rocks(c: Canvas, top: float, colour: Colour) -> None:
    """Scatter rocks of about this `colour` below `top`."""
    for _ in c.times(2, 14):
        size = c.between(0.006, 0.025)
        c.oval(c.between(0, 1), c.between(top, 1), size * 1.6, size, c.colour(colour))


def peak(c: Canvas, x: float, y: float, size: float, colour: Colour) -> None:
    """Draw a snowy peak standing at (`x`, `y`), of height `size`."""

    def flank(side: float) -> list[tuple[float, float]]:
        wobble = [0, *(c.between(-0.045, 0.045) for _ in range(8))]
        return [
            (x + size * (side * n / 8 + w), y - size * (1 - n / 8)) for n, w in enumerate(wobble)
        ]

    left, right, ridge = flank(-c.between(0.7, 1)), flank(c.between(0.7, 1)), flank(0.15)
    snow_line = c.random.randint(2, 5)
    for edge, shade in ((left, 0.0), (right, 0.28)):
        c.polygon(edge + ridge[::-1], darker(colour, shade))
        cap = edge[:snow_line] + ridge[: snow_line + 1][::-1]
        c.polygon(cap, darker((246, 248, 255), shade * 0.6))


def building(c: Canvas, x: float, y: float, width: float, height: float, distance: float) -> None:
    """Draw a building with its lower left corner at (`x`, `y`), hazier with `distance` (0..1)."""
    wall = mix(c.colour(*WALLS), c.haze, distance)
    c.box(x, y - height, width, height, wall)
    c.box(x + width * 0.86, y - height, width * 0.14, height, darker(wall, 0.25))
    columns, storey, lit = c.random.randint(2, 5), c.between(0.035, 0.06), c.between(0, 0.5)
    bay = width * 0.8 / columns
    for floor in range(int(height / storey) - 1):
        for column in range(columns):
            glass = (255, 228, 150) if c.chance(lit) else darker(wall, 0.55)
            corner = (x + bay * (column + 0.3), y - height + storey * (floor + 0.5))
            c.box(*corner, bay * 0.6, storey * 0.55, mix(glass, c.haze, distance))


def car(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a car with its lower left corner at (`x`, `y`), of length `size`."""
    colour = c.colour(*PAINT)
    c.box(x + size * 0.2, y - size * 0.52, size * 0.55, size * 0.25, colour)
    c.box(x + size * 0.26, y - size * 0.47, size * 0.43, size * 0.16, c.haze)
    c.box(x, y - size * 0.3, size, size * 0.24, colour)
    for axle in (0.22, 0.78):
        c.oval(x + size * axle, y - size * 0.05, size * 0.11, size * 0.11, (28, 28, 32))


def window(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a curtained window with its lower left corner at (`x`, `y`), of height `size`."""
    frame, curtain = (244, 242, 235), c.colour(*PAINT)
    c.box(x, y - size, size * 0.9, size, frame)
    for across, down in ((0.05, 0.95), (0.47, 0.95), (0.05, 0.48), (0.47, 0.48)):
        c.box(
            x + size * across, y - size * down, size * 0.38, size * 0.43, mix(c.zenith, c.haze, 0.5)
        )
    for across in (-0.12, 0.84):
        c.box(x + size * across, y - size * 1.06, size * 0.18, size * 1.2, curtain)


def shelves(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw bookshelves with their lower left corner at (`x`, `y`), of height `size`."""
    wood = c.colour(*WOOD)
    c.box(x, y - size, size * 0.44, size, wood)
    for shelf in range(4):
        level = y - size * (0.04 + 0.24 * shelf)
        c.box(x + size * 0.02, level - size * 0.2, size * 0.4, size * 0.2, darker(wood, 0.5))
        for book in c.times(3, 8):
            height, left = size * c.between(0.12, 0.19), x + size * (0.03 + 0.048 * book)
            c.box(left, level - height, size * 0.04, height, c.colour(*PAINT))


def sofa(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a sofa standing at (`x`, `y`), of width `size`."""
    cloth = c.colour(*PAINT, *WALLS)
    c.box(x - size * 0.45, y - size * 0.56, size * 0.9, size * 0.52, darker(cloth, 0.25))
    for seat in (-0.41, 0.01):
        c.box(x + size * seat, y - size * 0.52, size * 0.4, size * 0.25, cloth)
        c.box(x + size * seat, y - size * 0.25, size * 0.4, size * 0.11, lighter(cloth, 0.2))
    for arm in (-0.53, 0.41):
        c.box(x + size * arm, y - size * 0.37, size * 0.12, size * 0.33, darker(cloth, 0.1))
        c.box(x + size * (arm + 0.04), y - size * 0.04, size * 0.04, size * 0.06, WOOD[1])


def lamp(c: Canvas, x: float, y: float, size: float) -> None:
    """Draw a floor lamp standing at (`x`, `y`), of height `size`."""
    c.line([(x, y), (x, y - size)], (52, 46, 44), size * 0.025)
    c.oval(x, y, size * 0.1, size * 0.025, (52, 46, 44))
    shade = [(-0.07, 1.05), (0.07, 1.05), (0.13, 0.82), (-0.13, 0.82)]
    c.polygon([(x + size * dx, y - size * dy) for dx, dy in shade], (255, 232, 170))
