"""Fitting a net's new classifiers on its features, as linear probes (LP-FT, arXiv 2202.10054).

Each is a linear discriminant of its input, averaged over space:

    W = t M (S + s v I + 2 gamma D)^-1        b = -diag(W M') / 2

M holds the class means, S is the covariance within classes, and v is its mean variance. D is the
mean outer product of the differences between neighbouring cells, so that tr(W D W') / classes is
FOSNet's scene coherence loss. The shrinkage s and the factor t minimise the cross-validated
cross-entropy plus gamma times that loss. docs/accuracy.md compares it with a logistic regression.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.nets.base import Net, Outputs, Windows, pool
from pipeline.runtime import DType
from pipeline.runtime.device import autocast
from pipeline.training.loader import TrainLoader
from pipeline.training.losses import classification, classifier_logits

PROBE_ROWS = 20_000  # as many as SUN397 trains on; it bounds the time and the memory
CELL_ROWS = 200  # enough images to estimate D
FOLDS = 5
SHRINKAGES = (0.01, 0.03, 0.1, 0.3, 1, 3, 10)
FACTORS = [1.4**power for power in range(-16, 5)]

Batches = Iterable[tuple[Tensor, Tensor]]


class LinearProbes:
    """The new classifiers of a net, and the passes over a run's images that fit them in place.

    Args:
        net: the net, as `load_pretrained` gave it.
        loader: its training and validation images.
        gamma: the weight of the scene coherence loss.
        dtype: the number format to run the net in.

    Attributes:
        layers: the linear layers and 1 x 1 convolutions that classify, and were not loaded.
    """

    def __init__(self, net: Net, loader: TrainLoader, gamma: float, dtype: DType) -> None:
        self._net, self._loader, self._gamma, self._dtype = net, loader, gamma, dtype
        views = loader.views
        self._windows = Windows(views.resize, views.crop) if views.dense else None
        self.layers = [
            layer
            for name, layer in net.named_modules()
            if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight[0, 0].numel() == 1
            if f"{name}.bias" in net.not_loaded and net.is_classifier(f"{name}.bias")
        ]

    def fit_for_training(self) -> None:
        """Fit on what training will give the classifiers: augmented crops, after dropout."""
        self._net.train()
        self._fit(self._loader.training(self._loader.first_positions(PROBE_ROWS)), None)

    def fit_for_inference(self) -> None:
        """Fit on what inference will give them: centre crops, or the windows of dense views."""
        self._net.eval()
        self._fit(self._loader.each_once(PROBE_ROWS, bool(self._windows)), self._windows)

    def validate(self) -> tuple[float, float]:
        """The accuracy and cross-entropy of the classifiers' mean logits on validation images."""
        self._net.eval()
        batches, logits, labels = self._loader.validation(bool(self._windows)), [], []
        for outputs, batch_labels in self._run(batches, self._windows):
            mean = torch.stack(classifier_logits(outputs)).mean(0)
            logits.append(_mean_of_windows(mean, len(batch_labels)))
            labels.append(batch_labels)
        metrics = classification(torch.cat(logits), torch.cat(labels), 0)
        return metrics["accuracy"].item(), metrics["loss"].item()

    def _run(self, batches: Batches, windows: Windows | None) -> Iterator[tuple[Outputs, Tensor]]:
        for rgb, labels in batches:
            with torch.no_grad(), autocast(rgb.device, self._dtype):
                outputs = self._net(rgb, windows)
            yield outputs, labels.cpu()

    @torch.no_grad()
    def _fit(self, batches: Batches, windows: Windows | None) -> None:
        inputs: dict[nn.Module, Tensor] = {}
        means: dict[nn.Module, list[Tensor]] = defaultdict(list)
        maps: dict[nn.Module, list[Tensor]] = defaultdict(list)
        labels = []
        with ExitStack() as hooks:
            for layer in self.layers:
                hook = layer.register_forward_pre_hook(lambda m, x: inputs.update({m: x[0]}))
                hooks.enter_context(hook)
            for _, batch_labels in self._run(batches, windows):
                labels.append(batch_labels)
                for module, x in inputs.items():
                    means[module].append(_mean_of_windows(x, len(batch_labels)))
                    if x.ndim == 4 and sum(map(len, maps[module])) < CELL_ROWS:
                        maps[module].append(x.float().cpu())
        for layer in self.layers:
            x = torch.cat(means[layer]).double()
            coherence = x.new_zeros(x.shape[1], x.shape[1])
            if self._gamma:
                coherence += self._gamma * _neighbour_differences(maps[layer])
            weight, bias = _best_discriminant(x, torch.cat(labels), len(layer.weight), coherence)
            if maps[layer] and self._net.config.kind == "caffe":
                # SqueezeNet rectifies its cells' scores. A common offset changes no probability.
                bias -= min(F.conv2d(m, weight[..., None, None], bias).min() for m in maps[layer])
            layer.weight.copy_(weight.view(layer.weight.shape))
            layer.get_parameter("bias").copy_(bias)


def _mean_of_windows(x: Tensor, images: int) -> Tensor:
    """[images * windows, dim] or maps of that, averaged to float32 [images, dim] on the CPU."""
    return (pool(x) if x.ndim == 4 else x.float()).unflatten(0, (images, -1)).mean(1).cpu()


def _neighbour_differences(batches: list[Tensor]) -> Tensor:
    """D [dim, dim], from `batches` of maps [n, dim, height, width]."""
    total, pairs = torch.zeros(()), 0
    for maps in batches:
        for axis in (2, 3):
            steps = maps.diff(dim=axis).transpose(0, 1).flatten(1)
            total, pairs = total + steps @ steps.T, pairs + steps.shape[1]
    return total / max(1, pairs)


def _best_discriminant(
    x: Tensor, labels: Tensor, classes: int, coherence: Tensor
) -> tuple[Tensor, Tensor]:
    """Float32 W [classes, dim] and b [classes] for `x` [rows, dim]. `coherence` is gamma D."""
    mean, losses = x.mean(0), torch.zeros(len(SHRINKAGES), len(FACTORS))
    x, folds = x - mean, labels.argsort(stable=True).argsort() % FOLDS
    for fold in folds.unique():
        held = folds == fold
        fits = _discriminants(x[~held], labels[~held], classes, coherence, SHRINKAGES)
        for row, (weight, bias) in zip(losses, fits, strict=True):
            scores = F.linear(x[held], weight, bias).float()
            scl = (weight @ coherence * weight).sum() / classes
            for column, factor in enumerate(FACTORS):
                row[column] += F.cross_entropy(factor * scores, labels[held]) + factor**2 * scl
    shrinkage, best = divmod(int(losses.argmin()), len(FACTORS))
    [(weight, bias)] = _discriminants(x, labels, classes, coherence, [SHRINKAGES[shrinkage]])
    return (FACTORS[best] * weight).float(), (FACTORS[best] * (bias - weight @ mean)).float()


def _discriminants(
    x: Tensor, labels: Tensor, classes: int, coherence: Tensor, shrinkages: Sequence[float]
) -> Iterator[tuple[Tensor, Tensor]]:
    """W and b, with t = 1, for each of `shrinkages`."""
    counts = labels.bincount(minlength=classes).clamp(min=1)
    means = x.new_zeros(classes, x.shape[1]).index_add_(0, labels, x) / counts[:, None]
    residuals = x - means[labels]
    within = residuals.T @ residuals / len(x)
    # With one image a class, there is no variance within classes.
    variance = within.diag().mean().clamp(min=1e-2 * x.square().mean() + 1e-12)
    values, vectors = torch.linalg.eigh(within + 2 * coherence)
    rotated = means @ vectors
    for shrinkage in shrinkages:
        weight = rotated / (values + shrinkage * variance) @ vectors.T
        yield weight, -(weight * means).sum(1) / 2
