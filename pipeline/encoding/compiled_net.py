"""Running a shared library that AOTInductor made, through its C interface.

torch's own Python loaders hold the GIL while the net runs, so that one core would work at a time.
ctypes releases it. The functions are declared in torch's headers, in
csrc/inductor/aoti_runtime/interface.h and csrc/inductor/aoti_torch/c/shim.h.
"""

import ctypes
import os
import weakref
from collections.abc import Mapping, Sequence
from ctypes import byref, c_int64, c_size_t, c_void_p
from pathlib import Path

import torch
from torch import Tensor

from pipeline.nets.base import Outputs


class CompiledNet:
    """A net as machine code, weights included. Several threads may call it at once.

    Args:
        library: the shared library.
        input_shape: of the one batch that it takes, which is uint8.
        output_shapes: of its float32 outputs, by name and in their order.
    """

    def __init__(
        self, library: Path, input_shape: Sequence[int], output_shapes: Mapping[str, Sequence[int]]
    ) -> None:
        self._input_shape, self._output_shapes = tuple(input_shape), output_shapes
        self._library, self._container = ctypes.CDLL(str(library)), c_void_p()
        instances = c_size_t(os.cpu_count() or 1)  # one for each caller; they share the weights
        self._call(
            "AOTInductorModelContainerCreateWithDevice",
            *(byref(self._container), instances, b"cpu", None),
        )
        delete = self._library.AOTInductorModelContainerDelete
        weakref.finalize(self, delete, self._container).atexit = False

    def __call__(self, images: Tensor) -> Outputs:
        """uint8 `images` [n, side, side, 3], any number of them, to [n, views, dim] by name."""
        size, shape = self._input_shape[0], self._input_shape[1:]
        if images.shape[1:] != shape or images.dtype != torch.uint8:  # the library does not check
            raise ValueError(f"The net was compiled for uint8 images of shape {shape}.")
        padded = torch.cat([images, images.new_zeros(-len(images) % size, *shape)]).contiguous()
        results = [self._run(batch) for batch in padded.split(size)]
        return {name: torch.cat([r[name] for r in results])[: len(images)] for name in results[0]}

    def _run(self, batch: Tensor) -> Outputs:
        outputs = {
            name: torch.empty(tuple(shape), dtype=torch.float32, device="cpu")
            for name, shape in self._output_shapes.items()
        }
        results = (c_void_p * len(outputs))()
        with torch.autocast("cpu", enabled=False):  # the casts are in the code
            self._call(
                "AOTInductorModelContainerRun",  # it deletes the input's handle
                *(self._container, byref(self._handle(batch)), c_size_t(1)),
                *(results, c_size_t(len(results)), None, None),
            )
        for output, result in zip(outputs.values(), map(c_void_p, results), strict=True):
            target = self._handle(output)
            self._call("aoti_torch_copy_", target, result, 0)
            self._call("aoti_torch_delete_tensor_object", target)
            self._call("aoti_torch_delete_tensor_object", result)
        return outputs

    def _handle(self, tensor: Tensor) -> c_void_p:
        """A new handle on the memory of `tensor`, which must outlive it."""
        dtype = getattr(self._library, str(tensor.dtype).replace("torch.", "aoti_torch_dtype_"))()
        axes, handle = c_int64 * tensor.ndim, c_void_p()
        self._call(
            "aoti_torch_create_tensor_from_blob",
            *(c_void_p(tensor.data_ptr()), c_int64(tensor.ndim)),
            *(axes(*tensor.shape), axes(*tensor.stride()), c_int64(0)),
            *(dtype, self._library.aoti_torch_device_type_cpu(), 0, byref(handle)),
        )
        return handle

    def _call(self, function: str, *arguments: object) -> None:
        if getattr(self._library, function)(*arguments):
            raise RuntimeError(f"{function} failed in the compiled net.")
