"""What a prediction job has to do and has done, kept in SQLite so that memory stays flat."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import check_header, header

_SCHEMA = """
CREATE TABLE IF NOT EXISTS about (key TEXT PRIMARY KEY, value TEXT);
CREATE TABLE IF NOT EXISTS lines (
    number INTEGER PRIMARY KEY, file BLOB UNIQUE, stamp TEXT, failed INTEGER, line BLOB,
    withdrawn INTEGER DEFAULT 0);
CREATE TEMP TABLE wanted (number INTEGER PRIMARY KEY, file BLOB UNIQUE, shown BLOB, stamp TEXT);
"""
_UNANSWERED = "FROM wanted WHERE file NOT IN (SELECT file FROM lines)"


class Journal:
    """A file is known by its path from `base`, so a library may move along with its tags."""

    def __init__(self, path: Path | None, base: Path) -> None:
        """With no path, the journal lasts as long as the job."""
        self._base = base.resolve()
        self._database = sqlite3.connect(path or "")
        try:
            self._database.executescript(_SCHEMA)
        except sqlite3.OperationalError:
            raise
        except sqlite3.DatabaseError:
            raise UserError(
                f"{path} is damaged: remove it and the file that it belongs to."
            ) from None
        if path and self.about:
            check_header(path, self.about, "journal")

    def close(self) -> None:
        self._database.close()

    @property
    def about(self) -> dict[str, str]:
        return dict(self._database.execute("SELECT key, value FROM about"))

    def restart(self, about: dict[str, str]) -> None:
        with self._database as database:
            database.execute("DELETE FROM lines")
            facts = (header("journal") | about).items()
            database.executemany("INSERT OR REPLACE INTO about VALUES (?, ?)", facts)

    def want(self, files: Iterable[Path]) -> int:
        """Note the job's files, each once, and return their number."""
        rows = ((self._identity(file), os.fsencode(file), _stamp(file)) for file in files)
        with self._database as database:
            database.executemany("INSERT OR IGNORE INTO wanted VALUES (NULL, ?, ?, ?)", rows)
        return self._count("FROM wanted")

    def _identity(self, file: Path) -> bytes:
        # Its folder is resolved and the file is not: a link beside its target is a file of its own.
        return os.fsencode(
            os.path.relpath(Path(os.path.realpath(file.parent)) / file.name, self._base)
        )

    def failures(self) -> Iterator[tuple[int, Path]]:
        query = "SELECT lines.number, shown FROM lines JOIN wanted USING (file) WHERE failed"
        return (
            (number, Path(os.fsdecode(shown))) for number, shown in self._database.execute(query)
        )

    def withdraw(self, numbers: Iterable[int]) -> bool:
        """Mark these lines, and those of changed files, for removal. Is any line so marked?

        A file that is missing, as on a disk that is not mounted, keeps its line.
        """
        with self._database as database:
            chosen = [(number,) for number in numbers]
            database.executemany("UPDATE lines SET withdrawn = 1 WHERE number = ?", chosen)
            database.execute(
                "UPDATE lines SET withdrawn = 1 "
                "WHERE stamp != (SELECT stamp FROM wanted WHERE file = lines.file AND stamp != '')"
            )
        return self._count("FROM lines WHERE withdrawn") > 0

    def forget_withdrawn(self) -> None:
        with self._database as database:
            database.execute("DELETE FROM lines WHERE withdrawn")

    def lines(self, with_withdrawn: bool = False) -> Iterator[bytes]:
        query = "SELECT line FROM lines WHERE withdrawn <= ? ORDER BY number"
        return (line for (line,) in self._database.execute(query, (with_withdrawn,)))

    def count_unanswered(self) -> int:
        return self._count(_UNANSWERED)

    def unanswered(self) -> Iterator[tuple[int, Path]]:
        """Read in pages, as `record` writes to the same tables meanwhile."""
        query = f"SELECT number, shown {_UNANSWERED} AND number > ? ORDER BY number LIMIT 1000"
        number = 0
        while page := self._database.execute(query, (number,)).fetchall():
            for number, shown in page:
                yield number, Path(os.fsdecode(shown))

    def record(self, answers: Iterable[tuple[bool, bytes, int]]) -> None:
        """Each answer is (whether it is an error, its line, the file's number)."""
        with self._database as database:
            database.executemany(
                "INSERT INTO lines (file, stamp, failed, line) "
                "SELECT file, stamp, ?, ? FROM wanted WHERE number = ?",
                answers,
            )

    def _count(self, rows: str) -> int:
        return self._database.execute(f"SELECT count(*) {rows}").fetchone()[0]


def _stamp(file: Path) -> str:
    try:
        found = file.stat()
    except (OSError, ValueError):
        return ""
    return f"{found.st_size} {found.st_mtime_ns}"
