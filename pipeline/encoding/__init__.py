"""From images to stored features."""

from pipeline.config.schema import Views
from pipeline.runtime import FeatureDType
from pipeline.store.artefacts import digest

# Part of every feature's key. Raise it whenever a file would give other pixels.
DECODING_VERSION = 1


def features_key(net_id: str, views: Views, dtype: FeatureDType) -> str:
    """The key of the features of the net `net_id`, under these `views` and in this `dtype`."""
    # Folding changes few images, and must not cost a library that was warped a new pass.
    stated = views.stated("fit") if views.fit == "fold" else views.stated()
    return digest(net_id, stated, DECODING_VERSION, dtype)
