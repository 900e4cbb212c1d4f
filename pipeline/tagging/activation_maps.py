"""Where in an image a model found its evidence (FOSNet's Fig. 9).

This is Grad-CAM. Where a classifier reads the mean of the last map, its gradient is the
classifier's own weights, and the result is the paper's class activation map.
"""

import io
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib import colormaps
from PIL import Image
from torch import Tensor, nn

from pipeline.images.decode import open_image
from pipeline.images.walk import map_name
from pipeline.nets.base import to_rgb
from pipeline.runtime.errors import UserError
from pipeline.store.atomic import write_bytes
from pipeline.tagging.inputs import expand
from pipeline.tagging.predictor import Predictor

LONGEST_SIDE = 1024


def activation_map(predictor: Predictor, image: Image.Image, label: int) -> np.ndarray:
    """The evidence for a class, as float32 [crop, crop] in 0..1.

    Args:
        predictor: the model.
        image: an RGB image, which is resized as a whole to one view.
        label: a position in `predictor.classes`.
    """
    side = predictor.views.crop
    pixels = torch.from_numpy(np.array(image.resize((side, side), Image.Resampling.BILINEAR)))
    rgb = to_rgb(pixels[None]).requires_grad_()
    total = torch.zeros(side, side)
    seen: dict[nn.Module, Tensor] = {}
    with torch.enable_grad(), ExitStack() as hooks:
        features: dict[str, Tensor] = {}
        for name, net in predictor.nets.items():
            for layer in net.map_layers():
                hook = layer.register_forward_hook(lambda module, _, y: seen.update({module: y}))
                hooks.enter_context(hook)
            features |= {f"{name}.{key}": value[:, None] for key, value in net(rgb).items()}
        scores = predictor.classifier.head(features)[0]
        evidence = scores[label] - scores.mean()
        for net in predictor.nets.values():
            outputs = [seen[layer] for layer in net.map_layers()]
            gradients = torch.autograd.grad(evidence, outputs, allow_unused=True, retain_graph=True)
            # The deepest layer that the head depends on: an early stage's head skips the rest.
            output, gradient = next(
                p for p in zip(outputs, gradients, strict=True) if p[1] is not None
            )
            weights = net.as_map(gradient).sum((2, 3), keepdim=True)
            cells = (weights * net.as_map(output.detach())).sum(1, keepdim=True)
            total += F.interpolate(cells, (side, side), mode="bilinear")[0, 0]
    return ((total - total.min()) / (total.max() - total.min()).clamp(min=1e-12)).numpy()


def overlay(image: Image.Image, heat: np.ndarray) -> Image.Image:
    """The RGB `image`, blended with the colours of `heat` [height, width] in 0..1."""
    colours = Image.fromarray(colormaps["turbo"](heat, bytes=True)[..., :3])
    return Image.blend(image, colours.resize(image.size, Image.Resampling.BILINEAR), 0.45)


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
