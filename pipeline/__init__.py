"""Scene recognition with G-MS2F, FOSNet and modern frozen nets."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipeline.config.registry import register_backbone as register_backbone
    from pipeline.config.registry import register_head as register_head
    from pipeline.config.registry import register_loss as register_loss
    from pipeline.experiments.results import load_features as load_features
    from pipeline.heads.base import Head as Head
    from pipeline.heads.table import FitData as FitData
    from pipeline.heads.trained import TrainedHead as TrainedHead
    from pipeline.nets.backbone import Backbone as Backbone
    from pipeline.runtime.errors import UserError as UserError
    from pipeline.tagging.answers import Prediction as Prediction
    from pipeline.tagging.onnx_export import export_onnx as export_onnx
    from pipeline.tagging.predictor import Predictor as Predictor
    from pipeline.tagging.zero_shot import DualEncoder as DualEncoder
    from pipeline.tagging.zero_shot import zero_shot_predictor as zero_shot_predictor

# Imported on first use: torch takes seconds to load, and `pipeline status` never needs it.
_HOMES = {
    "Backbone": "nets.backbone",
    "DualEncoder": "tagging.zero_shot",
    "FitData": "heads.table",
    "Head": "heads.base",
    "Prediction": "tagging.answers",
    "Predictor": "tagging.predictor",
    "TrainedHead": "heads.trained",
    "UserError": "runtime.errors",
    "export_onnx": "tagging.onnx_export",
    "load_features": "experiments.results",
    "register_backbone": "config.registry",
    "register_head": "config.registry",
    "register_loss": "config.registry",
    "zero_shot_predictor": "tagging.zero_shot",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'pipeline' has no attribute {name!r}")
    return getattr(import_module(f"pipeline.{_HOMES[name]}"), name)
