"""From a listing to a split: hashing the files, numbering the classes and checking both."""

from collections.abc import Mapping, Sequence

import numpy as np

from pipeline.data.decode import failure_reason
from pipeline.data.readers.listing import UNDIVIDED, Entry, Listing, examples
from pipeline.data.split import HASH_DTYPE, Samples, Split
from pipeline.data.splitting import TEST_SHARE, draw_test
from pipeline.data.verify import undecodable
from pipeline.runtime.errors import UserError
from pipeline.store.hashes import hashes_or_errors


def benchmark_split(listing: Listing, dataset: str, number: int) -> Split:
    """Every listed file must be there: a benchmark with fewer is another benchmark."""
    hashes, failures = _hash_files(listing)
    if failures:
        raise UserError(
            f"{len(failures):,} of the {len(hashes) + len(failures):,} images of {dataset} are "
            f"missing or unreadable under {listing.root}: {examples(list(failures))}. "
            "Give a complete copy with --root."
        )
    return _assemble(listing, dataset, number, hashes, listing.left_out)


def user_split(listing: Listing, dataset: str, number: int) -> Split:
    """Files that are missing or do not decode are left out, each with its reason."""
    hashes, failures = _hash_files(listing)
    reasons = undecodable(listing.root, {content: path for path, content in hashes.items()})
    failures |= {path: reasons[content] for path, content in hashes.items() if content in reasons}
    usable = {path: content for path, content in hashes.items() if path not in failures}
    return _assemble(listing, dataset, number, usable, {**failures, **listing.left_out})


def _hash_files(listing: Listing) -> tuple[dict[str, str], dict[str, str]]:
    """The hash of each path that can be read, and the reason for each of the others."""
    paths = [path for entries in listing.parts.values() for path, _ in entries]
    results = hashes_or_errors(paths, listing.root)
    hashes, failures = {}, {}
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, OSError):
            failures[path] = failure_reason(result)
        else:
            hashes[path] = result
    return hashes, failures


def _assemble(
    listing: Listing,
    dataset: str,
    number: int,
    hashes: Mapping[str, str],
    left_out: Mapping[str, str],
) -> Split:
    parts = {part: [e for e in rows if e[0] in hashes] for part, rows in listing.parts.items()}
    names = {name for _, name in parts.get("train") or parts.get(UNDIVIDED, [])}
    _check_classes(dataset, names, parts, left_out)
    classes = tuple(name for name in listing.class_order or sorted(names) if name in names)
    train, val, test, undivided = (
        _rows(parts.get(part, []), classes, hashes) for part in ("train", "val", "test", UNDIVIDED)
    )
    protocol = listing.protocol
    if len(undivided):
        train, test = draw_test(undivided, number)
        protocol = f"draw {number}, which tests on about {TEST_SHARE:.0%} of each class"
    elif len(val) and not len(test):
        val, test = test, val
        protocol += "; tested on the validation images"
    return Split(
        dataset,
        number,
        listing.root,
        classes,
        train,
        val,
        test,
        protocol,
        listing.official,
        left_out,
    )


def _rows(entries: Sequence[Entry], classes: Sequence[str], hashes: Mapping[str, str]) -> Samples:
    label_of = {name: label for label, name in enumerate(classes)}
    return Samples(
        [path for path, _ in entries],
        np.array([label_of[name] for _, name in entries], dtype=np.int64),
        np.array([hashes[path] for path, _ in entries], dtype=HASH_DTYPE),
    )


def _check_classes(
    dataset: str, names: set[str], parts: Mapping[str, list[Entry]], left_out: Mapping[str, str]
) -> None:
    losses = examples([f"{path} ({reason})" for path, reason in left_out.items()])
    note = f" Left out: {losses}." if left_out else ""
    if len(names) < 2:
        found = f"only for {next(iter(names))!r}" if names else "for none"
        raise UserError(
            f"{dataset} needs training images for two classes or more, and has them {found}. "
            f"Give a folder with one folder a class, or a CSV of path,label.{note}"
        )
    for part, entries in parts.items():
        if unknown := sorted({name for _, name in entries} - names):
            raise UserError(
                f"{dataset} has {part} images but no training image for "
                f"{examples([repr(name) for name in unknown])}. "
                f"Correct the name, add training images or remove the class.{note}"
            )
