"""The definitions of four published nets, written out layer by layer under the releases' names."""

from typing import Any

from pipeline.nets.caffe.definition import LOSS, Definition, Input
from pipeline.nets.caffe.schema import message

# The widths of 1x1, 3x3_reduce, 3x3, 5x5_reduce, 5x5 and pool_proj.
INCEPTIONS = {
    "3a": (64, 96, 128, 16, 32, 32),
    "3b": (128, 128, 192, 32, 96, 64),
    "4a": (192, 96, 208, 16, 48, 64),
    "4b": (160, 112, 224, 24, 64, 64),
    "4c": (128, 128, 256, 24, 64, 64),
    "4d": (112, 144, 288, 32, 64, 64),
    "4e": (256, 160, 320, 32, 128, 128),
    "5a": (256, 160, 320, 32, 128, 128),
    "5b": (384, 192, 384, 48, 128, 128),
}
_BIAS_RATES = [{}, {"lr_mult": 2, "decay_mult": 0}]


class _Writer:
    """Collects layers. Each method takes the name of a blob, and returns that of its result."""

    def __init__(self, rates: list[dict], **fillers: Any) -> None:
        self.net, self.rates, self.fillers = message("Net"), rates, fillers

    def add(self, kind: str, name: str, *bottoms: str, top: str = "", **fields: Any) -> str:
        self.net.layer.add(name=name, type=kind, bottom=bottoms, top=[top or name], **fields)
        return top or name

    def relu(self, x: str) -> str:
        return self.add("ReLU", f"{x}_relu", x, top=x)

    def conv(self, name: str, x: str, width: int, kernel: int, **changes: Any) -> str:
        own = {"num_output": width, "kernel_size": [kernel], "pad": [kernel // 2]} | self.fillers
        x = self.add("Convolution", name, x, convolution_param=own | changes, param=self.rates)
        return self.relu(x)

    def linear(self, name: str, x: str, width: int, **changes: Any) -> str:
        own = {"num_output": width} | self.fillers | changes
        return self.add("InnerProduct", name, x, inner_product_param=own, param=self.rates)

    def pool(self, name: str, x: str, kernel: int, stride: int, **changes: Any) -> str:
        own = {"kernel_size": kernel, "stride": stride} | changes
        return self.add("Pooling", name, x, pooling_param=own)

    def lrn(self, name: str, x: str) -> str:
        return self.add("LRN", name, x, lrn_param={"alpha": 1e-4})

    def dropout(self, x: str, ratio: float) -> str:
        return self.add("Dropout", f"{x}_drop", x, top=x, dropout_param={"dropout_ratio": ratio})

    def hidden_layers(self, x: str) -> str:
        for name in ("fc6", "fc7"):
            x = self.dropout(self.relu(self.linear(name, x, 4096)), 0.5)
        return x

    def normalised_conv(self, suffix: str, x: str, width: int, kernel: int, stride: int) -> str:
        own = {"num_output": width, "kernel_size": [kernel], "pad": [kernel // 2]}
        own |= {"stride": [stride], "bias_term": False}
        name = "conv1" if suffix == "_conv1" else f"res{suffix}"
        x = self.add("Convolution", name, x, convolution_param=own)
        self.add("BatchNorm", f"bn{suffix}", x, top=x)
        scale = {"scale_param": {"bias_term": True}, "param": [{}, {"decay_mult": 0}]}
        return self.add("Scale", f"scale{suffix}", x, top=x, **scale)


def _googlenet() -> _Writer:
    # Its multipliers and dropout are left to the recipe.
    net = _Writer([], weight_filler={"type": "xavier"}, bias_filler={"value": 0.2})
    x = net.pool("pool1/3x3_s2", net.conv("conv1/7x7_s2", "data", 64, 7, stride=[2]), 3, 2)
    x = net.conv("conv2/3x3_reduce", net.lrn("pool1/norm1", x), 64, 1)
    x = net.pool("pool2/3x3_s2", net.lrn("conv2/norm2", net.conv("conv2/3x3", x, 192, 3)), 3, 2)
    for module, (one, reduce3, three, reduce5, five, projection) in INCEPTIONS.items():
        name = f"inception_{module}"
        branches = [
            net.conv(f"{name}/1x1", x, one, 1),
            net.conv(f"{name}/3x3", net.conv(f"{name}/3x3_reduce", x, reduce3, 1), three, 3),
            net.conv(f"{name}/5x5", net.conv(f"{name}/5x5_reduce", x, reduce5, 1), five, 5),
            net.conv(f"{name}/pool_proj", net.pool(f"{name}/pool", x, 3, 1, pad=1), projection, 1),
        ]
        x = net.add("Concat", f"{name}/output", *branches)
        if module in ("3b", "4e"):
            x = net.pool(f"pool{module[0]}/3x3_s2", x, 3, 2)
    # The classifiers come last: the id of stored weights follows the order of their tensors.
    for stage, module in (("loss1", "4a"), ("loss2", "4d"), ("loss3", "5b")):
        x = f"inception_{module}/output"
        if stage == "loss3":
            x = net.add("Pooling", "pool5/7x7_s1", x, pooling_param=_GLOBAL_AVERAGE)
        else:
            x = net.conv(
                f"{stage}/conv", net.pool(f"{stage}/ave_pool", x, 5, 3, pool="AVE"), 128, 1
            )
            x = net.relu(net.linear(f"{stage}/fc", x, 1024))
        x = net.linear(f"{stage}/classifier", net.dropout(x, 0), 205, bias_filler={})
        net.add(LOSS, f"{stage}/loss", x, "label")
    return net


def _alexnet() -> _Writer:
    net = _Writer(_BIAS_RATES, weight_filler={"type": "gaussian", "std": 0.01})
    x = net.pool("pool1", net.conv("conv1", "data", 96, 11, stride=[4], pad=[0]), 3, 2)
    x = net.pool("pool2", net.conv("conv2", net.lrn("norm1", x), 256, 5, group=2), 3, 2)
    x = net.conv("conv4", net.conv("conv3", net.lrn("norm2", x), 384, 3), 384, 3, group=2)
    x = net.pool("pool5", net.conv("conv5", x, 256, 3, group=2), 3, 2)
    net.add("Softmax", "prob", net.linear("fc8", net.hidden_layers(x), 365))
    return net


def _vgg16() -> _Writer:
    net, x = _Writer(_BIAS_RATES, weight_filler={"type": "gaussian", "std": 0.01}), "data"
    for stage, (width, depth) in enumerate([(64, 2), (128, 2), (256, 3), (512, 3), (512, 3)], 1):
        for layer in range(1, depth + 1):
            x = net.conv(f"conv{stage}_{layer}", x, width, 3)
        x = net.pool(f"pool{stage}", x, 2, 2)
    net.add("Softmax", "prob", net.linear("fc8a", net.hidden_layers(x), 365, weight_filler=None))
    return net


def _resnet152() -> _Writer:
    net = _Writer(_BIAS_RATES)
    x = net.pool("pool1", net.relu(net.normalised_conv("_conv1", "data", 64, 7, 2)), 3, 2)
    for stage, depth in enumerate((3, 8, 36, 3), 2):
        width = 16 * 2**stage
        for index in range(depth):
            block = f"{stage}b{index}" if index and depth > 3 else f"{stage}{'abc'[index]}"
            stride, shortcut = 2 if index == 0 and stage > 2 else 1, x
            if index == 0:
                shortcut = net.normalised_conv(f"{block}_branch1", x, 4 * width, 1, stride)
            x = net.relu(net.normalised_conv(f"{block}_branch2a", x, width, 1, stride))
            x = net.relu(net.normalised_conv(f"{block}_branch2b", x, width, 3, 1))
            x = net.normalised_conv(f"{block}_branch2c", x, 4 * width, 1, 1)
            x = net.relu(net.add("Eltwise", f"res{block}", shortcut, x))
    x = net.add("Pooling", "pool5", x, pooling_param=_GLOBAL_AVERAGE)
    net.add("Softmax", "prob", net.linear("fc365", x, 365))
    return net


_GLOBAL_AVERAGE = {"pool": "AVE", "global_pooling": True}
_NETS = {
    "googlenet": (_googlenet, 224),
    "caffe-alexnet": (_alexnet, 227),
    "caffe-vgg16": (_vgg16, 224),
    "caffe-resnet152": (_resnet152, 224),
}


def published_definition(arch: str) -> Definition:
    """The definition of "googlenet", "caffe-alexnet", "caffe-vgg16" or "caffe-resnet152"."""
    write, crop = _NETS[arch]
    return Definition(arch, Input("data", crop=crop), list(write().net.layer))
