"""SigLIP 2's image tower as other tools run it, from files to tags, with the published weights."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image

REPOSITORY = "google/siglip2-base-patch16-224"
BATCH = 8
CALIBRATION_PICTURES = 32


def pixels(files):
    """What transformers' processor gives for `files`: float32 [n, 3, 224, 224]."""
    images = [Image.open(file).convert("RGB").resize((224, 224), Image.BICUBIC) for file in files]
    return np.stack(images).transpose(0, 3, 1, 2).astype("f", order="C") / 127.5 - 1


def _tower():
    from transformers import SiglipVisionModel

    return SiglipVisionModel.from_pretrained(REPOSITORY).eval()


def transformers(_folder, _photos):
    """Plain transformers in float32: a function from `pixels` to features."""
    import torch

    tower = _tower()
    return torch.inference_mode()(lambda x: tower(torch.from_numpy(x)).pooler_output.numpy())


def _write_float32(path, _photos):
    import torch

    class Pooled(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.tower = _tower()

        def forward(self, x):
            return self.tower(x).pooler_output

    example = (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(Pooled().eval(), example, path, input_names=["x"], external_data=False)


def _write_onnx_int8(path, photos):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(_written("float32", Path(path).with_name("siglip.onnx"), photos))
    del model.graph.value_info[:]  # the quantiser transposes weights, and then rejects their shapes
    options = {"per_channel": True, "reduce_range": True, "op_types_to_quantize": ["MatMul"]}
    quantize_dynamic(model, path, **options)


def _write_openvino_int8(path, photos):
    openvino = _openvino()
    import nncf

    model = openvino.Core().read_model(
        _written("float32", Path(path).with_name("siglip.onnx"), photos)
    )
    files = sorted(Path(photos).rglob("*.jpg"))[:CALIBRATION_PICTURES]
    data = nncf.Dataset(files, lambda file: pixels([file]))
    options = {"model_type": nncf.ModelType.TRANSFORMER, "subset_size": len(files)}
    openvino.save_model(nncf.quantize(model, data, **options), path, compress_to_fp16=False)


def _written(kind, path, photos):
    """Written by another process, so that its memory is not counted against the peer."""
    if not path.exists():
        code = f"import sys, {__name__} as peers; peers._write_{kind}(*sys.argv[1:])"
        subprocess.run([sys.executable, "-W", "ignore", "-c", code, path, photos], check=True)
    return str(path)


def onnx_runtime(folder, photos):
    """ONNX Runtime's dynamic int8, which is what it advises for transformers; kept in `folder`."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    path = _written("onnx_int8", Path(folder) / "siglip-int8.onnx", photos)
    session = onnxruntime.InferenceSession(path)
    return lambda x: np.concatenate([session.run(None, {"x": row[None]})[0] for row in x])


def _openvino():
    if find_spec("openvino_telemetry"):  # importing OpenVINO would then report to its makers
        raise ModuleNotFoundError(name="OpenVINO without openvino-telemetry")
    if not find_spec("nncf"):
        raise ModuleNotFoundError(name="nncf")
    import openvino

    return openvino


def openvino(folder, photos):
    """NNCF's int8 for transformers, calibrated on `photos`, kept in `folder`, for throughput."""
    runtime = _openvino()
    path = _written("openvino_int8", Path(folder) / "siglip-int8.xml", photos)
    queue = runtime.AsyncInferQueue(
        runtime.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "THROUGHPUT"})
    )
    rows = {}
    queue.set_callback(lambda request, n: rows.update({n: request.get_output_tensor().data.copy()}))

    def encode(x):
        for n, row in enumerate(x):
            queue.start_async(row[None], n)
        queue.wait_all()
        return np.concatenate([rows[n] for n in range(len(x))])

    return encode


def features(encode, files):
    """[files, dim], from the function `encode` of one of the peers above."""
    starts = range(0, len(files), BATCH)
    return np.concatenate([encode(pixels(files[start : start + BATCH])) for start in starts])


def tag(peer, folder, photos):
    """One round's work for `peer`: the JPEGs in `photos`, scored against 100 labels."""
    encode, files = globals()[peer](folder, photos), sorted(Path(photos).rglob("*.jpg"))
    texts = np.random.default_rng(0).standard_normal((768, 100), dtype="f")
    return lambda: (len((features(encode, files) @ texts).argmax(1)), "")
