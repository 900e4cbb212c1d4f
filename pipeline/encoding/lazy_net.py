"""Nets that are loaded only once a picture has to go through them."""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from pipeline.config.schema import NetSpec
from pipeline.encoding.int8 import has_int8, was_measured
from pipeline.nets.base import Net
from pipeline.nets.factory import load_pretrained, usable_config, weights_id
from pipeline.nets.timm_weights import normalisation_key
from pipeline.nets.weights import find_weights
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info, digest
from pipeline.store.cache import Table
from pipeline.store.hashes import content_hash


class LazyNet:
    """A way to load a net, and what is known of it before that.

    Args:
        load: gives the net. Its result is not kept, so that an engine's copy is the only one.
        arch: its architecture.
        has_int8: whether it has an int8 form.
        source: a hash of all that `load` reads. The cache then remembers the net's id.
        net_id: its `weights_id`, if that is known.
    """

    def __init__(
        self, load: Callable[[], Net], arch: str, has_int8: bool, source: str = "", net_id: str = ""
    ) -> None:
        self.load, self.arch, self.has_int8 = load, arch, has_int8
        self._source, self._id = source, net_id

    @classmethod
    def of(cls, net: "Net | LazyNet") -> "LazyNet":
        """`net` itself if it is lazy, or else a stand-in for the loaded `net`."""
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

        content = weights and content_hash(weights)
        source = digest(spec.stated(), content, size, *normalisation_key(spec, weights))
        in_int8 = was_measured(spec.arch, spec.kind, size)
        if in_int8 and spec.weights:  # they may bring a classifier, or a fine-tuned net
            in_int8 = has_int8(load().config)
        return cls(load, spec.arch, in_int8, source)

    @classmethod
    def in_file(
        cls, path: Path, name: str, load: Callable[[], Net], config: Info, net_id: str = ""
    ) -> "LazyNet":
        """The net `name` of this `config`, which `load` reads from the file `path`."""
        stored, source = usable_config(config), _file_source(path, name)

        def load_unchanged() -> Net:
            net = load()
            if _file_source(path, name) != source:  # its features would be filed as another's
                raise UserError(f"{path} was replaced while it was in use: run the command again.")
            return net

        return cls(load_unchanged, stored.arch, has_int8(stored), source, net_id)

    @cached_property
    def id(self) -> str:
        """Its `weights_id`."""
        if self._id or not self._source:
            return self._id or weights_id(self.load())
        return _remembered_id(self._source, lambda: weights_id(self.load()))

    def remember_in(self, path: Path, name: str) -> None:
        """Note that it was saved as `name` in `path`, which then need not be loaded for its id."""
        _remembered_id(_file_source(path, name), lambda: self.id)


def _file_source(path: Path, name: str) -> str:
    return digest(content_hash(path), name)


def _remembered_id(source: str, compute: Callable[[], str]) -> str:
    # The libraries decide the names and order of the tensors, and so the id.
    key = digest(source, [version(name) for name in ("scene-pipeline", "timm", "transformers")])
    table = Table("nets")
    if not (found := table.get([key])):
        table.put(found := {key: compute().encode()})
    return found[key].decode()
