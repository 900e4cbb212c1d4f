"""The `pipeline` command: parse, call a step, print, and end any failure in one line.

Heavy imports happen inside commands.
"""

import errno
import os
import re
import signal
import socket
import sqlite3
import sys
import threading
import warnings
from pathlib import Path
from typing import Any

import click

from pipeline.cli import evaluate, export, predict, review, store, train
from pipeline.runtime.addresses import without_credentials
from pipeline.runtime.console import is_main_process
from pipeline.runtime.errors import UserError
from pipeline.runtime.threads import keep_freed_memory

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
            # A new error has no usage block, which would bury the cause.
            raise click.UsageError(without_credentials(error.format_message())) from None
        except UserError as error:
            message = without_credentials(" ".join(str(error).splitlines()))
            raise click.ClickException(message) from None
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


# Libraries read these when they are imported.
ENVIRONMENT = {
    "ORT_DISABLE_TELEMETRY": "1",
    # Idle threads otherwise spin for milliseconds, which ruins speed on a machine that is shared.
    "GOMP_SPINCOUNT": "10000",
}


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="scene-pipeline")
@click.option(
    "--device",
    envvar="PIPELINE_DEVICE",
    show_envvar=True,
    metavar="DEVICE",
    help="Where nets and fusion heads run: cpu, cuda, cuda:N or mps. The default, auto, takes a "
    "GPU if one works.",
)
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    envvar="PIPELINE_PLUGINS",
    show_envvar=True,
    metavar="FILE.py",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A Python file that registers your own heads, losses or backbones.",
)
@click.option(
    "--cluster",
    envvar="PIPELINE_CLUSTER",
    show_envvar=True,
    metavar="ADDRESS",
    help="A Dask scheduler, to run the nets of predict, search and extract-features PATH.",
)
@click.pass_context
def cli(
    context: click.Context, device: str | None, plugins: tuple[Path, ...], cluster: str | None
) -> None:
    """Scene recognition: fine-tune, dump features to HDF5, classify.

    A head is a classifier on a net's stored features, such as an SVM. G-MS2F has two: Model-S
    multiplies the probabilities of a net's three stages, and Model-F is an SVM on their features.

    Start with: pipeline run --dataset sample
    """
    context.obj = cluster
    if context.invoked_subcommand not in ("predict", "search", "extract-features"):
        predict.refuse_cluster()
    if device is not None:
        earlier = os.environ.get("PIPELINE_DEVICE", "")
        context.call_on_close(lambda: os.environ.update(PIPELINE_DEVICE=earlier))
        os.environ["PIPELINE_DEVICE"] = device
    for path in plugins:
        from pipeline.config.registry import load_plugin

        load_plugin(path)


for command in (
    *train.COMMANDS,
    *evaluate.COMMANDS,
    *predict.COMMANDS,
    export.export,
    export.serve,
    review.review,
    store.store,
):
    cli.add_command(command)


def main() -> None:
    """The console script: set the process up, then run `cli`."""
    for name, value in ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    warnings.filterwarnings("ignore", module=r"PIL\.")  # on odd metadata, naming no file
    keep_freed_memory()
    stop_promptly()
    cli(prog_name="pipeline")
