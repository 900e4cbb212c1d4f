"""Generated pictures with a photograph's statistics, on which activations are measured.

They follow the dead leaves model (Lee, Mumford and Huang, IJCV 2001): shapes of every size hide
one another.
"""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter


def dead_leaves(seed: int, side: int) -> np.ndarray:
    """The picture of this `seed`, as uint8 [side, side, 3]."""
    random = np.random.default_rng(seed)
    large = 2 * side  # drawn at twice the size, for smooth edges
    palette = random.uniform(0, 255, (8, 1)) + random.normal(0, random.uniform(5, 50), (8, 3))
    n_shapes = int(10 ** random.uniform(1.5, 3.5))
    radii = 0.6 * large / np.sqrt(np.sort(random.uniform(1, 3 * n_shapes, n_shapes)))

    def colour() -> tuple[int, ...]:
        return tuple((random.choice(palette) + random.normal(0, 20)).clip(0, 255).astype(int))

    image = Image.new("RGB", (large, large), colour())
    draw = ImageDraw.Draw(image)
    for radius in radii:
        centre, extent = random.uniform(0, large, 2), radius * random.lognormal(0, 0.6, 2)
        if (shape := random.integers(3)) == 2:
            draw.polygon((centre + random.normal(0, radius, (3, 2))).ravel().tolist(), colour())
        else:
            (draw.ellipse, draw.rectangle)[shape]([*centre - extent, *centre + extent], colour())
    image = image.filter(ImageFilter.GaussianBlur(random.uniform(0, 2)))
    pixels = np.array(image.resize((side, side), Image.Resampling.BICUBIC), np.float32)
    for cells in (3, 8, 24, 75, side):  # shading and grain
        noise = random.normal(0, random.uniform(0, 40) / cells**0.4, (cells, cells))
        smooth = Image.fromarray(noise.astype(np.float32)).resize((side, side))
        pixels += np.asarray(smooth)[..., None]
    return pixels.clip(0, 255).astype(np.uint8)
