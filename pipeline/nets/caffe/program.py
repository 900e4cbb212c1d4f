"""A graph as a list of steps over torch modules, and the rewrites that make it faster."""

from collections import Counter
from collections.abc import Callable, Mapping, Set
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import Tensor, nn

from pipeline.nets.caffe.graph import Graph, Node, stopped_gradients
from pipeline.nets.caffe.layers import Affine, BatchNorm

# These make a new tensor, and do not need it to compute their gradients.
_OVERWRITABLE = {"Convolution", "InnerProduct", "BatchNorm", "Scale", "Eltwise", "Concat", "Axpy"}


@dataclass(eq=False)
class Step:
    """One layer's work.

    Attributes:
        path: the dotted name of its module. It is looked up at each pass, as it may be exchanged.
        kind: the layer's type.
        inputs, outputs: the numbers of values.
        detached: the positions of the inputs that get no gradient in training.
        cuts: whether the dense views' windows are cut from its input.
        scale: the path of the Scale layer that a BatchNorm applies in the same pass, if any.
        last_uses: the values that nothing needs after it.
    """

    path: str
    kind: str
    inputs: list[int]
    outputs: list[int]
    detached: list[int]
    cuts: bool
    scale: str = ""
    last_uses: list[int] = field(default_factory=list)


class Program:
    """The steps that compute some values of a graph. It holds no module and no state of a pass.

    Args:
        graph: the layers.
        outputs: the values to compute, by name.
        paths: where `root` has the module of each node that they need.
        root: holds the modules.
        maps: the values that have more than one cell.
    """

    def __init__(
        self,
        graph: Graph,
        outputs: Mapping[str, int],
        paths: Mapping[Node, str],
        root: nn.Module,
        maps: Set[int],
    ) -> None:
        self.outputs = dict(outputs)
        heads = {name: graph.start_of_head(value) for name, value in outputs.items()}
        self._cut_at_end = {name for name, head in heads.items() if head is None}
        self._last_maps: set[int] = set()
        for name, head in heads.items():
            upstream = graph.needed_for(head.inputs if head else [outputs[name]])
            made = [node.outputs[0] for node in upstream if len(node.outputs) == 1]
            self._last_maps.update([value for value in made if value in maps][-1:])
        self.steps = [
            Step(
                paths[node],
                node.layer.type,
                list(node.inputs),
                list(node.outputs),
                stopped_gradients(node),
                cuts=node in heads.values(),
            )
            for node in graph.needed_for(outputs.values())
        ]
        self._scale_in_batch_norm(root)
        for before, step in self._sole_readers():
            relu = root.get_submodule(step.path)
            if before.kind in _OVERWRITABLE and isinstance(relu, nn.ReLU | nn.LeakyReLU):
                relu.inplace = getattr(relu, "negative_slope", 0) >= 0
        self._note_last_uses()

    def run(
        self, root: nn.Module, image: Tensor, cut: Callable[[Tensor], Tensor] | None = None
    ) -> dict[str, Tensor]:
        """The outputs for `image` [n, channels, height, width], by the modules of `root`.

        `cut` takes windows from the last map of each output, and so makes several rows of one.
        """
        values = {0: image}
        for step in self.steps:
            inputs = [values[value] for value in step.inputs]
            for position in step.detached if root.training else ():
                inputs[position] = inputs[position].detach()
            if cut and step.cuts:
                inputs = [cut(inputs[0])]
            if step.kind == "InnerProduct":
                inputs = [inputs[0].flatten(1)]
            if step.scale:
                inputs += attrgetter(step.scale)(root).parameters()
            # The checks of `get_submodule` cost more than a small layer does.
            results = attrgetter(step.path)(root)(*inputs)
            for position, value in enumerate(step.outputs):
                values[value] = results if isinstance(results, Tensor) else results[position]
            for value in step.last_uses:
                del values[value]
        return {
            name: cut(values[value]) if cut and name in self._cut_at_end else values[value]
            for name, value in self.outputs.items()
        }

    def last_maps(self) -> list[str]:
        """The paths of the layers that make each output's last map, the deepest first."""
        return [step.path for step in self.steps[::-1] if step.outputs[0] in self._last_maps]

    def upstream_of(self, paths: set[str]) -> set[str]:
        """`paths`, and the paths of all the steps that those depend on."""
        found: set[str] = set()
        values: set[int] = set()
        for step in reversed(self.steps):
            if {step.path, step.scale} & paths or values.intersection(step.outputs):
                found.update((step.path, step.scale))
                values.update(step.inputs)
        return found

    @torch.no_grad()
    def fold(self, root: nn.Module) -> None:
        """Merge each BatchNorm, Scale and Bias into the layer before it, where that is linear."""
        for step in self.steps:
            if isinstance(norm := root.get_submodule(step.path), BatchNorm):
                mean, variance = norm.statistics()
                factor = (variance + norm.eps).rsqrt()
                merged = Affine(factor, -mean * factor).requires_grad_(False)
                if step.scale and isinstance(scale := root.get_submodule(step.scale), Affine):
                    _absorb(merged, scale)
                    step.scale = ""
                root.set_submodule(step.path, merged)
        # From the end, so that a Bias joins its BatchNorm before that joins its convolution.
        for before, step in self._sole_readers()[::-1]:
            first, second = root.get_submodule(before.path), root.get_submodule(step.path)
            if isinstance(second, Affine) and _absorb(first, second):
                before.outputs = step.outputs
                self.steps.remove(step)
                root.set_submodule(step.path, nn.Identity())
        self._note_last_uses()

    def _sole_readers(self) -> list[tuple[Step, Step]]:
        """The pairs of steps where only the second reads the result of the first."""
        uses = Counter(value for step in self.steps for value in step.inputs)
        uses.update(self.outputs.values())
        single = (step for step in self.steps if len(step.outputs) == 1)
        makers = {step.outputs[0]: step for step in single if uses[step.outputs[0]] == 1}
        return [
            (makers[step.inputs[0]], step)
            for step in self.steps
            if len(step.inputs) == 1 and step.inputs[0] in makers
            if not (step.detached or step.cuts)
        ]

    def _scale_in_batch_norm(self, root: nn.Module) -> None:
        """Let torch's batch norm apply the Scale after it, which saves four passes over a map."""
        for before, step in self._sole_readers():
            norm, scale = root.get_submodule(before.path), root.get_submodule(step.path)
            weight = getattr(scale, "weight", None)
            is_pair = isinstance(norm, BatchNorm) and step.kind == "Scale"
            if is_pair and weight is not None and len(weight) == norm.num_features:
                before.scale, before.outputs = step.path, step.outputs
                self.steps.remove(step)

    def _note_last_uses(self) -> None:
        later = set(self.outputs.values())
        for step in reversed(self.steps):
            step.last_uses = sorted(set(step.inputs) - later)
            later.update(step.inputs)


def _absorb(first: nn.Module, second: Affine) -> bool:
    """Make `first` compute `second` of its own result, if it can."""
    if not isinstance(first, nn.Conv2d | nn.Linear | Affine) or first.weight is None:
        return False
    weight, bias = first.weight.data, first.weight.new_zeros(len(first.weight))
    if first.bias is not None:
        bias = first.bias.data
    if second.weight is not None:
        weight = weight * second.weight.view(-1, *[1] * (weight.ndim - 1))
        bias = bias * second.weight
    if second.bias is not None:
        bias = bias + second.bias
    first.weight, first.bias = (nn.Parameter(each, requires_grad=False) for each in (weight, bias))
    return True
