"""How a command ends when it cannot finish: in one line, and at once."""

import errno
import os
import re
import signal
import socket
import sqlite3
import sys
import threading
from typing import Any

import click

from pipeline.runtime.console import is_main_process
from pipeline.runtime.errors import UserError

INTERRUPTED = "Interrupted. The same command goes on from here."
OUT_OF_GPU_MEMORY = (
    "The GPU is out of memory. Stop other programs that use it, or choose another --device. "
    "To train in smaller passes, halve the solver's batch_size and double its iter_size."
)
_WAYS_OUT = {
    errno.ENOSPC: "Free some space, and the same command goes on.",
    errno.EDQUOT: "Free some space, and the same command goes on.",
    errno.EACCES: "Change its permissions, or choose another place.",
    errno.EROFS: "Choose a place that can be written to.",
}


class Commands(click.Group):
    """The group of commands. A user's mistake ends any of them in one line."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        """Their names, in the order of use."""
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command that `ctx` names."""
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            name = error.option_name if isinstance(error, click.NoSuchOption) else None
            if any(name in option.opts for option in self.params):
                raise click.UsageError(f"{name} goes before the command's name.") from None
            error.ctx = None  # the usage block would bury the cause
            raise
        except UserError as error:
            raise click.ClickException(" ".join(str(error).splitlines())) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            place = f": {error.filename}" if error.filename else ""
            way_out = _WAYS_OUT.get(error.errno or 0, "")
            raise click.ClickException(f"{error.strerror or error}{place}. {way_out}") from None
        except sqlite3.OperationalError as error:
            raise click.ClickException(f"Cannot keep records: {error}. Check the disk.") from None
        except RuntimeError as error:
            if not re.match(r"(CUDA|HIP|MPS backend|CUDA error:) out of memory", str(error)):
                raise
            raise click.ClickException(OUT_OF_GPU_MEMORY) from None


def stop_promptly() -> None:
    """End on Ctrl-C, even inside a long call into native code.

    Python runs a handler only between such calls, but it writes to the wake-up socket at once.
    Every file is written so as to survive a kill, so the exit needs no unwinding.
    """
    listener, alarm = socket.socketpair()
    alarm.setblocking(False)
    signal.set_wakeup_fd(alarm.detach())
    signal.signal(signal.SIGINT, lambda *_: None)

    def watch() -> None:
        while listener.recv(1)[0] != signal.SIGINT:
            pass
        if is_main_process():
            os.write(sys.stderr.fileno(), f"\n{INTERRUPTED}\n".encode())
        os._exit(130)

    threading.Thread(target=watch, daemon=True).start()
