"""Compare prototxt nets with real Caffe, on random weights or a .caffemodel beside the file.

Usage: python -m benchmarks.caffe_parity CAFFE_PYTHON PROTOTXT...

A net's file gives the largest difference of any blob, over that blob's largest value. A solver's
file gives the same for the weights after three steps, and for their change.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from google.protobuf import text_format
from PIL import Image

from pipeline.config.schema import NetSpec, Solver, Views, output_name
from pipeline.encoding.engine import Engine
from pipeline.nets.base import to_rgb
from pipeline.nets.caffe.definition import LOSS, TEST, TRAIN, read_definition
from pipeline.nets.caffe.formats import (
    as_state,
    parse,
    read_caffemodel,
    read_solver,
    read_text,
    solver_net,
)
from pipeline.nets.factory import load_pretrained
from pipeline.training.loop import Training, train
from pipeline.training.losses import NetObjective
from pipeline.training.optimizers import parameter_groups
from pipeline.training.schedule import Schedule

REFERENCE = Path(__file__).with_name("caffe_reference.py")
PICTURE = Path(__file__).parents[1] / "tests/fixtures/caffe/input.png"
MEAN = (104, 117, 123)
SCRATCH = tempfile.TemporaryDirectory()
FOLDER = Path(SCRATCH.name)


def caffe(*words):
    subprocess.run([sys.argv[1], REFERENCE, *words], check=True, cwd=FOLDER)


def picture(side):
    return np.asarray(Image.open(PICTURE).convert("RGB").resize((side, side)))


def for_caffe(layers, header):
    """A prototxt of `layers`. Caffe 1.0 has no Axpy, so three of its own layers stand in."""
    texts = [header]
    for layer in layers:
        if layer.type != "Axpy":
            texts.append(f"layer {{ {text_format.MessageToString(layer)} }}")
            continue
        (a, x, y), top = layer.bottom, layer.top[0]
        texts += [
            f'layer {{ type: "Flatten" bottom: "{a}" top: "{top}.a" }}',
            f'layer {{ type: "Scale" bottom: ["{x}", "{top}.a"] top: "{top}.ax"',
            "scale_param { axis: 0 } }",
            f'layer {{ type: "Eltwise" bottom: ["{top}.ax", "{y}"] top: "{top}" }}',
        ]
    (FOLDER / "net.prototxt").write_text("\n".join(texts))


def error(ours, theirs):
    return float(abs(ours - theirs).max() / abs(theirs).max())


def compare_blobs(path):
    definition, weights = read_definition(path), path.with_suffix(".caffemodel")
    side, layers = definition.input.crop, definition.in_phase(TEST)
    header = f'input: "data" input_dim: [1, 3, {side}, {side}] input: "label" '
    for_caffe(layers, header + "input_dim: [1, 1, 1, 1]")
    if not weights.exists():
        caffe("weights", "net.prototxt", weights := FOLDER / "random.caffemodel")
    pixels = picture(side)
    np.save(FOLDER / "input.npy", (pixels[..., ::-1] - np.float32(MEAN)).transpose(2, 0, 1)[None])
    caffe("forward", "net.prototxt", weights, "blobs.npz", "input.npy")
    theirs = np.load(FOLDER / "blobs.npz")
    blobs = list(dict.fromkeys(top for x in layers if x.type != LOSS for top in x.top))
    errors = []
    # With few outputs the layers are rearranged further.
    for wanted in (blobs, blobs[-1:]):
        spec = NetSpec(arch=str(path), mean=MEAN, outputs=wanted)
        net = load_pretrained(spec, weights, side, ())
        ours = Engine(net, Views(resize=side, crop=side), "float32", torch.device("cpu"))([pixels])
        for blob in wanted:
            means = theirs[blob].reshape(theirs[blob].shape[1], -1).mean(1, dtype=float)
            errors.append(error(ours[output_name(blob)].numpy().ravel(), means))
    return f"{len(blobs)} blobs, {max(errors):.1e}"


def compare_steps(path):
    """On two images, without dropout, whose masks could not be the same."""
    definition = read_definition(path.with_name(Path(solver_net(path)).name))
    side, layers = definition.input.crop, definition.in_phase(TRAIN)
    pixels, labels = np.stack([picture(side), picture(side)[::-1]]), [3, 7]
    for image, label in zip(pixels, labels, strict=True):
        Image.fromarray(image).save(FOLDER / f"{label}.png")
    (FOLDER / "list.txt").write_text("".join(f"{label}.png {label}\n" for label in labels))
    header = (
        f'layer {{ type: "ImageData" top: ["data", "label"] transform_param {{ crop_size: {side} '
        f'mean_value: {list(MEAN)} }} image_data_param {{ source: "list.txt" batch_size: 2 }} }}'
    )
    for_caffe([layer for layer in layers if layer.type != "Dropout"], header)
    settings = parse(read_text(path), "Solver", str(path))
    settings.net, settings.solver_mode = "net.prototxt", "CPU"
    for field in ("test_iter", "test_interval", "snapshot", "snapshot_prefix"):
        settings.ClearField(field)
    (FOLDER / "solver.prototxt").write_text(text_format.MessageToString(settings))
    caffe("weights", "net.prototxt", "before.caffemodel")
    caffe("solve", "solver.prototxt", "before.caffemodel", "after.caffemodel")

    solver = Solver(**read_solver(path) | {"max_iter": 3, "batch_size": 2})
    keys = {"mean": MEAN, "solver": solver, "loss_weights": definition.loss_weights}
    spec = NetSpec(arch=str(FOLDER / "net.prototxt"), **keys)
    net = load_pretrained(spec, FOLDER / "before.caffemodel", side, ())
    before = {name: value.clone() for name, value in net.state_dict().items()}
    batch = to_rgb(torch.tensor(pixels)), torch.tensor(labels)
    objective, groups = NetObjective(net, spec, 0), parameter_groups(net, own=net.multipliers())
    train(Training("net", objective, groups, Schedule(solver, 2), lambda s: (batch for _ in s), 0))
    ours = net.state_dict()
    theirs = net.convert(as_state(read_caffemodel(FOLDER / "after.caffemodel")))
    weights = max(error(ours[name], theirs[name]) for name in theirs)
    changes = max(error(ours[name] - before[name], theirs[name] - before[name]) for name in theirs)
    return f"weights {weights:.1e}, their change {changes:.1e}"


if __name__ == "__main__":
    for file in (Path(name).absolute() for name in sys.argv[2:]):
        compare = compare_steps if "solver" in file.name else compare_blobs
        print(f"{file.name}: {compare(file)}", flush=True)
