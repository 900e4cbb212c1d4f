"""A file of predictions that a later job can take up.

A line goes into the journal first and into the file second. Whenever a job is killed, the file is
therefore the beginning of what the journal holds, and a file that is not has been edited.
"""

import glob
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from pipeline.photos.journal import Journal
from pipeline.runtime.errors import UserError
from pipeline.store.atomic import replacing, sweep
from pipeline.store.locks import try_lock


@contextmanager
def claim(out: Path, job: str, header: bytes) -> Iterator[Journal]:
    """The journal of `out`, once it is certain that this job may write there."""
    path = out.with_name(f".{out.name}.journal")
    foreign = UserError(
        f"{out} was not written by predict, or was edited since: choose another --out."
    )
    if out.exists() and not (out.is_file() and (path.exists() or out.stat().st_size == 0)):
        raise foreign
    out.parent.mkdir(parents=True, exist_ok=True)
    lock = try_lock(out.with_name(f".{out.name}.lock"), f"writing {out}")
    with lock, closing(Journal(path, out.parent)) as journal:
        sweep(out.parent, f".{glob.escape(out.name)}.*.tmp")
        if not out.exists() or out.stat().st_size == 0:
            journal.restart({"job": job})
        elif not journal.about:
            raise foreign
        elif journal.about["job"] != job:
            raise UserError(
                f"{out} holds the answers of another model or other options: choose another --out, "
                "or remove it."
            )
        elif not any(_begins(out, chain([header], journal.lines(all_))) for all_ in (False, True)):
            raise foreign
        yield journal


def _begins(path: Path, lines: Iterable[bytes]) -> bool:
    with path.open("rb") as file:
        return all(line.startswith(file.read(len(line))) for line in lines) and not file.read(1)


def bring_up_to_date(out: Path, header: bytes, journal: Journal, has_withdrawn: bool) -> None:
    """Make the file hold exactly the journal's standing lines."""
    size = len(header) + sum(map(len, journal.lines()))
    if has_withdrawn or not out.exists() or out.stat().st_size != size:
        with replacing(out.resolve()) as scratch, scratch.open("wb") as file:
            file.writelines(chain([header], journal.lines()))
            if out.exists():
                scratch.chmod(out.stat().st_mode)
    journal.forget_withdrawn()
