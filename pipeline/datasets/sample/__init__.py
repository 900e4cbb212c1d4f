"""The built-in sample: six kinds of scenes that the code draws, so that nothing is downloaded.

They share light, palettes and props, so colour alone tells little.
"""

from pathlib import Path

from PIL import Image

from pipeline.datasets.readers.listing import Listing
from pipeline.datasets.sample import props
from pipeline.datasets.sample.props import (
    AUTUMN,
    GREENS,
    PAINT,
    WALLS,
    WOOD,
    Canvas,
    darker,
    lighter,
    mix,
)
from pipeline.runtime import locations
from pipeline.store.cache import build_once

VERSION = 1  # raise it when the drawing changes, so that cached copies are not used
PER_CLASS = {"train": 24, "test": 12}
SAND = ((232, 206, 152), (218, 168, 108), (206, 138, 88), (226, 214, 186))
WATER = ((34, 122, 172), (42, 162, 170), (62, 102, 136))
ROCK = ((122, 124, 138), (138, 116, 100), (94, 108, 136))
MEADOW = ((104, 148, 72), (158, 146, 84), (230, 234, 240))


def beach(c: Canvas) -> None:
    """Draw a beach on `c`."""
    horizon = c.between(0.28, 0.52)
    props.sky(c, horizon)
    water, sand = c.colour(*WATER), c.colour(*SAND)
    c.gradient(horizon, 1, darker(water, 0.15), lighter(water, 0.5))
    for _ in c.times(15, 45):
        x, y = c.between(0, 1), c.between(horizon + 0.02, 0.9)
        c.line([(x, y), (x + (y - horizon) * 0.4, y)], lighter(water, 0.65), 0.004)
    for _ in c.times(0, 2):
        props.boat(c, c.between(0.1, 0.9), horizon + 0.04, c.between(0.06, 0.12))
    shore = c.wave(horizon + c.between(0.17, 0.27), 0.015, c.between(0, 0.2))
    for drop, colour in ((0, (250, 252, 252)), (0.02, darker(sand, 0.14)), (0.05, sand)):
        c.fill_below([(x, y + drop) for x, y in shore], colour)
    props.rocks(c, 0.88, darker(sand, 0.25))
    for _ in c.times(0, 2):
        props.palm(c, c.between(0.05, 0.5), c.between(0.88, 1), c.between(0.45, 0.72))
    for _ in c.times(0, 2):
        props.parasol(c, c.between(0.2, 0.9), c.between(0.9, 0.98), c.between(0.15, 0.26))


def city(c: Canvas) -> None:
    """Draw a city street on `c`."""
    street = c.between(0.72, 0.88)
    props.sky(c, street)
    for distance, tallest in ((0.5, c.between(0.5, 0.8)), (0.0, c.between(0.35, 0.7))):
        x = c.between(-0.1, 0)
        while x < 1:
            width = c.between(0.1, 0.24)
            props.building(c, x, street, width, tallest * c.between(0.4, 1), distance)
            x += width + c.between(0, 0.06)
    c.box(0, street, 1, 1, c.colour((176, 172, 166)))
    c.box(0, street + 0.03, 1, 1, c.colour((72, 74, 82)))
    for dash in range(7):
        c.box(dash * 0.16, (street + 1.03) / 2, 0.08, 0.008, (236, 232, 210))
    for _ in c.times(0, 3):
        props.leafy_tree(c, c.between(0, 1), street + 0.02, c.between(0.16, 0.28), GREENS[1])
    for y in sorted(c.between(street + 0.06, 1) for _ in c.times(0, 4)):
        props.car(c, c.between(0, 0.9), y, c.between(0.11, 0.17))


def desert(c: Canvas) -> None:
    """Draw a desert on `c`."""
    horizon = c.between(0.35, 0.6)
    props.sky(c, horizon)
    sand = c.colour(*SAND)
    for _ in c.times(0, 2):
        x, width, top = c.between(0, 0.8), c.between(0.1, 0.25), horizon - c.between(0.08, 0.2)
        foot = horizon + 0.1
        mesa = [(x - 0.08, foot), (x, top), (x + width, top), (x + width + 0.08, foot)]
        c.polygon(mesa, mix((168, 92, 62), c.haze, 0.25))
    dunes = c.times(3, 5)
    for dune in dunes:
        crest = c.wave(horizon + (0.95 - horizon) * dune / len(dunes), c.between(0.015, 0.045))
        c.fill_below(crest, darker(sand, c.between(0.1, 0.25)))
        c.fill_below([(x, y + 0.05 * abs(x - dune % 2)) for x, y in crest], c.colour(sand))
    props.rocks(c, horizon + 0.15, darker(sand, 0.35))
    for y in sorted(c.between(horizon + 0.14, 0.98) for _ in c.times(0, 4)):
        props.cactus(c, c.between(0.05, 0.95), y, (y - horizon) * c.between(0.6, 1))


def forest(c: Canvas) -> None:
    """Draw a forest on `c`."""
    horizon = c.between(0.5, 0.7)
    props.sky(c, horizon)
    ground, leaves = c.colour(*MEADOW), AUTUMN if c.chance(0.3) else GREENS
    c.gradient(horizon, 1, mix(ground, c.haze, 0.3), darker(ground, 0.3))
    if c.chance(0.5):
        start, end = c.between(0.3, 0.7), c.between(0.2, 0.6)
        c.polygon([(start, horizon), (end, 1), (end + 0.25, 1)], c.colour(*SAND))
    props.rocks(c, horizon + 0.1, darker(ground, 0.4))
    pines = c.random.choice((0, 0.5, 1))
    for near in sorted(c.between(0, 1) ** 2 for _ in c.times(16, 36)):
        is_pine = c.chance(pines)
        colour = mix(c.colour(*GREENS if is_pine else leaves), c.haze, 0.35 * (1 - near))
        tree = props.pine if is_pine else props.leafy_tree
        y = horizon + 0.02 + near * (1 - horizon)
        tree(c, c.between(0, 1), y, (0.4 + 0.5 * near) * c.between(0.8, 1.15), colour)


def mountain(c: Canvas) -> None:
    """Draw mountains on `c`."""
    foot = c.between(0.66, 0.86)
    props.sky(c, foot)
    rock, ground = c.colour(*ROCK), c.colour(*MEADOW)
    for distance in (0.5, 0.25, 0.0):
        for _ in c.times(1, 2):
            size = foot * c.between(0.5, 0.92)
            props.peak(c, c.between(0.05, 0.95), foot, size, mix(rock, c.haze, distance))
    c.fill_below(c.wave(foot - 0.04, 0.02), darker(ground, 0.2))
    c.fill_below(c.wave(foot + 0.04, 0.025), ground)
    if c.chance(0.4):
        c.oval(c.between(0.2, 0.8), foot + 0.1, c.between(0.3, 0.6), 0.06, c.colour(*WATER))
    props.rocks(c, foot + 0.06, rock)
    for y in sorted(c.between(foot, 1) for _ in c.times(0, 9)):
        props.pine(c, c.between(0, 1), y, c.between(0.1, 0.24), c.colour(*GREENS))


def room(c: Canvas) -> None:
    """Draw a living room on `c`."""
    floor, corner = c.between(0.6, 0.74), c.between(0.04, 0.2)
    wall, boards = lighter(c.colour(*WALLS, *SAND, *PAINT), 0.45), c.colour(*WOOD, *SAND)
    c.gradient(0, floor, wall, darker(wall, 0.1))
    c.gradient(floor, 1, darker(boards, 0.15), lighter(boards, 0.15))
    for board in range(13):
        c.line([(board / 12, floor), (board / 6 - 0.5, 1)], darker(boards, 0.3), 0.003)
    c.polygon([(0, 0), (corner, 0), (corner, floor), (0, floor + corner)], darker(wall, 0.22))
    places = c.random.sample([corner + 0.04, corner + 0.32, corner + 0.58], 3)
    props.window(c, places[0], floor - c.between(0.2, 0.26), c.between(0.2, 0.3))
    if c.chance(0.7):
        props.shelves(c, places[1], floor + 0.03, c.between(0.4, 0.56))
    if c.chance(0.7):
        c.box(places[2], 0.16, 0.16, 0.16, c.colour(*WOOD))
        c.box(places[2] + 0.015, 0.18, 0.13, 0.12, c.colour(*PAINT))
    c.oval(c.between(0.4, 0.6), 0.92, c.between(0.25, 0.45), 0.06, c.colour(*PAINT))
    for _ in c.times(0, 1):
        props.lamp(c, c.random.choice((0.12, 0.9)), floor + 0.14, c.between(0.38, 0.5))
    props.sofa(c, c.between(0.35, 0.68), floor + c.between(0.1, 0.18), c.between(0.36, 0.54))


SCENES = {scene.__name__: scene for scene in (beach, city, desert, forest, mountain, room)}
ENTRIES = {
    part: [(f"{part}/{name}/{name}_{n:02}.jpg", name) for name in SCENES for n in range(count)]
    for part, count in PER_CLASS.items()
}


def draw_scene(name: str, seed: str) -> Image.Image:
    """An RGB image of the scene `name`. The same `seed` gives the same image."""
    canvas = Canvas(seed)
    SCENES[name](canvas)
    return canvas.finish()


def list_sample() -> Listing:
    """The sample's images, which are drawn into the cache on first use."""
    root = build_once(locations.cache() / f"sample-{VERSION}", _draw_all)
    protocol = "drawn scenes, {train} a class for training and {test} for testing"
    return Listing(root, ENTRIES, protocol.format(**PER_CLASS))


def _draw_all(root: Path) -> None:
    for entries in ENTRIES.values():
        for path, name in entries:
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            draw_scene(name, seed=path).save(root / path, quality=90)
