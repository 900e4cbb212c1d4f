"""Where weights come from: a file, a name in this catalogue, an address or the hub."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.config.schema import NetSpec, is_caffe
from pipeline.downloads.base import Download, DownloadError, Result
from pipeline.downloads.files import cached_path, fetch, probe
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
_PLACES365 = "http://places2.csail.mit.edu/models_places365"
_NETDISSECT = "http://netdissect.csail.mit.edu/dissect/zoo"  # CSAIL's second host


@dataclass(frozen=True)
class Release:
    """Published weights.

    Attributes:
        url: their address.
        checksum: such as "sha256:…", where one is known.
        copy: the same weights from another host, for when `url` fails.
        third_party: whether `url` is not the authors' own. It must then have a checksum.
    """

    url: str
    checksum: str | None = None
    copy: "Release | None" = None
    third_party: bool = False

    def __post_init__(self) -> None:
        if self.third_party and not self.checksum:
            raise ValueError(f"The copy {self.url} needs a checksum.")

    @property
    def address(self) -> tuple[list[str], str, str | None]:
        """The URLs, file name and checksum, as `fetch` takes them."""
        return [self.url], urlsplit(self.url).path.rpartition("/")[2], self.checksum

    def cached_file(self) -> Path | None:
        """The file in the cache, from whichever source it came."""
        if (file := cached_path(*self.address)).is_file():
            return file
        return self.copy.cached_file() if self.copy else None

    def from_any_source(self, request: Callable[["Release"], Result]) -> Result:
        """Call `request` on this source, then on each copy, until one raises no DownloadError."""
        try:
            return request(self)
        except DownloadError as first:
            if self.copy is None:
                raise
            try:
                return self.copy.from_any_source(request)
            except DownloadError as second:
                raise DownloadError(
                    f"{first.cause}. {second.cause}",
                    unreachable=first.unreachable and second.unreachable,
                ) from second


def _on_both_hosts(name: str) -> Release:
    return Release(f"{_PLACES365}/{name}", copy=Release(f"{_NETDISSECT}/{name}"))


_THIRD_PARTY_PLACES205 = Release(
    "https://s3-us-west-2.amazonaws.com/crowsonkb-deep-dream/"
    "googlelet_places205_train_iter_2400000.caffemodel",
    "sha1:d767debf686fa15df1e05fbc9b4598076127134a",  # as another third party reports it
    third_party=True,
)
# docs/recipes.md gives their licences.
CATALOGUE = {
    "googlenet-places205": Release(
        "http://places.csail.mit.edu/model/googlenet_places205.tar.gz",
        copy=Release(f"{_NETDISSECT}/googlenet_places205.caffemodel", copy=_THIRD_PARTY_PLACES205),
    ),
    "googlenet-places365": _on_both_hosts("googlenet_places365.caffemodel"),
    "googlenet-imagenet": Release(
        "http://dl.caffe.berkeleyvision.org/bvlc_googlenet.caffemodel",
        "sha1:405fc5acd08a3bb12de8ee5e23a96bec22f08204",
    ),
    "resnet18-places365": Release(
        f"{_PLACES365}/resnet18_places365.pth.tar",
        "sha256:2f4759217d470da2b803f8f66cd4488a066406b555a5fb95ee9a4663f9f05588",
    ),
    "resnet50-places365": Release(
        f"{_PLACES365}/resnet50_places365.pth.tar",
        "sha256:46529c86902bd0cfb0ea562a30b2850c28d2620d96282b3db9c318e1d774f6c5",
    ),
    "alexnet-places365": Release(f"{_PLACES365}/alexnet_places365.caffemodel"),
    "vgg16-places365": _on_both_hosts("vgg16_places365.caffemodel"),
    "resnet152-places365": Release(f"{_PLACES365}/resnet152_places365.caffemodel"),
}


def _release(source: str) -> Release | None:
    return CATALOGUE.get(source) or (Release(source) if source.startswith("https://") else None)


def weights_source(spec: NetSpec) -> str:
    """The weights that `spec` names, or else its architecture's own published ones."""
    return spec.weights or backbone_class(spec.arch).default_weights(spec.arch)


def is_published(source: str) -> bool:
    """Whether the weights `source` is a catalogue name, an address or a hub repository."""
    return _release(source) is not None or source.startswith("hf:")


def has_second_source(source: str) -> bool:
    """Whether the weights `source` may come from several hosts, as files that may differ."""
    return source in CATALOGUE and CATALOGUE[source].copy is not None


def weights_downloads(spec: NetSpec, name: str) -> list[Download]:
    """What `find_weights(spec, name)` would download, found without the network."""
    source = weights_source(spec)
    repository = source.removeprefix("hf:")
    if release := _release(source):
        if release.cached_file():
            return []
        ask = partial(release.from_any_source, lambda each: probe(*each.address))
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
        if release := _release(source):
            return release.cached_file() or release.from_any_source(partial(_fetch, source))
        return model_file(source.removeprefix("hf:"), _HUB_WEIGHTS)
    except DownloadError as error:
        if name is None:
            raise
        option, alternative = _ways_out(source, spec, name)
        advice = f"Or pass a local copy with {option}. {alternative}"
        raise error.with_advice(advice.strip()) from None


def _fetch(source: str, release: Release) -> Path:
    file = fetch(*release.address, read_checkpoint)
    if release.third_party:
        log(f"The authors' hosts failed, so {source} is a third party's copy: {release.url}")
    return file


def _ways_out(source: str, spec: NetSpec, name: str) -> tuple[str, str]:
    """The option that takes a local copy, and perhaps a sentence on another recipe."""
    option = "WEIGHTS=FILE (--weights)" if spec.solver else f"--set nets.{name}.weights=FILE"
    is_places_resnet = source in CATALOGUE and not is_caffe(spec.arch)
    if not (is_places_resnet or spec.arch.startswith(("googlenet", "seresnext"))):
        return option, ""
    other = "gms2f-resnet18" if spec.kind == "stages" else "fosnet-cpu"
    return option, f"RECIPE={other} has its weights on the hub."
