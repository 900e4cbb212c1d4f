"""Ranking pictures by their likeness to a phrase or to an example picture."""

from collections.abc import Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from pipeline.encoding.extraction import Encoder, StoredImages, store_images
from pipeline.nets.siglip_text import TextEncoder
from pipeline.runtime.errors import UserError

NET, FEATURE = "siglip", "siglip.feature"


def text_query(encoder: TextEncoder, text: str) -> Tensor:
    """The unit vector [dim] of the phrase `text`."""
    return encoder([" ".join(text.lower().split())])[0]


def picture_query(encoder: Encoder, file: str) -> Tensor:
    """The unit vector [dim] that SigLIP's `encoder` gives the picture `file`."""
    stored = store_images({NET: encoder}, [file])
    if stored.errors:
        raise UserError(f"Cannot read the image {file}: {stored.errors[0]}")
    return F.normalize(stored.table[FEATURE][0, 0], dim=0)


def best_matches(
    stored: StoredImages, files: Sequence[str], query: Tensor, top: int
) -> list[tuple[str, float]]:
    """The `top` of `files`, whose features are `stored`, each with its cosine to `query` [dim]."""
    cosines = stored.table.apply(lambda x: F.normalize(x[FEATURE][:, 0], dim=1) @ query, [FEATURE])
    readable = np.flatnonzero(stored.rows >= 0)
    scores = cosines.numpy()[stored.rows[readable]]
    best = np.argsort(-scores, kind="stable")[:top]
    return [(files[readable[n]], float(scores[n])) for n in best]
