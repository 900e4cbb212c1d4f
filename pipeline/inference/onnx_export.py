"""A whole predictor as one ONNX graph, from pixels to calibrated probabilities."""

import json
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from pipeline.inference.predictor import Predictor
from pipeline.runtime.console import quiet_loggers
from pipeline.runtime.errors import UserError
from pipeline.store import checksums
from pipeline.store.artefacts import header
from pipeline.store.atomic import write_bytes
from pipeline.store.exports import claim_for_export

PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


def export_onnx(predictor: Predictor, path: str | Path) -> None:
    """Write `predictor` to `path` as a graph with no dependence on this package.

    It takes `pixels`, uint8 [batch, side, side, 3], and gives `probabilities` [batch, classes] and
    `familiar` [batch]. Its metadata hold the classes, the views and the thresholds.
    """
    if not find_spec("onnxscript"):
        raise UserError("ONNX needs the onnx extra: pip install onnx onnxruntime onnxscript")
    claim_for_export(Path(path), "onnx")
    side = predictor.views.resize
    # The exporter has much to say about its own internals.
    with quiet_loggers("torch.onnx", "onnxscript"), warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            predictor,
            (torch.zeros(2, side, side, 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=["probabilities", "familiar"],
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name folders of this machine
    program.model.metadata_props.update(header("onnx") | _description(predictor))
    program.model.metadata_props["checksum"] = checksums.PLACEHOLDER
    write_bytes(Path(path), checksums.seal(program.model_proto.SerializeToString()))


def _description(predictor: Predictor) -> dict[str, str]:
    thresholds = {}
    for precision in PRECISIONS:
        try:
            thresholds[precision] = predictor.classifier.threshold_for(precision).confidence
        except UserError:
            break
    facts = {
        "classes": predictor.classes,
        "views": predictor.views.model_dump(mode="json"),
        "calibrated": predictor.classifier.is_calibrated,
        "rejects_unfamiliar": predictor.classifier.rejects_unfamiliar,
        "thresholds": thresholds,
    }
    return {key: json.dumps(value) for key, value in facts.items()}
