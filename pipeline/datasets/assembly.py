"""From a listing to a split: hashing the files, numbering the classes and checking both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from pipeline.datasets.duplicates import MAX_SEARCHED, with_groups
from pipeline.datasets.readers.listing import UNDIVIDED, Entry, Listing, class_names, is_unlabelled
from pipeline.datasets.split import (
    HASH_DTYPE,
    NO_CLASS,
    RANDOM_SPLIT,
    UNDECIDED,
    UNKNOWN,
    Samples,
    Split,
)
from pipeline.datasets.splitting import TEST_SHARE, draw_test
from pipeline.images.decode import failure_reason
from pipeline.images.identity import hash_images
from pipeline.images.signatures import undecodable, unusable
from pipeline.runtime.errors import UserError, examples
from pipeline.store.hashes import Hashes, as_image_hashes

MAX_UNDECODABLE = 0.01  # of a benchmark's images; more means that the copy is damaged


def benchmark_split(listing: Listing, dataset: str, number: int, known: Samples | None) -> Split:
    """Split `number` of the benchmark `dataset` as `listing` divides it, with no groups yet.

    Every listed file must be there. The few that do not decode are left out, and the protocol
    counts them. `known` is as for `load_split`.
    """
    hashes, failures = _hash_files(listing, known, by_file_hash=True)
    if failures:
        raise UserError(
            f"{len(failures):,} of the {len(hashes) + len(failures):,} images of {dataset} are "
            f"missing or unreadable under {listing.root}: {examples(list(failures))}. "
            "Give a complete copy with ROOT=DIR (--root)."
        )
    damaged = _damaged(listing, hashes, known)
    # Nets read a benchmark's JPEGs leniently, as Caffe does, so some corrupt data is no obstacle.
    lost = unusable(listing.root, list(damaged))
    if len(lost) > MAX_UNDECODABLE * len(hashes):
        raise UserError(
            f"{len(lost):,} of the {len(hashes):,} images of {dataset} under {listing.root} do not "
            f"decode: {examples([f'{path} ({reason})' for path, reason in lost.items()])}. "
            "Give a sound copy with ROOT=DIR (--root), or delete a downloaded one."
        )
    if kept := [path for path in damaged if path not in lost]:
        note = f"{len(kept)} image(s) have corrupt data and are used as they are: {examples(kept)}."
        listing = replace(listing, notes=(*listing.notes, note))
    if lost:
        protocol = f"{listing.protocol}, less {len(lost)} undecodable image(s)"
        listing = replace(listing, protocol=protocol)
    return _assemble(listing, dataset, number, hashes, lost)


def user_split(
    listing: Listing, dataset: str, number: int, known: Samples | None, fewest: int = 2
) -> Split:
    """A user's `dataset` with its groups: random split `number`, unless `listing` divides it.

    Files that are missing or do not decode are left out. `known` is as for `load_split`.
    Data with no tags needs the `fewest` classes.
    """
    hashes, failures = _hash_files(listing, known)
    failures |= _damaged(listing, hashes, known)
    split = with_groups(_assemble(listing, dataset, number, hashes, failures, fewest), known)
    if UNDIVIDED not in listing.parts:
        return split
    train, test = draw_test(split.train, number)
    protocol = f"{RANDOM_SPLIT} {number}, about {TEST_SHARE:.0%} of each class for testing"
    return replace(split, train=train, test=test, protocol=protocol)


def _damaged(listing: Listing, hashes: Mapping[str, str], known: Samples | None) -> dict[str, str]:
    """Decode the images that `known` lacks, and return the reason for each path that fails."""
    unchecked = {content: path for path, content in hashes.items()}
    for content in known.hashes.tolist() if known else ():
        unchecked.pop(content.decode(), None)
    reasons = undecodable(listing.root, unchecked, sign=len(hashes) <= MAX_SEARCHED)
    return {path: reasons[content] for path, content in hashes.items() if content in reasons}


def _hash_files(
    listing: Listing, known: Samples | None, by_file_hash: bool = False
) -> tuple[dict[str, str], dict[str, str]]:
    """The hash of each path that can be read, and the reason for each of the others.

    An image that `known` has keeps its hash there. Others get their image hash, or with
    `by_file_hash` their file hash, from which benchmarks' published splits and folds were drawn.
    """
    paths = [path for path, _ in listing.entries]
    results = list(zip(paths, hash_images(paths, listing.root), strict=True))
    found = {path: each for path, each in results if isinstance(each, Hashes)}
    hashes = {path: each.file if by_file_hash else each.image for path, each in found.items()}
    failures = {path: failure_reason(each) for path, each in results if isinstance(each, OSError)}
    return hashes | (_known_hashes(found, known) if known else {}), failures


def _known_hashes(found: Mapping[str, Hashes], known: Samples) -> dict[str, str]:
    """The hash under which `known` has each path's image, also after a rename or a new keyword."""
    stored = dict(zip(known.paths, known.hashes.astype(str).tolist(), strict=True))
    kept = {path: stored[path] for path, each in found.items() if stored.get(path) in each}
    left = [content for path, content in stored.items() if path not in kept]
    image_of = dict(zip(left, as_image_hashes(np.array(left, HASH_DTYPE)).astype(str), strict=True))
    any_of = {image: content for content, image in image_of.items()}
    for path, (image, file) in found.items():
        if path not in kept and image in any_of:
            own = [each for each in (stored.get(path, ""), file) if image_of.get(each) == image]
            kept[path] = own[0] if own else any_of[image]
    return kept


def _assemble(
    listing: Listing,
    dataset: str,
    number: int,
    hashes: Mapping[str, str],
    lost: Mapping[str, str],
    fewest: int = 2,
) -> Split:
    """Number the classes of `listing` and make its split. `lost` says why paths are left out."""
    parts = {part: [e for e in rows if e[0] not in lost] for part, rows in listing.parts.items()}
    listing = replace(listing, parts=parts, left_out={**lost, **listing.left_out})
    training = parts.get(UNDIVIDED) or parts.get("train", [])
    names = {name for name in class_names(training) if not is_unlabelled(name)}
    names.update(listing.bare_classes if training else ())
    classes = tuple(name for name in listing.class_order or sorted(names) if name in names)
    _check_classes(listing, dataset, classes, 0 if listing.tags and training else fewest)
    label_of = {name: label for label, name in enumerate(classes)} | {UNKNOWN: NO_CLASS}
    train, val, test = (
        Samples(
            [path for path, _ in entries],
            np.array([label_of.get(name, UNDECIDED) for _, name in entries], np.int64),
            np.array([hashes[path] for path, _ in entries], HASH_DTYPE),
            tags=_tag_answers(listing, entries),
        )
        for entries in (training, parts.get("val", []), parts.get("test", []))
    )
    protocol = listing.protocol
    if len(val) and not len(test):
        val, test, protocol = test, val, f"{protocol}; tested on the validation images"
    details = listing.official, listing.left_out, listing.notes, listing.picked, tuple(listing.tags)
    split = Split(dataset, number, listing.root, classes, train, val, test, protocol, *details)
    return replace(split, unasked=listing.unasked)


def _tag_answers(listing: Listing, entries: Sequence[Entry]) -> np.ndarray | None:
    columns = [[tag.get(path, UNDECIDED) for path, _ in entries] for tag in listing.tags.values()]
    return np.array(columns, np.int8).T.copy() if columns else None


def _check_classes(listing: Listing, dataset: str, trained: Sequence[str], fewest: int) -> None:
    losses = examples([f"{path} ({reason})" for path, reason in listing.left_out.items()])
    note = "".join(f" {each}" for each in listing.notes) + (losses and f" Left out: {losses}.")
    if len(trained) < fewest:
        found = f"only for {trained[0]!r}" if trained else "for none"
        needed = "two classes" if fewest > 1 else "one class"
        raise UserError(
            f"{dataset} needs training images for {needed} or more, and has them {found}. "
            f"Give a folder with one folder a class, or a CSV of path,label.{note}"
        )
    for part, entries in listing.parts.items():
        if unknown := [
            n for n in class_names(entries) if n not in trained and not is_unlabelled(n)
        ]:
            raise UserError(
                f"{dataset} has {part} images but no training image for "
                f"{examples([repr(name) for name in unknown])}. "
                f"Correct the name, add training images or remove the class.{note}"
            )
