"""`pipeline predict`: store the features that are missing, then score and write everything."""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.shared import store_size
from pipeline.tagging.answers import UNKNOWN, Prediction
from pipeline.tagging.inputs import expand
from pipeline.tagging.links import check_sort_folder, sort_into
from pipeline.tagging.output import Entry, Output, OutputPaths, RowFormat, claim
from pipeline.tagging.photo_features import store_images
from pipeline.tagging.predictor import Predictor
from pipeline.tagging.presence import Presence
from pipeline.tagging.xmp.sidecars import write_sidecars


class Options(NamedTuple):
    """What `predict` is to write."""

    out: Path | None = None  # a .csv or .jsonl file, in place of stdout
    top_k: int = 1  # how many of the best classes to list
    precision: float | None = None  # the share of answers other than "unknown" that should be right
    xmp: bool = False  # write a sidecar beside each image
    sort_into: Path | None = None  # a folder for one folder of links a class
    replace_keywords: bool = False  # also withdraw our keywords and links of other classes
    settings: Mapping[str, str] = {}  # "indoor" or "outdoor" by class, for the Places categories


def predict(predictor: Predictor, paths: Sequence[Path], options: Options) -> None:
    """Write a row for each image under `paths`, and for those that the output holds already."""
    predictor.check_options(options.top_k, options.precision)
    if options.sort_into:
        check_sort_folder(options.sort_into)
        if options.sort_into.resolve() in (path.resolve() for path in paths):
            raise UserError("The links would be taken for images: sort into a folder of their own.")
    named = expand(paths)
    if not predictor.classifier.is_calibrated:
        log("These scores are uncalibrated: they rank the labels, and are not probabilities.")
    with claim(options.out) if options.out else nullcontext() as output:
        presence = Presence(paths, output.presence if output else None)
        job = _Job(predictor, named, output, presence)
        if output:
            output.write(job.lines(options), job.entries, presence.record)
        else:
            sys.stdout.buffer.writelines(job.lines(options))
            sys.stdout.buffer.flush()
    log(f"{len(job.entries)} file(s): {_counted(job.counts)}.")
    kept = f"Features are stored in {store_size()}" if job.stored.is_kept else "Nothing was stored"
    log(f"{job.stored.computed} went through the nets. {kept}.")
    scope = None if options.replace_keywords else predictor.classes
    if options.sort_into:
        links = sort_into(options.sort_into, job.tags, scope, paths)
        log(f"Links in {options.sort_into}: {_counted(links)}.")
    if options.xmp:
        log(f"Sidecars: {_counted(write_sidecars(job.tags, scope))}.")


class _Job:
    """The images that get a row, with their `stored` features and the `counts` of their answers.

    Attributes:
        entries: the rows that `lines` has yielded so far.
        tags: the named images among them, each with the names for its keywords and links.
    """

    def __init__(
        self, predictor: Predictor, named: list[str], output: Output | None, presence: Presence
    ) -> None:
        self.entries: list[Entry] = []
        self.tags: list[tuple[str, tuple[str, ...]]] = []
        self._predictor, self._named, self.counts = predictor, set(named), Counter[str]()
        # Each file, with what the output said of it.
        self._before = _gather(named, output, presence) if output else {f: Entry(f) for f in named}
        files, hashes = list(self._before), [entry.hash for entry in self._before.values()]
        self.stored = stored = store_images(predictor.encoders, files, hashes)
        # A missing file has moved if its content has turned up, and its own disk is mounted.
        arrived = {new for new, old in zip(stored.hashes, hashes, strict=True) if new and not old}
        absent = {files[n]: stored.hashes[n] for n in sorted(stored.absent)}
        self._moved = {f for f in absent if absent[f] in arrived and presence.is_off_its_disk(f)}
        if self._moved:
            log(f"{len(self._moved)} file(s) have moved, and are listed at their new place.")
        if away := [f for f in absent if f not in self._moved and self._before[f].label]:
            log(
                f"{len(away)} file(s) are not there now, such as {away[0]}. They stay listed, as "
                "their disk may be unmounted."
            )

    def lines(self, options: Options) -> Iterator[bytes]:
        """Score the images, and yield the output's lines."""
        predictor, stored, counts, error = self._predictor, self.stored, self.counts, ""
        # Where the label may be "unknown", the best class gets a column of its own.
        abstains = options.precision or predictor.classifier.rejects_unfamiliar
        ranks = min(options.top_k, len(predictor.classes)) if options.top_k > 1 or abstains else 0
        as_json = options.out is not None and options.out.suffix.lower() == ".jsonl"
        rows = RowFormat(as_json, predictor.classifier.is_calibrated, ranks, options.settings)
        answers = predictor.predict_stored(stored, options.top_k, options.precision)
        yield rows.header()
        for n, (file, answer) in enumerate(zip(self._before, answers, strict=True)):
            if file in self._moved:
                continue
            entry = self._before[file]
            if answer.error and n in stored.absent and entry.label:
                reason = "not there now, so this is an earlier answer"
                answer = Prediction(entry.label, entry.confidence, error=reason)
                counts["kept from before"] += 1
            elif answer.error:
                error = error or f": {file} ({answer.error})"
                counts["failed"] += 1
            else:
                best = answer.top[0][0]
                counts["labelled" if answer.label == best else UNKNOWN] += 1
                if file in self._named and n not in stored.absent:
                    is_sure = answer.label == best and answer.familiar is not False
                    self.tags.append((file, (best,) if is_sure else ()))
            content = stored.hashes[n].decode()
            self.entries.append(Entry(entry.path, content, answer.label, answer.confidence))
            yield rows.line(entry.path, answer)
        if not (counts["labelled"] or counts[UNKNOWN]):
            raise UserError(f"No image could be labelled{error}.")


def _gather(named: list[str], output: Output, presence: Presence) -> dict[str, Entry]:
    """The row of each file of `output` that is not deleted, and then of each new one."""
    paths, rows, deleted = OutputPaths(output.path), {}, 0
    for file in filter(os.path.lexists, named):
        presence.saw(file)
    new = {paths.identity(file): file for file in named}
    for identity, entry in {paths.identity(paths.file(e.path)): e for e in output.entries}.items():
        again, file = new.pop(identity, None), paths.file(entry.path)
        if (entry.label or not again) and presence.is_deleted(file):
            deleted += bool(entry.label)
        else:
            rows[again or file] = entry._replace(path=paths.written(again)) if again else entry
    if deleted:
        log(f"{deleted} deleted file(s) are no longer listed.")
    return rows | {file: Entry(paths.written(file)) for file in new.values()}


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {what}" for what, n in counts.most_common() if n) or "none"
