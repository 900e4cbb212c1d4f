"""Any Caffe classifier as a net: from a prototxt, or from a built-in definition."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from pipeline.config.registry import register_backbone
from pipeline.config.schema import CAFFE_NETS, Multipliers, NetSpec, is_prototxt, output_name
from pipeline.nets.backbone import Backbone, State
from pipeline.nets.base import ModelConfig, Outputs, Windows
from pipeline.nets.caffe.assembly import Assembler
from pipeline.nets.caffe.definition import (
    TEST,
    TRAIN,
    Definition,
    parse_definition,
    published_definition,
    read_definition,
)
from pipeline.nets.caffe.formats import blob_key, read_mean_image
from pipeline.nets.caffe.graph import Graph
from pipeline.nets.checkpoints import Checkpoint
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

# B, G, R in 0..255, by the dataset that ends a release's name.
CHANNEL_MEANS = {
    "places205": (104.930, 113.255, 116.210),
    "places365": (104.051, 112.514, 116.676),
    "imagenet": (104.0, 117.0, 123.0),
}
LUMA = (0.299, 0.587, 0.114)  # OpenCV's shares of R, G and B in grey


@register_backbone("prototxt", "caffe-alexnet", "caffe-vgg16", "caffe-resnet152")
class CaffeNet(Backbone):
    """The net that `config.prototxt` defines, or else the built-in `config.arch`.

    It holds only the layers that its outputs need, each under its Caffe name. With
    `config.stages` it is a backbone like any other: it ends at the last of those blobs, and `maps`
    gives them. Otherwise it keeps its own classifiers.

    Outputs:
        The blobs `config.outputs`, each [n, channels]: a map is averaged over space. If there are
        none, or the net is fine-tuned, also `logits` and `feature`, which the classifier reads.
        Those two are numbered from 1 if there are several classifiers.
    """

    # Whether fine-tuning may start closing layers that the weights lack from their fillers.
    adds_layers: ClassVar[bool] = True

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.has_classifiers = not config.stages
        if config.prototxt:
            definition = parse_definition(config.prototxt, config.arch)
        else:
            definition = published_definition(config.arch)
        self._input, self._layer_names = definition.input, {x.name for x in definition.layers}
        assembler = Assembler(definition, self, self.module_path, config.size)
        self._training, self._inference = assembler.programs(
            self._stages_of if config.stages else self._outputs_of,
            config.kind != "frozen",
            config.classes,
            config.dropout if self.has_classifiers else (),
        )
        self._learned = list(assembler.learned.values())
        self._new = {layer.path for layer in self._learned if layer.classifies}

    def module_path(self, layer: str) -> str:
        """The dotted name of the module of the Caffe layer `layer`."""
        return f"trunk.{layer.replace('.', '_')}"

    def _stages_of(self, graph: Graph) -> dict[str, int]:
        # The recipe's dropout is the only one, as on a timm net.
        values = (graph.before_dropout(graph.value_of(blob)) for blob in self.config.stages)
        return {f"stage{number}": value for number, value in enumerate(values, 1)}

    def _outputs_of(self, graph: Graph) -> dict[str, int]:
        standard, frozen = graph.standard_outputs(), self.config.kind == "frozen"
        outputs = {} if frozen and self.config.outputs else dict(standard)
        for blob in self.config.outputs:
            if graph.phase == TRAIN and blob not in graph.blobs:
                continue
            is_standard = blob in standard and blob not in graph.blobs
            name, value = output_name(blob), standard[blob] if is_standard else graph.value_of(blob)
            # The loss takes every output that is called logits for a classifier's.
            is_mistaken = not frozen and name.startswith("logits") and name not in standard
            if outputs.setdefault(name, value) != value or is_mistaken:
                raise UserError(
                    f"The blob {blob!r} of {graph.source} cannot be stored as {name}, as that name "
                    "is taken: rename the blob, or leave it out of outputs."
                )
        return outputs

    def forward(self, rgb: Tensor, windows: Windows | None = None) -> Outputs:
        """`rgb` [n, 3, height, width] in 0..1 to the outputs; five rows an image if `windows`."""
        if self.config.stages:
            return super().forward(rgb, windows)
        x = self.normalise(rgb)
        blobs = self._in_windows(x, windows) if windows else self._run(x)
        return {
            name: blob.float().flatten(2).mean(2) if blob.ndim > 2 else blob
            for name, blob in blobs.items()
        }

    def maps(self, x: Tensor) -> list[Tensor]:
        """Normalised [n, 3, height, width] to the blobs `config.stages`. A vector is 1 x 1."""
        return [blob if blob.ndim > 2 else blob[..., None, None] for blob in self._run(x).values()]

    def _run(self, x: Tensor, cut: Callable[[Tensor], Tensor] | None = None) -> Outputs:
        if self._input.channels == 1:
            x = LUMA[0] * x[:, :1] + LUMA[1] * x[:, 1:2] + LUMA[2] * x[:, 2:]
        else:
            x = x.flip(1)
        return (self._training if self.training else self._inference).run(self, x, cut)

    def _in_windows(self, x: Tensor, windows: Windows) -> Outputs:
        try:
            blobs = self._run(x, windows.cut)
        except RuntimeError as error:
            raise self._no_dense_views() from error
        if any(blob.shape[0] != 5 * x.shape[0] for blob in blobs.values()):
            raise self._no_dense_views()
        return blobs

    def _no_dense_views(self) -> UserError:
        return UserError(
            f"The windows of views.dense do not fit {self.config.arch} at this resize: "
            "set views.dense = false."
        )

    def fuse_layers(self) -> None:
        """Merge BatchNorm, Scale and Bias layers into the layers before them."""
        self._inference.fold(self)

    def multipliers(self) -> dict[str, Multipliers]:
        """The definition's lr_mult and decay_mult; 0 for layers that no loss depends on."""
        return {
            f"{layer.path}.{name}": Multipliers(lr_mult=lr_mult, decay_mult=decay_mult)
            for layer in self._learned
            for name, (lr_mult, decay_mult) in layer.rates.items()
        }

    def is_classifier(self, parameter: str) -> bool:
        """Whether `parameter` belongs to a layer whose width is the number of classes."""
        return any(x.classifies and x.path == _module_of(parameter) for x in self._learned)

    def is_new(self, parameter: str) -> bool:
        """Whether the weights that were last given to `adopt` had nothing for `parameter`."""
        is_added = not self.has_classifiers and super().is_new(parameter)  # by a BackboneNet
        return is_added or _module_of(parameter) in self._new

    def map_layers(self) -> list[nn.Module]:
        """The layers that make each output's last map, the deepest first."""
        return list(map(self.get_submodule, self._inference.last_maps())) or super().map_layers()

    def convert(self, state: State) -> State:
        """A .caffemodel's blobs, from `as_state`, under this net's names, as `adopt` picks them."""
        blobs = dict(state)
        converted: State = {}
        for layer in self._learned:
            converted |= layer.take(blobs, self.get_submodule(layer.path))
        defined = {_module_of(blob_key(name, 0)) for name in self._layer_names}
        unknown = [x for x in dict.fromkeys(map(_module_of, blobs)) if x not in defined]
        if unknown and converted:
            log(f"{self.config.arch} has no layer {_listed(unknown)}: its weights are not used.")
        return self.adopt(converted)

    def adopt(self, state: State) -> State:
        """Select the tensors of `state` that this net loads, and mark the other layers as new.

        As in Caffe, a classifier is taken if its name and shape fit.
        """
        own, paths = self.state_dict(), {layer.path for layer in self._learned}
        state = {name: value for name, value in state.items() if _module_of(name) in paths}
        misfits = {_module_of(n) for n, v in state.items() if n in own and own[n].shape != v.shape}
        fitting = set(map(_module_of, state)) - misfits
        classifiers = {layer.path for layer in self._learned if layer.classifies}
        if misfits - classifiers and self._input.crop not in (None, self.config.size):
            raise UserError(f"{self.config.arch} needs views.crop = {self._input.crop}.")
        self._new = classifiers - fitting
        if self.adds_layers and fitting and self.config.kind != "frozen":
            # A layer that loaded ones read must be loaded too, or they would be given noise.
            added = paths - misfits - fitting - classifiers - self._training.upstream_of(fitting)
            if names := [layer.name for layer in self._learned if layer.path in added]:
                log(f"The weights have no layer {_listed(names)}: it starts from its filler.")
            self._new |= added
        return state

    @classmethod
    def default_weights(cls, arch: str) -> str:
        """The release of a built-in net."""
        return CAFFE_NETS.get(arch) or super().default_weights(arch)

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """The definition, the outputs and the mean. A frozen net keeps its classifiers' widths."""
        fields: dict[str, Any] = {"arch": spec.arch_name, "outputs": spec.outputs}
        if is_prototxt(spec.arch):
            definition = read_definition(Path(spec.arch))
            fields["prototxt"] = definition.text
        else:
            definition = published_definition(spec.arch)
        _check_use(spec, definition)
        if spec.kind == "frozen":
            fields["classes"] = 0
        return fields | cls._normalisation(spec, checkpoint)

    @classmethod
    def _normalisation(cls, spec: NetSpec, checkpoint: Checkpoint | None) -> dict[str, Any]:
        fields: dict[str, Any] = {"std": [1 / (255 * spec.scale)] * 3}
        if isinstance(spec.mean, str):
            image = read_mean_image(Path(spec.mean))
            bgr, fields["mean_image"] = image.mean((1, 2), dtype=float).tolist(), image.shape[1:]
        elif spec.mean is None and checkpoint and checkpoint.own:
            stored = checkpoint.own["blueprint"]
            inherited = {key: stored.get(key) for key in ("mean", "std", "mean_image")}
            return inherited if spec.scale == 1 else inherited | fields
        else:
            bgr = spec.mean or cls.default_mean(spec, checkpoint)
        return fields | {"mean": [value / 255 for value in bgr[::-1]] * (3 // len(bgr))}

    @classmethod
    def default_mean(cls, spec: NetSpec, checkpoint: Checkpoint | None) -> tuple[float, ...]:
        """B, G, R for a net `spec` that states none: those of its named weights."""
        if checkpoint is None:
            return CHANNEL_MEANS["places365"]
        source = spec.weights or CAFFE_NETS.get(spec.arch, "")
        dataset = source.rpartition("-")[2]
        if dataset not in CHANNEL_MEANS or Path(source).exists():
            raise UserError(
                f"{spec.arch_name} does not say which mean its weights were trained with: give the "
                'net mean = [B, G, R] or mean = "FILE.binaryproto"; mean = [0] for none.'
            )
        return CHANNEL_MEANS[dataset]


def _check_use(spec: NetSpec, definition: Definition) -> None:
    source = definition.source
    if spec.kind == "frozen":
        for layer in definition.in_phase(TEST) if not definition.loss_weights else ():
            own = layer.batch_norm_param
            if own.HasField("use_global_stats") and not own.use_global_stats:
                raise UserError(
                    f"{source}: layer {layer.name!r} has use_global_stats: false, so an image's "
                    "features would depend on its batch. Remove that line."
                )
    if spec.kind == "frozen" or spec.stages:
        return
    graph = Graph(definition, TRAIN)
    if not all(map(graph.classifier, graph.logits)):
        raise UserError(f"{source} ends in no InnerProduct or Convolution that could classify.")
    count = len(graph.logits)
    for key in ("dropout", "loss_weights"):
        if len(getattr(spec, key)) not in (0, count):
            raise UserError(f"{key} needs {count} value(s), one for each classifier of {source}.")


def _module_of(parameter: str) -> str:
    return parameter.rpartition(".")[0]


def _listed(names: list[str]) -> str:
    return names[0] if len(names) == 1 else f"{names[0]} (and {len(names) - 1} more)"


# The releases differ only in their number of classes.
DATASETS = {205: "places205", 365: "places365", 1000: "imagenet"}


@register_backbone("googlenet")
class GoogLeNet(CaffeNet):
    """G-MS2F's net, from caffe/published/googlenet.prototxt. It takes any of the three releases.

    Outputs:
        `feature1` to `feature3` [n, 1024], and `logits1` to `logits3` [n, classes].
    """

    adds_layers = False  # the method needs the release's auxiliary branches

    def module_path(self, layer: str) -> str:
        """The name of `layer` with "." for "/", so that `param.inception_3a` is a whole module."""
        return ("trunk." if self.config.stages else "") + layer.replace("/", ".")

    def convert(self, state: State) -> State:
        """`state` under this net's names. As in the paper, fine-tuning replaces the classifiers."""
        if self.config.kind != "frozen":
            state = {name: value for name, value in state.items() if not self.is_classifier(name)}
        return super().convert(state)

    @classmethod
    def describe(cls, spec: NetSpec, checkpoint: Checkpoint | None, size: int) -> dict[str, Any]:
        """As for any Caffe net. A frozen one has the classes of the release in `checkpoint`."""
        if size != 224:
            raise UserError("GoogLeNet takes crops of 224.")
        fields = super().describe(spec, checkpoint, size)
        fields.pop("classes", None)
        published = _published_classes(checkpoint)
        return fields | {"classes": published} if spec.kind == "frozen" and published else fields

    @classmethod
    def default_mean(cls, spec: NetSpec, checkpoint: Checkpoint | None) -> tuple[float, ...]:
        """The channel means of the release in `checkpoint`, or else those of Places205."""
        return CHANNEL_MEANS[DATASETS.get(_published_classes(checkpoint), "places205")]


def _published_classes(checkpoint: Checkpoint | None) -> int:
    return len(checkpoint.state.get("loss3.classifier.bias", ())) if checkpoint else 0
