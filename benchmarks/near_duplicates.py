"""Recall, false merges and cost of the search for near-duplicates.

python -m benchmarks.near_duplicates recall FOLDER       copies that are made from its images
python -m benchmarks.near_duplicates merges FOLDER       what is merged, as a sheet to look at
python -m benchmarks.near_duplicates scale FOLDER        synthetic signatures by the 100,000
"""

import io
import resource
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import click
import numpy as np
from PIL import Image

from pipeline.images.decode import open_image
from pipeline.images.near_duplicates import connected_groups, near_duplicate_pairs
from pipeline.images.signatures import (
    LUMA_SIDE,
    SIGNATURE_BYTES,
    SIGNATURE_SIZE,
    load_signatures,
    signature,
)
from pipeline.images.walk import iter_images
from pipeline.store.hashes import content_hashes

TILE, PAIRS_A_ROW = 128, 6
folder_argument = click.argument("folder", type=click.Path(exists=True, path_type=Path))


def _saved(image: Image.Image, quality: int = 75) -> Image.Image:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=quality)
    return open_image(Image.open(buffer))


def _burst(image: Image.Image, reach: int, rng: np.random.Generator) -> list[Image.Image]:
    """Five crops, each at a random offset of up to `reach` pixels along both axes."""
    width, height = image.width - reach, image.height - reach
    offsets = rng.integers(0, reach + 1, (5, 2)).tolist()
    return [_saved(image.crop((x, y, x + width, y + height))) for x, y in offsets]


COPIES: dict[str, Callable[[Image.Image, np.random.Generator], list[Image.Image]]] = {
    "half the size": lambda image, _: [image, _saved(image.reduce(2))],
    "stretched": lambda image, _: [image, _saved(image.resize((320, 200)))],
    "JPEG quality 30": lambda image, _: [image, _saved(image, 30)],
    "burst, 4 pixels": lambda image, rng: _burst(image, 4, rng),
    "burst, 8 pixels": lambda image, rng: _burst(image, 8, rng),
}


def _signatures(images: Iterable[Image.Image]) -> np.ndarray:
    return np.array([np.frombuffer(signature(image), np.uint8) for image in images])


def _read(folder: Path) -> tuple[list[Path], np.ndarray]:
    """One file for each content, in the order of the hashes, and their signatures."""
    files = list(iter_images(folder.absolute()))
    by_hash = dict(sorted(zip(content_hashes(files), map(str, files), strict=True)))
    return list(map(Path, by_hash.values())), load_signatures(folder, by_hash)


def _groups(signatures: np.ndarray) -> np.ndarray:
    order = np.random.default_rng(0).permutation(len(signatures))  # as hashes would order them
    return connected_groups(len(order), order[near_duplicate_pairs(signatures[order])])


def _with_spectra(signatures: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    luma = (128 + np.fft.irfft2(spectra)).clip(0, 255).reshape(len(spectra), -1)
    return np.hstack([luma, signatures[:, LUMA_SIDE**2 :]])


@click.group(help=__doc__)
def main() -> None:
    """The three measurements."""


@main.command()
@folder_argument
@click.option("--count", default=500, help="Images to copy.")
def recall(folder: Path, count: int) -> None:
    """The share of images whose copies all form one group, among the folder's other images."""
    files, signatures = _read(folder)
    images = [open_image(file, SIGNATURE_SIZE) for file in files[:count]]
    others, rng = signatures[count:], np.random.default_rng(0)
    for name, copies_of in COPIES.items():
        copies = _signatures(copy for image in images for copy in copies_of(image, rng))
        groups = _groups(np.concatenate([copies, others]))[: len(copies)].reshape(len(images), -1)
        print(f"{name}: {(np.ptp(groups, axis=1) == 0).sum()} of {len(images)}")


@main.command()
@folder_argument
@click.option("--sheet", default="merges.png", help="Where to draw the merged pairs.")
def merges(folder: Path, sheet: str) -> None:
    """The pairs of different files that are taken for one picture."""
    files, signatures = _read(folder)
    pairs = near_duplicate_pairs(signatures)
    largest = np.bincount(connected_groups(len(files), pairs)).max()
    print(f"{len(pairs)} pairs among {len(files)} different files; largest group {largest}")
    page = Image.new("RGB", (2 * TILE * PAIRS_A_ROW, TILE * (1 + len(pairs) // PAIRS_A_ROW)))
    for place, row in enumerate(pairs.ravel()):
        y, x = divmod(place, 2 * PAIRS_A_ROW)
        page.paste(open_image(files[row]).resize((TILE, TILE)), (x * TILE, y * TILE))
    page.save(sheet)


@main.command()
@folder_argument
@click.option("--count", default=200_000, help="Signatures to search.")
def scale(folder: Path, count: int) -> None:
    """CPU time and memory, with a shifted copy planted for one signature in twenty.

    Each synthetic picture has the spectrum of one of the folder's, with random phases.
    """
    real, rng = _read(folder)[1], np.random.default_rng(0)
    pixels, planted = LUMA_SIDE**2, count // 20
    signatures = np.empty((count, SIGNATURE_BYTES), np.uint8)
    frequencies = np.fft.fftfreq(LUMA_SIDE)[:, None] + np.fft.rfftfreq(LUMA_SIDE)
    shift = np.exp(-2j * np.pi * frequencies * LUMA_SIDE * 4 / 128)  # 4 of 128 pixels, both ways
    for start in range(0, count - planted, 1000):
        rows = np.arange(start, min(start + 1000, count - planted))
        sources = real[rng.integers(len(real), size=len(rows))]
        luma = sources[:, :pixels].reshape(-1, LUMA_SIDE, LUMA_SIDE)
        noise = np.fft.rfft2(rng.normal(size=luma.shape)) / LUMA_SIDE
        spectra = np.fft.rfft2(luma - luma.mean(axis=(1, 2), keepdims=True)) * noise
        signatures[rows] = _with_spectra(sources, spectra)
        if copied := (rows < planted).sum():  # the copies go at the end
            signatures[rows[:copied] - planted] = _with_spectra(sources, spectra * shift)[:copied]
    started = time.process_time()
    groups = _groups(signatures)
    seconds = time.process_time() - started
    found = (groups[:planted] == groups[-planted:]).sum()
    false = count - len(np.unique(groups)) - found
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{count} signatures: {seconds:.0f} s of CPU, peak {peak:.0f} MB; ", end="")
    print(f"{found} of {planted} copies found, {false} other merges")


if __name__ == "__main__":
    main()
