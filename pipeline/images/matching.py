"""Deciding whether two signatures show the same image.

The two thumbnails are aligned by a shift and a zoom (Lucas and Kanade's method, from coarse to
fine). Then their fine detail is correlated, because different images of like scenes share their
coarse layout. Lengths are in pixels of the 24 x 24 thumbnail, and positions count from its centre.
"""

import numpy as np

from pipeline.images.signatures import LUMA_SIDE, chroma_of, luma_of

MARGIN = 2  # not compared, as a shifted copy lacks it
GRID = np.arange(MARGIN, LUMA_SIDE - MARGIN, dtype=np.float32) - (LUMA_SIDE - 1) / 2
MAX_SHIFT, MAX_ZOOM = 2.5, 0.12
ALIGNMENT_BLURS = (2.0, 1.3, 0.8)  # the standard deviation of a Gaussian, for each step
FINE_BLUR, COARSE_BLUR = 0.7, 1.4  # detail is the difference of these two
CONTRAST_BLUR, CHROMA_BLUR = 1.5, 3.0
NOISE = 0.5  # grey levels of detail that rounding and compression can cause
MIN_CORRELATION = 0.8
# Little detail agrees more easily by chance. Below this share of the area, the correlation that
# is required rises, to 1 for a flat image.
ENOUGH_DETAIL = 0.75
CHROMA_TOLERANCE, CHROMA_TOLERANCE_SHARE = 4.0, 0.2  # levels, plus this share of the saturation


def are_near_duplicates(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """bool [n]: whether each pair shows one image, perhaps resized, re-saved or shifted.

    Args:
        first: uint8 [n, SIGNATURE_BYTES].
        second: the signatures to compare them with, row by row.
    """
    a, b = luma_of(first), luma_of(second)
    warp = _align(a, b)
    correlation, detail = _correlate(_detail(a, warp), _detail(b, -warp))
    required = np.interp(detail, [0, ENOUGH_DETAIL], [1, MIN_CORRELATION])
    return (correlation > required) & _same_colours(chroma_of(first), chroma_of(second), warp)


def _align(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The warp [n, 4] (shift and zoom, in y and x) that aligns `a` with `b` warped oppositely."""
    warp = np.zeros((len(a), 4), np.float32)
    limit = np.array([MAX_SHIFT, MAX_SHIFT, MAX_ZOOM, MAX_ZOOM], np.float32) / 2
    damping = 0.1 * np.eye(4, dtype=np.float32)  # a flat image has no gradient
    for blur in ALIGNMENT_BLURS:
        x, y = _standardised(_sample(a, warp, blur)), _standardised(_sample(b, -warp, blur))
        # To first order a step s changes x - y by J s, so s is the least-squares J s = y - x.
        down, right = np.gradient(x + y, axis=(1, 2))
        slopes = [down, right, down * GRID[:, None], right * GRID]
        jacobian = np.stack(slopes, axis=1).reshape(len(a), 4, -1)
        residual = (y - x).reshape(len(a), -1, 1)
        step = np.linalg.solve(jacobian @ jacobian.mT + damping, jacobian @ residual)
        warp = np.clip(warp + step[..., 0], -limit, limit)
    return warp


def _detail(luma: np.ndarray, warp: np.ndarray) -> np.ndarray:
    detail = _sample(luma, warp, FINE_BLUR) - _sample(luma, warp, COARSE_BLUR)
    # What runs straight across (a horizon, a border, lines of text) is common to many images.
    detail -= detail.mean(axis=1, keepdims=True)
    return detail - detail.mean(axis=2, keepdims=True)


def _correlate(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation of each pair, and about what share of its area has detail above noise."""
    # Each place is weighed by its local contrast, so that a few strong edges cannot decide.
    blur = _gaussian_weights(GRID, GRID, CONTRAST_BLUR)
    weight = 1 / (blur @ ((x * x + y * y) / 2) @ blur.T + NOISE**2)
    xy, xx, yy = ((weight * product).mean(axis=(1, 2)) for product in (x * y, x * x, y * y))
    detail = np.sqrt(xx * yy)
    return xy / (detail + 1e-4), detail


def _same_colours(a: np.ndarray, b: np.ndarray, warp: np.ndarray) -> np.ndarray:
    x, y = (
        np.stack([_sample(chroma[:, plane], half, CHROMA_BLUR) for plane in (0, 1)], axis=1)
        for chroma, half in ((a, warp), (b, -warp))
    )
    difference, saturation = (np.sqrt((v * v).mean(axis=(1, 2, 3))) for v in (x - y, (x + y) / 2))
    return difference <= CHROMA_TOLERANCE + CHROMA_TOLERANCE_SHARE * saturation


def _sample(planes: np.ndarray, warp: np.ndarray, blur: float) -> np.ndarray:
    """[n, 20, 20]: square `planes` of any side, blurred and read at the warped GRID."""
    side = planes.shape[-1]
    centres = (np.arange(side, dtype=np.float32) - (side - 1) / 2) * (LUMA_SIDE / side)
    rows, columns = (
        _gaussian_weights(warp[:, [axis]] + (1 + warp[:, [2 + axis]]) * GRID, centres, blur)
        for axis in (0, 1)
    )
    return rows @ planes @ np.ascontiguousarray(columns.mT)


def _gaussian_weights(positions: np.ndarray, centres: np.ndarray, blur: float) -> np.ndarray:
    """[..., positions, centres]: the share of each pixel in the value at each position."""
    exponents = -0.5 * ((positions[..., None] - centres) / blur) ** 2
    weights = np.exp(np.maximum(exponents, -20))  # subnormal numbers are slow
    return weights / (weights @ np.ones((len(centres), 1), np.float32))


def _standardised(planes: np.ndarray) -> np.ndarray:
    centred = planes - planes.mean(axis=(1, 2), keepdims=True)
    return centred / np.sqrt((centred * centred).mean(axis=(1, 2), keepdims=True) + 1e-3)
