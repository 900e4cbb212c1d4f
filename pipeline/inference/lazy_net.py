"""Nets that are loaded only once a picture has to go through them."""

from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from pipeline.config.schema import NetSpec
from pipeline.methods.nets import load_pretrained, weights_id
from pipeline.models.base import Net
from pipeline.models.weights import find_weights
from pipeline.runtime.device import seeded
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import digest
from pipeline.store.cache import cache_table, remember
from pipeline.store.hashes import content_hash


class LazyNet:
    """A way to load a net, and what is known of it before that.

    Args:
        load: gives the net. Its result is not kept, so that an engine's copy is the only one.
        arch: its architecture.
        kind: its kind, as in a recipe.
        source: a hash of all that `load` reads. The cache then remembers the net's id.
        net_id: its `weights_id`, if that is known.
    """

    def __init__(
        self, load: Callable[[], Net], arch: str, kind: str, source: str = "", net_id: str = ""
    ) -> None:
        self.load, self.arch, self.kind = load, arch, kind
        self._source, self._id = source, net_id

    @classmethod
    def of(cls, net: "Net | LazyNet") -> "LazyNet":
        """`net` itself if it is lazy, or else a stand-in for the loaded `net`."""
        return (
            net if isinstance(net, LazyNet) else cls(lambda: net, net.config.arch, net.config.kind)
        )

    @classmethod
    def pretrained(cls, spec: NetSpec, size: int) -> "LazyNet":
        """The frozen net `spec`, for crops of this `size`. Its weights are fetched now."""
        weights = find_weights(spec)

        def load() -> Net:
            with seeded(0):
                return load_pretrained(spec, weights, size, ()).eval()

        source = digest(spec.stated(), weights and content_hash(weights), size)
        return cls(load, spec.arch, spec.kind, source)

    @classmethod
    def in_file(cls, path: Path, name: str, load: Callable[[], Net], config: dict) -> "LazyNet":
        """The net `name` of this `config`, which `load` reads from the file `path`."""
        content = content_hash(path)

        def load_unchanged() -> Net:
            net = load()
            if content_hash(path) != content:  # its features would be filed under another's id
                raise UserError(f"{path} was replaced while it was in use: run the command again.")
            return net

        return cls(load_unchanged, config["arch"], config["kind"], digest(content, name))

    @cached_property
    def id(self) -> str:
        """Its `weights_id`."""
        if self._id or not self._source:
            return self._id or weights_id(self.load())
        # The libraries decide the names and order of the tensors, and so the id.
        libraries = [version(name) for name in ("scene-pipeline", "timm", "transformers")]
        key = digest(self._source, libraries)
        with cache_table("nets", "key TEXT PRIMARY KEY, id TEXT") as database:
            found = database.execute("SELECT id FROM nets WHERE key = ?", [key]).fetchone()
            if not found:
                found = [weights_id(self.load())]
                remember(database, "nets", [(key, *found)])
        return found[0]
