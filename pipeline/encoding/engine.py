"""The fast path for inference: folded weights, the best number format, compiled if that pays."""

import copy
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.config.schema import DType, Views
from pipeline.encoding import rewrites
from pipeline.encoding.compiling import compile_net, compiled_is_faster, compiling_pays, count_flops
from pipeline.nets.base import Net, Outputs, Windows, cut_views, to_rgb
from pipeline.runtime import matmul
from pipeline.runtime.device import (
    autocast,
    channels_last,
    fused_attention_pays,
    to_device,
    using_device,
)
from pipeline.runtime.errors import UserError


def batch_size_for(views: Views, device: torch.device) -> int:
    """The number of images in a batch. On a CPU, a few crops keep the activations in cache."""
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
        self._multi_crop = MultiCrop(net, views)
        if rewrites.channels_last_pays(device):
            with using_device(device):
                channels_last(self._multi_crop, device)
        else:
            rewrites.channels_first(net)
        self._views, self._dtype, self._device = views, dtype, device
        self._batch_size = batch_size_for(views, device)
        self._compiled: Callable[[Tensor], Outputs] | None = None

    def flops_per_image(self) -> int:
        """The floating-point operations of all the views of one image."""
        return count_flops(lambda: self._run(self._multi_crop, self._blank(1)))

    def expect(self, n_images: int) -> bool:
        """Compile the net if a job of `n_images` repays that. Return whether it is compiled."""
        can_gain = self._compiled is None and compiled_is_faster(self._multi_crop.net, self._device)
        if can_gain and compiling_pays(n_images * self.flops_per_image()):
            batch = self._blank(self._batch_size)
            self._compiled = compile_net(self._multi_crop, batch, self._dtype)
        return self._compiled not in (None, self._multi_crop)

    def __call__(self, images: Sequence[np.ndarray]) -> Outputs:
        """`images`, each uint8 [side, side, 3], to float32 [n, views, dim] outputs on the CPU."""
        # Compiled code serves one core and one shape, so a short batch is padded.
        fits = torch.get_num_threads() == 1 and len(images) <= self._batch_size
        if fits and self._compiled is not None:
            padded = np.stack([*images, *[images[0]] * (self._batch_size - len(images))])
            outputs = self._run(self._compiled, torch.from_numpy(padded))
            return {name: value[: len(images)] for name, value in outputs.items()}
        return self._run(self._multi_crop, torch.from_numpy(np.stack(images)))

    def _run(self, module: Callable[[Tensor], Outputs], batch: Tensor) -> Outputs:
        with torch.no_grad(), using_device(self._device), autocast(self._device, self._dtype):
            outputs = module(to_device(batch, self._device))
            # A class token is a view of all the tokens: the copy lets them go.
            return {name: value.to("cpu", copy=True) for name, value in outputs.items()}

    def _blank(self, n_images: int) -> Tensor:
        return torch.zeros(n_images, self._views.resize, self._views.resize, 3, dtype=torch.uint8)


@torch.no_grad()
def try_views(net: Net, views: Views) -> Outputs:
    """The outputs of `net` for one blank crop, each [n, dim]. Unfit `views` are refused."""
    if not views.dense:
        return net(torch.zeros(1, 3, views.crop, views.crop))
    windows = MultiCrop(net, views).windows
    try:
        return net(torch.zeros(1, 3, views.resize, views.resize), windows)
    except RuntimeError as error:  # as where HRNet and DLA add maps of different strides
        raise UserError(
            f"views.dense gives {net.config.arch} images of {views.resize} pixels, which it cannot "
            "take: make views.resize a multiple of 32, or set views.dense = false."
        ) from error


class MultiCrop(nn.Module):
    """`net` on the `views` of uint8 images [n, side, side, 3]: float32 outputs [n, views, dim]."""

    mean_offsets: Tensor | None

    def __init__(self, net: Net, views: Views) -> None:
        super().__init__()
        if views.dense and not net.is_convolutional:
            raise UserError(f"views.dense needs a CNN, and {net.config.arch} is not one.")
        self.net, self.views = net, views
        self.windows = Windows(views.resize, views.crop) if views.dense else None
        self.register_buffer("mean_offsets", net.mean_offsets(views.resize), persistent=False)

    def forward(self, images: Tensor) -> Outputs:
        """uint8 `images` [n, side, side, 3] to float32 [n, views, dim] by output."""
        if self.mean_offsets is not None:  # Caffe subtracts its mean image before it crops
            images = images - self.mean_offsets
        outputs = self.net(to_rgb(cut_views(images, self.views)), self.windows)
        return {
            name: value.float().unflatten(0, (-1, self.views.count))
            for name, value in outputs.items()
            if value.ndim == 2
        }
