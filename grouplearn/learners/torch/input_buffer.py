"""Tensors at fixed addresses, as CUDA graphs need, that are filled on the host and uploaded in one copy."""

import math

import numpy as np
import torch

from grouplearn.state import Array

ALIGNMENT_BYTES = 64  # as torch aligns its own tensors

Fields = dict[str, tuple[tuple[int, ...], torch.dtype]]
"""The shape and dtype of each tensor, by name."""


class InputBuffer:
    """Write to `arrays[name]`, call `upload()`, and read `tensors[name]`. On the CPU both are the same memory."""

    def __init__(self, fields: Fields, device: torch.device) -> None:
        sizes = {name: math.prod(shape) * dtype.itemsize for name, (shape, dtype) in fields.items()}
        *offsets, byte_count = np.cumsum([0, *(size + -size % ALIGNMENT_BYTES for size in sizes.values())]).tolist()
        self._host_bytes = torch.zeros(byte_count, dtype=torch.uint8)
        self._device_bytes = self._host_bytes.to(device)
        self._is_on_gpu = device.type == "cuda"
        self.arrays: dict[str, Array] = {}
        self.tensors: dict[str, torch.Tensor] = {}
        for (name, (shape, dtype)), offset in zip(fields.items(), offsets, strict=True):
            span = slice(offset, offset + sizes[name])
            self.arrays[name] = self._host_bytes[span].view(dtype).view(shape).numpy()
            self.tensors[name] = self._device_bytes[span].view(dtype).view(shape)

    def upload_arrays(self) -> None:
        """Queue the copy to the GPU on the current stream. `arrays` may be overwritten as soon as this returns."""
        if self._is_on_gpu:
            self._device_bytes.copy_(self._host_bytes.pin_memory(), non_blocking=True)
