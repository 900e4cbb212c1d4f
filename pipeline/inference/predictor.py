"""Nets, a head, views and class names as one module: the public Python API."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from pipeline.config.schema import DType, Views
from pipeline.data.decode import UnreadableImage
from pipeline.data.loading import batched
from pipeline.data.transforms import read_resized
from pipeline.heads.base import Head
from pipeline.heads.classifier import Classifier, load_classifier, restore_classifier
from pipeline.inference.engine import Engine, MultiCrop, batch_size_for
from pipeline.inference.streams import streamed
from pipeline.methods.nets import load_net, restore_net
from pipeline.models.base import Net
from pipeline.runtime.device import best_device, best_dtype
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import read_tensors, save_tensors, strip_prefix
from pipeline.store.exports import claim_for_export
from pipeline.store.run import Run
from pipeline.store.workspace import Workspace

UNKNOWN = "unknown"
Picture = str | os.PathLike | Image.Image


@dataclass(frozen=True)
class Prediction:
    label: str | None = None  # None if the picture could not be read
    confidence: float | None = None  # of the best class, also where the label is "unknown"
    top: tuple[tuple[str, float], ...] = ()  # the best classes with their scores
    familiar: bool | None = None  # None if the model has no means to tell
    error: str | None = None


class Predictor(nn.Module):
    def __init__(
        self,
        nets: Mapping[str, Net],
        classifier: Classifier,
        views: Views,
        classes: Sequence[str],
        float32: bool = False,
    ) -> None:
        super().__init__()
        self.nets = dict(nets)
        self.multi_crops = nn.ModuleList(MultiCrop(net, views) for net in nets.values())
        self.classifier, self.views, self.classes = classifier, views, tuple(classes)
        self.float32, self.device = float32, best_device()
        self.eval()

    @classmethod
    def load(cls, path: str | os.PathLike, float32: bool = False) -> "Predictor":
        """A model that `pipeline export` or `save` wrote. It needs no network and no run."""
        if not Path(path).is_file():
            raise UserError(f"There is no model file {path}.")
        if Path(path).suffix.lower() == ".onnx":
            raise UserError(f"{path} is for ONNX Runtime; export a .safetensors model to use here.")
        state, info = read_tensors(Path(path), "model")
        nets = {
            name: restore_net(config, strip_prefix(f"nets.{name}.", state))
            for name, config in info["nets"].items()
        }
        classifier = restore_classifier(strip_prefix("classifier.", state), info["head"])
        views, float32 = Views(**info["views"]), float32 or info["float32"]
        return cls(nets, classifier, views, info["classes"], float32)

    @classmethod
    def from_run(
        cls, run: str | Run | None = None, head: str | None = None, float32: bool = False
    ) -> "Predictor":
        """A head of a run in the workspace: by default the current run's default head."""
        from pipeline.data.split import read_classes

        run = run if isinstance(run, Run) else Workspace().open(run)
        head = run.require_head(head)
        classifier = load_classifier(run.head_path(head))
        nets = {name: load_net(run.net_path(name)) for name in run.recipe.heads[head].nets}
        float32 = float32 or run.recipe.precision == "float32"
        return cls(nets, classifier, run.recipe.views, read_classes(run.split_path), float32)

    def with_head(self, head: Head) -> "Predictor":
        """The same nets under a head of your own, uncalibrated."""
        return Predictor(self.nets, Classifier(head), self.views, self.classes, self.float32)

    def save(self, path: str | os.PathLike) -> None:
        if "spec" not in self.classifier.info:
            raise UserError("Only a recipe's heads can be loaded again: export this one to ONNX.")
        claim_for_export(Path(path), "model")
        state = self.classifier.state_dict(prefix="classifier.")
        for name, net in self.nets.items():
            state |= net.state_dict(prefix=f"nets.{name}.")
        info = {
            "nets": {name: net.config.model_dump(mode="json") for name, net in self.nets.items()},
            "head": self.classifier.info,
            "views": self.views.model_dump(mode="json"),
            "classes": self.classes,
            "float32": self.float32,
        }
        save_tensors(Path(path), "model", state, info)

    def features(self, images: Tensor) -> dict[str, Tensor]:
        return {
            f"{name}.{output}": value
            for name, multi_crop in zip(self.nets, self.multi_crops, strict=True)
            for output, value in multi_crop(images).items()
        }

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """uint8 [n, side, side, 3] to probabilities and familiarity, plainly and in float32."""
        return self.classifier(self.features(images))

    @property
    def dtype(self) -> DType:
        return "float32" if self.float32 else best_dtype(self.device)

    @cached_property
    def engines(self) -> dict[str, Engine]:
        settings = (self.views, self.dtype, self.device)
        return {name: Engine(net, *settings) for name, net in self.nets.items()}

    def expect(self, n_images: int) -> None:
        """Announce a job's size, so that the nets are compiled if that pays."""
        for engine in self.engines.values():
            if engine.should_compile(n_images):
                engine.compile(batch_size_for(self.views, self.device))

    def predict(
        self, images: Picture | Iterable[Picture], top_k: int = 1, precision: float | None = None
    ) -> list[Prediction]:
        """One prediction a picture, in order. With `precision`, doubtful ones are "unknown"."""
        return [row for batch in self.predict_batches(images, top_k, precision) for row in batch]

    def predict_batches(
        self, images: Picture | Iterable[Picture], top_k: int = 1, precision: float | None = None
    ) -> Iterator[list[Prediction]]:
        """As `predict`, lazily and in flat memory."""
        if top_k < 1 or not (precision is None or 0 < precision < 1):
            raise UserError("top_k must be 1 or more, and precision between 0 and 1, such as 0.9.")
        if isinstance(images, Picture):
            images = [images]
        threshold = self.classifier.threshold_for(precision).confidence if precision else None
        engines, size = self.engines, batch_size_for(self.views, self.device)

        def answer(loaded: list[np.ndarray | str]) -> list[Prediction]:
            images = [canvas for canvas in loaded if not isinstance(canvas, str)]
            answers = iter(self._answer(engines, images, top_k, threshold) if images else ())
            return [Prediction(error=x) if isinstance(x, str) else next(answers) for x in loaded]

        if isinstance(images, Sized) and 0 < len(images) <= size:  # a lone batch gets every core
            return iter([answer(list(map(self._read, images)))])
        return streamed(self._read, answer, batched(images, size), self.device)

    def _read(self, image: Picture) -> np.ndarray | str:
        if not isinstance(image, Picture):
            raise UserError(f"A picture is a path or a Pillow image, not {type(image).__name__}.")
        try:
            return read_resized(
                image if isinstance(image, Image.Image) else Path(image), self.views
            )
        except UnreadableImage as error:
            return error.reason

    @torch.no_grad()
    def _answer(
        self,
        engines: dict[str, Engine],
        images: list[np.ndarray],
        top_k: int,
        threshold: float | None,
    ) -> list[Prediction]:
        features = {
            f"{name}.{output}": value
            for name, engine in engines.items()
            for output, value in engine(images).items()
        }
        predictions = []
        for scores, familiar in zip(*self.classifier(features), strict=True):
            if not scores.isfinite().all():
                predictions.append(Prediction(error="the model's scores are not finite"))
                continue
            best = scores.argsort(descending=True, stable=True)[:top_k].tolist()
            top = tuple((self.classes[index], scores[index].item()) for index in best)
            label, confidence = top[0]
            if threshold is not None and (confidence < threshold or not familiar):
                label = UNKNOWN
            judged = bool(familiar) if self.classifier.familiarity else None
            predictions.append(Prediction(label, confidence, top, judged))
        return predictions
