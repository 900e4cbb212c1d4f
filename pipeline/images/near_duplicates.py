"""Finding the near-duplicates among many signatures, in O(n log n) time and O(n) memory.

Each signature gets a descriptor that a shift hardly changes, and a forest of random projection
trees proposes each image's nearest neighbours. The thumbnails of a pair are aligned by a shift and
a zoom (Lucas and Kanade's method, from coarse to fine). Then their fine detail is correlated,
because different images of like scenes share their coarse layout.
"""

from collections.abc import Iterator

import numpy as np

from pipeline.images.signatures import LUMA_SIDE, chroma_of, luma_of
from pipeline.runtime.console import progress

TREES, LEAF_SIZE = 16, 1024
NEIGHBOURS = 2  # proposed for each image by each tree
MIN_SIMILARITY = 0.65  # the cosine of two descriptors, below which a pair is not compared
MAX_FREQUENCY = 8  # cycles an image
# Descriptors are whole numbers of this norm. Their products are then exact in float32, so that
# the neighbours do not depend on the order in which a BLAS library adds.
NORM = 127
BATCH = 256  # signatures or pairs at a time, which fit a CPU's cache

# Lengths are in pixels of the 24 x 24 thumbnail, and positions count from its centre.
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


def near_duplicate_pairs(signatures: np.ndarray) -> np.ndarray:
    """int [pairs, 2]: enough matching pairs of rows to connect each group of near-duplicates.

    Args:
        signatures: uint8 [n, SIGNATURE_BYTES], in an order unrelated to what they show, such as
            that of their content hashes. The trees take their pivots from the first rows.
    """
    count = len(signatures)
    found = np.empty((0, 2), np.int64)
    if count < 2:
        return found
    starts = range(0, count, BATCH)
    descriptors = np.concatenate([_descriptors(signatures[i : i + BATCH]) for i in starts])
    groups, compared = np.arange(count), np.empty(0, np.int64)
    thresholds = np.full(count, MIN_SIMILARITY * NORM**2, np.float32)
    with progress("Finding near-duplicates", TREES, "pass", leave=False) as bar:
        for tree in range(TREES):
            neighbours, similarities = _neighbours(descriptors, groups, tree)
            rows, ranks = np.nonzero(similarities > thresholds[:, None])
            pairs = np.sort(np.column_stack([rows, neighbours[rows, ranks]]), axis=1)
            codes = np.setdiff1d(pairs[:, 0] * count + pairs[:, 1], compared)
            compared = np.concatenate([compared, codes])
            new = np.column_stack(np.divmod(codes, count))
            found = np.concatenate([found, new[_are_matches(signatures, new)]])
            sizes = np.bincount(groups)[groups]
            groups = connected_groups(count, found)
            # Where these neighbours were no copies, only nearer ones are worth comparing.
            no_match = np.bincount(groups)[groups] == sizes
            np.maximum(thresholds, similarities[:, -1], out=thresholds, where=no_match)
            bar.update()
    return found


def connected_groups(count: int, pairs: np.ndarray) -> np.ndarray:
    """int [count]: for each row, the first row to which a chain of `pairs` [n, 2] joins it."""
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph  # slow to import, and most datasets have no pair

    graph = coo_array((np.ones(len(pairs)), tuple(pairs.T)), shape=(count, count))
    components = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(components, return_index=True)[1][components]


def _descriptors(signatures: np.ndarray) -> np.ndarray:
    """int8 [n, 98]: the magnitudes of the low frequencies. A shift changes only their phases."""
    taper = np.hanning(LUMA_SIDE + 2)[1:-1]
    window = np.sqrt(np.outer(taper, taper))  # so that what enters at an edge counts little
    luma = luma_of(signatures)
    luma -= np.average(luma, axis=(1, 2), weights=window, keepdims=True)
    down, right = np.fft.fftfreq(LUMA_SIDE, 1 / LUMA_SIDE)[:, None], np.arange(LUMA_SIDE // 2 + 1)
    radius = np.hypot(down, right)
    kept = (radius <= MAX_FREQUENCY) & ((right > 0) | (down > 0))  # the others mirror these
    # The spectra of images fall with frequency and have a few peaks; both are evened out.
    values = np.sqrt(np.abs(np.fft.rfft2(luma * window))[:, kept] * radius[kept] ** 1.2)
    values -= values.mean(axis=1, keepdims=True)
    norms = np.maximum(np.linalg.norm(values, axis=1, keepdims=True), 1)  # a flat image gets 0
    return np.rint(NORM * values / norms).astype(np.int8)


def _leaves(descriptors: np.ndarray, rows: np.ndarray, tree: int) -> Iterator[np.ndarray]:
    """Halve `rows` along the line through two of them, until the parts are small."""
    if len(rows) <= LEAF_SIZE:
        yield rows
        return
    first, second = descriptors[rows[2 * tree : 2 * tree + 2]].astype(np.float32)
    order = np.argsort(descriptors[rows] @ (first - second), kind="stable")
    for half in np.array_split(rows[order], 2):
        yield from _leaves(descriptors, np.sort(half), tree)


def _neighbours(
    descriptors: np.ndarray, groups: np.ndarray, tree: int
) -> tuple[np.ndarray, np.ndarray]:
    """The rows most similar to each row in its leaf, and their similarities: [n, NEIGHBOURS].

    Rows already in its group are passed over, so that a group of any size comes together.
    """
    neighbours = np.empty((len(groups), NEIGHBOURS), np.int64)
    similarities = np.empty(neighbours.shape, np.float32)
    for rows in _leaves(descriptors, np.arange(len(groups)), tree):
        vectors, each = descriptors[rows].astype(np.float32), np.arange(len(rows))
        products = vectors @ np.ascontiguousarray(vectors.T)
        products[groups[rows, None] == groups[rows]] = 0
        for rank in range(NEIGHBOURS):
            nearest = products.argmax(axis=1)
            neighbours[rows, rank] = rows[nearest]
            similarities[rows, rank] = products[each, nearest]
            products[each, nearest] = 0
    return neighbours, similarities


def _are_matches(signatures: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    same = np.zeros(len(pairs), bool)
    for start in range(0, len(pairs), BATCH):
        first, second = signatures[pairs[start : start + BATCH].T]
        same[start : start + BATCH] = are_near_duplicates(first, second)
    return same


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
