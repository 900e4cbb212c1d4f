"""What timm and a weights file's own config say about published weights."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.config.schema import NetSpec, Positive
from pipeline.downloads.base import DownloadError
from pipeline.downloads.hub_client import model_file
from pipeline.nets.backbone import backbone_name
from pipeline.runtime.errors import UserError

RGB = tuple[float, float, float]
Normalisation = tuple[RGB, RGB]  # mean and deviation
CONFIG = "config.json"


def timm_defaults(arch: str) -> Any:
    """timm's description of the published weights of `arch`."""
    import timm

    try:
        defaults = timm.get_pretrained_cfg(arch) if timm.is_model(arch) else None
    except RuntimeError:  # an unknown tag after the dot
        defaults = None
    if defaults is None:
        raise UserError(
            f"No net {arch}: give googlenet, a timm model, a SigLIP repository, or a backbone of "
            "your own with `pipeline --plugin FILE.py`."
        )
    return defaults


def normalisation(spec: NetSpec, arch: str, weights: Path | None) -> Normalisation:
    """The mean and deviation that the starting `weights` of the net `spec` were trained with.

    They come from timm's entry for these very weights, or from the config.json that came with
    them. Only weights with neither get those of the timm model `arch`, if that leaves no doubt.
    """
    from timm.models import get_arch_pretrained_cfgs

    defaults, (family, _, tag) = timm_defaults(arch), arch.partition(".")
    if weights is None or spec.weights is None:
        return _of(defaults)
    if stated := _stated(spec.weights, arch, weights):
        return stated
    releases = get_arch_pretrained_cfgs(family)
    # One name for each normalisation: the first that has it.
    choices = {_of(release): name for name, release in reversed(releases.items())}
    if len(choices) > 1 and not tag:
        listed = (
            f"{name} (mean {mean[0]:g}, std {std[0]:g})" for (mean, std), name in choices.items()
        )
        raise UserError(
            f"{spec.weights} does not say how its inputs are normalised, and {family}'s weights "
            f"differ in that: put its {CONFIG} beside it, or give as arch {' or '.join(listed)}."
        )
    return _of(defaults)


def normalisation_key(spec: NetSpec, weights: Path | None) -> list[Normalisation]:
    """The mean and deviation of `weights` for the net's key, if they differ from the arch's.

    Version 0.1 always took the arch's, so its nets keep their keys only where that was right.
    """
    if weights is None or spec.weights is None or backbone_name(spec.arch) != "timm":
        return []
    usual, stated = _of(timm_defaults(spec.arch)), _stated(spec.weights, spec.arch, weights)
    return [stated] if stated and stated != usual else []


def _stated(source: str, arch: str, weights: Path) -> Normalisation | None:
    from timm.models import get_arch_pretrained_cfgs

    family, _, tag = arch.partition(".")
    releases = get_arch_pretrained_cfgs(family).values()
    for release in releases:
        if source in (f"hf:{release.hf_hub_id}", release.url):
            return _of(release)
    if stated := _from_config(_config_file(source, weights), family):
        return stated
    for release in releases:
        if release.url and str(release.url).endswith(f"/{weights.name}") and not tag:
            return _of(release)
    return None


def _of(release: Any) -> Normalisation:
    return tuple(release.mean), tuple(release.std)


def _config_file(source: str, weights: Path) -> Path:
    if source.startswith("hf:"):
        try:
            return model_file(source.removeprefix("hf:"), CONFIG)
        except DownloadError as error:
            if error.transient or error.unreachable:  # otherwise the repository has none
                advice = f"Its {CONFIG} is needed, unless you give the weights as a file."
                raise error.with_advice(advice) from None
    return weights.with_name(CONFIG)


def _from_config(path: Path, family: str) -> Normalisation | None:
    """What `path` states, if it is timm's config of a `family` net. The name is a common one."""
    try:
        config = json.loads(path.read_bytes())
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        raise UserError(
            f"{path} is not valid JSON: mend it, or move it from the weights."
        ) from None
    if not isinstance(config, dict) or str(config.get("architecture")).partition(".")[0] != family:
        return None
    stated = config.get("pretrained_cfg", config)  # before timm 0.8 the keys were at the top
    if not (isinstance(stated, dict) and stated.keys() & {"mean", "std"}):
        return None
    form = TypeAdapter(
        tuple[RGB, tuple[Positive, Positive, Positive]], config={"allow_inf_nan": False}
    )
    try:
        return form.validate_python((stated.get("mean"), stated.get("std")))
    except ValidationError:
        raise UserError(
            f"{path}: mean and std must each be three numbers, for R, G and B."
        ) from None
