"""A published net as an encoder that is loaded only if some image is new to it."""

from functools import cache
from importlib.metadata import version

from pipeline.config.schema import NetSpec, Views
from pipeline.inference.extraction import Encoder
from pipeline.methods.nets import load_pretrained, weights_id
from pipeline.models.base import Net
from pipeline.models.weights import find_weights
from pipeline.runtime.device import best_device, best_dtype, seeded
from pipeline.store.artefacts import digest
from pipeline.store.cache import cache_table, remember
from pipeline.store.hashes import content_hash


def pretrained_encoder(spec: NetSpec, views: Views, float32: bool = False) -> Encoder:
    """The frozen net `spec` under `views`. `float32` does without mixed precision."""
    weights = find_weights(spec)

    @cache
    def load() -> Net:
        with seeded(0):
            return load_pretrained(spec, weights, views.crop, ()).eval()

    # The libraries decide the names and order of the tensors, and so the id.
    libraries = [version(name) for name in ("scene-pipeline", "timm", "transformers")]
    key = digest(spec.stated(), weights and content_hash(weights), views.crop, libraries)
    with cache_table("nets", "key TEXT PRIMARY KEY, id TEXT") as database:
        found = database.execute("SELECT id FROM nets WHERE key = ?", [key]).fetchone()
        if not found:
            found = [weights_id(load())]
            remember(database, "nets", [(key, *found)])
    dtype = "float32" if float32 else best_dtype(best_device())
    return Encoder(load, views, dtype, (found[0], spec.arch))
