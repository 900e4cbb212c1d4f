"""A net's prototxt, in any of Caffe's three formats: its layers, and what it says of its input."""

import copy
import math
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from google.protobuf import text_format

from pipeline.nets.caffe.formats import (
    PARAMETERS,
    SCHEMA,
    enum_name,
    layer_type,
    message,
    parse,
    read_text,
)
from pipeline.runtime.errors import UserError

TRAIN, TEST = 0, 1
LOSS = "SoftmaxWithLoss"
_INPUT_TYPES, _REPORTING_TYPES = SCHEMA["types"]["input"], SCHEMA["types"]["reporting"]
COMPUTING_TYPES = SCHEMA["types"]["computing"]
_TYPES = {name: own for group in SCHEMA["types"].values() for name, own in group.items()}
_OLD_TYPES = {name.upper(): name for name in _TYPES} | SCHEMA["old_types"]


@dataclass(frozen=True)
class Input:
    """What a definition says about its images. None stands for "not stated".

    Attributes:
        blob, channels: the name of the input blob, and its 1 or 3 channels.
        crop, resize: the side of that blob, and of the images that it is cut from.
        batch_size, mean, scale, mirror: those of a data layer. `mean` is B, G, R or a file.
        multi_view: whether the data layer of TEST asks for ten crops.
    """

    blob: str
    channels: int = 3
    crop: int | None = None
    resize: int | None = None
    batch_size: int | None = None
    mean: tuple[float, ...] | str | None = None
    scale: float | None = None
    mirror: bool | None = None
    multi_view: bool = False


@dataclass(frozen=True)
class Definition:
    """A net.

    Attributes:
        source: its file's name, for messages.
        input: its input in training.
        layers: its computing and loss layers as `Layer` messages, whichever generation the file
            has. One that belongs to a single phase has that as its only `include` rule.
    """

    source: str
    input: Input
    layers: list[Any]

    def in_phase(self, phase: int) -> list[Any]:
        """The layers of `phase`, TRAIN or TEST."""
        return [x for x in self.layers if not x.include or x.include[0].phase == phase]

    @property
    def loss_weights(self) -> list[float]:
        """The weight of each loss in training."""
        return [(x.loss_weight or [1.0])[0] for x in self.in_phase(TRAIN) if x.type == LOSS]

    @property
    def text(self) -> str:
        """A prototxt of these layers, without the file's comments, layout and data paths."""
        net, side = message("Net"), self.input.crop or 0
        net.input.append(self.input.blob)
        net.input_dim.extend([1, self.input.channels, side, side])
        net.layer.extend(self.layers)
        return text_format.MessageToString(net, as_one_line=True)


def read_definition(path: Path) -> Definition:
    """The net in the prototxt file at `path`."""
    return parse_definition(read_text(path), str(path))


def published_definition(arch: str) -> Definition:
    """The definition of the built-in net `arch`, as a copy that the caller may change."""
    return copy.deepcopy(_published(arch))


@cache
def _published(arch: str) -> Definition:
    path = Path(__file__).with_name("published") / f"{arch}.prototxt"
    return parse_definition(read_text(path), arch)


def parse_definition(text: str, source: str) -> Definition:
    """The net that the prototxt `text` defines. `source` names it in errors."""
    net = parse(text, "Net", source)
    try:
        if net.layer and net.layers:
            raise ValueError("it mixes `layer` and `layers`")
        layers = [*net.layer, *map(_upgraded, net.layers)]
        inputs: dict[int, Any] = {}
        kept = []
        for layer in layers:
            _check(layer)
            phases = [phase for phase in (TRAIN, TEST) if _is_included(layer, phase, net.state)]
            if layer.type in _INPUT_TYPES:
                for phase in phases:
                    inputs.setdefault(phase, layer)  # any later one gives labels
            elif phases and layer.type not in _REPORTING_TYPES:
                del layer.include[:], layer.exclude[:]
                if len(phases) == 1:
                    layer.include.add(phase=phases[0])
                kept.append(layer)
        if not kept:
            raise ValueError("it defines no layers")
        return Definition(source, _input(net, inputs), kept)
    except ValueError as error:
        raise UserError(f"{source}: {error}.") from None


def _upgraded(v1: Any) -> Any:
    """The V1 layer `v1`, which may wrap a V0 layer, in the current format."""
    old = v1.layer if v1.HasField("layer") else v1
    kind, layer = layer_type(old), message("Layer")
    layer.name, layer.type = old.name, _OLD_TYPES.get(kind.upper().replace("_", ""), kind)
    for field, value in v1.ListFields():
        if field.name in PARAMETERS:
            getattr(layer, field.name).CopyFrom(value)
        elif field.name in ("bottom", "top", "loss_weight", "include", "exclude"):
            getattr(layer, field.name).extend(value)
    lists = {"name": v1.param, "lr_mult": old.blobs_lr, "decay_mult": old.weight_decay}
    for index in range(max(map(len, lists.values()))):
        layer.param.add(**{key: each[index] for key, each in lists.items() if index < len(each)})
    for field, value in v1.layer.ListFields() if layer.type in _TYPES else ():
        if field.name not in ("name", "type", "blobs_lr", "weight_decay"):
            _set_v0_field(layer, field.name, value)
    return layer


def _set_v0_field(layer: Any, old_name: str, value: Any) -> None:
    """Put a field of a V0 layer into the parameter that now holds it."""
    name = SCHEMA["old_fields"].get(old_name, old_name)
    own: Any = getattr(layer, f"{_TYPES[layer.type].partition(' ')[0]}_param", None)
    if not hasattr(own, name):
        raise ValueError(f"the {layer.type} layer {layer.name!r} does not take {old_name}")
    is_repeated = hasattr(getattr(own, name), "append")
    own.MergeFrom(type(own)(**{name: [value] if is_repeated else value}))


def _check(layer: Any) -> None:
    if layer.type not in _TYPES:
        raise ValueError(
            f"layer {layer.name!r} has the type {layer.type!r}, which is not supported"
        )
    named = f"the {layer.type} layer {layer.name!r}"
    own = [f"{name}_param" for name in _TYPES[layer.type].split()]
    for field, value in layer.ListFields():
        if field.name in PARAMETERS and field.name not in own:
            raise ValueError(f"{named} does not take {field.name}")
        if field.name in PARAMETERS and not _is_finite(value):
            raise ValueError(f"{named} has a number in {field.name} that is not finite")
    factors = [*layer.loss_weight, *(f for p in layer.param for f in (p.lr_mult, p.decay_mult))]
    if not all(0 <= factor < math.inf for factor in factors):
        raise ValueError(f"{named} needs a loss_weight, lr_mult and decay_mult of 0 or more")
    if layer.type != LOSS and any(layer.loss_weight):
        raise ValueError(f"{named} has a loss_weight, which only {LOSS} may have")
    if layer.type in COMPUTING_TYPES and not (layer.bottom and layer.top):
        raise ValueError(f"{named} needs a bottom and a top")
    if layer.type == LOSS:
        if len(layer.bottom) != 2:
            raise ValueError(f"{named} needs two bottoms: the scores and the labels")
        # With one label an image, the other three all divide by the size of the batch.
        if enum_name(layer.loss_param, "normalization") == "NONE":
            raise ValueError(f"{named} has normalization: NONE, which is not supported")
        if layer.softmax_param.axis != 1:
            raise ValueError(
                f"{named} has axis: {layer.softmax_param.axis}, and only 1 is supported"
            )


def _is_finite(parameter: Any) -> bool:
    values = (value for _, value in parameter.ListFields())
    return all(math.isfinite(value) for value in values if isinstance(value, float))


def _is_included(layer: Any, phase: int, state: Any) -> bool:
    def matches(rule: Any) -> bool:
        return (
            (not rule.HasField("phase") or rule.phase == phase)
            and (not rule.HasField("min_level") or state.level >= rule.min_level)
            and (not rule.HasField("max_level") or state.level <= rule.max_level)
            and set(rule.stage) <= set(state.stage)
            and not set(rule.not_stage) & set(state.stage)
        )

    if layer.include and layer.exclude:
        raise ValueError(f"layer {layer.name!r} has both include and exclude rules")
    return (
        any(map(matches, layer.include)) if layer.include else not any(map(matches, layer.exclude))
    )


def _input(net: Any, layers: dict[int, Any]) -> Input:
    if net.input:
        return _declared(
            net.input[0], net.input_shape[0].dim if net.input_shape else net.input_dim[:4]
        )
    if not layers:
        raise ValueError("it has no input: add an Input layer")
    training, *others = (_from_layer(layers[phase]) for phase in sorted(layers))
    for key in ("blob", "channels", "crop", "resize", "mean", "scale"):
        values = [getattr(each, key) for each in (training, *others)]
        if None not in values and values[0] != values[-1]:
            raise ValueError(f"the input's {key} is {values[0]} in TRAIN and {values[-1]} in TEST")
    return replace(training, multi_view=any(each.multi_view for each in (training, *others)))


def _declared(blob: str, shape: Any) -> Input:
    if len(shape) != 4 or shape[1] not in (1, 3) or shape[2] != shape[3] or shape[2] < 0:
        raise ValueError(
            f"its input {blob!r} has the shape {list(shape)}, and only square images of 1 or 3 "
            "channels are supported"
        )
    return Input(blob, shape[1], shape[2] or None)


def _from_layer(layer: Any) -> Input:
    if not layer.top:
        raise ValueError(f"the {layer.type} layer {layer.name!r} has no top")
    if layer.type == "Input":
        shapes = layer.input_param.shape
        return _declared(layer.top[0], shapes[0].dim if shapes else [])
    own, transform = getattr(layer, f"{_TYPES[layer.type].split()[0]}_param"), layer.transform_param
    for field, value in own.ListFields():
        if field.name in ("scale", "mean_file", "crop_size", "mirror"):
            setattr(transform, field.name, value)
    shape = [1, 1 if transform.force_gray else 3, 0, 0]
    if layer.type == "ImageData":
        shape = [1, shape[1] if own.is_color else 1, own.new_height, own.new_width]
    elif layer.type == "MemoryData":
        shape = [1, own.channels, own.height, own.width]
    whole = _declared(layer.top[0], shape)
    if transform.mean_file and transform.mean_value:
        raise ValueError(f"layer {layer.name!r} has both mean_file and mean_value")
    return Input(
        whole.blob,
        whole.channels,
        crop=transform.crop_size or whole.crop,
        resize=whole.crop,
        batch_size=own.batch_size or None,
        mean=transform.mean_file or tuple(transform.mean_value) or (0.0,),
        scale=transform.scale,
        mirror=transform.mirror,
        multi_view=transform.multi_view,
    )
