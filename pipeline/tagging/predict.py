"""`pipeline predict`: store the features that are missing, then score and write everything."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pipeline.runtime.addresses import is_address, without_credentials
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.hashes import as_image_hashes
from pipeline.store.shared import store_size
from pipeline.tagging.answers import UNKNOWN, Prediction
from pipeline.tagging.inputs import NO_CELLS, Cells, Inputs, gather
from pipeline.tagging.links import check_sort_folder, sort_into
from pipeline.tagging.output import Entry, Output, RowFormat, claim
from pipeline.tagging.photo_features import store_images
from pipeline.tagging.predictor import Predictor
from pipeline.tagging.presence import Presence
from pipeline.tagging.xmp.sidecars import write_sidecars

MOST_COUNTED = 400  # classes and tags in the last message


class Options(NamedTuple):
    """What `predict` is to write."""

    out: Path | None = None  # a .csv, .jsonl or .parquet file, in place of stdout
    top_k: int = 1  # how many of the best classes to list
    precision: float | None = None  # the share of answers other than "unknown" that should be right
    xmp: bool = False  # write a sidecar beside each image
    sort_into: Path | None = None  # a folder for one folder of links a class
    replace_keywords: bool = False  # also withdraw our keywords and links of other classes
    settings: Mapping[str, str] = {}  # "indoor" or "outdoor" by class, for the Places categories
    cluster: str | None = None  # the address of a Dask scheduler


def predict(predictor: Predictor, paths: Sequence[str | Path], options: Options) -> None:
    """Write a row for each image under `paths`, and for those that the output holds already."""
    predictor.check_options(options.top_k, options.precision)
    local = [Path(path) for path in paths if not is_address(path)]
    if options.sort_into:
        check_sort_folder(options.sort_into)
        if options.sort_into.resolve() in (path.resolve() for path in local):
            raise UserError("The links would be taken for images: sort into a folder of their own.")
    inputs = gather(paths)
    if (options.xmp or options.sort_into) and any(map(is_address, inputs.files)):
        raise UserError("--xmp and --sort-into need local files: leave them out for addresses.")
    if not predictor.classifier.is_calibrated:
        log("These scores are uncalibrated: they rank the labels, and are not probabilities.")
    with claim(options.out, "predict") as output:
        presence = Presence(local, output.presence)
        job = _Job(predictor, _rows(inputs, paths, output, presence), presence, options)
        form = RowFormat.of(predictor, predictor.classifier, options.top_k, options.precision)
        suffix = options.out.suffix.lower() if options.out else ".csv"
        lines = form._replace(settings=options.settings).lines(suffix, job.rows(), inputs.columns)
        output.write(lines, job.entries, presence.record)
    log(f"{job.counts.total()} file(s): {_counted(job.counts)}.")
    kept = f"Features are stored in {store_size()}" if job.stored.is_kept else "Nothing was stored"
    log(f"{job.stored.computed} went through the nets. {kept}.")
    scope = None if options.replace_keywords else (*predictor.classes, *predictor.tags)
    tags = list(job.tags.items())
    if options.sort_into:
        links = sort_into(options.sort_into, tags, scope, local)
        log(f"Links in {options.sort_into}: {_counted(links)}.")
    if options.xmp:
        log(f"Sidecars: {_counted(write_sidecars(tags, scope))}.")
    shown = dict(job.names.most_common(MOST_COUNTED))
    rest = f", and {len(job.names) - len(shown)} more" if len(job.names) > len(shown) else ""
    log(f"Counts: {', '.join(f'{name} {count}' for name, count in shown.items())}{rest}.")


class _Row(NamedTuple):
    file: str  # empty if nothing is to be read
    entry: Entry  # what the output said of it
    cells: Cells = NO_CELLS
    is_named: bool = False  # by this command


class _Job:
    """The images that get a row, with their `stored` features and the `counts` of their answers.

    Attributes:
        entries: those that `rows` has yielded and a later command keeps: not a table's.
        tags: for each named image, the names for its keywords and links.
        names: the number of rows with each class and tag.
    """

    def __init__(
        self, predictor: Predictor, rows: list[_Row], presence: Presence, options: Options
    ) -> None:
        self.entries: list[Entry] = []
        self.tags: dict[str, tuple[str, ...]] = {}
        self.names, self.counts = Counter(dict.fromkeys(predictor.tags, 0)), Counter[str]()
        self._predictor, self._rows, self._options = predictor, rows, options
        files, hashes = [row.file for row in rows], [row.entry.hash for row in rows]
        self.stored = stored = store_images(predictor.encoders, files, hashes, options.cluster)
        # A missing file has moved if its content has turned up, and its own disk is mounted.
        arrived = {new for new, old in zip(stored.hashes, hashes, strict=True) if new and not old}
        absent = [n for n in sorted(stored.absent) if files[n] and not rows[n].cells]
        self._moved = {
            n for n in absent if stored.hashes[n] in arrived and presence.is_off_its_disk(files[n])
        }
        if self._moved:
            log(f"{len(self._moved)} file(s) have moved, and are listed at their new place.")
        if away := [
            files[n] for n in absent if n not in self._moved and rows[n].entry.label is not None
        ]:
            log(
                f"{len(away)} file(s) are not there now, such as {away[0]}. They stay listed, as "
                "their disk may be unmounted."
            )

    def rows(self) -> Iterator[tuple[str, Prediction, Cells]]:
        """Score the images, and yield each row's path, answer and other cells."""
        predictor, stored, counts, error = self._predictor, self.stored, self.counts, ""
        options = self._options
        abstains = options.precision or predictor.classifier.rejects_unfamiliar
        answers = predictor.predict_stored(stored, options.top_k, options.precision)
        answers = _with_labels(answers, stored.hashes, predictor)
        for n, answer in enumerate(answers):
            if n in self._moved:
                continue
            file, entry, cells, is_named = self._rows[n]
            if answer.error and n in stored.absent and entry.label is not None:
                reason = "not there now, so this is an earlier answer"
                answer = Prediction(
                    entry.label, entry.confidence, error=reason, tags=tuple(entry.tags)
                )
                counts["kept from before"] += 1
            elif answer.error:
                error = error or f": {without_credentials(file)} ({answer.error})"
                counts["failed"] += 1
            else:
                is_own = answer.source == "person"
                best = answer.top[0][0] if answer.top else None  # a class may be named "unknown"
                has_class = answer.label != UNKNOWN or (best == UNKNOWN and not abstains)
                counts["labelled" if has_class else UNKNOWN] += 1
                label = (answer.label,) if answer.label else ()
                self.names.update((*label, *answer.tags))
                if is_named and n not in stored.absent:
                    is_sure = has_class and (is_own or answer.familiar is not False)
                    self.tags[file] = (*(label if is_sure else ()), *answer.tags)
            if not cells:
                facts = stored.hashes[n].decode(), answer.label, answer.confidence, answer.tags
                self.entries.append(Entry(entry.path, *facts))
            yield entry.path, answer, cells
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
            if label or any(yes >= 0 for yes in tags):
                answer = replace(answer, label=label or answer.label, tags=has, source="person")
        yield answer


def _rows(
    inputs: Inputs, paths: Sequence[str | Path], output: Output, presence: Presence
) -> list[_Row]:
    """The rows of `output` that stay, and those of `inputs`. A table's keep its order."""
    written = output.paths.written
    local = dict.fromkeys(file for file in inputs.files if file and not is_address(file))
    before = _local_entries(list(local), output, presence) if output.path else {}
    rows = [_Row(file, entry) for file, entry in before.items() if file not in local]
    named = [
        _Row(file, before.get(file) or Entry(written(file)), cells, True)
        for file, cells in zip(inputs.files, inputs.cells, strict=True)
        if cells or file in before or not (output.path and file in local)  # or else it was deleted
    ]
    # An earlier address is not asked for. It goes if its folder was listed now without it.
    again = {row.entry.path for row in named}
    folders = tuple(f"{written(str(path)).rstrip('/')}/" for path in paths if is_address(path))
    for entry in output.entries:
        is_gone = entry.label is None or entry.path.startswith(folders)
        if is_address(entry.path) and entry.path not in again and not is_gone:
            rows.append(_Row("", entry))
    places = {} if inputs.columns else {file: n for n, file in enumerate(before)}
    return sorted(rows + named, key=lambda row: places.get(row.file, len(places)))


def _local_entries(named: list[str], output: Output, presence: Presence) -> dict[str, Entry]:
    """The row of each file of `output` that is not deleted, and then of each new one."""
    paths, rows, deleted = output.paths, {}, 0
    for file in filter(os.path.lexists, named):
        presence.saw(file)
    new = {paths.identity(file): file for file in named}
    entries = [entry for entry in output.entries if not is_address(entry.path)]
    for identity, entry in {paths.identity(paths.file(e.path)): e for e in entries}.items():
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
