"""Run LIBLINEAR on all cores, one class at a time on each.

Threads would share libc's rand() and so give other weights on each run. Forked processes have
their own and still share the matrix, but forking is unsafe once there are other threads. So a
fresh interpreter, `liblinear_worker.py`, takes the features through a pipe and does the forking.
"""

import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import PIPE, Popen
from tempfile import TemporaryFile
from typing import IO

import numpy as np
from tqdm import tqdm

from pipeline.heads.svm.problem import Problem
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

# Run by path, so that it does not import this package and its libraries.
WORKER = Path(__file__).with_name("liblinear_worker.py")
NO_THREADS = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


def solve(
    x: np.ndarray, bias: float, problem: Problem, seed: int, processes: int, bar: tqdm
) -> np.ndarray:
    """The weights [classes present, dim + 1]. `processes` fit a class each, which `bar` counts."""
    jobs = []
    for label in problem.classes.tolist():
        options = f"-s 1 -c {problem.cost} -B {bias} -w1 {problem.positive_weight(label)}"
        # A seed for each class makes the result independent of which process fits it.
        own_seed = np.random.SeedSequence([seed % 2**64, label]).generate_state(1)[0]
        jobs.append((label, options, int(own_seed)))
    w, switched = np.zeros((len(jobs), x.shape[1] + 1)), 0
    with _worker((x, problem.labels, bias, jobs, processes)) as replies:
        for row in w:
            weights, hit_limit = pickle.load(replies)
            row[: len(weights)] = weights
            switched += hit_limit
            bar.update()
    if switched:
        log(
            f"LIBLINEAR reached its iteration limit for {switched} of {len(jobs)} classes and went"
            " on with its rougher primal solver. Try a lower --cost, or --solver gram."
        )
    return w


@contextmanager
def _worker(request: tuple) -> Iterator[IO[bytes]]:
    """Send `request` to a new worker, and give its stdout. Its forks end when its stdin closes."""
    command, env = [sys.executable, "-P", str(WORKER)], os.environ | NO_THREADS
    with TemporaryFile() as errors:
        process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=errors, env=env)
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin, protocol=5)  # Protocol 5 does not copy arrays.
            process.stdin.flush()
            yield process.stdout
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            errors.seek(0)
            cause = errors.read().decode(errors="replace").strip().rpartition("\n")[2] or "killed"
            raise UserError(
                f"LIBLINEAR stopped early ({cause}). If memory ran out, use --solver gram."
            ) from None
        finally:
            process.kill()
            process.wait()
            process.stdout.close()
            with suppress(BrokenPipeError):
                process.stdin.close()
