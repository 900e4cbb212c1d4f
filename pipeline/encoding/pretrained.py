"""A published net as an encoder that is loaded only if some image is new to it."""

from pipeline.config.schema import NetSpec, Views
from pipeline.encoding.extraction import Encoder
from pipeline.encoding.lazy_net import LazyNet


def pretrained_encoder(spec: NetSpec, views: Views, float32: bool = False) -> Encoder:
    """The frozen net `spec` under `views`, in the fastest number format or else in `float32`."""
    return Encoder.fastest(LazyNet.pretrained(spec, views.crop), views, float32)
