"""From images to stored features."""

from pipeline.config.schema import Views
from pipeline.runtime import FeatureDType
from pipeline.store.artefacts import digest

# Part of every feature's key. Raise it whenever a file would give other pixels.
DECODING_VERSION = 1


def features_key(net_id: str, views: Views, dtype: FeatureDType) -> str:
    """The key of the features of the net `net_id`, under these `views` and in this `dtype`."""
    return digest(net_id, views.stated(), DECODING_VERSION, dtype)
