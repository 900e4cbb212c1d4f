"""A recipe's nets: building them, loading their starting weights, and their own files."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError

from pipeline.config.registry import BACKBONES
from pipeline.config.schema import NetSpec, is_caffe
from pipeline.methods.fosnet import PlacesNet, use_partial_convolutions
from pipeline.methods.gms2f import StagesNet
from pipeline.nets.backbone import (
    Backbone,
    BackboneNet,
    State,
    backbone_class,
    backbone_name,
    check_backbone,
)
from pipeline.nets.base import ModelConfig, Net
from pipeline.nets.caffe.formats import read_mean_image
from pipeline.nets.caffe_net import CaffeNet
from pipeline.nets.checkpoints import Checkpoint, read_checkpoint
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, digest, read_tensors, save_tensors


def build_net(config: ModelConfig) -> Net:
    """The layers that `config` describes, with no weights loaded."""
    backbone = backbone_class(config.arch)(config)
    if config.plugin and not backbone.has_classifiers:
        check_backbone(backbone)
    if config.partial_conv:
        use_partial_convolutions(backbone)
    if config.kind == "frozen" or backbone.has_classifiers:
        return backbone
    return StagesNet(backbone) if config.kind == "stages" else PlacesNet(backbone)


def usable_config(config: Info) -> ModelConfig:
    """The stored `config`, unless it is invalid or its plug-in has been edited since."""
    stored = _stored_config(config)
    name = stored.arch if stored.plugin else backbone_name(stored.arch)
    BACKBONES.require_unchanged(name, stored.plugin, "make it again with `pipeline run`")
    return stored


def restore_net(config: Info, state: State) -> Net:
    """The net that was saved as this `config` and `state`, in evaluation mode."""
    stored = usable_config(config)
    with seeded(0):  # the layers' random starting values must not advance the caller's generator
        net = build_net(stored)
    try:
        net.load_state_dict(state)
    except RuntimeError:
        raise UserError(
            f"The stored weights do not fit {net.config.arch} as it is defined now: use the "
            "version of timm, or of what the plug-in imports, that they were made with."
        ) from None
    return net.eval()


def _stored_config(config: Info) -> ModelConfig:
    try:
        return ModelConfig.model_validate(config)
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise UserError(
            f"The stored net's description has a key {key} that cannot be used: upgrade "
            "scene-pipeline, or make the file again."
        ) from None


def weights_id(net: torch.nn.Module) -> str:
    """A hash of what `net` computes: its configuration and its weights."""
    hasher = hashlib.sha256(
        digest([n.config.stated() for n in net.modules() if isinstance(n, Net)]).encode()
    )
    for tensor in net.state_dict().values():
        hasher.update(tensor.cpu().contiguous().numpy())
    return hasher.hexdigest()[:16]


def save_net(path: Path, net: Net, info: Info) -> None:
    """Write `net` to `path`, with its id, its configuration and `info`."""
    own = {"id": weights_id(net), "blueprint": net.config.model_dump(mode="json")}
    save_tensors(path, "net", net.state_dict(), info | own)


def load_net(path: Path) -> Net:
    """The net that `save_net` wrote to `path`."""
    state, info = read_tensors(path, "net")
    return restore_net(info["blueprint"], state)


def load_pretrained(spec: NetSpec, weights: Path | None, size: int, classes: Sequence[str]) -> Net:
    """A recipe's net with its starting weights. Loading is strict: only classifiers are replaced.

    Args:
        spec: the net's table in the recipe.
        weights: a weights file of any supported kind, or None for random weights.
        size: the side of its input.
        classes: the names of the classes that it is to learn.
    """
    checkpoint = read_checkpoint(weights) if weights else None
    if checkpoint and checkpoint.own:
        return _from_own(spec, checkpoint, size, classes)
    frozen = spec.kind == "frozen"
    described = backbone_class(spec.arch).describe(spec, checkpoint, size)
    net = _build(spec, size, {"classes": len(classes)} | described)
    if checkpoint:
        backbone = net.backbone if isinstance(net, BackboneNet) else net
        assert isinstance(backbone, Backbone)
        state = backbone.convert(checkpoint.state)
        _load(net, state, checkpoint, lambda name: not frozen and net.is_new(name))
    return net


def _build(spec: NetSpec, size: int, fields: dict[str, Any]) -> Net:
    keys = {"kind", "arch", "dropout", "partial_conv", "use_global_stats", "stages", "options"}
    plugin = BACKBONES.code_id(backbone_name(spec.arch))
    net = build_net(ModelConfig(size=size, plugin=plugin, **spec.model_dump(include=keys) | fields))
    if isinstance(spec.mean, str):
        rgb = torch.from_numpy(read_mean_image(Path(spec.mean))).expand(3, -1, -1).flip(0)
        net.mean_image = rgb - 255 * net.mean
    return net


def _from_own(spec: NetSpec, checkpoint: Checkpoint, size: int, classes: Sequence[str]) -> Net:
    """Load a net that `pretrain` or `finetune` made. For the same classes its classifiers stay."""
    assert checkpoint.own is not None
    source = _stored_config(checkpoint.own["blueprint"])
    # A recipe may give a Caffe net another definition, other outputs or another mean.
    changes = spec.kind != "frozen", spec.files_hash, spec.outputs, spec.stages, spec.mean
    if is_caffe(source.arch) and is_caffe(spec.arch) and any(changes):
        return _from_own_caffe_net(spec, checkpoint, size, classes)
    if _family(source.arch) != _family(spec.arch_name):
        raise UserError(f"{checkpoint.path} holds a {source.arch}, and the recipe has {spec.arch}.")
    if spec.kind == "frozen":
        if spec.stages not in ((), source.stages):
            raise UserError(f"{checkpoint.path} is used with its own stages: leave stages out.")
        return restore_net(checkpoint.own["blueprint"], checkpoint.state)
    inherited = source.model_dump(include={"arch", "mean", "std"})
    net = _build(spec, size, inherited | {"classes": len(classes)})
    is_whole = source.kind == spec.kind and checkpoint.own.get("classes") == list(classes)
    replaced = net.is_classifier if source.kind == spec.kind else net.is_new
    _load(net, checkpoint.state, checkpoint, lambda name: not is_whole and replaced(name))
    return net


def _family(arch: str) -> str:
    return arch.removeprefix("legacy_").partition(".")[0]


def _from_own_caffe_net(
    spec: NetSpec, checkpoint: Checkpoint, size: int, classes: Sequence[str]
) -> Net:
    assert checkpoint.own is not None
    frozen, state = spec.kind == "frozen", checkpoint.state
    width = checkpoint.own["blueprint"]["classes"] if frozen else len(classes)
    described = backbone_class(spec.arch).describe(spec, checkpoint, size)
    net = _build(spec, size, described | {"classes": width})
    backbone = net.backbone if isinstance(net, BackboneNet) else net
    assert isinstance(backbone, CaffeNet)
    if spec.mean is None and "mean_image" in state:
        net.mean_image = state["mean_image"]
    if not frozen and checkpoint.own.get("classes") != list(classes):
        state = {name: value for name, value in state.items() if not net.is_classifier(name)}
    added: State = {}  # the layers of a StagesNet or PlacesNet
    if net is not backbone and checkpoint.own["blueprint"]["kind"] == spec.kind:
        added = {n: state[n] for n in net.state_dict().keys() & state if net.is_new(n)}
    state = backbone.adopt(state) | added
    _load(net, state, checkpoint, lambda n: not frozen and net.is_new(n) and n not in added)
    return net


def _load(net: Net, state: State, source: Checkpoint, replaced: Callable[[str], bool]) -> None:
    def loaded(tensors: State) -> State:
        # Batch counters are unused, and files from before 2018 have none. `_build` sets the mean.
        return {
            name: value
            for name, value in tensors.items()
            if not replaced(name) and not name.endswith(("num_batches_tracked", "mean_image"))
        }

    wanted, given = loaded(net.state_dict()), loaded(state)
    faults = {
        "missing": [name for name in wanted if name not in given],
        "unexpected": [name for name in given if name not in wanted],
        "of another shape": [n for n in wanted if n in given and given[n].shape != wanted[n].shape],
        "not finite": [name for name, value in given.items() if not value.float().sum().isfinite()],
    }
    if found := [f"{len(names)} {how} ({names[0]})" for how, names in faults.items() if names]:
        arch = net.config.arch
        raise UserError(f"{source.path} does not fit {arch}. Tensors: {', '.join(found)}.")
    net.not_loaded = frozenset(net.load_state_dict(given, strict=False).missing_keys)
