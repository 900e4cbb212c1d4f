"""A definition as torch modules, with a program for each phase."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pipeline.nets.caffe.building import Shape, build_layer
from pipeline.nets.caffe.definition import TEST, TRAIN, Definition
from pipeline.nets.caffe.formats import blob_key
from pipeline.nets.caffe.graph import Graph, Node, learned_parameter
from pipeline.nets.caffe.layers import BatchNorm
from pipeline.nets.caffe.program import Program
from pipeline.runtime.errors import UserError

State = dict[str, Tensor]


@dataclass
class LearnedLayer:
    """A layer with weights.

    Attributes:
        name: as in its definition and weights file.
        path: the dotted name of its module.
        rates: (lr_mult, decay_mult) by the name of each parameter of the module.
        transposed: whether its weights file has the matrix as [inputs, outputs].
        classifies: whether its width is the number of classes.
    """

    name: str
    path: str
    rates: dict[str, tuple[float, float]]
    transposed: bool
    classifies: bool

    def take(self, blobs: State, module: nn.Module) -> State:
        """Take this layer's blobs out of `blobs`, from `as_state`, as a state of its `module`."""
        given: list[Tensor] = []
        while blob_key(self.name, len(given)) in blobs:
            given.append(blobs.pop(blob_key(self.name, len(given))))
        names, own = list(self.rates), module.state_dict()
        if isinstance(module, BatchNorm):
            names = ["running_mean", "running_var", "scale_factor"]
            if len(given) == 3 and given[2].numel() == 1:
                factor = given[2].item()
                given[:2] = [total / factor if factor else total * 0 for total in given[:2]]
        if self.transposed and given:
            given[0] = given[0].transpose(0, -1)
        state = {}
        for index, blob in enumerate(given):
            name = names[index] if index < len(names) else f"blob{index}"
            if name in own and _unpadded(blob.shape) == _unpadded(own[name].shape):
                blob = blob.reshape(own[name].shape)
            state[f"{self.path}.{name}"] = blob
        return state


def _unpadded(shape: Sequence[int]) -> list[int]:
    """`shape` without the leading ones that V0 and V1 files add."""
    return _unpadded(shape[1:]) if len(shape) and shape[0] == 1 else list(shape)


class Assembler:
    """Adds the modules of a net to `root`, one phase after the other.

    Args:
        definition: the net. `programs` changes its classifiers in place.
        root: receives the modules.
        path_of: the dotted name that a layer's module is to have, from the layer's name.
        size: the side of the input.

    Attributes:
        learned: the layers with weights, by name. Both phases share their modules.
    """

    def __init__(
        self, definition: Definition, root: nn.Module, path_of: Callable[[str], str], size: int
    ) -> None:
        self._definition, self._root, self._path_of, self._size = definition, root, path_of, size
        self.learned: dict[str, LearnedLayer] = {}
        self._first: dict[str, tuple[Graph, Node]] = {}
        self._param_owners: dict[str, str] = {}

    def programs(
        self,
        outputs_of: Callable[[Graph], Mapping[str, int]],
        trains: bool,
        classes: int,
        dropout: Sequence[float],
    ) -> tuple[Program, Program]:
        """The programs for training and for inference.

        Args:
            outputs_of: the values of a graph to compute, by name.
            trains: whether the net will be trained. If not, only TEST is built.
            classes: the classifiers' width, or 0 for the definition's.
            dropout: a ratio for the Dropout layer before each classifier, or none.
        """
        has_phases = any(layer.include for layer in self._definition.layers)
        programs = []
        for phase in (TRAIN, TEST) if trains and has_phases else (TEST,):
            graph = Graph(self._definition, phase)
            self._adapt_classifiers(graph, classes, dropout)
            programs.append(self._program(graph, outputs_of(graph)))
        return programs[0], programs[-1]

    def _adapt_classifiers(self, graph: Graph, classes: int, ratios: Sequence[float]) -> None:
        for position, logits in enumerate(graph.logits):
            if not (nodes := graph.classifier(logits)):
                continue
            learned_parameter(nodes[0]).weight_filler.SetInParent()  # zeros do for a classifier
            if classes:
                learned_parameter(nodes[0]).num_output = classes
            if ratios:
                before = graph.chain(nodes[0].inputs[0])
                if not before or before[0].layer.type != "Dropout":
                    raise self._fault(nodes[0], "reads no Dropout layer: leave dropout out")
                before[0].layer.dropout_param.dropout_ratio = ratios[position]

    def _program(self, graph: Graph, outputs: Mapping[str, int]) -> Program:
        shapes: dict[int, Shape] = {0: (self._definition.input.channels, self._size, self._size)}
        paths = {}
        classifying = {node for logits in graph.logits for node in graph.classifier(logits)}
        trained = set(graph.needed_for(graph.logits, by_gradients=True))
        for node in graph.needed_for(outputs.values()):
            inputs = [shapes[value] for value in node.inputs]
            try:
                module = build_layer(node.layer, inputs)
                shapes |= zip(node.outputs, _shapes_from(node, module, inputs), strict=True)
                paths[node] = self._place(graph, node, module, node in classifying, node in trained)
            except ValueError as error:
                raise self._fault(node, str(error)) from None
        maps = {value for value, shape in shapes.items() if len(shape) == 3 and max(shape[1:]) > 1}
        return Program(graph, outputs, paths, self._root, maps)

    def _place(
        self, graph: Graph, node: Node, module: nn.Module, classifies: bool, is_trained: bool
    ) -> str:
        layer = node.layer
        names = [name for name, _ in module.named_parameters()]
        if len(layer.param) > (3 if isinstance(module, BatchNorm) else len(names)):
            raise ValueError("has more param entries than blobs")
        if len(layer.propagate_down) not in (0, len(layer.bottom)):
            raise ValueError("needs a propagate_down for each bottom, or none")
        if not module.state_dict():
            return _add_module(self._root, self._path_of(layer.name), module)
        if layer.name in self.learned:
            return self._share(graph, node, module)
        for shared in filter(None, (each.name for each in layer.param)):
            if (owner := self._param_owners.setdefault(shared, layer.name)) != layer.name:
                raise ValueError(f"shares weights with {owner!r}, which is not supported")
        stated = [(each.lr_mult, each.decay_mult) for each in layer.param] + [(1, 1)] * len(names)
        rates = {name: stated[i] if is_trained else (0, 0) for i, name in enumerate(names)}
        path = _add_module(self._root, self._path_of(layer.name), module)
        transposed = layer.inner_product_param.transpose
        self.learned[layer.name] = LearnedLayer(layer.name, path, rates, transposed, classifies)
        self._first[layer.name] = graph, node
        return path

    def _share(self, graph: Graph, node: Node, module: nn.Module) -> str:
        """Return the path of the TRAIN module of this name, which TEST uses too."""
        path = self.learned[node.layer.name].path
        earlier_graph, earlier = self._first[node.layer.name]
        if earlier_graph is graph:
            raise ValueError("has the name of an earlier layer with weights: rename one")
        if _outline(earlier, self._root.get_submodule(path)) != _outline(node, module):
            raise ValueError("differs between TRAIN and TEST, which is not supported")
        return path

    def _fault(self, node: Node, cause: str) -> UserError:
        stated = self._definition.input.crop
        hint = "" if stated in (None, self._size) else f" It is made for views.crop = {stated}."
        layer = f"the {node.layer.type} layer {node.layer.name!r}"
        return UserError(f"{self._definition.source}: {layer} {cause}.{hint}")


def _outline(node: Node, module: nn.Module) -> tuple[Any, ...]:
    """The type, settings and shapes that TRAIN and TEST must share to use one module."""
    shapes = [value.shape for value in module.state_dict().values()]
    settings = module.eps if isinstance(module, BatchNorm) else repr(module)
    return node.layer.type, settings, shapes


def _shapes_from(node: Node, module: nn.Module, inputs: Iterable[Shape]) -> list[Shape]:
    """The shapes of the results. An empty batch costs no arithmetic."""
    blanks = [torch.zeros(0, *shape) for shape in inputs]
    try:
        with torch.no_grad():
            results = module.eval()(
                *([blanks[0].flatten(1)] if node.layer.type == "InnerProduct" else blanks)
            )
    except RuntimeError:
        given = [list(x.shape[1:]) for x in blanks]
        raise ValueError(f"does not fit its bottom(s), {given}") from None
    module.train()
    shapes = [tuple(x.shape[1:]) for x in ([results] if isinstance(results, Tensor) else results)]
    if len(shapes) != len(node.outputs):
        raise ValueError(f"makes {len(shapes)} blob(s), and has {len(node.outputs)} top(s)")
    return shapes


def _add_module(parent: nn.Module, path: str, module: nn.Module) -> str:
    """Add `module` at `path`, or under a longer name if that is taken. Returns its path."""
    *groups, name = path.split(".")
    for group in groups:
        if not hasattr(parent, group):
            parent.add_module(group, nn.Module())
        parent = getattr(parent, group)
    while not name or hasattr(parent, name):
        name += "_"
    parent.add_module(name, module)
    return ".".join([*groups, name])
