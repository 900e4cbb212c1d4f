"""Finding the near-duplicates among many signatures, in O(n log n) time and O(n) memory.

Each signature gets a descriptor that a shift hardly changes. A forest of random projection trees
proposes each image's nearest neighbours, and `matching` accepts or rejects each pair.
"""

from collections.abc import Iterator

import numpy as np

from pipeline.images.matching import are_near_duplicates
from pipeline.images.signatures import LUMA_SIDE, luma_of
from pipeline.runtime.console import progress

TREES, LEAF_SIZE = 16, 1024
NEIGHBOURS = 2  # proposed for each image by each tree
MIN_SIMILARITY = 0.65  # the cosine of two descriptors, below which a pair is not compared
MAX_FREQUENCY = 8  # cycles an image
# Descriptors are whole numbers of this norm. Their products are then exact in float32, so that
# the neighbours do not depend on the order in which a BLAS library adds.
NORM = 127
BATCH = 256  # signatures or pairs at a time, which fit a CPU's cache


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
