"""`pipeline search`: the images that are most like a phrase or some examples."""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.images.signatures import load_signatures, luma_of
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.addresses import without_credentials
from pipeline.runtime.errors import UserError
from pipeline.tagging.inputs import gather
from pipeline.tagging.output import claim, csv_tail
from pipeline.tagging.photo_features import report_unreadable, store_images
from pipeline.tagging.zero_shot import DualEncoder, plain_phrase

NET, FEATURE = "siglip", "siglip.feature"
BLANK_RANGE = 8  # grey levels in a signature; 2,000 MiniPlaces images all span 22 or more


def search(
    model: DualEncoder,
    paths: Sequence[str | Path],
    query: str | list[str],
    top: int,
    out: Path | None,
    cluster: str | None = None,
) -> None:
    """Write `path,score` for the `top` images under `paths`, to `out` or else to stdout.

    The score is the cosine to `query`: a phrase, or example files, whose vectors are averaged.
    """
    (files, cells, columns), encoders = gather(paths), {NET: model.image_encoder()}
    if isinstance(query, str):
        vectors, wants_blanks = text_query(model.text, query), False
    else:
        examples = store_images(encoders, query)
        for n, reason in examples.errors.items():
            raise UserError(f"Cannot read the image {without_credentials(query[n])}: {reason}")
        vectors = F.normalize(F.normalize(examples.table[FEATURE][:, 0]).mean(0, keepdim=True))
        wants_blanks = any(map(is_blank, query, examples.hashes))
    with claim(out, "search") as output:
        stored = store_images(encoders, files, cluster=cluster)
        report_unreadable(stored, files)
        cosines = stored.table.apply(lambda x: F.normalize(x[FEATURE][:, 0]) @ vectors.T, [FEATURE])
        firsts = np.unique(stored.rows, return_index=True)[1]  # identical copies share a row
        firsts = firsts[stored.rows[firsts] >= 0]
        written, lines = output.paths.written, [csv_line(["path", "score", *columns])]
        for n, score in islice(matches(firsts, cosines, files, stored.hashes, wants_blanks), top):
            line = csv_line([path_cell(written(files[n])), round(score, 6)])[:-1]
            lines.append(line + csv_tail(cells[n], columns))
        output.write(line.encode() for line in lines)


def matches(
    numbers: np.ndarray,
    cosines: torch.Tensor,
    files: Sequence[str],
    hashes: np.ndarray,
    wants_blanks: bool,
) -> Iterator[tuple[int, float]]:
    """Yield the images `numbers` with their scores, best first, without unwanted blank ones.

    `cosines` [numbers, 1 or 2] are to the examples' mean, or to the vectors of `text_query`.
    """
    for row in np.lexsort((numbers, -cosines[:, 0].numpy())):
        n, (score, *as_blank) = int(numbers[row]), cosines[row].tolist()
        # A blank image is near to every phrase, so it must be nearer to this than to "blank".
        is_match = score >= as_blank[0] if as_blank else wants_blanks
        if is_match or not is_blank(files[n], hashes[n]):
            yield n, score


def text_query(encoder: TextEncoder, text: str) -> torch.Tensor:
    """The unit vectors [2, dim] of the phrase `text`, and of "blank"."""
    return torch.cat([encoder([plain_phrase(each)]) for each in (text, "blank")])


def is_blank(file: str, image_hash: bytes) -> bool:
    """Whether the image `file` is of one brightness throughout."""
    signature = load_signatures(Path(), {image_hash.decode(): file})  # zeros if there is none
    return bool(signature.any() and np.ptp(luma_of(signature)) <= BLANK_RANGE)
