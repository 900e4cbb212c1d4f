"""A model as one file that needs no run and no network."""

from pathlib import Path

from pipeline.inference.onnx_export import export_onnx
from pipeline.inference.predictor import Predictor


def export(predictor: Predictor, path: Path) -> None:
    """Write `predictor` to `path`: as ONNX if it ends in .onnx, otherwise as safetensors."""
    if path.suffix.lower() == ".onnx":
        export_onnx(predictor, path)
    else:
        predictor.save(path)
