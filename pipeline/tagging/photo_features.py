"""`pipeline extract-features PATH...` and `pipeline store`: the features of unlabelled images."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pipeline.encoding.extraction import Encoder, StoredImages, store_images
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError, examples
from pipeline.store.shared import store_size
from pipeline.tagging.inputs import expand


def extract_photos(encoders: Mapping[str, Encoder], paths: Sequence[Path]) -> str:
    """Store what `encoders` make of the images under `paths`, and return a summary."""
    files = expand(paths)
    stored = store_images(encoders, files)
    if not stored.is_kept:
        raise UserError("The features could not be stored: set PIPELINE_CACHE to another folder.")
    report_unreadable(stored, files)
    return f"{len(files)} file(s), {stored.computed} newly computed, in {store_size()}"


def report_unreadable(stored: StoredImages, files: Sequence[str]) -> None:
    """Count those of `files` that have no features in `stored`. If that is all of them, fail."""
    if stored.errors:
        named = examples([f"{files[n]} ({reason})" for n, reason in stored.errors.items()])
        if len(stored.errors) == len(files):
            raise UserError(f"No file could be read: {named}.")
        log(f"{len(stored.errors)} file(s) could not be read: {named}.")
