"""A run's images: finding them, and noticing when they have changed."""

import hashlib
import os
from pathlib import Path

import numpy as np

from pipeline.config.schema import Recipe
from pipeline.datasets.split import Samples, Split, read_split, save_split
from pipeline.experiments.record import Request
from pipeline.experiments.run import Run
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

STAMPED_FILES = 20_000  # `status` must answer at once, so a larger set is sampled


def prepare_split(
    source: str, root: Path | None, number: int, recipe: Recipe, known: Samples | None = None
) -> Split:
    """`load_split(source, root, number, known)`, with the rows and parts that `recipe` uses."""
    from pipeline.datasets.sources import load_split
    from pipeline.datasets.splitting import hold_out

    split = load_split(source, root, number, known, bool(recipe.taggers))
    return hold_out(split, recipe.validation)


def substitute_source(run: Run, request: Request) -> str | None:
    """Return the hub mirror that `run` was made from, if it stood in for the official download."""
    if request.root or not run.record_path.exists():
        return None
    source, asked = run.record.source, run.record.request.dataset
    return source if asked == request.dataset != source and source.startswith("hf:") else None


def unchanged_split(
    run: Run, source: str, root: Path | None, number: int, recipe: Recipe
) -> Split | None:
    """The stored split of `run` with today's paths, or None if the dataset gives other rows.

    The dataset is divided by the stored groups. That saves the search for near-duplicates, and
    a run that was made without one keeps its split. The other arguments are `prepare_split`'s.
    """
    stored = stored_split(run)
    split = prepare_split(source, root, number, recipe, stored.all_rows)
    if any(len(rows) != len(stored.parts[part]) for part, rows in split.parts.items()):
        return None
    split = split.with_parts(
        {part: _in_order_of(stored.parts[part], rows) for part, rows in split.parts.items()}
    )
    return split if split.fingerprint() == run.record.fingerprint else None


def _in_order_of(stored: Samples, rows: Samples) -> Samples:
    """`rows` in the order of `stored`, as renaming files changes the order of a listing."""
    if np.array_equal(stored.hashes, rows.hashes) and np.array_equal(stored.labels, rows.labels):
        return rows
    wanted, found = (np.lexsort((each.labels, each.hashes)) for each in (stored, rows))
    return rows.take(found[np.argsort(wanted)])


def stored_split(run: Run) -> Split:
    """The rows of `run` as `finetune` saw them. The images need not be there."""
    return read_split(run.split_path, run.relocated(run.record.images))


def _local_source(run: Run) -> tuple[str, Path | None]:
    source, root = run.record.source, run.record.source_root
    found = str(run.relocated(source)) if Path(source).is_absolute() else source
    return found, run.relocated(root) if root else None


def _as_read(run: Run) -> tuple[str, Path | None, int, Recipe]:
    """The arguments of `prepare_split` that give the rows of `run`."""
    recipe = run.recipe.model_copy(update={"heads": {}}) if run.record.classes_only else run.recipe
    return *_local_source(run), run.record.request.split, recipe


def _own_copy(run: Run) -> Path | None:
    """The user's file or folder behind the dataset, or None for a download."""
    source, root = _local_source(run)
    return Path(source) if Path(source).is_absolute() else root


def current_split(run: Run, needs_images: bool = False) -> Split:
    """Return the split of `run`. Refuse a changed dataset, and with `needs_images` a lost one."""
    own_copy = _own_copy(run)
    if not needs_images and not (own_copy and own_copy.exists()):
        return stored_split(run)
    if own_copy and not own_copy.exists():
        raise UserError(
            f"The dataset is no longer at {own_copy}. Name its new place, and the run goes on: "
            f"{run.command('finetune')}"
        )
    try:
        split = unchanged_split(run, *_as_read(run))
    except UserError:
        if (split := _kept_rows(run)) is None:
            raise
    split = split or _kept_rows(run)
    if split is None:
        raise UserError(
            f"The dataset has changed since run {run.name} began. Run: {run.command('finetune')}"
        )
    return split


def _kept_rows(run: Run) -> Split | None:
    """The stored split, if the run `keeps_rows` and all its files are unchanged."""
    from pipeline.images.identity import image_hashes
    from pipeline.store.hashes import as_image_hashes

    if not run.record.keeps_rows:
        return None
    split = stored_split(run)
    rows = split.all_rows
    if image_hashes(rows.paths, split.root) != list(as_image_hashes(rows.hashes).astype(str)):
        return None
    log(f"The dataset now gives other rows than run {run.name} has. Its own rows are used.")
    return split


def restore_split(run: Run) -> None:
    """Write the split of `run` again from its dataset, if that gives the very same rows."""
    split = prepare_split(*_as_read(run))
    if split.fingerprint() != run.record.fingerprint:
        raise UserError(
            f"{run.split_path} is damaged, and the dataset now gives other rows: delete "
            f"{run.folder}, and run: {run.command('finetune')}"
        )
    save_split(run.split_path, split)


def stamp(split: Split, source: str) -> str:
    """A hash of the sizes and times of the images of `split`, and of the table or folders `source`.

    New files beside a table's images, such as sidecars, do not change it.
    """
    names = split.all_rows.paths
    watched = list(names[:: 1 + len(names) // STAMPED_FILES])
    if Path(source).is_file():
        watched.append(source)
    else:
        folders = {Path(folder) for folder in {name.rpartition("/")[0] for name in names}}
        folders |= {above for each in folders if not each.is_absolute() for above in each.parents}
        watched += sorted(map(str, folders - {Path()}))
        # The root itself may hold other work, so only its folders and lists count.
        entries = sorted(split.root.glob("[!.]*"))
        watched += [entry.name for entry in entries if entry.is_dir() or entry.suffix == ".txt"]
    digest = hashlib.sha256()
    for name in watched:
        try:
            found = os.stat(os.path.join(split.root, name))  # noqa: PTH116, PTH118 (twice as fast)
        except OSError:
            continue
        digest.update(f"{found.st_size} {found.st_mtime_ns}".encode())
    return digest.hexdigest()[:16]


def looks_changed(run: Run) -> bool:
    """Whether the dataset of `run` seems changed, by sizes and times. The steps compare content."""
    own_copy = _own_copy(run)
    if not (run.record.stamp and own_copy and own_copy.exists()):
        return False
    return run.record.stamp != stamp(stored_split(run), _local_source(run)[0])
