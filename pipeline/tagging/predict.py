"""`pipeline predict`: store the features that are missing, then score and write everything."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from pipeline.encoding.extraction import StoredImages, store_images
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.shared import store_size
from pipeline.tagging.answers import UNKNOWN, Prediction
from pipeline.tagging.inputs import expand
from pipeline.tagging.links import check_sort_folder, sort_into
from pipeline.tagging.output import Entry, Output, OutputPaths, claim
from pipeline.tagging.predictor import Predictor
from pipeline.tagging.presence import Presence
from pipeline.tagging.rows import RowFormat
from pipeline.tagging.xmp.sidecars import write_sidecars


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
    moved: set[int] = field(default_factory=set)  # rows that are listed under a new path


@dataclass
class _Written:
    """The rows so far, how many there are of each kind, and the tags for sidecars and links."""

    entries: list[Entry] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    tags: list[tuple[str, str | None]] = field(default_factory=list)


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
        job.moved = _moved(job, stored, presence)
        written = _Written()
        lines = _lines(predictor, job, stored, options, written)
        if output:
            output.write(lines, written.entries, presence.record)
        else:
            sys.stdout.buffer.writelines(lines)
            sys.stdout.buffer.flush()
    log(f"{len(written.entries)} file(s): {_counted(written.counts)}.")
    if job.n_deleted:
        log(f"{job.n_deleted} deleted file(s) are no longer listed.")
    if job.moved:
        log(f"{len(job.moved)} file(s) have moved, and are listed at their new place.")
    if away := [n for n in stored.absent - job.moved if job.entries[n].label]:
        log(
            f"{len(away)} file(s) are not there now, such as {job.files[min(away)]}. They stay "
            "listed, as their disk may be unmounted."
        )
    where = f"Features are stored in {store_size()}." if stored.is_kept else "Nothing was stored."
    log(f"{stored.computed} went through the nets. {where}")
    if options.xmp:
        log(f"Sidecars: {_counted(write_sidecars(written.tags))}.")
    if options.sort_into:
        links = sort_into(options.sort_into, written.tags, paths)
        log(f"Links in {options.sort_into}: {_counted(links)}.")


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
        again = new.pop(identity, None)
        if entry.label and presence.is_deleted(file):
            job.n_deleted += 1
        elif again or entry.label or not presence.is_deleted(file):
            add(again or file, entry, bool(again))
    for file in new.values():
        add(file, Entry(""), True)
    return job


def _moved(job: _Job, stored: StoredImages, presence: Presence) -> set[int]:
    """The rows of missing files whose content has turned up under a new path.

    A copy does not stand for a file on a disk that is unmounted.
    """
    if not stored.absent:
        return set()
    arrived = {stored.hashes[n] for n, entry in enumerate(job.entries) if not entry.hash} - {b""}
    return {
        n
        for n in stored.absent
        if stored.hashes[n] in arrived and presence.is_off_its_disk(job.files[n])
    }


def _lines(
    predictor: Predictor,
    job: _Job,
    stored: StoredImages,
    options: Options,
    written: _Written,
) -> Iterator[bytes]:
    """The output's lines. On the way, `written` is filled in."""
    classifier, top_k, counts = predictor.classifier, options.top_k, written.counts
    # Where the label may be "unknown", the best class gets a column of its own.
    abstains = bool(options.precision) or classifier.rejects_unfamiliar
    ranks = min(top_k, len(predictor.classes)) if top_k > 1 or abstains else 0
    as_json = options.out is not None and options.out.suffix.lower() == ".jsonl"
    rows = RowFormat(as_json, classifier.is_calibrated, ranks, options.settings)
    predictions, error = predictor.predict_stored(stored, top_k, options.precision), ""
    yield rows.header()
    for n, (file, prediction) in enumerate(zip(job.files, predictions, strict=True)):
        if n in job.moved:
            continue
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
                written.tags.append((file, None if is_doubtful else prediction.label))
        content = stored.hashes[n].decode()
        written.entries.append(Entry(entry.path, content, prediction.label, prediction.confidence))
        yield rows.line(entry.path, prediction)
    if not (counts["labelled"] or counts[UNKNOWN]):
        raise UserError(f"No picture could be labelled{f': {error}' if error else ''}.")


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {what}" for what, n in counts.most_common() if n) or "none"
