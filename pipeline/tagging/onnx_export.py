"""A whole predictor as one ONNX graph, from pixels to calibrated probabilities."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn

from pipeline.encoding.engine import MultiCrop
from pipeline.encoding.int8 import has_int8
from pipeline.encoding.int8.transformer import converted
from pipeline.encoding.onnx_graph import trace
from pipeline.runtime.errors import UserError
from pipeline.store import checksums
from pipeline.store.artefacts import claim_for_export, header
from pipeline.store.atomic import write_bytes
from pipeline.tagging.predictor import Predictor

PRECISIONS = (0.8, 0.9, 0.95, 0.98, 0.99)


def export_onnx(predictor: Predictor, path: str | Path) -> None:
    """Write `predictor` to `path` as a graph with no dependence on this package.

    It takes `pixels`, uint8 [batch, side, side, 3], and gives `probabilities` [batch, classes] and
    `familiar` [batch] if it has classes, and `tag_scores` [batch, tags] if it has tags. Its
    metadata hold the names, the views and the thresholds. Nets that have an int8 form are written
    in it, on any machine, unless `predictor` keeps to float32.

    Example:
        >>> export_onnx(Predictor.from_run(), "model.onnx")
    """
    claim_for_export(Path(path), "onnx")
    side = predictor.views.resize
    pixels = torch.zeros(2, side, side, 3, dtype=torch.uint8)
    names = ["probabilities", "familiar"] if predictor.classes else []
    names += ["tag_scores"] if predictor.tags else []
    try:
        program = trace(WholeModel(predictor), pixels, names, any_batch=True)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"This model cannot be written as ONNX ({cause}): keep a plug-in to what torch.export "
            "can trace, or export FILE.safetensors."
        ) from error
    program.model.metadata_props.update(header("onnx") | _description(predictor))
    program.model.metadata_props["checksum"] = checksums.PLACEHOLDER
    write_bytes(Path(path), checksums.seal(program.model_proto.SerializeToString()))


class WholeModel(nn.Module):
    """The nets and the classifier of `predictor`, as one module."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.names, self.classifier = list(predictor.nets), predictor.classifier
        self.multi_crops = nn.ModuleList()
        for net in predictor.nets.values():
            in_int8 = has_int8(net.config) and not predictor.float32
            self.multi_crops.append(MultiCrop(converted(net) if in_int8 else net, predictor.views))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """uint8 `images` [n, side, side, 3] to the classifier's `outputs`."""
        features = {
            f"{name}.{output}": value
            for name, multi_crop in zip(self.names, self.multi_crops, strict=True)
            for output, value in multi_crop(images).items()
        }
        return tuple(self.classifier.outputs(features).values())


def _description(predictor: Predictor) -> dict[str, str]:
    thresholds = {}
    for precision in PRECISIONS:
        try:
            thresholds[precision] = predictor.classifier.threshold_for(precision)
        except UserError:
            break
    facts = {
        "classes": predictor.classes,
        "views": predictor.views.model_dump(mode="json"),
        "calibrated": predictor.classifier.is_calibrated,
        "rejects_unfamiliar": predictor.classifier.rejects_unfamiliar,
        "thresholds": thresholds,
    }
    if predictor.tags:
        asked = PRECISIONS if predictor.classifier.is_calibrated else ()
        found = {p: predictor.classifier.tag_thresholds(p)[0].clip(max=2).tolist() for p in asked}
        facts |= {"tags": predictor.tags, "tag_thresholds": found}
    return {key: json.dumps(value) for key, value in facts.items()}
