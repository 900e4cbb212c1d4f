"""What people use in place of the toolkit, written as their documentation suggests."""

import os
import tempfile
from pathlib import Path

import numpy as np

BATCH = 8


def _model(arch):
    import timm
    import torch

    if arch != "googlenet" and not arch.endswith(".prototxt"):
        size = {"img_size": 224} if arch.startswith("vit") else {}
        return timm.create_model(arch, num_classes=0, **size).eval()
    from pipeline.config.schema import NetSpec
    from pipeline.nets.factory import load_pretrained

    net = load_pretrained(NetSpec(arch=arch), None, 224, range(205))
    if arch == "googlenet":  # with torch's own layer
        net.pool1.norm1 = net.conv2.norm2 = torch.nn.LocalResponseNorm(5, 1e-4, 0.75, 1)
    return net.eval()


def _torch_forward(arch, tuned):
    """A function of NCHW batches. Tuned means autocast to bfloat16, and channels last."""
    import torch

    layout = torch.channels_last if tuned == "tuned" else torch.contiguous_format
    model = _model(arch).to(memory_format=layout)

    def forward(batch):
        with torch.inference_mode(), torch.autocast("cpu", enabled=tuned == "tuned"):
            outputs = model(batch.contiguous(memory_format=layout))
        return (outputs if torch.is_tensor(outputs) else next(iter(outputs.values()))).float()

    return forward


def _repeating(forward, batch, count, note):
    def work():
        for _ in range(max(1, int(count) // BATCH)):
            forward(batch)
        return max(1, int(count) // BATCH) * BATCH, note

    return work


def torch_alone(arch, count, tuned):
    """The net `arch` on `count` images in memory. `tuned` is "tuned" or "plain"."""
    import torch

    return _repeating(_torch_forward(arch, tuned), torch.rand(BATCH, 3, 224, 224), count, "")


def write_onnx(arch, path):
    """Export the net `arch` to `path`, for batches [BATCH, 3, 224, 224]."""
    import torch

    torch.onnx.export(_model(arch), (torch.rand(BATCH, 3, 224, 224),), path, verbose=False)


def _onnx_file(arch, folder):
    """Exported by another process, so that torch's memory is not counted against the peer."""
    import subprocess
    import sys

    path = Path(folder) / f"{arch}.onnx"
    if not path.exists():
        code = "import sys; from benchmarks.peers import write_onnx; write_onnx(*sys.argv[1:])"
        subprocess.run([sys.executable, "-W", "ignore", "-c", code, arch, path], check=True)
    return str(path)


def onnx_runtime(arch, count, folder):
    """ONNX Runtime with the net `arch` on `count` images. Its export is kept in `folder`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    session = onnxruntime.InferenceSession(_onnx_file(arch, folder))
    inputs = {session.get_inputs()[0].name: np.random.rand(BATCH, 3, 224, 224).astype("f")}
    return _repeating(lambda batch: session.run(None, batch), inputs, count, "float32")


def openvino(arch, count, folder):
    """OpenVINO with the net `arch` on `count` images. Its export is kept in `folder`."""
    from importlib.util import find_spec

    if find_spec("openvino_telemetry"):  # importing OpenVINO would then report to its makers
        raise ModuleNotFoundError(name="OpenVINO without openvino-telemetry")
    import openvino

    model = openvino.Core().compile_model(_onnx_file(arch, folder), "CPU")
    precision = model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
    return _repeating(model, np.random.rand(BATCH, 3, 224, 224).astype("f"), count, precision)


def _batches(folder, transform, size):
    import torch
    from PIL import Image

    files = sorted(Path(folder).rglob("*.jpg"))
    for start in range(0, len(files), size):
        yield torch.stack(
            [transform(Image.open(f).convert("RGB")) for f in files[start : start + size]]
        )


def torch_extract(arch, folder, tuned):
    """The JPEGs in `folder` through the net `arch` into HDF5. `tuned` is as in `torch_alone`."""
    import h5py
    from torchvision import transforms as T

    forward = _torch_forward(arch, tuned)
    transform = T.Compose([T.Resize((256, 256)), T.CenterCrop(224), T.ToTensor()])

    def work():
        rows = np.concatenate([forward(batch) for batch in _batches(folder, transform, BATCH)])
        with tempfile.TemporaryDirectory() as out, h5py.File(Path(out) / "out.h5", "w") as file:
            file["features"] = rows
        return len(rows), ""

    return work


def torch_predict(folder):
    """timm's own transform and DINOv2-S, 32 pictures at a time."""
    import timm

    forward = _torch_forward("vit_small_patch14_dinov2", "plain")
    transform = timm.data.create_transform(224, interpolation="bicubic", crop_pct=1.0)
    return lambda: (sum(len(forward(batch)) for batch in _batches(folder, transform, 32)), "")


def torch_finetune(arch, folder, steps, tuned):
    """`steps` of fine-tuning the Caffe net `arch` at batch 20 on the images in `folder`."""
    import torch
    from torchvision import datasets
    from torchvision import transforms as T

    layout = torch.channels_last if tuned == "tuned" else torch.contiguous_format
    net = _model(arch).train().to(memory_format=layout)
    optimizer = torch.optim.SGD(net.parameters(), 1e-9, momentum=0.9, weight_decay=5e-4)
    augment = [T.Resize((256, 256)), T.RandomCrop(224), T.RandomHorizontalFlip(), T.ToTensor()]
    images = datasets.ImageFolder(Path(folder) / "train", T.Compose(augment))
    sampler = torch.utils.data.RandomSampler(images, num_samples=20 * int(steps))

    def work():
        for batch, labels in torch.utils.data.DataLoader(images, 20, sampler=sampler):
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=tuned == "tuned"):
                outputs = net(batch.contiguous(memory_format=layout))
                logits = [value for name, value in outputs.items() if name.startswith("logits")]
                loss = sum(torch.nn.functional.cross_entropy(each, labels) for each in logits)
            loss.backward()
            optimizer.step()
        return len(sampler), ""

    return work


def _scored(arrays, fit):
    def work():
        with np.load(arrays) as file:
            classify = fit(file["x_train"], file["y_train"])
            return 397, f"top-1 {100 * np.mean(classify(file['x_test']) == file['y_test']):.2f}"

    return work


def stock_liblinear(arrays):
    """Given its best: sparse input, and a matrix product in place of its slow `predict`."""
    from liblinear import liblinearutil
    from scipy.sparse import csr_matrix

    def fit(x, y):
        model = liblinearutil.train(y, csr_matrix(x), "-B 1 -q")
        w = np.ctypeslib.as_array(model.w, (x.shape[1] + 1, model.nr_class)).astype("f")
        labels = np.array(model.get_labels())
        return lambda rows: labels[(rows @ w[:-1] + w[-1]).argmax(1)]

    return _scored(arrays, fit)


def linear_svc(arrays):
    """scikit-learn's LinearSVC on the .npz `arrays`, with LIBLINEAR's default settings."""
    from sklearn.svm import LinearSVC

    return _scored(arrays, lambda x, y: LinearSVC(dual=True, tol=0.1).fit(x, y).predict)
