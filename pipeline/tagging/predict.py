"""`pipeline predict`: store the features that are missing, then score and write everything."""

import os
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.hashes import as_image_hashes
from pipeline.store.shared import store_size
from pipeline.tagging.answers import UNKNOWN, Prediction
from pipeline.tagging.inputs import expand
from pipeline.tagging.links import check_sort_folder, sort_into
from pipeline.tagging.output import Entry, Output, OutputPaths, RowFormat, claim
from pipeline.tagging.photo_features import store_images
from pipeline.tagging.predictor import Predictor
from pipeline.tagging.presence import Presence
from pipeline.tagging.xmp.sidecars import write_sidecars

MOST_COUNTED = 400  # classes and tags in the last message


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
    scope = None if options.replace_keywords else (*predictor.classes, *predictor.tags)
    if options.sort_into:
        links = sort_into(options.sort_into, job.tags, scope, paths)
        log(f"Links in {options.sort_into}: {_counted(links)}.")
    if options.xmp:
        log(f"Sidecars: {_counted(write_sidecars(job.tags, scope))}.")
    shown = dict(job.names.most_common(MOST_COUNTED))
    rest = f", and {len(job.names) - len(shown)} more" if len(job.names) > len(shown) else ""
    log(f"Counts: {', '.join(f'{name} {count}' for name, count in shown.items())}{rest}.")


class _Job:
    """The images that get a row, with their `stored` features and the `counts` of their answers.

    Attributes:
        entries: the rows that `lines` has yielded so far.
        tags: the named images among them, each with the names for its keywords and links.
        names: the number of rows with each class and tag.
    """

    def __init__(
        self, predictor: Predictor, named: list[str], output: Output | None, presence: Presence
    ) -> None:
        self.entries: list[Entry] = []
        self.tags: list[tuple[str, tuple[str, ...]]] = []
        self.names = Counter(dict.fromkeys(predictor.tags, 0))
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
        if away := [
            f for f in absent if f not in self._moved and self._before[f].label is not None
        ]:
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
        rows = RowFormat(
            as_json, predictor.classifier.is_calibrated, ranks, options.settings, predictor.tags
        )
        answers = predictor.predict_stored(stored, options.top_k, options.precision)
        answers = _with_labels(answers, stored.hashes, predictor)
        yield rows.header()
        for n, (file, answer) in enumerate(zip(self._before, answers, strict=True)):
            if file in self._moved:
                continue
            entry = self._before[file]
            if answer.error and n in stored.absent and entry.label is not None:
                reason = "not there now, so this is an earlier answer"
                answer = Prediction(
                    entry.label, entry.confidence, error=reason, tags=tuple(entry.tags)
                )
                counts["kept from before"] += 1
            elif answer.error:
                error = error or f": {file} ({answer.error})"
                counts["failed"] += 1
            else:
                is_own = answer.source == "person"
                has_class = answer.label != UNKNOWN or (
                    answer.top[0][0] == UNKNOWN and not abstains
                )
                counts["labelled" if has_class else UNKNOWN] += 1
                label = (answer.label,) if answer.label else ()
                self.names.update((*label, *answer.tags))
                if file in self._named and n not in stored.absent:
                    is_sure = has_class and (is_own or answer.familiar is not False)
                    self.tags.append((file, (*(label if is_sure else ()), *answer.tags)))
            content = stored.hashes[n].decode()
            self.entries.append(
                Entry(entry.path, content, answer.label, answer.confidence, answer.tags)
            )
            yield rows.line(entry.path, answer)
        if not (counts["labelled"] or counts[UNKNOWN]):
            raise UserError(f"No image could be labelled{error}.")


def _with_labels(
    answers: Iterator[Prediction], hashes: np.ndarray, predictor: Predictor
) -> Iterator[Prediction]:
    """`answers` for the images `hashes`, with a person's labels in place of the model's.

    The scores stay the model's. Copies of an image whose labels disagree are left to the model.
    """
    if (rows := predictor.labelled_images()) is None:
        yield from answers
        return
    given = defaultdict(set)
    names = (*predictor.classes, UNKNOWN, "")
    for key, label, tags in zip(
        as_image_hashes(rows.hashes), rows.labels, rows.tag_answers, strict=True
    ):
        given[key].add((names[label], *(tags.tolist() if predictor.tags else ())))
    for key, answer in zip(hashes, answers, strict=True):
        if len(given.get(key, ())) == 1 and not answer.error:
            [(label, *tags)] = given[key]
            pairs = zip(predictor.tags, tags, strict=True)
            has = tuple(tag for tag, yes in pairs if yes == 1 or (yes < 0 and tag in answer.tags))
            if label or tags:
                answer = replace(answer, label=label or answer.label, tags=has, source="person")
        yield answer


def _gather(named: list[str], output: Output, presence: Presence) -> dict[str, Entry]:
    """The row of each file of `output` that is not deleted, and then of each new one."""
    paths, rows, deleted = OutputPaths(output.path), {}, 0
    for file in filter(os.path.lexists, named):
        presence.saw(file)
    new = {paths.identity(file): file for file in named}
    for identity, entry in {paths.identity(paths.file(e.path)): e for e in output.entries}.items():
        again, file = new.pop(identity, None), paths.file(entry.path)
        if (entry.label is not None or not again) and presence.is_deleted(file):
            deleted += entry.label is not None
        else:
            rows[again or file] = entry._replace(path=paths.written(again)) if again else entry
    if deleted:
        log(f"{deleted} deleted file(s) are no longer listed.")
    return rows | {file: Entry(paths.written(file)) for file in new.values()}


def _counted(counts: Counter[str]) -> str:
    return ", ".join(f"{n} {what}" for what, n in counts.most_common() if n) or "none"
