"""Layers exchanged for faster or more exact ones. The net cannot be trained or saved after."""

import platform
from collections.abc import Mapping
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from pipeline.nets.base import Net
from pipeline.runtime.device import describe_processor

ZEN_5 = 26  # its "cpu family"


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
