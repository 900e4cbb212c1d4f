"""The fast path for inference: folded weights, the best number format, compiled if that pays."""

import copy
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema import DType, Views
from pipeline.data.transforms import cut_views, to_rgb
from pipeline.inference import rewrites
from pipeline.inference.compiling import Compiled, compiling_pays, count_flops
from pipeline.models.base import Net, Outputs, Windows
from pipeline.runtime import matmul
from pipeline.runtime.device import (
    autocast,
    channels_last,
    exact_cudnn,
    fused_attention_pays,
    to_device,
)
from pipeline.runtime.errors import UserError


def batch_size_for(views: Views, device: torch.device) -> int:
    """Images a batch for `views` on `device`. On a CPU, few crops keep activations in cache."""
    crops = 4 if device.type == "cpu" else 160
    return max(1, crops // (3 if views.dense else views.count))


class Engine:
    """A copy of a net, rewritten for speed. Several threads may call it at once.

    Args:
        net: the net, which is left as it is.
        views: the crops to cut from each resized image.
        dtype: the number format to compute in.
        device: where to compute.
    """

    def __init__(self, net: Net, views: Views, dtype: DType, device: torch.device) -> None:
        net = copy.deepcopy(net).eval().requires_grad_(False)
        rewrites.fold_batch_norms(net)
        rewrites.round_weights(net, getattr(torch, dtype))
        if device.type == "cpu" and matmul.PAYS:
            rewrites.avoid_mkl(net)
        if not fused_attention_pays(device, dtype):
            net.unfuse_attention()
        self._multi_crop = channels_last(MultiCrop(net, views), device)
        self._dtype, self._device, self._side = dtype, device, views.resize
        self._compiled: Compiled | None = None
        self._compiled_batch = 0

    def flops_per_image(self) -> int:
        """The floating-point operations of all the views of one image."""
        return count_flops(lambda: self([np.zeros((self._side, self._side, 3), np.uint8)]))

    def should_compile(self, n_images: int) -> bool:
        """Whether a job of `n_images` repays compiling."""
        return compiling_pays(n_images * self.flops_per_image(), self._device)

    def compile(self, batch_size: int) -> None:
        """Compile at the next call from a one-core worker, for batches of up to `batch_size`."""
        if self._compiled is None:
            self._compiled, self._compiled_batch = Compiled(self._multi_crop), batch_size

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        """`images`, each uint8 [side, side, 3], to float32 [n, views, dim] outputs on the CPU."""
        # Compiled code serves one core and one shape, so a short batch is padded.
        compiled = self._compiled if torch.get_num_threads() == 1 else None
        padding = self._compiled_batch - len(images) if compiled else 0
        padded = [*images, *[images[0]] * padding]
        batch = to_device(torch.from_numpy(np.stack(padded)), self._device)
        with torch.no_grad(), exact_cudnn(self._device), autocast(self._device, self._dtype):
            outputs = (compiled or self._multi_crop)(batch)
        # A class token is a view of all the tokens: the copy lets them go.
        return {name: value[: len(images)].to("cpu", copy=True) for name, value in outputs.items()}


class MultiCrop(nn.Module):
    """`net` on the `views` of uint8 images [n, side, side, 3]: float32 outputs [n, views, dim]."""

    def __init__(self, net: Net, views: Views) -> None:
        super().__init__()
        if views.dense and not net.is_convolutional:
            raise UserError(f"views.dense needs a CNN, and {net.config.arch} is not one.")
        self.net, self.views = net, views
        self.windows = Windows(views.resize, views.crop) if views.dense else None

    def forward(self, images: Tensor) -> Outputs:
        """uint8 `images` [n, side, side, 3] to float32 [n, views, dim] by output."""
        outputs = self.net(to_rgb(cut_views(images, self.views)), self.windows)
        return {
            name: value.float().unflatten(0, (-1, self.views.count))
            for name, value in outputs.items()
            if value.ndim == 2
        }
