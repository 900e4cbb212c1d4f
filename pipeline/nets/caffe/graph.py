"""How a definition's layers are connected, and which of them classify.

An in-place layer gives its blob a new value, so values are numbered. Value 0 is the image.
"""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pipeline.nets.caffe.definition import LOSS, TEST, TRAIN, Definition
from pipeline.nets.caffe.formats import enum_name, message
from pipeline.runtime.errors import UserError

_WIDTH_SETTERS = {"Convolution": "convolution_param", "InnerProduct": "inner_product_param"}


@dataclass(eq=False)
class Node:
    """A `Layer` message, with the numbers of the values that it reads and makes."""

    layer: Any
    inputs: list[int]
    outputs: list[int]


class Graph:
    """The layers of one phase.

    Args:
        definition: the net.
        phase: TRAIN or TEST. TEST also gets what only TRAIN computes, such as side classifiers.

    Attributes:
        nodes: in the file's order.
        blobs: each blob's last value, by name.
        logits: the values that losses read; with no loss, those of the closing softmax layers;
            with neither, the last value.
    """

    def __init__(self, definition: Definition, phase: int) -> None:
        self.source, self.phase = definition.source, phase
        self.nodes: list[Node] = []
        self.blobs = {definition.input.blob: 0}
        self._producers: dict[int, Node] = {}
        for layer in _layers_of(definition, phase):
            self._add(layer)
        losses = [layer for layer in definition.in_phase(TRAIN) if layer.type == LOSS]
        read = {value for node in self.nodes for value in node.inputs}
        closing = [n for n in self.nodes if n.layer.type == "Softmax" and n.outputs[0] not in read]
        self.logits = (
            [self._read(layer, layer.bottom[0]) for layer in losses]
            or [node.inputs[0] for node in closing]
            or [len(self._producers)]
        )
        if losses and "prob" not in self.blobs:  # as the net's deploy file would have it
            softmax = message("Layer")
            softmax.name, softmax.type = "prob", "Softmax"
            softmax.bottom.append(losses[-1].bottom[0])
            softmax.top.append("prob")
            self._add(softmax)

    def _add(self, layer: Any) -> None:
        node = Node(layer, [self._read(layer, blob) for blob in layer.bottom], [])
        for blob in layer.top:
            self.blobs[blob] = len(self._producers) + 1
            self._producers[self.blobs[blob]] = node
            node.outputs.append(self.blobs[blob])
        self.nodes.append(node)

    def _read(self, layer: Any, blob: str) -> int:
        if blob not in self.blobs:
            raise UserError(
                f"{self.source}: layer {layer.name!r} reads {blob!r}, which is neither the image "
                "nor the top of an earlier layer."
            )
        return self.blobs[blob]

    def value_of(self, blob: str) -> int:
        """The last value of `blob`, which a user asked for."""
        if blob not in self.blobs:
            similar = difflib.get_close_matches(blob, self.blobs, 4) or list(self.blobs)[-4:]
            raise UserError(f"{self.source} has no blob {blob!r}. It has {', '.join(similar)}, ...")
        return self.blobs[blob]

    def chain(self, value: int) -> list[Node]:
        """The run of single-input layers that ends in `value`, the last first."""
        nodes = []
        while (node := self._producers.get(value)) and len(node.inputs) == 1:
            nodes.append(node)
            value = node.inputs[0]
        return nodes

    def classifier(self, logits: int) -> list[Node]:
        """The layer that gives `logits` its width, then those after it. Empty if there is none."""
        chain = self.chain(logits)
        for position, node in enumerate(chain):
            if node.layer.type in _WIDTH_SETTERS:
                return chain[position::-1]
        return []

    def before_dropout(self, value: int) -> int:
        """`value`, or what it was made from if a Dropout layer made it."""
        node = self._producers.get(value)
        return node.inputs[0] if node and node.layer.type == "Dropout" else value

    def start_of_head(self, value: int) -> Node | None:
        """The first of the layers before `value` that sums up a map, after the last merge."""
        for node in self.chain(value)[::-1]:
            kind, own = node.layer.type, node.layer.pooling_param
            if kind in ("InnerProduct", "Flatten", "Reshape"):
                return node
            if kind == "Pooling" and (own.global_pooling or enum_name(own, "pool") == "AVE"):
                return node
        return None

    def last_strides(self) -> list[str]:
        """The last blob at each stride on the way to the last classifier, the deepest first.

        Only blobs that every path crosses count, so none lies inside a residual branch.
        """
        last = self.logits[-1]
        if classifier := self.classifier(last):
            last = classifier[0].inputs[0]
        if head := self.start_of_head(last):
            last = head.inputs[0]
        wanted, blobs, is_new_stride = {last}, [], True
        for node in reversed(self.needed_for([last])):
            if is_new_stride and wanted == set(node.outputs[:1]):
                blobs.append(node.layer.top[0])
                is_new_stride = False
            wanted = wanted - set(node.outputs) | set(node.inputs)
            is_new_stride |= _is_strided(node.layer)
        return blobs

    def hidden_blob(self) -> str | None:
        """What the last classifier reads, if an InnerProduct comes before it, as AlexNet's fc7."""
        classifier = self.classifier(self.logits[-1])
        before = self.chain(classifier[0].inputs[0]) if classifier else []
        has_hidden = any(node.layer.type == "InnerProduct" for node in before)
        return classifier[0].layer.bottom[0] if has_hidden else None

    def standard_outputs(self) -> dict[str, int]:
        """`logits`, and as `feature` what its classifier reads; numbered if there are several."""
        outputs = {}
        for position, logits in enumerate(self.logits, 1):
            number = position if len(self.logits) > 1 else ""
            if classifier := self.classifier(logits):
                outputs[f"feature{number}"] = self.before_dropout(classifier[0].inputs[0])
            outputs[f"logits{number}"] = logits
        return outputs

    def needed_for(self, values: Iterable[int], by_gradients: bool = False) -> list[Node]:
        """The nodes that `values` depend on, in order; or only those that their gradients reach."""
        wanted, nodes = set(values), []
        for node in reversed(self.nodes):
            if wanted.intersection(node.outputs):
                nodes.append(node)
                stops = stopped_gradients(node) if by_gradients else []
                wanted.update(v for index, v in enumerate(node.inputs) if index not in stops)
        return nodes[::-1]


def learned_parameter(node: Node) -> Any:
    """The convolution_param or inner_product_param of such a layer."""
    return getattr(node.layer, _WIDTH_SETTERS[node.layer.type])


def stopped_gradients(node: Node) -> list[int]:
    """The positions of the inputs of `node` that have propagate_down: false."""
    return [index for index, flows in enumerate(node.layer.propagate_down) if not flows]


def _is_strided(layer: Any) -> bool:
    conv, pooling = layer.convolution_param, layer.pooling_param
    return max(*conv.stride, conv.stride_h, pooling.stride, pooling.stride_h) > 1


def _layers_of(definition: Definition, phase: int) -> list[Any]:
    layers = definition.in_phase(phase)
    if phase == TEST:
        made = {blob for layer in layers for blob in layer.top}
        is_own = set(map(id, layers))
        layers = [x for x in definition.layers if id(x) in is_own or made.isdisjoint(x.top)]
    return [layer for layer in layers if layer.type != LOSS]
