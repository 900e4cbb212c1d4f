"""Where weights come from: a file, a name in this catalogue, or the Hugging Face hub."""

from dataclasses import dataclass
from pathlib import Path

from pipeline.config.schema import NetSpec
from pipeline.data.downloads.files import DownloadError, cached_path, fetch
from pipeline.data.downloads.hub_client import cached_model_file, model_file
from pipeline.models.backbone import backbone_class
from pipeline.models.checkpoints import read_checkpoint
from pipeline.runtime.errors import UserError

SCRATCH, REQUIRED = "scratch", "required"
_HUB_WEIGHTS = "model.safetensors"
_PLACES365 = "http://places2.csail.mit.edu/models_places365"


@dataclass(frozen=True)
class Release:
    """Published weights: their `url` and, where one is known, their `checksum`."""

    url: str
    checksum: str | None = None

    @property
    def address(self) -> tuple[list[str], str, str | None]:
        """The URLs, file name and checksum, as `fetch` takes them."""
        return [self.url], self.url.rpartition("/")[2], self.checksum


# docs/recipes.md gives their licences.
CATALOGUE = {
    "googlenet-places205": Release("http://places.csail.mit.edu/model/googlenet_places205.tar.gz"),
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
}


def weights_source(spec: NetSpec) -> str:
    """The weights that `spec` names, or else its architecture's own published ones."""
    return spec.weights or backbone_class(spec.arch).default_weights(spec.arch)


def is_published(source: str) -> bool:
    """Whether the weights `source` is a catalogue name or a hub repository, and not a file."""
    return source in CATALOGUE or source.startswith("hf:")


def must_be_fetched(source: str) -> bool:
    """Whether the weights `source` is published, and not in the cache yet."""
    if release := CATALOGUE.get(source):
        return not cached_path(*release.address).is_file()
    return is_published(source) and not cached_model_file(source.removeprefix("hf:"), _HUB_WEIGHTS)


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
        if release := CATALOGUE.get(source):
            return fetch(*release.address, read_checkpoint)
        return model_file(source.removeprefix("hf:"), _HUB_WEIGHTS)
    except DownloadError as error:
        if name is None:
            raise
        option = "WEIGHTS=FILE (--weights)" if spec.solver else f"--set nets.{name}.weights=FILE"
        other = "gms2f-resnet18" if spec.kind == "stages" else "fosnet-cpu"
        advice = f", or use RECIPE={other}, whose weights are on the hub"
        has_other = source in CATALOGUE or spec.arch.startswith("seresnext")
        raise UserError(
            f"{str(error).rstrip('.')}. Pass a local copy as {option}{advice if has_other else ''}."
        ) from None
