"""Class activation maps, drawn over pictures."""

import hashlib
import io
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.data.decode import open_image
from pipeline.inference.activation_maps import activation_map, overlay
from pipeline.inference.predictor import Predictor
from pipeline.photos.inputs import expand
from pipeline.runtime.errors import UserError
from pipeline.store.atomic import write_bytes

LONGEST_SIDE = 1024


def draw_maps(
    predictor: Predictor, paths: Sequence[Path], out: Path, label: str | None = None
) -> Iterator[tuple[Path, str, Path | None]]:
    """For each picture: itself, then the class and the map's file, or the error and None."""
    if label is not None and label not in predictor.classes:
        raise UserError(f"The model has no class {label!r}.")
    for file in list(expand(paths)):  # listed first, as the maps may be written among them
        (prediction,) = predictor.predict(file)
        if prediction.error:
            yield file, prediction.error, None
            continue
        picture = open_image(file, at_least=LONGEST_SIDE)
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        shown = label or prediction.top[0][0]
        drawn = overlay(picture, activation_map(predictor, picture, predictor.classes.index(shown)))
        drawn.info.clear()
        drawn.save(encoded := io.BytesIO(), "PNG")
        # Named by content, so that no namesake, other model or other class writes over a map.
        mark = hashlib.sha256(encoded.getvalue()).hexdigest()[:8]
        target = out / f"{os.fsencode(file.stem)[:120].decode(errors='ignore')}-cam-{mark}.png"
        write_bytes(target, encoded.getvalue())
        yield file, shown, target
