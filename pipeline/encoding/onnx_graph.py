"""Tracing a module of pixels into an ONNX graph, and running such a graph."""

import os
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.runtime.console import quiet_loggers

if TYPE_CHECKING:
    from onnxruntime import InferenceSession
    from torch import Tensor, nn
    from torch.onnx import ONNXProgram

TELEMETRY = "ORT_DISABLE_TELEMETRY"
_starting = threading.Lock()
_tracing = threading.Lock()  # the exporter patches torch for the whole process


def trace(
    module: "nn.Module", pixels: "Tensor", outputs: Sequence[str], any_batch: bool
) -> "ONNXProgram":
    """`module` as an ONNX graph.

    Args:
        module: takes uint8 [batch, side, side, 3], which the graph calls `pixels`.
        pixels: an example of that.
        outputs: the names of its results.
        any_batch: whether the batch may have another size than the example's.
    """
    import torch  # running a graph needs none

    # The exporter has much to say about its own internals.
    with (
        _tracing,
        quiet_loggers("torch.onnx", "onnxscript"),
        warnings.catch_warnings(action="ignore"),
    ):
        program = torch.onnx.export(
            module.eval(),
            (pixels,),
            input_names=["pixels"],
            output_names=outputs,
            dynamic_shapes=({0: "batch"},) if any_batch else None,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name folders of this machine
    return program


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
