"""`pipeline predict`: store the features that are missing, then score and write everything."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.inference.answers import UNKNOWN, Prediction
from pipeline.inference.extraction import StoredImages, store_images
from pipeline.inference.predictor import Predictor
from pipeline.photos.inputs import expand
from pipeline.photos.links import check_sort_folder, sort_into
from pipeline.photos.output import Entry, Output, OutputPaths, claim
from pipeline.photos.presence import Presence
from pipeline.photos.rows import RowFormat
from pipeline.photos.xmp import write_sidecars
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.shared import store_size


@dataclass(frozen=True)
class Options:
    """What `predict` is to write.

    Attributes:
        out: a .csv or .jsonl file, in place of stdout.
        top_k: how many of the best classes to list.
        precision: the share of answers other than "unknown" that should be right.
        xmp: write a sidecar beside each photo.
        sort_into: a folder for one folder of links a class.
        settings: "indoor" or "outdoor" by label, for the Places categories.
    """

    out: Path | None = None
    top_k: int = 1
    precision: float | None = None
    xmp: bool = False
    sort_into: Path | None = None
    settings: Mapping[str, str] = field(default_factory=dict)


@dataclass
class _Job:
    """The files that get a row, and what the output said of each before."""

    files: list[str]
    entries: list[Entry]
    is_named: list[bool]  # by this command, and not only by an earlier one
    n_deleted: int = 0


def predict(predictor: Predictor, paths: Sequence[Path], options: Options) -> None:
    """Write a row for each image under `paths`, and for those that the output holds already."""
    predictor.check_options(options.top_k, options.precision)
    if options.sort_into:
        check_sort_folder(options.sort_into)
        if options.sort_into.resolve() in (path.resolve() for path in paths):
            raise UserError("The links would be taken for photos: sort into a folder of their own.")
    named = expand(paths)
    if not predictor.classifier.is_calibrated:
        log("These scores are uncalibrated: they rank the labels, and are not probabilities.")
    with claim(options.out) if options.out else nullcontext() as output:
        presence = Presence(paths, output.presence if output else None)
        job = _gather(named, output, presence)
        stored = store_images(predictor.encoders, job.files, [e.hash for e in job.entries])
        counts: Counter[str] = Counter()
        tags: list[tuple[str, str | None]] = []
        lines = _lines(predictor, job, stored, options, counts, tags)
        if output:
            output.write(lines, job.entries, presence.record)
        else:
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()
    log(f"{len(job.files)} file(s): {_counted(counts)}.")
    if job.n_deleted:
        log(f"{job.n_deleted} deleted file(s) are no longer listed.")
    where = f"Features are stored in {store_size()}." if stored.is_kept else "Nothing was stored."
    log(f"{stored.computed} went through the nets. {where}")
    if options.xmp:
        log(f"Sidecars: {_counted(write_sidecars(tags))}.")
    if options.sort_into:
        log(f"Links in {options.sort_into}: {_counted(sort_into(options.sort_into, tags, paths))}.")


def _gather(named: list[str], output: Output | None, presence: Presence) -> _Job:
    """The output's pictures that are not deleted, in their order, and then the new ones."""
    if output is None:
        return _Job(named, [Entry(file) for file in named], [True] * len(named))
    paths, job = OutputPaths(output.path), _Job([], [], [])
    new = {paths.identity(file): file for file in named}
    for file in named:
        if os.path.lexists(file):
            presence.saw(file)

    def add(file: str, entry: Entry, is_named: bool) -> None:
        job.files.append(file)
        job.entries.append(entry._replace(path=paths.written(file)) if is_named else entry)
        job.is_named.append(is_named)

    listed = set()
    for entry in output.entries:
        file = paths.file(entry.path)
        if (identity := paths.identity(file)) in listed:
            continue
        listed.add(identity)
        is_deleted = presence.is_deleted(file)
        if identity in new:
            add(new.pop(identity), Entry("") if is_deleted else entry, True)
        elif is_deleted:
            job.n_deleted += 1
        else:
            add(file, entry, False)
    for file in new.values():
        add(file, Entry(""), True)
    return job


def _lines(
    predictor: Predictor,
    job: _Job,
    stored: StoredImages,
    options: Options,
    counts: Counter[str],
    tags: list[tuple[str, str | None]],
) -> Iterator[bytes]:
    """The output's lines. On the way, `job.entries`, `counts` and `tags` are filled in."""
    classifier, top_k = predictor.classifier, options.top_k
    # Where the label may be "unknown", the best class gets a column of its own.
    abstains = bool(options.precision) or classifier.rejects_unfamiliar
    ranks = min(top_k, len(predictor.classes)) if top_k > 1 or abstains else 0
    as_json = options.out is not None and options.out.suffix.lower() == ".jsonl"
    rows = RowFormat(as_json, classifier.is_calibrated, ranks, options.settings)
    predictions, error = predictor.predict_stored(stored, top_k, options.precision), ""
    yield rows.header()
    for n, (file, prediction) in enumerate(zip(job.files, predictions, strict=True)):
        entry, is_away = job.entries[n], n in stored.absent
        if prediction.error and is_away and entry.label:
            reason = "not there now, so this is an earlier answer"
            prediction = Prediction(entry.label, entry.confidence, error=reason)
            counts["kept from before"] += 1
        elif prediction.error:
            error = error or f"{file} ({prediction.error})"
            counts["failed"] += 1
        else:
            is_unknown = prediction.label != prediction.top[0][0]
            counts[UNKNOWN if is_unknown else "labelled"] += 1
            if job.is_named[n] and not is_away and (options.xmp or options.sort_into):
                is_doubtful = is_unknown or prediction.familiar is False
                tags.append((file, None if is_doubtful else prediction.label))
        job.entries[n] = Entry(
            entry.path, stored.hashes[n].decode(), prediction.label, prediction.confidence
        )
        yield rows.line(entry.path, prediction)
    if not (counts["labelled"] or counts[UNKNOWN]):
        raise UserError(f"No picture could be labelled{f': {error}' if error else ''}.")


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {what}" for what, n in counts.most_common() if n) or "none"
