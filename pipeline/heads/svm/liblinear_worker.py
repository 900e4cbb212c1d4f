"""The script behind `liblinear_pool`: reads a problem on stdin, writes weights on stdout."""

import ctypes
import multiprocessing
import os
import pickle
import sys
import threading
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from liblinear import liblinear, liblinearutil
from scipy.sparse import csr_matrix, vstack

# Set in each fork, which inherits them without a copy.
_problem: liblinear.problem
_labels: np.ndarray


def main() -> None:
    """Read one pickled request, and write one pickled result for each of its jobs, in order."""
    x, labels, bias, jobs, cores = pickle.load(sys.stdin.buffer)
    # LIBLINEAR converts dense arrays 100 times slower, and drops their trailing zero columns.
    # Leaving zeros out also halves its time, after a ReLU.
    blocks = [csr_matrix(x[start : start + 1024]) for start in range(0, len(x), 1024)]
    del x
    matrix = vstack(blocks, format="csr")
    del blocks
    problem = liblinear.problem(labels, matrix, bias)
    del matrix
    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(min(cores, len(jobs)), fork, _start_fork, (problem, labels)) as pool:
        for result in pool.map(_fit, jobs):
            pickle.dump(result, sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _start_fork(problem: liblinear.problem, labels: np.ndarray) -> None:
    global _problem, _labels
    _problem, _labels = problem, labels
    threading.Thread(target=_exit_when_stdin_closes, daemon=True).start()


def _exit_when_stdin_closes() -> None:
    """The system closes the pipe even when the caller is killed. LIBLINEAR releases the GIL."""
    os.read(0, 1)
    os._exit(1)


def _fit(job: tuple[int, str, int]) -> tuple[np.ndarray, bool]:
    """One class's weights, and whether the dual solver ran out of iterations."""
    label, options, seed = job
    np.ctypeslib.as_array(_problem.y, _labels.shape)[:] = np.where(_labels == label, 1, -1)
    messages: list[bytes] = []
    parameter = liblinear.parameter(options)
    parameter.print_func = liblinear.PRINT_STRING_FUN(messages.append)
    ctypes.CDLL(None).srand(ctypes.c_uint(seed))
    model = liblinearutil.train(_problem, parameter)
    # The product copies w, which is freed with the model and is positive for the first label.
    w = np.ctypeslib.as_array(model.w, (_problem.n,)) * model.get_labels()[0]
    return w, b"reaching max number of iterations" in b"".join(messages)


if __name__ == "__main__":
    main()
