"""Run LIBLINEAR on all cores, one class at a time on each.

Threads would share libc's rand() and so give other weights on each run. Forked processes have
their own and still share the matrix, but forking is unsafe once there are other threads. So a
fresh interpreter, `liblinear_worker.py`, takes the features through a pipe and does the forking.
"""

import os
import pickle
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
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

Job = tuple[int, str, int]  # label, LIBLINEAR's options, seed


def solve(problem: Problem, seed: int, processes: int, bar: tqdm) -> np.ndarray:
    """The weights [classes present, dim + 1] of `problem` under `seed`.

    `processes` fit a class each at a time, and `bar` counts the classes.
    """
    jobs = [_job(problem, int(label), seed) for label in problem.classes]
    w = np.zeros((len(jobs), problem.dim + 1))
    switched = 0
    with closing(_run(problem, jobs, processes)) as results:
        for index, (weights, hit_limit) in enumerate(results):
            w[index, : len(weights)] = weights
            switched += hit_limit
            bar.update()
    if switched:
        log(
            f"LIBLINEAR reached its iteration limit for {switched} of {len(jobs)} classes and went"
            " on with its rougher primal solver. Try a lower --cost, or --solver gram."
        )
    return w


def _job(problem: Problem, label: int, seed: int) -> Job:
    """A seed for each class makes the result independent of which process fits it."""
    options = f"-s 1 -c {problem.cost} -B {problem.bias} -w1 {problem.positive_weight(label)}"
    return label, options, int(np.random.SeedSequence([seed % 2**64, label]).generate_state(1)[0])


def _run(
    problem: Problem, jobs: list[Job], processes: int
) -> Generator[tuple[np.ndarray, bool], None, None]:
    request = (problem.x, problem.labels, problem.bias, jobs, processes)
    with TemporaryFile() as log:
        try:
            with _worker(log) as (requests, replies):
                pickle.dump(request, requests, protocol=5)  # Protocol 5 does not copy arrays.
                requests.flush()
                for _ in jobs:
                    yield pickle.load(replies)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            log.seek(0)
            cause = log.read().decode(errors="replace").strip().rpartition("\n")[2] or "killed"
            raise UserError(
                f"LIBLINEAR stopped early ({cause}). If memory ran out, use --solver gram."
            ) from None


@contextmanager
def _worker(log: IO[bytes]) -> Iterator[tuple[IO[bytes], IO[bytes]]]:
    """The worker's stdin and stdout. Its forks end when that stdin closes, however we end."""
    command, env = [sys.executable, "-P", str(WORKER)], os.environ | NO_THREADS
    process = Popen(command, stdin=PIPE, stdout=PIPE, stderr=log, env=env)
    assert process.stdin and process.stdout
    try:
        yield process.stdin, process.stdout
    finally:
        process.kill()
        process.wait()
        process.stdout.close()
        with suppress(BrokenPipeError):
            process.stdin.close()
