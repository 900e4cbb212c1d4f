"""Two Dask worker processes on loopback, until stdin closes. It prints the scheduler's address.

A worker dies on an image named poison, and the first time that it meets one named unlucky. Workers
are forked, so that a new one need not import torch.
"""

import os
import signal
import sys
from pathlib import Path

import dask
from distributed import LocalCluster

from pipeline.encoding import extraction
from pipeline.encoding.int8 import engine

SETTINGS = {"worker.multiprocessing-method": "fork", "scheduler.allowed-failures": 1}
SETTINGS |= {"scheduler.http.routes": [], "worker.http.routes": [], "worker.profile.enabled": False}


def main(folder, prepared_nets):
    decode = extraction.decode_for

    def decode_or_die(source, *rest):
        name = Path(getattr(source, "name", source)).stem
        if name == "poison" or (name == "unlucky" and not (folder / "died").exists()):
            (folder / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        with (folder / "decoded").open("a") as log:
            log.write(f"{os.getpid()} {name}\n")
        return decode(source, *rest)

    extraction.decode_for, engine.prepared_nets = decode_or_die, lambda: prepared_nets
    dask.config.set({f"distributed.{key}": value for key, value in SETTINGS.items()})
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        local_directory=str(folder),
    ) as cluster:
        print(cluster.scheduler_address, flush=True)
        sys.stdin.buffer.raw.read()  # unbuffered, as a fork would inherit the buffer's lock


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
