"""Where weights come from: a file, a name in this catalogue, an address or the hub."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from pipeline.config.schema import NetSpec, is_caffe
from pipeline.downloads.files import cached_path, fetch, probe
from pipeline.downloads.hub_client import (
    cached_model_file,
    model_file,
    model_folder,
    probe_model_file,
)
from pipeline.downloads.preflight import Download
from pipeline.downloads.retries import DownloadError, Result
from pipeline.nets.backbone import backbone_class
from pipeline.nets.checkpoints import read_checkpoint
from pipeline.runtime import locations
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

SCRATCH, REQUIRED = "scratch", "required"
_HUB_WEIGHTS = "model.safetensors"
_PLACES365 = "http://places2.csail.mit.edu/models_places365"


@dataclass(frozen=True)
class Release:
    """Published weights.

    Attributes:
        url: their address.
        checksum: such as "sha256:…", where one is known.
        copy: a third party's file, for when `url` fails. It must have a checksum.
    """

    url: str
    checksum: str | None = None
    copy: "Release | None" = None

    def __post_init__(self) -> None:
        if self.copy and not self.copy.checksum:
            raise ValueError(f"The copy {self.copy.url} needs a checksum.")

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
        """`request(self)`, or `request(self.copy)` if that raises DownloadError."""
        try:
            return request(self)
        except DownloadError as first:
            if self.copy is None:
                raise
            try:
                return request(self.copy)
            except DownloadError as second:
                raise DownloadError(
                    f"{first.cause}. {second.cause}",
                    unreachable=first.unreachable and second.unreachable,
                ) from second


# docs/recipes.md gives their licences.
CATALOGUE = {
    "googlenet-places205": Release(
        "http://places.csail.mit.edu/model/googlenet_places205.tar.gz",
        copy=Release(
            "https://s3-us-west-2.amazonaws.com/crowsonkb-deep-dream/"
            "googlelet_places205_train_iter_2400000.caffemodel",
            "sha1:d767debf686fa15df1e05fbc9b4598076127134a",  # as another third party reports it
        ),
    ),
    "googlenet-places365": Release(f"{_PLACES365}/googlenet_places365.caffemodel"),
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
    "vgg16-places365": Release(f"{_PLACES365}/vgg16_places365.caffemodel"),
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
    """Whether the weights `source` may come as either of two files, whose hashes differ."""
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
            f"No public weights exist for this {spec.arch}: run `make pretrain` and pass its "
            "result as WEIGHTS=FILE (--weights), or use RECIPE=fosnet-resnet50."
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
            return release.cached_file() or _fetch_release(source, release)
        return model_file(source.removeprefix("hf:"), _HUB_WEIGHTS)
    except DownloadError as error:
        if name is None:
            raise
        option, alternative = _ways_out(source, spec, name)
        advice = f"Or pass a local copy with {option}. {alternative}"
        raise error.with_advice(advice.strip()) from None


def _fetch_release(source: str, release: Release) -> Path:
    file = release.from_any_source(lambda each: fetch(*each.address, read_checkpoint))
    if release.copy and file == cached_path(*release.copy.address):
        log(f"{release.url} failed, so {source} is a third party's copy: {release.copy.url}")
    return file


def _ways_out(source: str, spec: NetSpec, name: str) -> tuple[str, str]:
    """The option that takes a local copy, and perhaps a sentence on another recipe."""
    option = "WEIGHTS=FILE (--weights)" if spec.solver else f"--set nets.{name}.weights=FILE"
    is_places_resnet = source in CATALOGUE and not is_caffe(spec.arch)
    if not (is_places_resnet or spec.arch.startswith(("googlenet", "seresnext"))):
        return option, ""
    other = "gms2f-resnet18" if spec.kind == "stages" else "fosnet-cpu"
    return option, f"RECIPE={other} has its weights on the hub."
