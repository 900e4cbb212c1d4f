"""Counting what became of each photo in an output, where one bad file must not stop the rest."""

import errno
from collections import Counter

from pipeline.runtime.console import log

PROBLEMS_SHOWN = 5


class Outcomes:
    """Counts by outcome, in `counts`. Only the first few problems are logged."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._problems = 0

    def add(self, outcome: str) -> None:
        """Count one file under `outcome`, a short phrase for the summary line."""
        self.counts[outcome] += 1

    def add_problem(self, outcome: str, path: str, error: Exception) -> None:
        """Count `path` under `outcome` and log `error`. A full disk is raised instead."""
        reason = str(error)
        if isinstance(error, OSError):
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, error.strerror, path)
            reason = (error.strerror or reason).lower()
        self.add(outcome)
        self._problems += 1
        if self._problems <= PROBLEMS_SHOWN:
            log(f"{outcome.capitalize()}: {path}: {reason}.")
        elif self._problems == PROBLEMS_SHOWN + 1:
            log("Further such files are only counted.")
