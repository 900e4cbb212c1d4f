"""The fast path for inference: folded weights, the best number format, compiled if that pays.

Layers are exchanged for faster or more exact ones, in a copy that cannot be trained or saved.
"""

import copy
import math
import os
import platform
import shutil
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from pipeline.config.schema import DType, Views
from pipeline.nets.base import Net, Outputs, Windows, cut_views, to_rgb
from pipeline.runtime.console import log, quiet_loggers
from pipeline.runtime.device import (
    CPU,
    autocast,
    channels_last,
    describe_processor,
    fused_attention_pays,
    to_device,
    using_device,
)
from pipeline.runtime.errors import UserError
from pipeline.runtime.threads import thread_per_core

# Four to ten minutes of work for a core: compiling takes about one, and saves 10 to 25%
# (`make bench ARGS=variants`). Work is counted and not timed, so a job always makes one choice.
BREAK_EVEN_FLOPS_A_CORE = 4e13
INDUCTOR = {
    "freezing": True,
    "cpp_wrapper": True,  # it releases the GIL, so that each core can run its own batch
    "compile_threads": 1,  # worker processes would outlive a killed job
    "cpp_cache_precompile_headers": False,  # they go to a folder in /tmp that others can write
}
_compiling = threading.Lock()  # Inductor's settings belong to the process, so one net at a time
ZEN_5 = 26  # its "cpu family"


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
        fold_batch_norms(net)
        round_weights(net, getattr(torch, dtype))
        if device.type == "cpu" and ONEDNN_PAYS:
            avoid_mkl(net)
        if not fused_attention_pays(device, dtype):
            net.unfuse_attention()
        self._multi_crop = MultiCrop(net, views)
        if channels_last_pays(device):
            with using_device(device):
                channels_last(self._multi_crop, device)
        else:
            channels_first(net)
        self._views, self._dtype, self._device = views, dtype, device
        self._batch_size = batch_size_for(views, device)
        self._compiled: Callable[[Tensor], Outputs] | None = None
        self._tried_compiling = False

    def flops_per_image(self) -> int:
        """The floating-point operations in the products and convolutions of one image's views."""
        from torch.utils.flop_counter import FlopCounterMode  # it imports triton

        def convolution(_input: Any, weight: Any, *_: Any, out_shape: Any, **__: Any) -> int:
            return 2 * math.prod(out_shape) * math.prod(weight[1:])

        def attention(query: Any, key: Any, *_: Any, **__: Any) -> int:
            return 4 * math.prod(query) * key[-2]

        unlisted = {
            torch.ops.aten.mkldnn_convolution: convolution,
            torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: attention,
        }
        with FlopCounterMode(display=False, custom_mapping=unlisted) as counter:
            self._run(self._multi_crop, self._blank(1))
        return counter.get_total_flops()

    def compiling_pays(self, n_images: int) -> bool:
        """Whether a job of `n_images` repays compiling the net, and there is a compiler."""
        # With AVX2, a transformer is no faster: nearly all its time goes to matrix products.
        capability, net = torch.backends.cpu.get_cpu_capability(), self._multi_crop.net
        gains = capability == "AVX512" or (capability == "AVX2" and net.is_convolutional)
        if not (
            self._device.type == "cpu" and gains and shutil.which(os.environ.get("CXX", "g++"))
        ):
            return False
        return n_images * self.flops_per_image() > BREAK_EVEN_FLOPS_A_CORE * torch.get_num_threads()

    def expect(self, n_images: int) -> bool:
        """Compile the net if a job of `n_images` repays that. Return whether it is compiled."""
        if not self._tried_compiling and self.compiling_pays(n_images):
            self._tried_compiling = True
            log("Compiling the net, which can take a minute or two.")
            try:
                # oneDNN lays the weights out for the number of threads that asks.
                with _compiling, thread_per_core() as one_core:
                    self._compiled = one_core.submit(self._compile).result()
            except Exception as error:  # a fault of the net itself comes again without compiling
                reason = getattr(error, "strerror", None) or type(error).__name__
                log(f"Compiling failed ({reason}); going on without it.")
        return self._compiled is not None

    def _compile(self) -> Callable[[Tensor], Outputs]:
        from torch._inductor import config  # freezing has no effect among torch.compile's options

        # torch runs code from its cache, which by default has a name in /tmp that anyone can take.
        status = (cache := Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])).stat()
        if status.st_uid != os.getuid() or status.st_mode & 0o002:
            raise OSError(0, f"other users can change {cache}: set TORCHINDUCTOR_CACHE_DIR")
        # Tracing swaps a module's weights, which other threads may be using.
        module, batch = copy.deepcopy(self._multi_crop), self._blank(self._batch_size)
        with (
            config.patch(INDUCTOR),
            quiet_loggers("torch.utils.cpp_extension"),  # it looks for CUDA
            warnings.catch_warnings(action="ignore"),  # of torch, about its own code
            torch.no_grad(),
            autocast(CPU, self._dtype),
        ):
            # Exporting first gives one graph, which depends on no thread's Python state.
            graph = torch.export.export(module, (batch,), strict=False).module()
            (compiled := torch.compile(graph, dynamic=False))(batch)
        return compiled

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


def fold_batch_norms(net: Net) -> None:
    """Merge each batch norm of `net` into the convolution before it, where the net allows that."""
    net.fuse_layers()
    if not net.has_foldable_norms:
        return
    for parent in list(net.modules()):
        for (conv_name, conv), (norm_name, norm) in pairwise(list(parent.named_children())):
            if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())


def round_weights(net: Net, dtype: torch.dtype) -> None:
    """Convert the weights of `net` to `dtype` once, which autocast would do at every batch.

    With bfloat16, the net's `fp32_layers` stay in float32.
    """
    fp32_layers = net.fp32_layers() if dtype == torch.bfloat16 else []
    exact = {module for name in fp32_layers for module in net.get_submodule(name).modules()}
    for module in net.modules():
        if isinstance(module, nn.Conv2d | nn.Linear) and module not in exact:
            module.to(dtype)
    for name in fp32_layers:
        result = dtype if name == fp32_layers[-1] else torch.float32
        net.set_submodule(name, _InFloat32(net.get_submodule(name), result))


class _InFloat32(nn.Module):
    def __init__(self, layer: nn.Module, result: torch.dtype) -> None:
        super().__init__()
        self.layer, self.result = layer, result

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            return self.layer(x.float()).to(self.result)


def channels_last_pays(device: torch.device) -> bool:
    """False on x86 without AVX2, where oneDNN takes up to 37% longer in that layout."""
    is_x86 = device.type == "cpu" and platform.machine() == "x86_64"
    return not is_x86 or torch.backends.cpu.get_cpu_capability() != "DEFAULT"


def channels_first(net: Net) -> None:
    """Make `net` compute in torch's usual layout, whatever that of its input."""
    net.to(memory_format=torch.contiguous_format)
    net.register_forward_pre_hook(lambda _, inputs: (inputs[0].contiguous(), *inputs[1:]))


def onednn_pays(processor: Mapping[str, str], capability: str) -> bool:
    """Whether oneDNN beats MKL on this `processor`, of which torch uses the `capability`.

    torch gives plain products to MKL, which leaves AVX-512 unused on AMD processors. Zen 5 is the
    first whose AVX-512 is faster than its AVX2, and there MKL has half of oneDNN's speed. With AVX2
    or less, oneDNN gains nothing, and is up to 9% slower.
    """
    is_amd = processor.get("vendor_id") == "AuthenticAMD"
    return capability == "AVX512" and is_amd and int(processor["cpu family"]) >= ZEN_5


ONEDNN_PAYS = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and onednn_pays(describe_processor(), torch.backends.cpu.get_cpu_capability())
)


def avoid_mkl(net: nn.Module) -> None:
    """Send the float32 linear layers and 1 x 1 convolutions of `net` to oneDNN."""
    for module in net.modules():
        if type(module) is nn.Linear and module.weight.dtype == torch.float32:
            module.__class__ = _OneDnnLinear
        elif _is_pointwise(module) and module.weight.dtype == torch.float32:
            module.__class__ = _OneDnnPointwise


def _is_pointwise(module: nn.Module) -> bool:
    if type(module) is not nn.Conv2d:
        return False
    return (module.kernel_size, module.stride, module.padding) == ((1, 1), (1, 1), (0, 0))


def pointwise(x: Tensor, weight: Tensor, bias: Tensor | None = None, groups: int = 1) -> Tensor:
    """A 1 x 1 convolution of `x` [n, inputs, h, w] with `weight` [outputs, inputs / groups, 1, 1].

    oneDNN is asked for by name, as on one thread torch would use MKL for this as well.
    """
    if torch.compiler.is_compiling():  # the compiler picks oneDNN for any convolution
        return F.conv2d(x, weight, bias, groups=groups)
    return torch.mkldnn_convolution(x, weight, bias, (0, 0), (1, 1), (1, 1), groups)


class _OneDnnPointwise(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return pointwise(x, self.weight, self.bias, self.groups)


class _OneDnnLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        row_of_pixels = x.reshape(1, 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        y = pointwise(row_of_pixels, self.weight[..., None, None], self.bias)
        return y.permute(0, 2, 3, 1).reshape(*x.shape[:-1], self.out_features)
