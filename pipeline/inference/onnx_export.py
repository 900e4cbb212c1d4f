"""A whole predictor as one ONNX graph, from pixels to calibrated probabilities."""

import json
import logging
import warnings
from importlib.util import find_spec
from pathlib import Path

import torch

from pipeline.inference.predictor import Predictor
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import header
from pipeline.store.atomic import write_bytes
from pipeline.store.exports import claim_for_export

PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


def export_onnx(predictor: Predictor, path: str | Path) -> None:
    if not find_spec("onnxscript"):
        raise UserError("ONNX needs the onnx extra: pip install onnx onnxruntime onnxscript")
    claim_for_export(Path(path), "onnx")
    side = predictor.views.resize
    for exporter in ("torch.onnx", "onnxscript"):
        logging.getLogger(exporter).setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's notes on its own internals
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
    write_bytes(Path(path), program.model_proto.SerializeToString())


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
        "thresholds": thresholds,
    }
    return {key: json.dumps(value) for key, value in facts.items()}
