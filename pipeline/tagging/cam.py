"""`pipeline cam`: class activation maps, drawn over images."""

import io
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.images.decode import open_image
from pipeline.images.walk import map_name
from pipeline.runtime.errors import UserError
from pipeline.store.atomic import write_bytes
from pipeline.tagging.activation_maps import activation_map, overlay
from pipeline.tagging.inputs import expand
from pipeline.tagging.predictor import Predictor

LONGEST_SIDE = 1024


def draw_maps(
    predictor: Predictor, paths: Sequence[Path], out: Path, label: str | None = None
) -> Iterator[tuple[Path, str, Path | None]]:
    """Draw a map of the class `label`, or else of the best one, for each image under `paths`.

    Yields the image with its class and its map in the folder `out`, or with its error and None.
    """
    if not predictor.classes:
        raise UserError("cam draws classes, and this model has only tags: give --labels.")
    if label is not None and label not in predictor.classes:
        raise UserError(f"The model has no class {label!r}.")
    for file in map(Path, expand(paths)):
        (prediction,) = predictor.predict(file)
        if prediction.error:
            yield file, prediction.error, None
            continue
        image = open_image(file, LONGEST_SIDE, predictor.views.colour_profiles)
        image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        shown = label or prediction.top[0][0]
        drawn = overlay(image, activation_map(predictor, image, predictor.classes.index(shown)))
        drawn.info.clear()
        drawn.save(encoded := io.BytesIO(), "PNG")
        # Named by content, so that no namesake, other model or other class writes over a map.
        target = out / map_name(file.stem, encoded.getvalue())
        write_bytes(target, encoded.getvalue())
        yield file, shown, target
