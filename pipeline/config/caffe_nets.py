"""What Caffe's files add to a recipe: views, the mean, loss weights and the batch size."""

import hashlib
from dataclasses import replace
from functools import cache
from pathlib import Path, PureWindowsPath
from typing import TYPE_CHECKING, Any

from pipeline.config.schema import CAFFE_NETS, is_caffe, is_prototxt
from pipeline.runtime.console import log
from pipeline.runtime.errors import UserError

if TYPE_CHECKING:
    from pipeline.nets.caffe.definition import Definition

Table = dict[str, Any]
DEFAULT_BATCH_SIZE = 20
USUAL_CROPS, USUAL_RESIZE = range(224, 257), 256
# What `solver_table` leaves for `complete_caffe_nets`, under a key that no recipe would have.
_PENDING = "(solver file)"
_note = cache(log)  # a command may read its recipe several times


def solver_table(path: Path, replaced: Any) -> Table:
    """The solver file at `path` as a table, which takes the place of the table `replaced`.

    Caffe keeps the batch size in the net's file, so `complete_caffe_nets` decides it.
    """
    from pipeline.nets.caffe.formats import read_solver, solver_net

    earlier = replaced if isinstance(replaced, dict) else {}
    earlier = earlier.get(_PENDING, {}) | earlier
    path = path.expanduser()
    batch_size = earlier.get("batch_size", DEFAULT_BATCH_SIZE)
    return read_solver(path) | {
        _PENDING: {"batch_size": batch_size, "net": _locate(solver_net(path), path)}
    }


def complete_caffe_nets(recipe: Table) -> None:
    """Fill in the keys that the `recipe` leaves to its Caffe files. Its own values stay."""
    nets, views = recipe.get("nets"), recipe.setdefault("views", {})
    for net in nets.values() if isinstance(nets, dict) and isinstance(views, dict) else ():
        if isinstance(net, dict) and isinstance(net.get("arch"), str) and is_caffe(net["arch"]):
            complete_caffe_net(net, views, recipe.get("end_to_end") is True)
    _settle_batch_sizes(recipe)


def complete_caffe_net(net: Table, views: Table, jointly: bool = False) -> None:
    """Fill in the table of one Caffe `net`, and the `views` where they are silent.

    Args:
        net, views: the recipe's tables.
        jointly: whether the recipe trains end to end.
    """
    definition = _definition(net)
    stated = definition.input
    if not net.get("stages") and (net.get("kind") in ("stages", "places") or "stages" in net):
        net["stages"] = _default_stages(definition, net.get("kind") == "places")
    if "mean" not in net and stated.mean is not None:
        net["mean"] = stated.mean if isinstance(stated.mean, tuple) else _mean_file(definition)
    if stated.scale is not None:
        net.setdefault("scale", stated.scale)
    if isinstance(solver := net.get("solver"), dict):
        if stated.batch_size:
            solver.setdefault("batch_size", stated.batch_size)
        if stated.mirror is not None:
            net.setdefault("mirror", stated.mirror)
        if is_prototxt(net["arch"]) and not net.get("stages"):
            net.setdefault("loss_weights", definition.loss_weights)

    content, resize = definition.text.encode() if is_prototxt(net["arch"]) else b"", stated.resize
    if isinstance(net.get("mean"), str):
        from pipeline.nets.caffe.formats import read_mean_image

        net["mean"] = str(Path(net["mean"]).expanduser().absolute())
        image = read_mean_image(Path(net["mean"]))
        if jointly or net.get("augment") == "rescale":
            # A mean image fits neither a rescaled crop nor a batch that two nets share.
            net["mean"] = image.mean((1, 2), dtype=float).tolist()
        else:
            content += repr(image.shape).encode() + image.tobytes()
        resize = resize or max(image.shape[1:])
    net["files_hash"] = hashlib.sha256(content).hexdigest()[:16] if content else ""
    if net["arch"] != "googlenet":  # its recipes were released with the usual defaults
        _complete_views(views, stated.crop, resize)
    if stated.multi_view:
        views.setdefault("count", 10)


def _default_stages(definition: "Definition", is_places: bool) -> list[str]:
    """Choose the blobs at which a net's stages end: one for a PlacesNet, otherwise three.

    A net with three classifiers of its own, such as GoogLeNet, needs none.
    """
    from pipeline.nets.caffe.definition import TRAIN
    from pipeline.nets.caffe.graph import Graph

    graph, count = Graph(definition, TRAIN), 1 if is_places else 3
    if len(graph.logits) == 3 and not is_places:
        return []
    blobs = graph.last_strides()[:count]
    if len(blobs) < count:
        raise UserError(
            f"{definition.source} has maps at {len(blobs)} stride(s), and {count} are needed: "
            'name the blobs as stages = ["BLOB", ...].'
        )
    if not is_places:
        blobs[0] = graph.hidden_blob() or blobs[0]
    return blobs[::-1]


def _complete_views(views: Table, crop: int | None, resize: int | None) -> None:
    views.setdefault("filter", "caffe")
    if crop := crop or resize:
        crop = views.setdefault("crop", crop)
        if not (resize and crop in range(resize + 1)):
            resize = USUAL_RESIZE if crop in USUAL_CROPS else crop
        views.setdefault("resize", resize)


def _definition(net: Table) -> "Definition":
    """Read the definition of `net`, or the train_val form of it that its solver file names."""
    from pipeline.nets.caffe.definition import published_definition, read_definition

    if is_prototxt(net["arch"]):
        net["arch"] = str(Path(net["arch"]).expanduser().absolute())
        own = read_definition(Path(net["arch"]))
    else:
        own = published_definition(net["arch"])
    solver = net.get("solver")
    path = solver.get(_PENDING, {}).get("net") if isinstance(solver, dict) else None
    if not (path and is_prototxt(path.name)) or own.input.batch_size or net["arch"] == "googlenet":
        return own
    training = read_definition(path)
    # The last layer is left out, as a fine-tune's file gives the classifier a new name.
    if not set(_learned(own)[:-1]) <= set(_learned(training)):
        _note(f"The solver's net, {path}, is not {net['arch']}: only its schedule is used.")
        return own
    if training.input.channels != own.input.channels:
        raise UserError(f"{path} and {own.source} differ in channels: check its force_gray.")
    if net["arch"] in CAFFE_NETS:
        net.setdefault("weights", CAFFE_NETS[net["arch"]])
    if str(path) != net["arch"]:
        _note(f"The solver's net, {path}, is trained in place of {net['arch']}.")
    net["arch"] = str(path)
    if training.input.crop is None:  # only its database knew the size of the images
        return replace(training, input=replace(training.input, crop=own.input.crop))
    return training


def _learned(definition: "Definition") -> list[str]:
    return [x.name for x in definition.layers if x.type in ("Convolution", "InnerProduct")]


def _mean_file(definition: "Definition") -> str:
    named = str(definition.input.mean)
    if path := _locate(named, Path(definition.source)):
        return str(path)
    raise UserError(
        f"{definition.source} names the mean file {named}, which is not there: put it beside the "
        'prototxt, or give the net mean = "FILE" or mean = [B, G, R].'
    )


def _locate(named: str, owner: Path) -> Path | None:
    """Find the file that `owner` names, also beside `owner`: published paths are the authors'."""
    places = (owner.parent / named, Path(named), owner.parent / PureWindowsPath(named).name)
    return next((place.absolute() for place in places if place.is_file()), None)


def _settle_batch_sizes(table: Table) -> None:
    if pending := table.pop(_PENDING, None):
        table.setdefault("batch_size", pending["batch_size"])
    for value in table.values():
        if isinstance(value, dict):
            _settle_batch_sizes(value)
