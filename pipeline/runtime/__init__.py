"""The process and the machine: device, threads, console, errors and locations."""

from typing import Literal

DType = Literal["float32", "bfloat16", "float16"]
FeatureDType = DType | Literal["int8"]  # nothing is trained in int8
