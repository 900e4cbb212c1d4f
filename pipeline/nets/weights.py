"""Where weights come from: a file, a name in weights.toml, an address or the hub."""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.config.schema import NetSpec, is_caffe
from pipeline.downloads.base import Download, DownloadError, Result
from pipeline.downloads.files import Remote
from pipeline.downloads.hub_client import (
    cached_model_file,
    model_file,
    model_folder,
    probe_model_file,
)
from pipeline.nets.backbone import backbone_class
from pipeline.nets.checkpoints import read_checkpoint
from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

SCRATCH, REQUIRED = "scratch", "required"
_HUB_WEIGHTS = "model.safetensors"


@dataclass(frozen=True)
class Source:
    """One place that published weights can be fetched from.

    Attributes:
        url: their address.
        checksum: such as "sha256:…", where one is known.
        third_party: whether `url` is not the authors' own. It must then have a checksum.
    """

    url: str
    checksum: str | None = None
    third_party: bool = False

    def __post_init__(self) -> None:
        if self.third_party and not self.checksum:
            raise ValueError(f"The copy {self.url} needs a checksum.")

    @property
    def remote(self) -> Remote:
        """The file to download."""
        return Remote(urlsplit(self.url).path.rpartition("/")[2], [self.url], self.checksum or "")


_LISTED = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
CATALOGUE = {name: [Source(**each) for each in listed] for name, listed in _LISTED.items()}


def _sources(name: str) -> list[Source]:
    return CATALOGUE.get(name, [Source(name)] if name.startswith("https://") else [])


def _cached_file(sources: list[Source]) -> Path | None:
    return next(filter(Path.is_file, (each.remote.path for each in sources)), None)


def _from_any(sources: list[Source], request: Callable[[Source], Result]) -> Result:
    """Call `request` on each of `sources` in turn, until one raises no DownloadError."""
    errors = []
    for source in sources:
        try:
            return request(source)
        except DownloadError as error:
            if len(sources) == 1:
                raise
            errors.append(error)
    causes = ". ".join(each.cause for each in errors)
    raise DownloadError(causes, unreachable=all(each.unreachable for each in errors))


def weights_source(spec: NetSpec) -> str:
    """The weights that `spec` names, or else its architecture's own published ones."""
    return spec.weights or backbone_class(spec.arch).default_weights(spec.arch)


def is_published(source: str) -> bool:
    """Whether the weights `source` is a catalogue name, an address or a hub repository."""
    return bool(_sources(source)) or source.startswith("hf:")


def has_second_source(source: str) -> bool:
    """Whether the weights `source` may come from several hosts, as files that may differ."""
    return len(_sources(source)) > 1


def weights_downloads(spec: NetSpec, name: str) -> list[Download]:
    """What `find_weights(spec, name)` would download, found without the network."""
    source = weights_source(spec)
    repository = source.removeprefix("hf:")
    if sources := _sources(source):
        if _cached_file(sources):
            return []
        ask = partial(_from_any, sources, lambda each: each.remote.probe())
        folder, variable = locations.cache(), "PIPELINE_CACHE"
    elif is_published(source) and not cached_model_file(repository, _HUB_WEIGHTS):
        ask = partial(probe_model_file, repository, _HUB_WEIGHTS)
        folder, variable = model_folder(), "HF_HUB_CACHE"
    else:
        return []
    option, alternative = _ways_out(source, spec, name)
    return [Download(f"the weights {source}", ask, folder, 0, option, alternative, variable)]


def find_weights(spec: NetSpec, name: str | None = None) -> Path | None:
    """The weights file of the net `name` with this `spec`, fetched if need be; None for scratch."""
    source = weights_source(spec)
    if source == SCRATCH:
        return None
    if source == REQUIRED:
        raise UserError(
            f"This {spec.arch} needs Places365 weights. None are public, and the workspace has no "
            "finished pretraining of it. Run `make pretrain RECIPE=placesnet-short` (from "
            "ImageNet: about a day on one GPU) or `make pretrain` (the paper's 130 epochs: about "
            "16 hours on eight GPUs); both times are calculated. Or give WEIGHTS=FILE (--weights), "
            "or use RECIPE=fosnet-resnet50."
        )
    if is_published(source):
        return _download(source, spec, name)
    if not (path := Path(source).expanduser()).exists():
        raise UserError(
            f"No weights {source}: give WEIGHTS= a file or one of {', '.join(CATALOGUE)}."
        )
    return path


def _download(source: str, spec: NetSpec, name: str | None) -> Path:
    try:
        if sources := _sources(source):
            return _cached_file(sources) or _from_any(sources, partial(_fetch, source))
        return model_file(source.removeprefix("hf:"), _HUB_WEIGHTS)
    except DownloadError as error:
        if name is None:
            raise
        option, alternative = _ways_out(source, spec, name)
        advice = f"Or pass a local copy with {option}. {alternative}"
        raise error.with_advice(advice.strip()) from None


def _fetch(name: str, source: Source) -> Path:
    file = source.remote.fetch(read_checkpoint)
    if source.third_party:
        log(f"The authors' hosts failed, so {name} is a third party's copy: {source.url}")
    return file


def _ways_out(source: str, spec: NetSpec, name: str) -> tuple[str, str]:
    """The option that takes a local copy, and perhaps a sentence on another recipe."""
    option = "WEIGHTS=FILE (--weights)" if spec.solver else f"--set nets.{name}.weights=FILE"
    is_places_resnet = source in CATALOGUE and not is_caffe(spec.arch)
    if not (is_places_resnet or spec.arch.startswith(("googlenet", "seresnext"))):
        return option, ""
    other = "gms2f-resnet18" if spec.kind == "stages" else "fosnet-cpu"
    return option, f"RECIPE={other} has its weights on the hub."
