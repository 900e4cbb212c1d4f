"""Nets, a head, views and class names as one model: the public Python API."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain, count
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.config.schema import Views
from pipeline.datasets.split import (
    NO_SAMPLES,
    UNDECIDED,
    Samples,
    read_classes,
    read_split,
    short_names,
)
from pipeline.encoding.extraction import Encoded, Encoder, encode
from pipeline.encoding.lazy_net import LazyNet
from pipeline.experiments.run import Run
from pipeline.experiments.workspace import Workspace
from pipeline.heads.base import Features, Head
from pipeline.heads.classifier import Classifier, load_classifier, restore_classifier
from pipeline.heads.table import CHUNK_ROWS
from pipeline.images.decode import ImageSource
from pipeline.nets.base import Net
from pipeline.nets.factory import load_net, restore_net
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import (
    claim_for_export,
    read_info,
    read_tensors,
    save_tensors,
    strip_prefix,
)
from pipeline.tagging.answers import Prediction, PredictionArrays
from pipeline.tagging.photo_features import StoredImages, store_images

JOB_SAMPLE = 10_000  # the most images that the thresholds for a job are chosen on
Scorer = Callable[[Features], PredictionArrays]
# For each image of a batch, why it could not be read or None; and the others' features.
_Batch = tuple[list[str | None], Features]


class Predictor:
    """A trained model. Get one from `load`, `from_run` or `pipeline.zero_shot_predictor`.

    Args:
        nets: the nets, by the names under which `classifier` reads their outputs.
        classifier: a head with its calibration.
        views: the crops that the nets see.
        classes: the class names, in the order of the scores.
        float32: run the nets in float32, also where a smaller type is faster.

    Example:
        >>> Predictor.load("model.safetensors").predict(["photo.jpg"], top_k=3)[0].top
    """

    def __init__(
        self,
        nets: Mapping[str, Net | LazyNet],
        classifier: Classifier,
        views: Views,
        classes: Sequence[str],
        float32: bool = False,
    ) -> None:
        self.lazy_nets = {name: LazyNet.of(net) for name, net in nets.items()}
        self.classifier, self.views, self.float32 = classifier.eval(), views, float32
        self.classes = short_names(classes) if classifier.info.get("is_tagger") else tuple(classes)
        self.tags: tuple[str, ...] = tuple(classifier.info.get("tags", ()))
        self._run: Run | None = None
        self._inputs = classifier.inputs

    @classmethod
    def load(
        cls, path: str | os.PathLike, float32: bool = False, lazy: bool = False
    ) -> "Predictor":
        """The model that `pipeline export` or `save` wrote to `path`. It needs no network.

        If `lazy`, its nets are loaded only once they are needed, so the file must stay.
        """
        if not Path(path).is_file():
            raise UserError(f"There is no model file {path}.")
        if Path(path).suffix.lower() == ".onnx":
            raise UserError(
                f"{path} is for `predict` and `serve`; export a .safetensors model for this."
            )
        state, info = read_tensors(Path(path), "model")

        def restore(name: str, tensors: Mapping[str, Tensor]) -> Net:
            return restore_net(info["nets"][name], strip_prefix(f"nets.{name}.", tensors))

        def lazily(name: str) -> LazyNet:
            def load() -> Net:
                return restore(name, read_tensors(Path(path), "model")[0])

            return LazyNet.in_file(Path(path), name, load, info["nets"][name])

        if not lazy:  # they are mapped from the file, which the caller may go on to overwrite
            state = {name: value.clone() for name, value in state.items()}
        nets = {name: lazily(name) if lazy else restore(name, state) for name in info["nets"]}
        # Copied, as one tensor that is kept would keep the whole file in memory.
        own = {name: value.clone() for name, value in strip_prefix("classifier.", state).items()}
        classifier = restore_classifier(own, info["head"])
        classifier.rejects_unfamiliar &= info.get("rejects_unfamiliar", True)
        views, float32 = Views(**info["views"]), float32 or info["float32"]
        return cls(nets, classifier, views, info["classes"], float32)

    @classmethod
    def from_run(
        cls,
        run: str | Run | None = None,
        head: str | None = None,
        float32: bool = False,
        lazy: bool = False,
    ) -> "Predictor":
        """The `head` of a `run` in the workspace: by default the current run's default head.

        If `lazy`, its nets are loaded only once they are needed, so the run must stay as it is.
        """
        run = run if isinstance(run, Run) else Workspace().open(run)
        head = run.require_head(head)
        classifier = load_classifier(run.head_path(head), shipped=True)
        paths = {name: run.net_path(name) for name in run.head_spec(head).nets}
        nets = {name: _lazy_net(path) if lazy else load_net(path) for name, path in paths.items()}
        float32 = float32 or run.recipe.precision == "float32"
        predictor = cls(nets, classifier, run.recipe.views, read_classes(run.split_path), float32)
        predictor._run = run
        return predictor

    def labelled_images(self) -> Samples | None:
        """The images whose labels `pipeline predict` gives in place of this run's answers.

        Heads other than the tagger serve comparisons, so they answer a dataset's own test part.
        """
        if not (self._run and self.classifier.info.get("keeps_labels")):
            return None
        split = read_split(self._run.split_path, Path())
        # A "none of these" does not speak against a class that was added after it.
        reopened = np.isin(split.train.hashes.astype(str), self.classifier.info.get("reopened", []))
        split.train.labels[reopened] = UNDECIDED
        is_whole = split.was_undivided or self.classifier.info.get("is_tagger")
        return (split if is_whole else replace(split, test=NO_SAMPLES)).all_rows

    def with_head(self, head: Head) -> "Predictor":
        """The same nets under a `head` of your own, uncalibrated."""
        return Predictor(self.lazy_nets, Classifier(head), self.views, self.classes, self.float32)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model to the safetensors file `path`, for `load`."""
        if "spec" not in self.classifier.info:
            raise UserError("Only a recipe's heads can be loaded again: export this one to ONNX.")
        claim_for_export(Path(path), "model")
        state = self.classifier.state_dict(prefix="classifier.")
        for name, module in self.nets.items():
            state |= module.state_dict(prefix=f"nets.{name}.")
        info = {
            "nets": {name: net.config.model_dump(mode="json") for name, net in self.nets.items()},
            "head": self.classifier.info,
            "views": self.views.model_dump(mode="json"),
            "classes": self.classes,
            "float32": self.float32,
            "rejects_unfamiliar": self.classifier.rejects_unfamiliar,
        }
        save_tensors(Path(path), "model", state, info)
        for name, net in self.lazy_nets.items():
            net.remember_in(Path(path), name)

    @cached_property
    def nets(self) -> dict[str, Net]:
        """The nets as torch modules in float32, by name."""
        return {name: net.load().eval() for name, net in self.lazy_nets.items()}

    @cached_property
    def encoders(self) -> dict[str, Encoder]:
        """The nets as encoders in this machine's fastest number format, by name."""
        encoders = {}
        for name, net in self.lazy_nets.items():
            encoders[name] = encoder = Encoder.fastest(net, self.views, self.float32)
            if self._run and self._run.record.dtype_of(name) == encoder.dtype:
                encoder.run_folders = (self._run.features_folder(name),)
        return encoders

    def expect(self, n_images: int) -> None:
        """Announce a job of `n_images`, so that the nets are compiled if that pays."""
        for encoder in self.encoders.values():
            encoder.expect(n_images)

    def predict(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = 1,
        precision: float | None = None,
        store: bool = False,
    ) -> list[Prediction]:
        """One prediction for each image, in order.

        Args:
            images: paths, encoded bytes, open binary files, Pillow images, or uint8 arrays
                [height, width, 3] in RGB; or one of these.
            top_k: how many of the best classes to list.
            precision: answer "unknown" where needed for this share of the other answers to be
                right. The thresholds are chosen for these images.
            store: use the shared feature store, and add to it. The images must be paths.
        """
        self.check_options(top_k, precision)
        if store:
            files = list(several(images))
            if not all(isinstance(file, str | os.PathLike) for file in files):
                raise UserError("The feature store takes paths: leave store=True out.")
            stored = store_images(self.encoders, [os.fsdecode(file) for file in files])  # type: ignore[arg-type]
            return list(self.predict_stored(stored, top_k, precision))
        if precision:
            return self._predict_job(list(several(images)), top_k, precision)
        return [row for batch in self.predict_batches(images, top_k) for row in batch]

    def predict_batches(
        self,
        images: ImageSource | Iterable[ImageSource],
        top_k: int = 1,
        precision: float | None = None,
    ) -> Iterator[list[Prediction]]:
        """As `predict`, but lazily and in constant memory: one list for each batch.

        It cannot see the whole job, so `precision` holds only for `images` like the labelled ones.
        """
        self.check_options(top_k, precision)
        score = self._scorer(top_k, precision)
        return (self._answer(batch, score) for batch in self._encode(several(images)))

    def one_by_one(self, top_k: int, precision: float | None) -> Callable[[bytes], Prediction]:
        """The function that answers an image as `predict_batches` does, for a server's threads."""
        score = self._scorer(top_k, precision)
        return lambda image: self._answer(next(self._encode([image])), score)[0]

    def predict_stored(
        self, stored: StoredImages, top_k: int = 1, precision: float | None = None
    ) -> Iterator[Prediction]:
        """One prediction for each file of `stored`, in order. No net is run."""
        table, names, job = stored.table, self._inputs, None
        if precision and len(table):
            # Hashes are random, so the smallest make a fair sample that no file name affects.
            distinct = np.unique(stored.hashes, return_index=True)[1]
            sample = stored.rows[distinct][stored.rows[distinct] >= 0][:JOB_SAMPLE]
            job = table.read(names, sample)
        score = self._scorer(top_k, precision, job, tells=True)
        parts = [score(table.read(names, rows)) for rows in table.chunks()]
        return (
            parts[row // CHUNK_ROWS][row % CHUNK_ROWS]
            if row >= 0
            else Prediction(error=stored.errors[n])
            for n, row in enumerate(stored.rows.tolist())
        )

    def check_options(self, top_k: int, precision: float | None) -> None:
        """Refuse a `top_k` or `precision` that no job could meet, before any work is done."""
        if top_k < 1 or not (precision is None or 0 < precision < 1):
            raise UserError("top_k must be 1 or more, and precision between 0 and 1, such as 0.9.")
        if precision:
            self._scorer(top_k, precision)

    def _scorer(
        self, top_k: int, precision: float | None, job: Features | None = None, tells: bool = False
    ) -> Scorer:
        """The function that answers a batch. A sample of the `job` fits `precision` to that job.

        If it `tells`, what is estimated for `precision` is logged.
        """
        classifier, rejects, rule = self.classifier, self.classifier.rejects_unfamiliar, None
        tag_thresholds, message = classifier.tag_thresholds(precision)
        if precision and self.classes:
            rule = classifier.rule_for(precision, job)
            message = f"{rule.message} {message}".strip()
        if tells and message:
            log(message)

        @torch.no_grad()
        def score(features: Features) -> PredictionArrays:
            outputs = {key: value.numpy() for key, value in classifier.outputs(features).items()}
            if not classifier.judges_familiarity:
                outputs.pop("familiar", None)
            is_sure = rule.accepts(features).numpy() if rule else None
            return PredictionArrays(
                outputs, self.classes, self.tags, top_k, rejects, is_sure, tag_thresholds
            )

        return score

    def _predict_job(
        self, images: list[ImageSource], top_k: int, precision: float
    ) -> list[Prediction]:
        """Choose the thresholds for `precision` on a random sample, then label every image."""
        order = np.random.default_rng(0).permutation(len(images)).tolist()
        sample = list(self._encode([images[n] for n in order[:JOB_SAMPLE]]))
        job = None
        if readable := [features for _, features in sample if features]:
            job = {name: torch.cat([batch[name] for batch in readable]) for name in readable[0]}
        score = self._scorer(top_k, precision, job)
        batches = chain(sample, self._encode([images[n] for n in order[JOB_SAMPLE:]]))
        shuffled = [row for batch in batches for row in self._answer(batch, score)]
        return [shuffled[place] for place in np.argsort(order)]

    def _encode(self, images: Iterable[ImageSource]) -> Iterator[_Batch]:
        def stacked(results: list[Encoded]) -> _Batch:
            readable = [each.features for each in results if not each.error]
            names = self._inputs if readable else ()
            features = {n: torch.from_numpy(np.stack([f[n] for f in readable])) for n in names}
            return [each.error for each in results], features

        for encoder in self.encoders.values():
            _ = encoder.engine  # loaded here on every core, and not by a worker on one
        checked = map(_require_image, images)
        given = list(checked) if isinstance(images, list | tuple) else checked
        return map(stacked, encode(self.encoders, given))

    def _answer(self, batch: _Batch, score: Scorer) -> list[Prediction]:
        (errors, features), rows = batch, count()
        scored = [score(features)] if features else []
        return [Prediction(error=error) if error else scored[0][next(rows)] for error in errors]


def _lazy_net(path: Path) -> LazyNet:
    info = read_info(path, "net")
    return LazyNet.in_file(path, "", partial(load_net, path), info["blueprint"], info["id"])


def _is_image(image: object) -> bool:
    kinds = str | os.PathLike | bytes | Image.Image | np.ndarray
    return isinstance(image, kinds) or hasattr(image, "read")


def _require_image(image: ImageSource) -> ImageSource:
    if not _is_image(image):
        raise UserError(
            "An image is a path, bytes, an open file, a Pillow image or a NumPy array, "
            f"not {type(image).__name__}."
        )
    return image


def several(images: ImageSource | Iterable[ImageSource]) -> Iterable[ImageSource]:
    """`images` as an iterable. An array is one image, unless it has four axes or holds paths."""
    if isinstance(images, np.ndarray) and (images.ndim == 4 or images.dtype.kind in "OU"):
        return list(images)
    return images if isinstance(images, Iterable) and not _is_image(images) else [images]  # type: ignore[list-item, return-value]
