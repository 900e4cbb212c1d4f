"""`pipeline search`: the pictures that are most like a phrase or an example."""

from collections.abc import Sequence
from pathlib import Path

from pipeline.datasets.spreadsheets import csv_line, path_cell
from pipeline.encoding.extraction import store_images
from pipeline.tagging.inputs import expand
from pipeline.tagging.output import OutputPaths, claim_for_listing
from pipeline.tagging.photo_features import report_unreadable
from pipeline.tagging.ranking import NET, best_matches, picture_query, text_query
from pipeline.tagging.zero_shot import DualEncoder


def search(
    paths: Sequence[Path],
    text: str | None,
    like: Path | None,
    top: int = 20,
    out: Path | None = None,
    float32: bool = False,
    siglip: str | None = None,
) -> None:
    """Write the rows `path,score`, best first.

    Args:
        paths: image files, folders and lists.
        text: the phrase to look for; or else
        like: the picture to look for.
        top: how many rows to write.
        out: a CSV file, in place of stdout.
        float32: do without mixed precision.
        siglip: another SigLIP 2 model on the hub.
    """
    files = expand(paths)
    model = DualEncoder(siglip, float32)
    encoder = model.image_encoder()
    query = picture_query(encoder, str(like)) if like else text_query(model.text, text or "")
    with claim_for_listing(out) as write:
        stored = store_images({NET: encoder}, files)
        report_unreadable(stored, files)
        written = OutputPaths(out or Path()).written
        matches = best_matches(stored, files, query, top)
        rows = [("path", "score"), *((path_cell(written(f)), round(s, 6)) for f, s in matches)]
        lines = [csv_line(row).encode() for row in rows]
        write(lines)
