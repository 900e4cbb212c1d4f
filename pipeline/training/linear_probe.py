"""Starting a net's new classifiers from a linear probe (LP-FT, arXiv 2202.10054).

A random classifier sends noise into pretrained layers, and a short schedule ends before it has
converged. So each new one is first fitted on the frozen net, by minimising

    mean cross-entropy(W z + b) + DECAY * dim / (2 rows) * |W|^2 + gamma * tr(W D W') / classes

where z is its input, averaged over space and standardised. D is the mean outer product of the
differences between neighbouring cells of that input, so the last term is FOSNet's Eq. 1.
"""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.nets.base import Net
from pipeline.runtime import DType
from pipeline.runtime.device import autocast

PROBE_ROWS = 20_000  # as many as SUN397 trains on; it bounds the time and the memory
NORM_ROWS = 400  # enough images for the statistics of batch norm
CELL_ROWS = 200  # and for D
DECAY = 0.01  # chosen by the cross-validation in docs/accuracy.md

Classifier = nn.Linear | nn.Conv2d


def new_classifiers(net: Net) -> list[Classifier]:
    """The linear layers and 1 x 1 convolutions of `net` that classify, and were not loaded."""
    return [
        layer
        for name, layer in net.named_modules()
        if isinstance(layer, Classifier) and layer.weight[0, 0].numel() == 1
        if f"{name}.weight" in net.not_loaded and net.is_classifier(f"{name}.weight")
    ]


@torch.no_grad()
def fit_linear_probes(
    net: Net, batches: Iterable[tuple[Tensor, Tensor]], gamma: float, dtype: DType
) -> None:
    """Fit the `new_classifiers` of `net` in place.

    Args:
        net: the net, which is left in evaluation mode.
        batches: RGB [n, 3, crop, crop] and labels [n].
        gamma: the weight of the scene coherence loss.
        dtype: the number format to run the net in.
    """
    means: dict[nn.Module, list[Tensor]] = defaultdict(list)
    maps: dict[nn.Module, list[Tensor]] = defaultdict(list)
    labels = []

    def collect(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        x = inputs[0].float()
        means[layer].append(x.mean((2, 3)) if x.ndim == 4 else x)
        if x.ndim == 4 and sum(map(len, maps[layer])) < CELL_ROWS:
            maps[layer].append(x)

    with ExitStack() as hooks:
        for layer in (layers := new_classifiers(net.eval())):
            hooks.enter_context(layer.register_forward_pre_hook(collect))
        for rgb, batch_labels in batches:
            with autocast(rgb.device, dtype):
                net(rgb)
            labels.append(batch_labels)
    for layer in layers:
        x = torch.cat(means[layer])
        coherence = gamma * _neighbour_differences(maps[layer]) if gamma else None
        weight, bias = _logistic(x, torch.cat(labels), layer, coherence)
        if maps[layer] and net.config.kind == "caffe":
            # SqueezeNet rectifies its cells' scores. A common offset changes no probability.
            bias -= min(F.conv2d(m, weight[..., None, None], bias).min() for m in maps[layer])
        layer.weight.copy_(weight.view(layer.weight.shape))
        if layer.bias is not None:
            layer.bias.copy_(bias)


def _neighbour_differences(batches: list[Tensor]) -> Tensor:
    """D [dim, dim], from `batches` of maps [n, dim, height, width]."""
    total, pairs = torch.zeros((), device=batches[0].device), 0
    for maps in batches:
        for axis in (2, 3):
            steps = maps.diff(dim=axis).transpose(0, 1).flatten(1)
            total, pairs = total + steps @ steps.T, pairs + steps.shape[1]
    return total / max(1, pairs)


def _logistic(
    x: Tensor, labels: Tensor, layer: Classifier, coherence: Tensor | None
) -> tuple[Tensor, Tensor]:
    """W [classes, dim] and b [classes] for `x` [rows, dim] as it is; `coherence` is gamma D."""
    (rows, dim), classes = x.shape, len(layer.weight)
    mean = x.mean(0) * (layer.bias is not None)
    variance = (x - mean).square().mean(0)
    scale = (variance + variance.mean() + 1e-12).rsqrt()  # a nearly dead channel stays small
    z = (x - mean) * scale
    weight, bias = (x.new_zeros(shape, requires_grad=True) for shape in ((classes, dim), classes))
    fitted = [weight] if layer.bias is None else [weight, bias]
    optimizer = torch.optim.LBFGS(fitted, max_iter=100, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = F.cross_entropy(F.linear(z, weight, bias), labels)
        total = total + DECAY * dim / (2 * rows) * weight.square().sum()
        if coherence is not None:
            total = total + ((weight * scale) @ coherence * (weight * scale)).sum() / classes
        total.backward()
        return total

    optimizer.step(loss)
    return weight * scale, bias - (weight * scale) @ mean
