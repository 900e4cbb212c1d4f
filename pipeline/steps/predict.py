"""Labels for new pictures, in bulk."""

import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import closing
from itertools import tee
from pathlib import Path
from typing import BinaryIO

from pipeline.data.decode import UnreadableImage, open_image
from pipeline.inference.predictor import UNKNOWN, Predictor
from pipeline.methods.nets import weights_id
from pipeline.photos.inputs import expand
from pipeline.photos.journal import Journal
from pipeline.photos.output import bring_up_to_date, claim
from pipeline.photos.rows import RowFormat
from pipeline.runtime.console import log, progress
from pipeline.store.artefacts import digest

SECONDS_BETWEEN_WRITES = 1.0


def predict(
    predictor: Predictor,
    paths: Sequence[Path],
    out: Path | None = None,
    top_k: int = 1,
    precision: float | None = None,
    settings: Mapping[str, str] | None = None,
) -> None:
    """One row a file, to `out` or else to stdout."""
    _explain_confidence(predictor, precision)
    # With --precision the best class gets a column too, as the label may not be that class.
    ranks = min(top_k, len(predictor.classes)) if top_k > 1 or precision else 0
    as_json = out is not None and out.suffix.lower() == ".jsonl"
    rows = RowFormat(as_json, predictor.classifier.is_calibrated, ranks, settings or {})
    model = (
        weights_id(predictor),
        predictor.classifier.info.get("spec"),
        predictor.views.stated(),
    )
    job = digest(model, predictor.classes, rows.header().hex(), ranks, precision)

    with claim(out, job, rows.header()) if out else closing(Journal(None, Path())) as journal:
        total = journal.want(map(Path, expand(paths)))
        if out:
            mended = (number for number, file in journal.failures() if _is_readable(file))
            bring_up_to_date(out, rows.header(), journal, journal.withdraw(mended))
            with out.open("ab") as file:
                counts = _tag(predictor, journal, rows, precision, file)
        else:
            sys.stdout.buffer.write(rows.header())
            counts = _tag(predictor, journal, rows, precision, sys.stdout.buffer)
        counts["failed"] = sum(1 for _ in journal.failures())  # earlier jobs' too
    counts["done before"] = total - counts.total()
    log(f"{total} file(s): {', '.join(f'{n} {what}' for what, n in counts.items() if n)}.")


def _explain_confidence(predictor: Predictor, precision: float | None) -> None:
    if precision:
        threshold = predictor.classifier.threshold_for(precision)
        log(
            f"Precision {precision:g}: answers need a confidence of {threshold.confidence:.3f}, "
            f"which keeps {threshold.coverage:.0%} of held-out pictures of these classes."
        )
    elif not predictor.classifier.is_calibrated:
        log(
            "These scores are uncalibrated: they rank the labels, and are no chance of being right."
        )


def _is_readable(file: Path) -> bool:
    """An error may pass while the file stays the same: a new extra, or a disk that is back."""
    try:
        open_image(file, at_least=1)
    except UnreadableImage:
        return False
    return True


def _tag(
    predictor: Predictor, journal: Journal, rows: RowFormat, precision: float | None, sink: BinaryIO
) -> Counter[str]:
    counts: Counter[str] = Counter()
    if not (remaining := journal.count_unanswered()):
        return counts
    predictor.expect(remaining)
    to_read, to_report = tee(journal.unanswered())
    answers, written_at = [], time.monotonic()
    with progress("Predicting", remaining, "image") as bar:
        for batch in predictor.predict_batches(
            (file for _, file in to_read), max(1, rows.ranks), precision
        ):
            for prediction, (number, file) in zip(batch, to_report, strict=False):
                answers.append((bool(prediction.error), rows.line(str(file), prediction), number))
                abstained = precision and prediction.label == UNKNOWN
                counts["failed" if prediction.error else UNKNOWN if abstained else "labelled"] += 1
            bar.update(len(batch))
            if (
                time.monotonic() - written_at > SECONDS_BETWEEN_WRITES
                or counts.total() == remaining
            ):
                journal.record(answers)
                sink.write(b"".join(line for _, line, _ in answers))
                sink.flush()
                answers, written_at = [], time.monotonic()
    return counts
