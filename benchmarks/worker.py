"""One contestant's process. Caffe runs it under Python 3.6, so the syntax stays that old."""

import importlib
import json
import os
import re
import resource
import sys
import time
from pathlib import Path


def peak_gb(owner):
    """The peak resident memory of `owner`, RUSAGE_SELF or RUSAGE_CHILDREN, in GB."""
    if owner == resource.RUSAGE_SELF and sys.platform == "linux":  # getrusage counts the parent's
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1e6
    return resource.getrusage(owner).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)


def main(function, *arguments):
    """Set up "module:name" with `arguments`, then time one round for each line on stdin."""
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries that print must not be taken for answers
    module, name = function.split(":")
    try:
        work = getattr(importlib.import_module("benchmarks." + module), name)(*arguments)
    except ModuleNotFoundError as error:
        print(f"{error.name} is not installed", file=answers, flush=True)
        return
    print("ready", file=answers, flush=True)
    for _ in sys.stdin:
        start = time.perf_counter()
        items, note = work()
        result = {"seconds": time.perf_counter() - start, "items": items, "note": note}
        peaks = [peak_gb(resource.RUSAGE_SELF), peak_gb(resource.RUSAGE_CHILDREN)]
        print(json.dumps(dict(result, peaks=peaks)), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
