"""Class activation maps, drawn over pictures."""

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
    """For each picture: itself, then the class and the map's file, or the error and None.

    Args:
        predictor: the model.
        paths: pictures, folders and lists.
        out: the folder for the maps. It may lie among the pictures, as a walk passes maps over.
        label: the class to show; by default each picture's best.
    """
    if label is not None and label not in predictor.classes:
        raise UserError(f"The model has no class {label!r}.")
    for file in map(Path, expand(paths)):
        (prediction,) = predictor.predict(file)
        if prediction.error:
            yield file, prediction.error, None
            continue
        picture = open_image(file, LONGEST_SIDE, predictor.views.colour_profiles)
        picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
        shown = label or prediction.top[0][0]
        drawn = overlay(picture, activation_map(predictor, picture, predictor.classes.index(shown)))
        drawn.info.clear()
        drawn.save(encoded := io.BytesIO(), "PNG")
        # Named by content, so that no namesake, other model or other class writes over a map.
        target = out / map_name(file.stem, encoded.getvalue())
        write_bytes(target, encoded.getvalue())
        yield file, shown, target
