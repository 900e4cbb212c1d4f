"""Running an ONNX graph."""

import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession

OPSET = 20  # of the graphs that are written
TELEMETRY = "ORT_DISABLE_TELEMETRY"
_starting = threading.Lock()


def open_session(graph: Path | bytes, threads: int) -> "InferenceSession":
    """ONNX Runtime on the CPU, with so many `threads` for each call, and with no telemetry."""
    with _starting:
        # It reads the variable when it starts. Its API can only stop the events after the first.
        given = os.environ.get(TELEMETRY)
        os.environ.setdefault(TELEMETRY, "1")
        try:
            import onnxruntime

            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
        finally:
            if given is None:
                del os.environ[TELEMETRY]
