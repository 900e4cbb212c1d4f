"""The things that stand in the sample's scenes. Each is placed by its foot, at (x, y)."""

import math

from pipeline.datasets.sample.canvas import Canvas, Colour, darker, lighter, mix

GREENS = ((48, 112, 58), (84, 138, 58), (34, 88, 66))
AUTUMN = ((205, 125, 42), (178, 78, 40), (205, 172, 62))
WOOD = ((104, 72, 46), (78, 58, 44), (140, 100, 64))
PAINT = ((200, 66, 58), (58, 112, 182), (232, 184, 66), (66, 146, 122), (146, 92, 156))
WALLS = ((150, 156, 168), (190, 170, 140), (158, 96, 78), (86, 116, 146), (214, 210, 200))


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
