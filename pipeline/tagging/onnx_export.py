"""A whole predictor as one ONNX graph, from pixels to calibrated probabilities."""

import json
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import ModelProto, helper
from torch import Tensor, nn
from torch.onnx.ops import symbolic_multi_out

from pipeline.config.schema import Views
from pipeline.encoding.engine import MultiCrop
from pipeline.encoding.int8.engine import Int8Engine
from pipeline.encoding.lazy_net import LazyNet
from pipeline.encoding.onnx_graph import OPSET
from pipeline.nets.base import Outputs, cut_views
from pipeline.runtime.console import quiet_loggers
from pipeline.runtime.errors import UserError
from pipeline.store import checksums
from pipeline.store.artefacts import claim_for_export, header
from pipeline.store.atomic import write_bytes
from pipeline.tagging.predictor import Predictor

STAND_INS = "pipeline"  # the domain of the operators that stand for int8 nets while tracing
_tracing = threading.Lock()  # the exporter patches torch for the whole process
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
    names = ["probabilities", "familiar"] if predictor.classes else []
    names += ["tag_scores"] if predictor.tags else []
    try:
        model = _trace(whole := WholeModel(predictor), predictor.views.resize, names)
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"This model cannot be written as ONNX ({cause}): keep a plug-in to what torch.export "
            "can trace, or export FILE.safetensors."
        ) from error
    _put_in_int8_nets(model, whole.multi_crops)
    metadata = header("onnx") | _description(predictor) | {"checksum": checksums.PLACEHOLDER}
    helper.set_model_props(model, metadata)
    write_bytes(Path(path), checksums.seal(model.SerializeToString()))


class WholeModel(nn.Module):
    """The nets and the classifier of `predictor`, as one module."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.names, self.classifier = list(predictor.lazy_nets), predictor.classifier
        self.multi_crops = nn.ModuleList()
        for n, net in enumerate(predictor.lazy_nets.values()):
            if net.has_int8 and not predictor.float32:
                self.multi_crops.append(_StandIn(net, predictor.views, n))
            else:
                self.multi_crops.append(MultiCrop(net.load(), predictor.views))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """uint8 `images` [n, side, side, 3] to the classifier's `outputs`."""
        features = {
            f"{name}.{output}": value
            for name, multi_crop in zip(self.names, self.multi_crops, strict=True)
            for output, value in multi_crop(images).items()
        }
        return tuple(self.classifier.outputs(features).values())


class _StandIn(nn.Module):
    """Is traced as one operator, in whose place the prepared graph of the int8 `net` goes."""

    def __init__(self, net: LazyNet, views: Views, number: int) -> None:
        super().__init__()
        engine = Int8Engine(net, views)
        self.onnx, self.views, self.number = onnx.load(engine.graph).graph, views, number
        self.widths = {o.name: o.type.tensor_type.shape.dim[1].dim_value for o in self.onnx.output}

    def forward(self, images: Tensor) -> Outputs:
        crops = cut_views(images, self.views)
        values = symbolic_multi_out(
            f"{STAND_INS}::{self.number}",
            [crops],
            dtypes=[torch.float32] * len(self.widths),
            shapes=[(crops.shape[0], width) for width in self.widths.values()],
        )
        by_view = (each.unflatten(0, (-1, self.views.count)) for each in values)
        return dict(zip(self.widths, by_view, strict=True))


def _put_in_int8_nets(model: ModelProto, multi_crops: Any) -> None:
    graph, nodes = model.graph, []
    for node in graph.node:
        if node.domain != STAND_INS:
            nodes.append(node)
            continue
        stand_in = multi_crops[int(node.op_type)]
        net = onnx.compose.add_prefix_graph(stand_in.onnx, f"int8/{node.op_type}/", inplace=True)
        nodes += [helper.make_node("Identity", node.input, [net.input[0].name]), *net.node]
        used = [pair for pair in zip(net.output, node.output, strict=False) if pair[1]]
        nodes += [helper.make_node("Identity", [own.name], [name]) for own, name in used]
        graph.initializer.extend(net.initializer)
    graph.ClearField("node")
    graph.node.extend(nodes)
    model.opset_import.sort(key=lambda opset: opset.domain == STAND_INS)
    if model.opset_import[-1].domain == STAND_INS:
        del model.opset_import[-1]


def _trace(module: nn.Module, side: int, outputs: Sequence[str]) -> ModelProto:
    """`module` as a graph from `pixels`, uint8 [batch, side, side, 3], to these `outputs`."""
    # The exporter has much to say about its own internals.
    with (
        _tracing,
        quiet_loggers("torch.onnx", "onnxscript"),
        warnings.catch_warnings(action="ignore"),
    ):
        program = torch.onnx.export(
            module.eval(),
            (torch.zeros(2, side, side, 3, dtype=torch.uint8),),
            input_names=["pixels"],
            output_names=outputs,
            opset_version=OPSET,
            dynamic_shapes=({0: "batch"},),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    program.model.graph.metadata_props.clear()
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, which name folders of this machine
    return program.model_proto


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
