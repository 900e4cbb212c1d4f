"""scikit-learn estimators: a net's features, and the linear SVM.

>>> model = make_pipeline(FeatureExtractor("resnet18.a1_in1k"), LinearSVM(C=1))
>>> model.fit(paths, labels).predict(["photo.jpg"])
"""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from pydantic import ValidationError
from sklearn.base import BaseEstimator, ClassifierMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from pipeline.config.caffe_nets import complete_caffe_net
from pipeline.config.schema import NetSpec, Views, is_caffe, one_or_several, output_name
from pipeline.encoding.memory import Memory, clear
from pipeline.experiments.workspace import Workspace
from pipeline.heads.svm import Solver, fit_one_vs_rest
from pipeline.methods.gms2f import model_f_vectors
from pipeline.nets.checkpoints import own_info
from pipeline.runtime.device import best_device, best_dtype
from pipeline.runtime.errors import UserError

__all__ = ["FeatureExtractor", "InvalidInput", "LinearSVM"]

# As in the frozen recipes: the whole image, in one view.
DEFAULT_VIEWS = {"resize": 224, "crop": 224, "filter": "bicubic", "colour_profiles": True}


class InvalidInput(UserError, ValueError):
    """A bad parameter or array. It is a ValueError too, as scikit-learn expects."""


class LinearSVM(ClassifierMixin, BaseEstimator):
    """One-vs-rest linear SVMs with the squared hinge loss: the objective of `LinearSVC`.

    Args:
        C: the cost of a margin violation.
        solver: "gram", which is exact and repeatable, or "liblinear".
        scaling: None takes the rows as they are. "unit" gives each block unit length, as the
            recipes' SVMs do. "root" then takes the signed square root, as G-MS2F does.
        widths: the widths of the blocks that `scaling` treats apart; by default a row is one.
        bias: the value of a constant feature that carries the intercept; negative for none.
        balanced: in each class's own SVM, weigh its rows by the mean class size over its size.
        random_state: the seed of LIBLINEAR's order of rows.

    Attributes:
        classes_: [classes], the labels in sorted order.
        coef_: [classes, dim], the weights of the scaled features; [1, dim] for two classes.
        intercept_: [classes]; [1] for two classes.
    """

    def __init__(
        self,
        C: float = 1.0,
        *,
        solver: Solver = "gram",
        scaling: Literal["unit", "root"] | None = None,
        widths: Sequence[int] | None = None,
        bias: float = 1.0,
        balanced: bool = False,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.C, self.solver, self.scaling, self.widths = C, solver, scaling, widths
        self.bias, self.balanced, self.random_state = bias, balanced, random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit on features `X` [rows, dim] and labels `y` [rows]."""
        x, y = validate_data(self, X, y, dtype=(np.float64, np.float32), order="C")
        check_classification_targets(y)
        self._check_parameters()
        classes, labels = np.unique(y, return_inverse=True)
        if len(classes) == 1:
            raise InvalidInput("The SVM needs rows of two classes or more; these have one class.")
        try:
            planes = fit_one_vs_rest(
                self._scaled(x),
                labels,
                len(classes),
                cost=self.C,
                bias=self.bias,
                solver=self.solver,
                balanced=self.balanced,
                seed=self._seed(),
                threads=torch.get_num_threads(),
            )
        except UserError as error:
            raise InvalidInput(str(error)) from None
        weight, intercept = planes.weight.astype(float), planes.intercept.astype(float)
        if len(classes) == 2:  # scikit-learn wants one score, positive for the second class
            weight, intercept = (np.diff(both, axis=0) / 2 for both in (weight, intercept))
        self.classes_, self.coef_, self.intercept_ = classes, weight, intercept
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """The margins [rows, classes] of `X` [rows, dim]; [rows] for two classes."""
        check_is_fitted(self, "coef_")
        x = validate_data(self, X, dtype=(np.float64, np.float32), order="C", reset=False)
        margins = self._scaled(x) @ self.coef_.T + self.intercept_
        return margins[:, 0] if len(self.classes_) == 2 else margins

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The label [rows] with the largest margin, for `X` [rows, dim]."""
        margins = self.decision_function(X)
        return self.classes_[margins.argmax(1) if margins.ndim == 2 else (margins > 0).astype(int)]

    def _check_parameters(self) -> None:
        if not (isinstance(self.C, Real) and isinstance(self.bias, Real)):
            raise InvalidInput(f"C and bias must be numbers; got {self.C!r} and {self.bias!r}.")
        if self.scaling not in (None, "unit", "root"):
            raise InvalidInput(f'scaling must be None, "unit" or "root"; got {self.scaling!r}.')
        if self.widths is not None:
            widths = np.asarray(self.widths)
            is_list = widths.ndim == 1 and widths.dtype.kind in "iu" and (widths > 0).all()
            if not is_list or widths.sum() != self.n_features_in_:
                raise InvalidInput(
                    f"widths must be positive whole numbers that add up to the "
                    f"{self.n_features_in_} features; got {self.widths!r}."
                )

    def _scaled(self, x: np.ndarray) -> np.ndarray:
        if self.scaling is None:
            return x
        widths = [x.shape[1]] if self.widths is None else list(map(int, self.widths))
        return model_f_vectors(torch.tensor(x).split(widths, dim=1), self.scaling).numpy()

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer):
            return int(self.random_state)
        # Not NumPy's global generator for None, which would leave the process changed.
        return int((self.random_state or np.random.RandomState()).randint(2**31))


class FeatureExtractor(TransformerMixin, BaseEstimator):
    """Images to a frozen net's features, averaged over the views and not scaled.

    Features are cached by the image's content, so a search runs the net once on each image. The
    cache is shared by all the extractors of a process, and a pickle holds neither it nor the net.
    Worker processes share it only through `memory`.

    Args:
        arch: a timm model, a Caffe net or prototxt, a SigLIP repository or a registered backbone.
        weights: a file, or a name as in a recipe; by default the published weights of `arch`.
        outputs: one of the net's outputs, or several to join. By default "feature", or the three
            stages' features for a net that has those instead. Any blobs of a Caffe net.
        mean, scale: of a Caffe net's input, as in a recipe.
        views: keys of a recipe's [views] table; by default the whole image at 224 x 224, or at the
            size that a Caffe net states.
        float32: keep to float32 where the hardware has a faster number format.
        memory: a folder to cache features in, for other processes (`n_jobs`) and later programs.
            By default they last only as long as the process.

    Attributes:
        widths_: the width of each output, by name, in the order of the columns.
        weights_hash_: identifies the weights that it was fitted with.
    """

    def __init__(
        self,
        arch: str | os.PathLike,
        *,
        weights: str | os.PathLike | None = None,
        outputs: str | Sequence[str] | None = None,
        mean: Sequence[float] | str | os.PathLike | None = None,
        scale: float | None = None,
        views: Mapping[str, Any] | None = None,
        float32: bool = False,
        memory: str | os.PathLike | None = None,
    ) -> None:
        self.arch, self.weights, self.outputs = arch, weights, outputs
        self.mean, self.scale = mean, scale
        self.views, self.float32, self.memory = views, float32, memory

    @classmethod
    def from_run(cls, run: str | None = None, net: str | None = None, **parameters: Any) -> Self:
        """An extractor with the weights and views of a net in the workspace.

        Args:
            run: a run's name; by default the current run.
            net: a net's name in its recipe; by default the last.
            parameters: any others of the constructor, such as `outputs`.
        """
        opened = Workspace().open(run)
        opened.require_nets()
        recipe = opened.recipe
        net = net or list(recipe.nets)[-1]
        if net not in recipe.nets:
            raise InvalidInput(f"Run {opened.name} has no net {net}: {', '.join(recipe.nets)}.")
        own: dict[str, Any] = {
            "weights": str(opened.net_path(net)),
            "views": recipe.views.model_dump(),
            "float32": recipe.precision == "float32",
        }
        return cls(recipe.nets[net].arch, **own | parameters)

    def fit(self, X: Any = None, y: Any = None) -> Self:
        """Check the parameters and load the net. Nothing is learnt from `X` or `y`."""
        net = self._net()
        blank = np.zeros((1, 1, 3), np.uint8)
        widths = {name: values.shape[1] for name, values in net.means([blank]).items()}
        outputs = [self.outputs] if isinstance(self.outputs, str) else self.outputs
        if outputs is None:
            stages = sorted(name for name in widths if name.startswith("feature"))
            outputs = ["feature"] if "feature" in widths else stages or sorted(widths)
        outputs = list(map(output_name, outputs)) if is_caffe(str(self.arch)) else outputs
        if len(outputs) == 0 or not set(outputs) <= set(widths):
            raise InvalidInput(
                f"outputs must be among those of {self.arch}: {', '.join(sorted(widths))}; "
                f"got {self.outputs!r}."
            )
        self.widths_ = {name: widths[name] for name in outputs}
        self.weights_hash_ = net.weights_hash
        return self

    def transform(self, X: Any) -> np.ndarray:
        """float32 [images, sum of `widths_`]. An unreadable image raises `UserError`.

        Args:
            X: a list, array or table column of paths, Pillow images, the bytes of image files,
                or uint8 arrays [height, width, 3].
        """
        check_is_fitted(self)
        net = self._net()
        if not net.has_weights(self.weights_hash_):
            raise InvalidInput(
                f"The weights of {self.arch} have changed since this extractor was fitted: "
                "put the earlier ones back, or fit the model again."
            )
        if not (images := _as_list(X)):
            return np.empty((0, sum(self.widths_.values())), np.float32)
        return np.hstack(list(net.means(images, list(self.widths_)).values()))

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The columns' names [sum of `widths_`], such as "feature_0"."""
        check_is_fitted(self)
        names = [f"{name}_{i}" for name, width in self.widths_.items() for i in range(width)]
        return np.array(names, dtype=object)

    @staticmethod
    def clear_cache() -> None:
        """Free the features and nets that this process's extractors hold."""
        clear()

    def _net(self) -> Memory:
        try:
            net, stated_views = self._tables()
            spec, views = NetSpec(**net), Views.model_validate(DEFAULT_VIEWS | stated_views)
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join([error.title.lower().removeprefix("netspec"), *map(str, first["loc"])])
            raise InvalidInput(f"FeatureExtractor's {key.strip('.')}: {first['msg']}.") from None
        folder = None if self.memory is None else Path(self.memory).expanduser()
        return Memory(spec, views, "float32" if self.float32 else best_dtype(best_device()), folder)

    def _tables(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters as a recipe's tables for a net and its views."""
        given = {"arch": self.arch, "weights": self.weights, "mean": self.mean, "scale": self.scale}
        net = {key: _plain(value) for key, value in given.items() if value is not None}
        views = dict(self.views or {})
        weights = Path(str(net.get("weights"))).expanduser()
        # A run's net holds its own definition, mean and outputs.
        is_stored = net.keys() == {"arch", "weights"} and weights.is_file() and own_info(weights)
        if is_caffe(str(self.arch)) and not is_stored:
            blobs = one_or_several(self.outputs or ())
            if not all(re.fullmatch(r"(feature|logits)\d*", blob) for blob in blobs):
                net["outputs"] = blobs
            complete_caffe_net(net, views)
            if "resize" not in (self.views or {}) and "crop" in views:
                views["resize"] = views["crop"]
        return net, views

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        tags.transformer_tags.preserves_dtype = []
        return tags


def _plain(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _as_list(images: Any) -> list[Any]:
    if isinstance(images, str | bytes) or not hasattr(images, "__iter__"):
        raise InvalidInput('Give the images as a list, such as ["photo.jpg"].')
    shape: Sequence[int] = getattr(images, "shape", ())
    if len(shape) == 2 and shape[1] == 1:  # one column, as ColumnTransformer hands it over
        return list(np.asarray(images)[:, 0])
    if len(shape) in (2, 3):
        raise InvalidInput(
            f"Give one column of images, or pixels [images, height, width, 3]; got {list(shape)}."
        )
    return list(images)
