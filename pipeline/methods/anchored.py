"""A linear probe that starts from SigLIP's zero-shot classifier."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.config.registry import register_head
from pipeline.config.schema import HeadSettings
from pipeline.heads.base import Features, Head
from pipeline.heads.calibration import fit_temperature
from pipeline.heads.table import FitData
from pipeline.models.siglip_text import logit_scale, prompt, text_vectors


@register_head("anchored")
class AnchoredProbe(Head):
    """Logistic regression whose weights are pulled towards the class names' text vectors.

    Args:
        settings: the first of `inputs` is a SigLIP 2 net's `feature`.
        widths: the length of each input.
        n_classes: the number of classes.
    """

    def __init__(self, settings: HeadSettings, widths: Sequence[int], n_classes: int) -> None:
        super().__init__(settings.inputs)
        self.linear = nn.Linear(sum(widths), n_classes)

    def vectors(self, features: Features) -> Tensor:
        """The views' mean of each input at unit length, side by side: [batch, sum of widths]."""
        return torch.cat([F.normalize(features[name].mean(1), dim=1) for name in self.inputs], 1)

    def forward(self, features: Features) -> Tensor:
        return self.linear(self.vectors(features))

    def fit(self, data: FitData) -> None:
        repository = data.recipe.nets[self.inputs[0].partition(".")[0]].arch
        texts = logit_scale(repository) * text_vectors(repository, [*map(prompt, data.classes)])
        x, labels = data.train.apply(self.vectors, self.inputs), torch.from_numpy(data.train.labels)
        anchor = F.pad(texts, (0, x.shape[1] - texts.shape[1]))
        anchor /= max(1, fit_temperature(x @ anchor.T, labels)[0])
        mean, offsets = x.mean(0), x @ anchor.T
        centred = F.pad(5 * (x - mean), (0, 1), value=1)
        change = torch.zeros(len(anchor), centred.shape[1], requires_grad=True)
        optimizer = torch.optim.LBFGS([change], max_iter=50, line_search_fn="strong_wolfe")

        def loss() -> Tensor:
            optimizer.zero_grad()
            fit = F.cross_entropy(offsets + centred @ change.T, labels, reduction="sum")
            total = fit + change.square().sum()
            total.backward()
            return total

        optimizer.step(loss)
        weight, bias = 5 * change.detach()[:, :-1], change.detach()[:, -1]
        self.linear.load_state_dict({"weight": anchor + weight, "bias": bias - weight @ mean})
