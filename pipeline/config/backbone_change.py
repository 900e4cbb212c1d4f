"""What a net's table keeps when another recipe, or --set, gives it a new `arch`."""

from pathlib import Path
from typing import Any

from pipeline.config.registry import BACKBONES
from pipeline.config.schema import is_caffe, is_prototxt

Table = dict[str, Any]
_PARAMETER_KINDS = {"weight", "bias", "new"}
_ADDED_LAYERS = {"auxiliaries", "classifiers", "classifier"}  # by StagesNet and PlacesNet
_CAFFE_KEYS = ("mean", "scale", "outputs")


def forget_backbone(net: Table, arch: str) -> None:
    """Remove from the table `net` what belongs to its backbone, and not to the new `arch`."""
    old, arch = str(net["arch"]).removeprefix("timm/"), arch.removeprefix("timm/")
    if old == "googlenet" and is_prototxt(arch):  # its recipes state what a prototxt states itself
        for key in ("param", "loss_weights", "dropout"):
            net.pop(key, None)
    # A prototxt has no weights of its own, and is usually an edited copy of the net before.
    if old == arch or (is_prototxt(arch) and is_caffe(old)):
        return
    same_layers = old.partition(".")[0] == arch.partition(".")[0]
    weights = str(net.get("weights"))
    # A new tag beside a user's file only says how that file's inputs are normalised.
    if weights != "scratch" and not (same_layers and Path(weights).expanduser().is_file()):
        net.pop("weights", None)
    if same_layers:
        return
    for key in ("options", *_CAFFE_KEYS):
        net.pop(key, None)
    if isinstance(rules := net.get("param"), dict):
        general = _PARAMETER_KINDS if is_caffe(arch) else _PARAMETER_KINDS | _ADDED_LAYERS
        # All or none: where only some names recur, as bn1 does, they mean other layers.
        if (layers := rules.keys() - general) and not layers <= _layer_names(arch):
            net["param"] = {name: rule for name, rule in rules.items() if name in general}


def _layer_names(arch: str) -> frozenset[str]:
    if is_caffe(arch) or "/" in arch or arch in BACKBONES:
        return frozenset()
    return BACKBONES["timm"].layer_names(arch)
