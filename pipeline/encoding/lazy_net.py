"""What identifies a net, and nets that are loaded only once an image has to go through them.

Features are stored under a net's id, a hash of its loaded weights. Its key is a hash of all that
it is made from, which is known before loading. The cache remembers the id of each key.
"""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from pipeline.config.registry import BACKBONES, LOSSES
from pipeline.config.schema import NetSpec
from pipeline.encoding.int8 import has_int8, was_measured
from pipeline.nets.backbone import backbone_name
from pipeline.nets.base import Net
from pipeline.nets.factory import load_pretrained, usable_config, weights_id
from pipeline.nets.timm_releases import normalisation_key
from pipeline.nets.weights import find_weights
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, digest
from pipeline.store.cache import Table
from pipeline.store.hashes import content_hash, content_hashes


def weights_hash(weights: Path | None) -> str:
    """A hash of the file `weights`, or of the Caffe weights in that folder; empty for none."""
    if weights and weights.is_dir():
        return digest(content_hashes(sorted(weights.rglob("*.caffemodel"))))
    return content_hash(weights) if weights else ""


def net_key(
    spec: NetSpec, weights: Path | None, content: str, size: int, training: object = None
) -> str:
    """The key of the net `spec`, for crops of this `size`.

    `content` is the `weights_hash` of its starting `weights`, and `training` is whatever else
    shapes a fine-tuned net.
    """
    plugins = [BACKBONES.code_id(backbone_name(spec.arch)), *map(LOSSES.code_id, spec.losses)]
    code, normalisation = filter(None, plugins), normalisation_key(spec, weights)
    return digest(spec.stated("weights"), content, size, training, *code, *normalisation)


class LazyNet:
    """A way to load a net, and what is known of it before that.

    Args:
        load: gives the net. Its result is not kept, so that an engine's copy is the only one.
        arch: its architecture.
        has_int8: whether it has an int8 form.
        key: a hash of all that `load` reads, if there is one.
        net_id: its `weights_id`, if that is known.
    """

    def __init__(
        self, load: Callable[[], Net], arch: str, has_int8: bool, key: str = "", net_id: str = ""
    ) -> None:
        self.load, self.arch, self.has_int8 = load, arch, has_int8
        self._key, self._id = key, net_id

    @classmethod
    def of(cls, net: "Net | LazyNet") -> "LazyNet":
        """`net` as a LazyNet, which it may be already."""
        if isinstance(net, LazyNet):
            return net
        return cls(lambda: net, net.config.arch, has_int8(net.config))

    @classmethod
    def pretrained(cls, spec: NetSpec, size: int) -> "LazyNet":
        """The frozen net `spec`, for crops of this `size`. Its weights are fetched now."""
        weights = find_weights(spec)

        def load() -> Net:
            with seeded(0):
                return load_pretrained(spec, weights, size, ()).eval()

        in_int8 = was_measured(spec.arch, spec.kind, size)
        if in_int8 and spec.weights:  # they may bring a classifier, or a fine-tuned net
            in_int8 = has_int8(load().config)
        return cls(load, spec.arch, in_int8, net_key(spec, weights, weights_hash(weights), size))

    @classmethod
    def in_file(
        cls, path: Path, name: str, load: Callable[[], Net], config: Info, net_id: str = ""
    ) -> "LazyNet":
        """The net `name` of this `config`, which `load` reads from the file `path`."""
        stored, key = usable_config(config), _file_key(path, name)

        def load_unchanged() -> Net:
            net = load()
            if _file_key(path, name) != key:  # its features would be filed as another's
                raise UserError(f"{path} was replaced while it was in use: run the command again.")
            return net

        return cls(load_unchanged, stored.arch, has_int8(stored), key, net_id)

    @cached_property
    def id(self) -> str:
        """The `weights_id` of the net."""
        if self._id or not self._key:
            return self._id or weights_id(self.load())
        return _remembered_id(self._key, lambda: weights_id(self.load()))

    def remember_in(self, path: Path, name: str) -> None:
        """Remember the id of this net as saved under `name` in `path`, to save loading it."""
        _remembered_id(_file_key(path, name), lambda: self.id)


def _file_key(path: Path, name: str) -> str:
    return digest(content_hash(path), name)


def _remembered_id(source: str, compute: Callable[[], str]) -> str:
    # The libraries decide the names and order of the tensors, and so the id.
    key = digest(source, [version(name) for name in ("scene-pipeline", "timm")])
    table = Table("nets")
    if not (found := table.get([key])):
        table.put(found := {key: compute().encode()})
    return found[key].decode()
