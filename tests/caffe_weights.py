"""The stand-in weights that real Caffe was given, and .caffemodel files of them."""

import zlib
from pathlib import Path

import numpy as np

from pipeline.config.loading import load_recipe
from pipeline.nets.caffe.formats import message
from pipeline.nets.factory import load_pretrained

FIXTURES = Path(__file__).parent / "fixtures" / "caffe"
SPEC = load_recipe("gms2f").nets["scene"]


def formula(layer, shape):
    draw = np.random.RandomState(zlib.crc32(layer.encode()))
    scale = np.sqrt(3 / np.prod(shape[1:])) * (0.01 if "classifier" in layer else 1)
    return draw.randint(-1, 2, shape) * scale, draw.randint(-1, 2, shape[0]) * 0.1


def stand_in_layers():
    state = load_pretrained(SPEC, None, 224, range(205)).state_dict()
    weights = {name.removesuffix(".weight"): v for name, v in state.items() if v.ndim > 1}
    named = {name.replace(".", "/"): tuple(value.shape) for name, value in weights.items()}
    return {layer: formula(layer, shape) for layer, shape in named.items()}


def write_caffemodel(path, layers, old_format=False, legacy_shapes=False, doubles=False):
    net = message("StoredNet")
    for name, blobs in layers.items():
        layer = (net.layers if old_format else net.layer).add(name=name)
        for array in blobs:
            blob = layer.blobs.add(**{"double_data" if doubles else "data": array.ravel().tolist()})
            if legacy_shapes:
                blob.num, blob.channels, blob.height, blob.width = (1, 1, 1, *array.shape)[-4:]
            else:
                blob.shape.dim.extend(array.shape)
    path.write_bytes(net.SerializeToString())
    return path
