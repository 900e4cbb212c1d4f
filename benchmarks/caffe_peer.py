"""Real Caffe as a contestant. It runs under Caffe's own Python 3.6, and is fed from memory."""

import ast
import os
import tempfile
from pathlib import Path

os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112

import caffe
import numpy as np
from caffe import layers as L

MAX, AVE = caffe.params.Pooling.MAX, caffe.params.Pooling.AVE


def _conv(x, width, kernel, stride=1):
    shape = {"num_output": width, "kernel_size": kernel, "stride": stride, "pad": kernel // 2}
    return L.ReLU(L.Convolution(x, weight_filler={"type": "xavier"}, **shape), in_place=True)


def _linear(x, width):
    return L.InnerProduct(x, num_output=width, weight_filler={"type": "xavier"})


def _halve(x):
    return L.Pooling(x, pool=MAX, kernel_size=3, stride=2)


def _norm(x):
    return L.LRN(x, local_size=5, alpha=1e-4, beta=0.75)


def _googlenet(inceptions, batch):
    data = L.DummyData(
        shape={"dim": [batch, 3, 224, 224]}, data_filler={"type": "constant", "value": 9}
    )
    label = L.DummyData(shape={"dim": [batch]})
    x = _halve(_norm(_conv(_conv(_norm(_halve(_conv(data, 64, 7, 2))), 64, 1), 192, 3)))
    features = []
    for name, (one, reduce3, three, reduce5, five, projection) in ast.literal_eval(inceptions):
        x = _halve(x) if name in ("4a", "5a") else x
        pooled = L.Pooling(x, pool=MAX, kernel_size=3, stride=1, pad=1)
        branches = _conv(_conv(x, reduce3, 1), three, 3), _conv(_conv(x, reduce5, 1), five, 5)
        x = L.Concat(_conv(x, one, 1), *branches, _conv(pooled, projection, 1))
        if name in ("4a", "4d"):
            small = _conv(L.Pooling(x, pool=AVE, kernel_size=5, stride=3), 128, 1)
            features.append(L.ReLU(_linear(small, 1024), in_place=True))
    features.append(L.Pooling(x, pool=AVE, kernel_size=7))
    losses = [L.SoftmaxWithLoss(_linear(feature, 205), label) for feature in features]
    return _written(str(caffe.to_proto(*losses)))


def _written(text):
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt", delete=False) as file:
        file.write(text)
    return file.name


def net_alone(inceptions, count):
    """GoogLeNet forward on a batch of `count`. `inceptions` is the repr of its widths."""
    path = _googlenet(inceptions, int(count))
    net = caffe.Net(path, caffe.TEST)
    Path(path).unlink()
    return lambda: (
        int(count),
        "float32" if np.isfinite(list(net.forward().values())).all() else "diverged",
    )


def finetune(inceptions, steps):
    """`steps` of Caffe's SGD on GoogLeNet at batch 20. `inceptions` is as in `net_alone`."""
    net = _googlenet(inceptions, 20)
    settings = _written(
        f'net: "{net}" base_lr: 1e-9 lr_policy: "fixed" momentum: 0.9 weight_decay: 5e-4'
    )
    solver = caffe.SGDSolver(settings)
    for path in (net, settings):
        Path(path).unlink()

    def work():
        solver.step(int(steps))
        return 20 * int(steps), "float32, with no data loading"

    return work
