"""From a layer's message and the shapes of its inputs to a torch module.

Shapes leave out the batch. A fault raises ValueError, whose text follows the layer's name.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pipeline.nets.caffe import layers
from pipeline.nets.caffe.formats import enum_name
from pipeline.nets.caffe.layers import Affine, Function, Pair

Shape = tuple[int, ...]
MAX_WEIGHTS = 2**31 - 1  # a blob's limit in Caffe
_OPERATIONS: dict[str, Any] = {"SUM": torch.add, "PROD": torch.mul, "MAX": torch.maximum}


def build_layer(layer: Any, shapes: Sequence[Shape]) -> nn.Module:
    """The module for the `Layer` message `layer`, with its fillers' starting weights."""
    build, counts = _BUILDERS[layer.type]
    if counts and len(shapes) not in counts:
        raise ValueError(f"takes {' or '.join(map(str, counts))} bottom(s), not {len(shapes)}")
    return build(layer, *shapes)


def _filled(filler: Any, *shape: int) -> Tensor:
    if math.prod(shape) > MAX_WEIGHTS:
        raise ValueError(f"would have {math.prod(shape):,} weights, more than Caffe allows")
    tensor, other_axes = torch.empty(shape), math.prod(shape[2:])
    fan_in, fan_out = math.prod(shape[1:]), shape[0] * other_axes
    fans = {"FAN_IN": fan_in, "FAN_OUT": fan_out, "AVERAGE": (fan_in + fan_out) / 2}
    fan = fans[enum_name(filler, "variance_norm")] or 1
    match filler.type:
        case "constant":
            return tensor.fill_(filler.value)
        case "uniform":
            return tensor.uniform_(filler.min, filler.max)
        case "gaussian":
            return tensor.normal_(filler.mean, filler.std)
        case "xavier":
            return tensor.uniform_(-math.sqrt(3 / fan), math.sqrt(3 / fan))
        case "msra":
            return tensor.normal_(0, math.sqrt(2 / fan))
    raise ValueError(f"has the filler {filler.type!r}, which is not supported")


def _with_weights(module: Any, own: Any) -> nn.Module:
    """`module`, which was made on the meta device, filled as its parameter `own` says."""
    if not own.HasField("weight_filler"):
        own.weight_filler.type = "msra"  # Caffe's zeros could never be trained from scratch
    module.weight = nn.Parameter(_filled(own.weight_filler, *module.weight.shape))
    if own.bias_term:
        module.bias = nn.Parameter(_filled(own.bias_filler, own.num_output))
    return module


def _require(own: Any, **supported: Any) -> None:
    for name, value in supported.items():
        if getattr(own, name) != value:
            raise ValueError(f"has {name}: {getattr(own, name)}, and only {value} is supported")


def _require_map(shape: Shape) -> None:
    if len(shape) != 3:
        raise ValueError(f"needs a map [channels, height, width], and is given {list(shape)}")


def _axis(axis: int, shape: Shape) -> int:
    """`axis`, counted from the batch."""
    if not 0 < (position := axis if axis >= 0 else axis + len(shape) + 1) <= len(shape):
        raise ValueError(f"has axis: {axis}, which is the batch or lies outside its bottom")
    return position


def _pair(own: Any, field: str, default: int | None) -> Pair:
    """(height, width) from `field`, or from the two fields that end in _h and _w."""
    given, stem = {f.name: value for f, value in own.ListFields()}, field.removesuffix("_size")
    if f"{stem}_h" in given or f"{stem}_w" in given:
        if field in given:
            raise ValueError(f"has both {field} and {stem}_h or {stem}_w")
        values = [given.get(f"{stem}_{axis}", 0) for axis in "hw"]
    else:
        value = given.get(field, default or 0)
        values = [value] if isinstance(value, int) else list(value)
    if len(values) > 2 or (default != 0 and 0 in values):
        raise ValueError(f"needs one or two values above 0 as {field}")
    return values[0], values[-1]


def _width(own: Any) -> int:
    if not own.num_output:
        raise ValueError("has no num_output")
    _require(own, axis=1)
    return own.num_output


def _convolution(layer: Any, shape: Shape) -> nn.Module:
    own = layer.convolution_param
    _require_map(shape)
    if not own.group or shape[0] % own.group or own.num_output % own.group:
        raise ValueError(f"has group: {own.group}, which does not divide its channels")
    defaults = {"kernel_size": None, "stride": 1, "pad": 0, "dilation": 1}
    kernel, stride, pad, dilation = (_pair(own, *each) for each in defaults.items())
    sizes = (shape[0], _width(own), kernel, stride, pad, dilation, own.group, own.bias_term)
    return _with_weights(nn.Conv2d(*sizes, device="meta"), own)


def _inner_product(layer: Any, shape: Shape) -> nn.Module:
    own = layer.inner_product_param
    return _with_weights(nn.Linear(math.prod(shape), _width(own), own.bias_term, "meta"), own)


def _pooling(layer: Any, shape: Shape) -> nn.Module:
    own, method = layer.pooling_param, enum_name(layer.pooling_param, "pool")
    _require_map(shape)
    if method == "STOCHASTIC":
        raise ValueError("has pool: STOCHASTIC, which is not supported")
    stride, pad = _pair(own, "stride", 1), _pair(own, "pad", 0)
    kernel = None if own.global_pooling else _pair(own, "kernel_size", None)
    if not kernel and (own.kernel_size or own.kernel_h or any(pad) or stride != (1, 1)):
        raise ValueError("has global_pooling, and so takes no kernel_size, pad or stride")
    if kernel and (pad[0] >= kernel[0] or pad[1] >= kernel[1]):
        raise ValueError("needs a pad below its kernel_size")
    rounds_up = own.ceil_mode and enum_name(own, "round_mode") == "CEIL"
    module = layers.Pooling(method == "AVE", kernel, stride, pad, rounds_up)
    for count, step, size, margin in zip(
        module.windows(shape[1:]), stride, shape[1:], pad, strict=True
    ):
        if count < 1 or (count - 1) * step >= size + margin:
            raise ValueError(f"has a window outside its bottom of {shape[1]} x {shape[2]}")
    return module


def _lrn(layer: Any, shape: Shape) -> nn.Module:
    own = layer.lrn_param
    _require_map(shape)
    if own.local_size % 2 == 0 or own.alpha < 0:
        raise ValueError("needs an odd local_size, and an alpha of 0 or more")
    if enum_name(own, "norm_region") == "ACROSS_CHANNELS":
        return layers.LocalResponseNorm(shape[0], own.local_size, own.alpha, own.beta, own.k)
    _require(own, k=1)  # Caffe does not read it here
    size, alpha, beta = own.local_size, own.alpha, own.beta

    def within_channel(x: Tensor) -> Tensor:
        means = F.avg_pool2d((x * alpha**0.5).square(), size, 1, size // 2)
        return x * (1 + means).pow(-beta)

    return Function(within_channel)


def _batch_norm(layer: Any, shape: Shape) -> nn.Module:
    own = layer.batch_norm_param
    return layers.BatchNorm(shape[0], own.eps, own.moving_average_fraction, own.use_global_stats)


def _scale_or_bias(layer: Any, shape: Shape, other: Shape | None = None) -> nn.Module:
    scales = layer.type == "Scale"
    own = layer.scale_param if scales else layer.bias_param
    if other is not None:
        _require(own, axis=0, **{"bias_term": False} if scales else {})
        if shape[: len(other)] != other:
            raise ValueError(f"cannot spread {list(other)} over {list(shape)}")
        operation, spread = torch.mul if scales else torch.add, [1] * (len(shape) - len(other))
        return Function(lambda x, y: operation(x, y.reshape(*y.shape, *spread)))
    if own.num_axes:
        _require(own, axis=1, num_axes=1)
    width = shape[0] if own.num_axes else 1
    if not scales:
        return Affine(None, _filled(own.filler, width))
    weight = _filled(own.filler, width) if own.HasField("filler") else torch.ones(width)
    return Affine(weight, _filled(own.bias_filler, width) if own.bias_term else None)


def _prelu(layer: Any, shape: Shape) -> nn.Module:
    own = layer.prelu_param
    module = nn.PReLU(1 if own.channel_shared else shape[0], 0.25)
    if own.HasField("filler"):
        module.weight = nn.Parameter(_filled(own.filler, len(module.weight)))
    return module


def _relu(layer: Any, _shape: Shape) -> nn.Module:
    slope = layer.relu_param.negative_slope
    return nn.LeakyReLU(slope) if slope else nn.ReLU()


def _eltwise(layer: Any, *shapes: Shape) -> nn.Module:
    own, operation = layer.eltwise_param, enum_name(layer.eltwise_param, "operation")
    if len(shapes) < 2 or len(set(shapes)) > 1:
        raise ValueError(f"needs several bottoms of one shape, not {list(map(list, shapes))}")
    if own.coeff and (operation != "SUM" or len(own.coeff) != len(shapes)):
        raise ValueError("takes a coeff for each bottom of a SUM, or none")
    if factors := list(own.coeff):
        return Function(lambda *xs: reduce(torch.add, map(torch.mul, xs, factors)))
    return Function(lambda *xs: reduce(_OPERATIONS[operation], xs))


def _concat(layer: Any, *shapes: Shape) -> nn.Module:
    own = layer.concat_param
    axis = _axis(own.concat_dim if own.HasField("concat_dim") else own.axis, shapes[0])
    return Function(lambda *xs: torch.cat(xs, axis))


def _slice(layer: Any, shape: Shape) -> nn.Module:
    own = layer.slice_param
    axis = _axis(own.slice_dim if own.HasField("slice_dim") else own.axis, shape)
    length, points = shape[axis - 1], list(own.slice_point)
    if not points and length % len(layer.top) == 0:
        points = list(range(0, length, length // len(layer.top)))[1:]
    sizes = [end - start for start, end in zip([0, *points], [*points, length], strict=True)]
    if min(sizes) < 1:
        raise ValueError(f"needs slice_point values that rise from 1 to below {length}")
    return Function(lambda x: x.split(sizes, axis))


def _axpy(_layer: Any, a: Shape, x: Shape, y: Shape) -> nn.Module:
    """SENet's a x + y, where `a` has a factor for each channel."""
    _require_map(x)
    if x != y or a not in (x[:1], (x[0], 1, 1)):
        raise ValueError("needs a factor for each channel, and two maps of one shape")
    return Function(lambda a, x, y: torch.addcmul(y, a.flatten(1)[..., None, None], x))


def _flatten(layer: Any, shape: Shape) -> nn.Module:
    own = layer.flatten_param
    return nn.Flatten(_axis(own.axis, shape), _axis(own.end_axis, shape))


def _reshape(layer: Any, shape: Shape) -> nn.Module:
    # A prime stands for the batch, so that a shape which only fits some batch sizes is noticed.
    own, whole = layer.reshape_param, [7919, *shape]
    start = own.axis if own.axis >= 0 else len(whole) + own.axis + 1
    end = len(whole) if own.num_axes == -1 else start + own.num_axes
    copied = dict(enumerate(whole[start:]))
    middle = [size or copied.get(index, 0) for index, size in enumerate(own.shape.dim)]
    sizes = [*whole[:start], *middle, *whole[end:]]
    if sizes.count(-1) == 1 and 0 not in sizes:
        sizes[sizes.index(-1)] = math.prod(whole) // -math.prod(sizes)
    if sizes[:1] != whole[:1] or math.prod(sizes) != math.prod(whole) or min(sizes) < 1:
        raise ValueError(f"cannot make {list(own.shape.dim)} of each image's {list(shape)}")
    return Function(lambda x: x.reshape(x.shape[0], *sizes[1:]))


def _dropout(layer: Any, _shape: Shape) -> nn.Module:
    if not 0 <= layer.dropout_param.dropout_ratio < 1:
        raise ValueError("needs a dropout_ratio from 0 to below 1")
    return nn.Dropout(layer.dropout_param.dropout_ratio)


def _power(layer: Any, _shape: Shape) -> nn.Module:
    own = layer.power_param
    scale, shift, exponent = own.scale, own.shift, own.power
    return Function(lambda x: (scale * x + shift).pow(exponent))


def _softmax(layer: Any, shape: Shape) -> nn.Module:
    axis = _axis(layer.softmax_param.axis, shape)
    return Function(lambda x: x.float().softmax(axis))


def _split(layer: Any, _shape: Shape) -> nn.Module:
    count = len(layer.top)
    return Function(lambda x: (x,) * count)


# Each type's builder, and the numbers of bottoms that it takes; any number if none is listed.
_BUILDERS: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...]]] = {
    "AbsVal": (lambda *_: Function(torch.abs), (1,)),
    "Axpy": (_axpy, (3,)),
    "BatchNorm": (_batch_norm, (1,)),
    "Bias": (_scale_or_bias, (1, 2)),
    "BNLL": (lambda *_: nn.Softplus(), (1,)),
    "Concat": (_concat, ()),
    "Convolution": (_convolution, (1,)),
    "Dropout": (_dropout, (1,)),
    "Eltwise": (_eltwise, ()),
    "ELU": (lambda layer, _: nn.ELU(layer.elu_param.alpha), (1,)),
    "Flatten": (_flatten, (1,)),
    "InnerProduct": (_inner_product, (1,)),
    "LRN": (_lrn, (1,)),
    "Pooling": (_pooling, (1,)),
    "Power": (_power, (1,)),
    "PReLU": (_prelu, (1,)),
    "ReLU": (_relu, (1,)),
    "Reshape": (_reshape, (1,)),
    "Scale": (_scale_or_bias, (1, 2)),
    "Sigmoid": (lambda *_: nn.Sigmoid(), (1,)),
    "Slice": (_slice, (1,)),
    "Softmax": (_softmax, (1,)),
    "Split": (_split, (1,)),
    "TanH": (lambda *_: nn.Tanh(), (1,)),
}
