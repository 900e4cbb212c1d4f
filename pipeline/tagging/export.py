"""A model as one file that needs no run and no network."""

from pathlib import Path

import torch

from pipeline.runtime.errors import UserError
from pipeline.tagging.onnx_export import export_onnx
from pipeline.tagging.predictor import Predictor


def export(predictor: Predictor, path: Path) -> None:
    """Write `predictor` to `path`: as ONNX if it ends in .onnx, otherwise as safetensors."""
    if path.suffix.lower() != ".onnx":
        predictor.save(path)
        return
    try:
        export_onnx(predictor, path)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"This model cannot be written as ONNX ({cause}): keep a plug-in to what torch.export "
            "can trace, or export FILE.safetensors."
        ) from error
