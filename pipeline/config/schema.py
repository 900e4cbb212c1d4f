"""What a recipe may say. docs/recipes.md describes every key."""

import re
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from pipeline.runtime import DType

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]
# Names become file names and module attributes.
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9+_-]*$")]

Kind = Literal["stages", "places", "caffe", "frozen"]
# The built-in Caffe nets, with their published weights.
CAFFE_NETS = {
    "googlenet": "googlenet-places205",
    "caffe-alexnet": "alexnet-places365",
    "caffe-vgg16": "vgg16-places365",
    "caffe-resnet152": "resnet152-places365",
}
# The `param` rules that suit any backbone. StagesNet and PlacesNet add the last three layers.
GENERAL_RULES = {"weight", "bias", "new", "auxiliaries", "classifiers", "classifier"}


def is_prototxt(arch: str) -> bool:
    """Whether `arch` names a file that defines a Caffe net."""
    return arch.lower().endswith(".prototxt")


def is_caffe(arch: str) -> bool:
    """Whether `arch` is a Caffe net: a prototxt, or a built-in one."""
    return is_prototxt(arch) or arch in CAFFE_NETS


def output_name(blob: str) -> str:
    """The name that a Caffe `blob` is stored under: pool5/7x7_s1 becomes pool5_7x7_s1."""
    return re.sub(r"\W", "_", blob)


def _with_output_name(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    net, dot, output = value.partition(".")
    return net + dot + output_name(output)


def one_or_several(value: Any) -> Any:
    """Wrap a single `value` in a list, so that a recipe may leave out the brackets."""
    return [value] if isinstance(value, str | int | float) else value


class Settings(BaseModel):
    """Validated, frozen settings. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    def stated(self, *leave_out: str) -> dict[str, Any]:
        """The values that differ from the defaults, so that a new key outdates no stored work."""
        return self.model_dump(mode="json", exclude_defaults=True, exclude=set(leave_out))


class Views(Settings):
    """The [views] table: how an image is resized to a square, and which crops are taken."""

    resize: Annotated[int, Field(ge=16, le=2048)] = 256
    crop: Annotated[int, Field(ge=16)] = 224
    fit: Literal["warp", "fold", "centre"] = "warp"
    filter: Literal["bilinear", "bicubic", "caffe"] = "bilinear"
    count: Literal[1, 2, 10] = 1
    dense: bool = False
    # Stored views that do not say were made without. `load_recipe` turns it on for new ones.
    colour_profiles: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.crop > self.resize:
            raise ValueError("crop must not exceed resize")
        if self.dense and self.count != 10:
            raise ValueError("dense pools ten windows, so it needs count = 10")
        return self


class Solver(Settings):
    """Caffe's SolverParameter, and ways to state its durations apart from the data's size."""

    type: Literal["SGD", "Nesterov", "AdamW"] = "SGD"
    base_lr: Positive
    lr_policy: Literal["fixed", "poly", "step", "multistep", "exp", "inv", "cosine"] = "fixed"
    power: NonNegative = 0
    gamma: NonNegative = 0
    stepsize: Count | None = None
    stepvalue: tuple[Count, ...] = ()
    max_iter: Count | None = None
    momentum: Share = 0
    momentum2: Share = 0.999
    weight_decay: NonNegative = 0
    clip_gradients: Positive | None = None
    iter_size: Count = 1
    batch_size: Count

    epochs: Positive | None = None
    step_epochs: Positive | None = None
    iter_range: tuple[Count, Count] | None = None
    batches_per_epoch: Count | None = None
    reference_batch: Count | None = None
    warmup: Share = 0
    balanced: bool = False
    label_smoothing: Share = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.max_iter is None) == (self.epochs is None):
            raise ValueError("give either max_iter or epochs")
        if self.lr_policy == "step" and (self.stepsize is None) == (self.step_epochs is None):
            raise ValueError("the step policy needs either stepsize or step_epochs")
        if self.lr_policy in ("step", "multistep", "exp", "inv") and not self.gamma:
            raise ValueError(f"the {self.lr_policy} policy needs gamma")
        return self


class Multipliers(Settings):
    """Caffe's factors on the learning rate and weight decay of some parameters."""

    lr_mult: NonNegative = 1
    decay_mult: NonNegative = 1


class LossSpec(Settings):
    """A loss's `weight`. Its other keys are keyword arguments of the registered function."""

    model_config = ConfigDict(extra="allow")

    weight: NonNegative = 1

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments."""
        return self.model_extra or {}


class NetSpec(Settings):
    """A net's table: its backbone, its starting weights and how it is fine-tuned."""

    kind: Kind = "frozen"
    arch: str
    weights: str | None = None
    stages: tuple[str, ...] = ()
    linear_probe: bool = False  # as for stored nets that do not say; `load_recipe` turns it on
    partial_conv: bool = False
    dropout: tuple[Share, ...] = ()
    loss_weights: tuple[NonNegative, ...] = ()
    scl_gamma: NonNegative = 0
    augment: Literal["crop", "ten-crop", "rescale"] = "crop"
    min_area: Annotated[float, Field(gt=0, le=1)] = 0.08
    use_global_stats: bool = False
    settle_rows: Count | None = None
    param: dict[str, Multipliers] = {}
    solver: Solver | None = None
    losses: dict[Name, LossSpec] = {}
    options: dict[str, Any] = {}
    mirror: bool = True
    # These four are for Caffe nets.
    mean: tuple[float, ...] | str | None = None
    scale: Positive = 1
    outputs: Annotated[tuple[str, ...], BeforeValidator(one_or_several)] = ()
    files_hash: str = ""  # of the prototxt and the mean image; `load_recipe` sets it

    @model_validator(mode="before")
    @classmethod
    def _with_kind(cls, table: Any) -> Any:
        if isinstance(table, dict) and table.get("solver") and is_caffe(str(table.get("arch"))):
            return {"kind": "caffe"} | table
        return table

    @property
    def arch_name(self) -> str:
        """`arch`, without the folder if it is a file."""
        return PurePath(self.arch).name if is_prototxt(self.arch) else self.arch

    def stated(self, *leave_out: str) -> dict[str, Any]:
        """The values that differ from the defaults. `files_hash` stands for where files lie."""
        stated = super().stated(*leave_out, *(["mean"] if isinstance(self.mean, str) else []))
        return stated | {"arch": self.arch_name} if "arch" in stated else stated

    @field_validator("arch")
    @classmethod
    def _without_timms_owner(cls, arch: str) -> str:
        return arch.removeprefix("timm/")

    @property
    def n_classifiers(self) -> int:
        """Three for G-MS2F's stages, otherwise one."""
        return 3 if self.kind == "stages" else 1

    def loss_terms(self, smoothing: float) -> dict[str, LossSpec]:
        """Its losses by name: the paper's, with label `smoothing`, as `losses` changes them."""
        terms: dict[str, dict[str, Any]] = {
            "cross_entropy": {"weights": self.loss_weights, "smoothing": smoothing}
        }
        if self.kind == "places":
            terms["scl"] = {"weight": self.scl_gamma}  # FOSNet's Eq. 7
        for name, changes in self.losses.items():
            terms[name] = terms.get(name, {}) | changes.model_dump()
        return {name: LossSpec(**term) for name, term in terms.items()}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "frozen" and self.solver:
            raise ValueError('it is frozen, so it takes no solver: set kind = "stages" or "places"')
        if self.kind != "frozen" and not self.solver:
            raise ValueError(f'kind = "{self.kind}" is fine-tuned, so it needs a solver')
        if self.stages and (self.kind == "caffe" or self.outputs):
            raise ValueError('stages cannot go with outputs or with kind = "caffe"')
        if self.kind != "places" and len(self.stages) not in (0, 3):
            raise ValueError("stages needs three names")
        for key in ("dropout", "loss_weights"):
            # A Caffe net's classifiers are counted when it is built.
            if self.kind != "caffe" and len(getattr(self, key)) not in (0, self.n_classifiers):
                raise ValueError(f"{key} needs {self.n_classifiers} value(s), one a classifier")
        if (self.scl_gamma or "scl" in self.losses) and self.kind != "places":
            raise ValueError('the scene coherence loss needs kind = "places"')
        if self.losses and self.kind == "frozen":
            raise ValueError("a frozen net has no losses")
        return self

    @model_validator(mode="after")
    def _check_caffe(self) -> Self:
        caffe_keys = self.kind == "caffe", self.mean is not None, self.scale != 1, self.outputs
        if any(caffe_keys) and not is_caffe(self.arch):
            raise ValueError('mean, scale, outputs and kind = "caffe" need a Caffe net as arch')
        if isinstance(self.mean, tuple) and len(self.mean) not in (1, 3):
            raise ValueError("mean is [B, G, R], one value for all three, or a file")
        return self


HeadInput = Annotated[str, Field(pattern=r"^[^.]+\.\w+$"), BeforeValidator(_with_output_name)]


class HeadSpec(Settings):
    """A head's table. Its other keys belong to the class that is registered as `kind`."""

    model_config = ConfigDict(extra="allow")

    inputs: Annotated[tuple[HeadInput, ...], Field(min_length=1)]
    kind: str

    @property
    def nets(self) -> list[str]:
        """The nets that it reads."""
        return list(dict.fromkeys(name.partition(".")[0] for name in self.inputs))


class HeadSettings(HeadSpec):
    """The base of each head's `Settings`, which declares its other keys."""

    model_config = ConfigDict(extra="forbid")


class FusionTraining(Settings):
    """The [fusion] table: how heads are trained by gradient descent."""

    solver: Solver
    rescale: bool = False
    dropout: Share = 0
    scene_dropout: Share = 0


class Recipe(Settings):
    """An experiment's settings: views, nets and heads."""

    description: str = ""
    paper: Literal["gms2f", "fosnet"] | None = None
    precision: DType | Literal["auto"] = "auto"
    validation: Share = 0
    folds: Annotated[int, Field(ge=2)] | None = None
    default_head: Annotated[tuple[str, ...], BeforeValidator(one_or_several)] = ()
    views: Views = Views()
    nets: Annotated[dict[Name, NetSpec], Field(min_length=1)]
    heads: Annotated[dict[Name, HeadSpec], Field(min_length=1)]
    fusion: FusionTraining | None = None
    end_to_end: bool = False
    joint_solver: Solver | None = None

    @property
    def candidates(self) -> tuple[str, ...]:
        """The heads that may become the default."""
        return self.default_head or tuple(self.heads)

    @property
    def joint_head(self) -> str | None:
        """The head that is trained end to end with its nets, if any."""
        return self.candidates[0] if self.end_to_end else None

    @property
    def joint_nets(self) -> list[str]:
        """The nets of `joint_head`."""
        return self.heads[self.joint_head].nets if self.joint_head else []

    @property
    def is_frozen(self) -> bool:
        """Whether no net is fine-tuned."""
        return not any(map(self.is_tuned, self.nets))

    @property
    def taggers(self) -> list[str]:
        """The heads that also learn from tags and from images of no class: on frozen nets only."""
        return [n for n, head in self.heads.items() if head.kind == "anchored" and self.is_frozen]

    def is_tuned(self, net: str) -> bool:
        """Whether the weights of `net` are trained, alone or end to end."""
        return net in self.joint_nets or self.nets[net].solver is not None

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        for name, head in self.heads.items():
            if unknown := set(head.nets) - set(self.nets):
                raise ValueError(f"head {name} reads {unknown.pop()}, which is not among the nets")
        if unknown := set(self.default_head) - set(self.heads):
            raise ValueError(f"default_head {unknown.pop()} is not among the heads")
        return self

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.end_to_end and (self.joint_solver is None or len(self.candidates) > 1):
            raise ValueError("end_to_end needs joint_solver, and one fusion as default_head")
        if self.folds and not self.is_frozen:
            raise ValueError("a fine-tuned net has seen every fold: use validation, not folds")
        return self
