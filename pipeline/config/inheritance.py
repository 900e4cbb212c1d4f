"""What a recipe keeps when another recipe, or --set, gives a net a new `arch` or freezes it."""

from pathlib import Path
from typing import Any

from pipeline.config.registry import BACKBONES
from pipeline.config.schema import GENERAL_RULES, is_caffe, is_prototxt, one_or_several

Table = dict[str, Any]
_BACKBONE_KEYS = ("options", "stages", "mean", "scale", "outputs")
_TRAINING_KEYS = (
    *("solver", "linear_probe", "param", "dropout", "loss_weights", "losses", "scl_gamma"),
    *("partial_conv", "augment", "min_area", "mirror", "use_global_stats", "settle_rows"),
)


def freeze_net(recipe: Table, name: str) -> None:
    """Remove from `recipe` the training of the net `name`, and the heads of its classifiers."""
    net, heads = recipe["nets"][name], recipe.get("heads", {})
    for key in _TRAINING_KEYS:
        net.pop(key, None)
    if net.get("kind") == "stages":
        net.setdefault("stages", [])  # a Caffe net is then still cut into three
    elif len(net.get("stages", ())) != 3:
        net.pop("stages", None)
    for head, table in list(heads.items()):
        if any(str(each).startswith(f"{name}.logits") for each in table.get("inputs", ())):
            del heads[head]
    recipe["default_head"] = [
        head for head in one_or_several(recipe.get("default_head", [])) if head in heads
    ]
    recipe["end_to_end"] = False
    for changes in recipe.get("datasets", {}).values():
        changes.get("nets", {}).get(name, {}).pop("solver", None)


def forget_backbone(net: Table, arch: str) -> None:
    """Remove from the table `net` what belongs to its backbone, and not to the new `arch`."""
    old, arch = str(net["arch"]).removeprefix("timm/"), arch.removeprefix("timm/")
    if old != arch and net.get("linear_probe") is False:  # the paper's own net goes without
        del net["linear_probe"]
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
    for key in _BACKBONE_KEYS:
        net.pop(key, None)
    rules = net["param"] if isinstance(net.get("param"), dict) else {}
    # All or none: where only some names recur, as bn1 does, they mean other layers.
    if (layers := rules.keys() - GENERAL_RULES) and not layers <= _layer_names(arch):
        net["param"] = {name: rule for name, rule in rules.items() if name in GENERAL_RULES}


def _layer_names(arch: str) -> frozenset[str]:
    if is_caffe(arch) or "/" in arch or arch in BACKBONES:
        return frozenset()
    return BACKBONES["timm"].layer_names(arch)
