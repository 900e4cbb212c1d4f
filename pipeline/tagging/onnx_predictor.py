"""An ONNX export in the place of a `Predictor`."""

from pathlib import Path
from typing import Any

from pipeline.config.schema import Views
from pipeline.encoding.extraction import Encoder
from pipeline.encoding.lazy_net import LazyNet
from pipeline.store.hashes import content_hash
from pipeline.tagging.onnx_model import OnnxModel
from pipeline.tagging.predictor import Predictor, Scorer


class OnnxPredictor(Predictor):
    """The ONNX export `path`, for `predict`. The store keeps its outputs, as it has no others."""

    def __init__(self, path: Path) -> None:
        self._model = model = OnnxModel(path)
        self.classifier: Any = model
        self.views, self.classes, self.tags = model.views, model.classes, model.tags
        self._run = None
        self._inputs = [f"onnx.{name}" for name in model.outputs]
        read: Any = path.read_bytes
        net = LazyNet(read, "ONNX export", False, net_id=content_hash(path))
        self.encoders = {"onnx": _OnnxEncoder(net, model.views, "float32", model)}

    def _scorer(self, top_k: int, precision: float | None, *_: Any, **__: Any) -> Scorer:
        score = self._model.scorer(top_k, precision)
        return lambda x: score({name.removeprefix("onnx."): x[name].numpy() for name in x})


class _OnnxEncoder(Encoder):
    """Its net is the bytes of an ONNX export, and its engine may be a `model` that is open."""

    def __init__(self, net: LazyNet, views: Views, dtype: Any, model: Any = None) -> None:
        super().__init__(net, views, dtype)
        self._engine = model

    def _start(self) -> Any:
        return OnnxModel(Path(self.net.arch), self.pack())

    def pack(self) -> Any:
        return self.net.load()

    @staticmethod
    def unpack(packed: Any) -> Any:
        return packed
