"""What real Caffe computes, for comparison. It runs under Caffe's own Python 3.6.

weights NET OUT                 random weights for a prototxt
forward NET WEIGHTS OUT [NPY]   every blob, as .npz. The array is the input, unless a data layer is
solve SOLVER WEIGHTS OUT        the weights after three steps
mean SIDE OUT                   a random mean image
"""

import os
import sys

os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112

import caffe
import numpy as np

RANDOM = np.random.RandomState(0)


def _random_blobs(kind, shapes):
    if kind == "BatchNorm":  # sums, and the factor to divide them by
        mean, variance = RANDOM.normal(0, 0.3, shapes[0]), RANDOM.uniform(0.5, 1.5, shapes[1])
        return [mean * 7, variance * 7, 7]
    if kind in ("Convolution", "InnerProduct"):
        bound = np.sqrt(6 / np.prod(shapes[0][1:]))
        first = RANDOM.uniform(-bound, bound, shapes[0])
    else:
        first = RANDOM.uniform(0.3, 0.7, shapes[0])
    return [first] + [RANDOM.normal(0, 0.2, shape) for shape in shapes[1:]]


def weights(prototxt, out):
    net = caffe.Net(prototxt, caffe.TRAIN)
    layers = list(net.layer_dict.items())
    scores = {net.bottom_names[name][0] for name, x in layers if x.type.startswith("Softmax")}
    for name, layer in layers:
        if len(layer.blobs):
            values = _random_blobs(layer.type, [blob.data.shape for blob in layer.blobs])
            # Small scores, or the softmax would be one-hot and hide every difference.
            scoring = layer.type == "InnerProduct" and net.top_names[name][0] in scores
            for index, blob in enumerate(layer.blobs):
                blob.data[...] = values[index] * (0.01 if scoring else 1)
    net.save(out)


def forward(prototxt, caffemodel, out, array=None):
    net = caffe.Net(prototxt, caffe.TEST, weights=caffemodel)
    if array:
        batch, blob = np.load(array), net.blobs[net.inputs[0]]
        blob.reshape(*batch.shape)
        blob.data[...] = batch
    net.forward()
    blobs = {name: blob.data for name, blob in net.blobs.items() if "_split_" not in name}
    np.savez_compressed(out, **blobs)


def solve(prototxt, caffemodel, out):
    solver = caffe.get_solver(prototxt)
    solver.net.copy_from(caffemodel)
    solver.step(3)
    solver.net.save(out)


def mean(side, out):
    image = RANDOM.uniform(-30, 30, (1, 3, int(side), int(side)))
    image += np.reshape([90, 110, 130], (3, 1, 1))
    with open(out, "wb") as file:  # noqa: PTH123
        file.write(caffe.io.array_to_blobproto(image).SerializeToString())


if __name__ == "__main__":
    COMMANDS = {each.__name__: each for each in (weights, forward, solve, mean)}
    COMMANDS[sys.argv[1]](*sys.argv[2:])
