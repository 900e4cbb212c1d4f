"""Every way in which a run differs from its paper's experiment."""

from collections.abc import Collection, Iterator
from pathlib import Path

from pipeline.config.registry import HEADS
from pipeline.config.schema import HeadSpec, NetSpec, Recipe, Solver, Views, is_prototxt
from pipeline.datasets.benchmarks.catalogue import BENCHMARKS, benchmark
from pipeline.datasets.split import Split
from pipeline.experiments.evaluation.papers import headline_recipe
from pipeline.experiments.record import Record
from pipeline.experiments.workspace import family, run_holding
from pipeline.heads.base import resolve_head
from pipeline.heads.trained import TrainedHead
from pipeline.methods.fosnet import MIXED_SCALE, MIXED_SHIFT
from pipeline.runtime.errors import UserError
from pipeline.store.artefacts import Info


def departures(record: Record, split: Split, heads: dict[str, Info]) -> list[str]:
    """One line for each way in which a run differs from its paper, if it has one.

    Args:
        record: the run's record.
        split: its split.
        heads: the fitted heads' descriptions, by name.
    """
    if record.recipe.paper is None:
        return []
    paper = headline_recipe(record.recipe.paper, record.source)
    # `svm` takes options, so a head may have been fitted otherwise than its recipe says.
    fitted = {name: HeadSpec(**heads[name]["spec"]) for name in heads}
    recipe = record.recipe.model_copy(update={"heads": record.recipe.heads | fitted})
    unofficial = [f"split: not an official partition ({split.protocol})"]
    return [
        *(split_departures(record.source, [split.number]) if split.official else unofficial),
        *([f"split: {split.protocol}"] if split.official and split.unreadable else []),
        *recipe_departures(recipe, paper, heads),
        *outcome_departures(record, heads),
    ]


def split_departures(dataset: str, numbers: Collection[int]) -> Iterator[str]:
    """A line if the split `numbers` are fewer than the protocol of `dataset` averages."""
    if dataset in BENCHMARKS and len(numbers) < (count := benchmark(dataset).splits):
        listed = ", ".join(map(str, numbers))
        yield f"split: number {listed} alone, where the protocol averages {count}"


def recipe_departures(ours: Recipe, paper: Recipe, heads: Collection[str]) -> Iterator[str]:
    """How the recipe `ours` differs from the `paper`'s, as far as it bears on these `heads`."""
    if ours.validation:
        yield f"split: {ours.validation:.0%} of the training images are held out for calibration"
    read = {net for head in heads for net in ours.heads[head].nets}
    for name in (name for name in ours.nets if name in read):
        yield from _net(name, ours.nets[name], paper.nets.get(name))
    # Colour profiles belong to decoding a file, of which neither paper says anything.
    if ours.views.stated("colour_profiles") != paper.views.stated("colour_profiles"):
        yield f"views: {_views(ours.views)}, not {_views(paper.views)}"
    yield from _heads(ours, paper, heads)


def outcome_departures(record: Record, heads: dict[str, Info]) -> Iterator[str]:
    """The departures that only a run's `record` and its fitted `heads` show."""
    if others := {record.dtype_of(net) for net in record.nets} - {"float32"}:
        yield f"precision: {' and '.join(sorted(others))}, not float32"
    for name, info in heads.items():
        if info["spec"]["kind"] == "sum" and len(set(info["widths"])) > 1:
            yield f"heads: {name} projects the object vector with a fixed orthogonal matrix"


def _changes(ours: Info, theirs: Info) -> str:
    return ", ".join(f"{key} {value}" for key, value in ours.items() if value != theirs.get(key))


def _net(name: str, ours: NetSpec, theirs: NetSpec | None) -> Iterator[str]:
    if theirs is None:
        yield f"net: {name} is not in the paper"
        return
    if family(ours) != family(theirs):
        yield f"net: {name} is {family(ours)}, not {family(theirs)}"
    if theirs.scl_gamma and not (ours.kind == "places" and ours.loss_terms(0)["scl"].weight):
        yield f"method: {name} has no scene coherence loss"
    if theirs.partial_conv and not ours.partial_conv:
        yield f"method: {name} has no partial convolution"
    # Where the paper's recipe names no weights, a published net stands in for the authors' own.
    if ours.weights != theirs.weights or theirs.weights is None:
        yield f"weights: {name} starts from {_origin(ours)}"
    if ours.linear_probe and not theirs.linear_probe:
        yield f"method: {name} starts its new classifiers from a linear probe (linear_probe)"
    if ours.arch == "googlenet" and not isinstance(ours.mean, str):
        yield "input: the release's channel means are subtracted, not a mean image"
    if ours.augment == theirs.augment == "rescale":
        yield f"augmentation: {name} has random crops of the resized image, not of the original"
    yield from _training(name, ours, theirs)


def _origin(net: NetSpec) -> str:
    if net.weights is None:
        return f"the published {net.arch_name}"
    if net.weights == "scratch":
        return "random weights"
    if run := run_holding(net.weights):
        return f"run {run}"
    return net.weights if net.weights.startswith("hf:") else Path(net.weights).name


def _training(name: str, ours: NetSpec, theirs: NetSpec) -> Iterator[str]:
    if ours.solver != theirs.solver:
        yield f"schedule: {name} has {_solvers(ours.solver, theirs.solver)}"
    listed_apart = {"kind", "arch", "files_hash", "weights", "param", "solver", "linear_probe"}
    keys = NetSpec.model_fields.keys() - listed_apart
    own, papers = (net.model_dump(mode="json", include=keys) for net in (ours, theirs))
    own["dropout"] = own["dropout"] or _defined_dropout(ours)
    absent = [key for key in ("scl_gamma", "partial_conv") if not own[key]]  # said under "method"
    changed = [_changes({key: own[key] for key in own if key not in absent}, papers)]
    frozen = [layer for layer, rates in ours.param.items() if rates.lr_mult == 0]
    if ours.param != theirs.param:
        changed.append("other rate multipliers")
    if frozen:
        changed.append(f"frozen {' + '.join(frozen)}")
    if any(changed):
        yield f"training: {name} has {', '.join(filter(None, changed))}"


def _defined_dropout(net: NetSpec) -> list[float] | str:
    """The ratios of the Dropout layers that `net` trains with, if they are its prototxt's."""
    if not is_prototxt(net.arch) or net.kind == "frozen" or net.stages:  # those use none
        return []
    from pipeline.nets.caffe.definition import TRAIN, read_definition

    try:
        definition = read_definition(Path(net.arch))
    except (OSError, UserError):
        return f"as in {net.arch_name}, which cannot be read now"
    layers = definition.in_phase(TRAIN)
    return [round(x.dropout_param.dropout_ratio, 6) for x in layers if x.type == "Dropout"]


def _solvers(ours: Solver | None, theirs: Solver | None) -> str:
    if ours and theirs and _solver(ours) == _solver(theirs):
        return _changes(ours.model_dump(mode="json"), theirs.model_dump(mode="json"))
    return f"{_solver(ours)}; the paper's recipe {_solver(theirs)}"


def _solver(solver: Solver | None) -> str:
    if solver is None:
        return "no fine-tuning"
    length = f"{solver.max_iter} steps" if solver.max_iter else f"{solver.epochs:g} epochs"
    batch = solver.batch_size * solver.iter_size
    return f"{solver.type} from {solver.base_lr:g}, {solver.lr_policy}, {length} at batch {batch}"


def _views(views: Views) -> str:
    kind = "pooled window(s)" if views.dense else "crop(s)"
    return f"{views.count} {kind} of {views.crop} from {views.resize} ({views.fit}, {views.filter})"


def _heads(ours: Recipe, paper: Recipe, heads: Collection[str]) -> Iterator[str]:
    if ours.joint_head:
        yield f"heads: only {ours.joint_head} is trained end to end; the rest read its tuned nets"
        if paper.end_to_end and ours.joint_solver != paper.joint_solver:
            yield f"schedule: end to end has {_solvers(ours.joint_solver, paper.joint_solver)}"
    if any(issubclass(HEADS[ours.heads[name].kind], TrainedHead) for name in heads):
        if paper.end_to_end and not ours.end_to_end:
            yield "heads: fusions are trained on stored features, not end to end"
        if ours.fusion != paper.fusion:
            yield "heads: fusions are trained with other settings than the paper's recipe has"
    for name in heads:
        if ours.heads[name].kind == "ccm-ccg-bn":
            yield (
                f"heads: {name} starts its batch norm on the scene vector at scale {MIXED_SCALE} "
                f"and shift {MIXED_SHIFT}, not 1 and 0"
            )
        if theirs := paper.heads.get(name):
            # A stored head lacks the keys that were added since, so defaults are filled in first.
            both = (resolve_head(spec)[1] for spec in (ours.heads[name], theirs))
            if changed := _changes(*(settings.model_dump(mode="json") for settings in both)):
                yield f"heads: {name} has {changed}"
