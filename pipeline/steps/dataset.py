"""A run's images: finding them, and noticing when they have changed."""

import hashlib
import os
from pathlib import Path

from pipeline.config.schema import Recipe
from pipeline.data.split import Split, read_split
from pipeline.runtime.errors import UserError
from pipeline.store.run import Run

STAMPED_FILES = 20_000  # `status` must answer at once, so a larger set is sampled


def prepare_split(source: str, root: Path | None, number: int, recipe: Recipe) -> Split:
    from pipeline.data.sources import load_split
    from pipeline.data.splitting import hold_out

    return hold_out(load_split(source, root, number), recipe.validation)


def stored_split(run: Run) -> Split:
    """The rows as `finetune` saw them. The images need not be there."""
    return read_split(run.split_path, run.relocated(run.record.images))


def _local_source(run: Run) -> tuple[str, Path | None]:
    source, root = run.record.source, run.record.source_root
    found = str(run.relocated(source)) if Path(source).is_absolute() else source
    return found, run.relocated(root) if root else None


def _own_copy(run: Run) -> Path | None:
    """The user's file or folder behind the dataset. Downloads do not change, and have none."""
    source, root = _local_source(run)
    return Path(source) if Path(source).is_absolute() else root


def current_split(run: Run, needs_images: bool = False) -> Split:
    """The run's split, refused if the dataset now differs from it."""
    own_copy = _own_copy(run)
    if not needs_images and not (own_copy and own_copy.exists()):
        return stored_split(run)
    if own_copy and not own_copy.exists():
        raise UserError(
            f"The dataset is no longer at {own_copy}. Name its new place, and the run goes on: "
            f"{run.command('finetune')}"
        )
    split = prepare_split(*_local_source(run), run.record.request.split, run.recipe)
    if split.fingerprint() != run.record.fingerprint:
        raise UserError(
            f"The dataset has changed since run {run.name} began. Run: {run.command('finetune')}"
        )
    return split


def stamp(split: Split, source: str) -> str:
    """Changes when an image, a folder on the way to one, or the dataset's lists are written to."""
    names = split.all_rows.paths
    folders = {Path(folder) for folder in {name.rpartition("/")[0] for name in names}}
    folders |= {above for folder in folders if not folder.is_absolute() for above in folder.parents}
    watched = [*names[:: 1 + len(names) // STAMPED_FILES], *sorted(map(str, folders - {Path()}))]
    if Path(source).is_file():
        watched.append(source)
    else:  # the root itself may hold other work, so only its folders and lists count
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
    """A quick guess from sizes and times. The stages compare content."""
    own_copy = _own_copy(run)
    if not (own_copy and own_copy.exists()):
        return False
    return stamp(stored_split(run), _local_source(run)[0]) != run.record.stamp
