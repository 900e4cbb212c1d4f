"""From a batch of resized images to the tensors that a net takes."""

import torch
from torch import Tensor

from pipeline.config.schema import Views
from pipeline.images.transforms import corners


def to_rgb(pixels: Tensor) -> Tensor:
    """[n, height, width, 3] in 0..255 to [n, 3, height, width] in 0..1, channels last in memory."""
    return pixels.permute(0, 3, 1, 2).float() / 255


def cut_views(images: Tensor, views: Views) -> Tensor:
    """[n, side, side, 3] to [n * passes, crop, crop, 3]. Dense views pass whole images."""
    chosen = corners(views)[-1:] if views.count < 10 else corners(views)
    crops = [images[:, top : top + views.crop, left : left + views.crop] for top, left in chosen]
    if views.dense:
        crops = [images]
    if views.count > 1:
        crops += [crop.flip(2) for crop in crops]
    return torch.stack(crops, dim=1).flatten(0, 1)
