"""`pipeline search`: the images that are most like a phrase or some examples."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.images.signatures import load_signatures, luma_of
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.errors import UserError
from pipeline.tagging.inputs import expand
from pipeline.tagging.output import OutputPaths, claim_for_listing
from pipeline.tagging.photo_features import report_unreadable, store_images
from pipeline.tagging.zero_shot import DualEncoder

NET, FEATURE = "siglip", "siglip.feature"
BLANK_RANGE = 8  # grey levels in a signature; 2,000 MiniPlaces images all span 22 or more


def search(
    model: DualEncoder, paths: Sequence[Path], query: str | list[str], top: int, out: Path | None
) -> None:
    """Write `path,score` for the `top` images under `paths`, to `out` or else to stdout.

    The score is the cosine to `query`: a phrase, or example files, whose vectors are averaged.
    """
    files, encoders = expand(paths), {NET: model.image_encoder()}
    if isinstance(query, str):
        vectors = torch.stack([text_query(model.text, text) for text in (query, "blank")])
    else:
        examples = store_images(encoders, query)
        for n, reason in examples.errors.items():
            raise UserError(f"Cannot read the image {query[n]}: {reason}")
        vectors = F.normalize(F.normalize(examples.table[FEATURE][:, 0]).mean(0, keepdim=True))
        wants_blanks = any(map(_is_blank, query, examples.hashes))
    with claim_for_listing(out) as write:
        stored = store_images(encoders, files)
        report_unreadable(stored, files)
        cosines = stored.table.apply(lambda x: F.normalize(x[FEATURE][:, 0]) @ vectors.T, [FEATURE])
        firsts = np.unique(stored.rows, return_index=True)[1]  # identical copies share a row
        firsts = firsts[stored.rows[firsts] >= 0]
        written, lines = OutputPaths(out or Path()).written, [csv_line(["path", "score"])]
        for row in np.lexsort((firsts, -cosines[:, 0].numpy())):
            n, (score, *as_blank) = firsts[row], cosines[row].tolist()
            # A blank image is near to every phrase, so it must be nearer to this than to "blank".
            is_match = score >= as_blank[0] if as_blank else wants_blanks
            if is_match or not _is_blank(files[n], stored.hashes[n]):
                lines.append(csv_line([path_cell(written(files[n])), round(score, 6)]))
            if len(lines) > top:
                break
        write(line.encode() for line in lines)


def text_query(encoder: TextEncoder, text: str) -> torch.Tensor:
    """The unit vector [dim] of the phrase `text`."""
    return encoder([" ".join(text.lower().split())])[0]


def _is_blank(file: str, image_hash: bytes) -> bool:
    return np.ptp(luma_of(load_signatures(Path(), {image_hash.decode(): file}))) <= BLANK_RANGE
