"""Detection of arrays and tensors that are views of another, so that they share memory again after a resume."""

import sys
from typing import Any

import numpy as np

Layout = tuple[tuple[int, ...], tuple[int, ...], int]  # shape, strides and offset


class MemoryOwners:
    """A registry of arrays and tensors that own their memory, for finding the owner of a view."""

    def __init__(self) -> None:
        self._owners: dict[object, Any] = {}
        self._copies: dict[object, Any] = {}  # by memory key: the first value for which no owner was found
        self.has_late_owner = False  # whether an owner was added after `find_owner` had failed to find it

    def add_owner(self, value: Any) -> None:
        """Register `value` as an owner, if it is an array or a tensor that spans all of its memory.

        The first owner of a memory block is kept, except that a trainable parameter replaces it.
        """
        if isinstance(value, np.ndarray):
            is_owner = value.base is None and value.flags.c_contiguous
        else:
            is_owner = _is_tensor(value) and value.is_contiguous() and value.untyped_storage().nbytes() == value.nbytes
        if is_owner and ((key := _get_memory_key(value)) not in self._owners or _is_parameter(value)):
            self._owners[key] = value
            self.has_late_owner |= self._copies.get(key, value) is not value

    def find_owner(self, value: Any) -> tuple[Any, Layout] | None:
        """Return the owner of `value` and the view's layout in it, or None if `value` has no registered owner."""
        if not (type(value) is np.ndarray or _is_tensor(value)) or _is_parameter(value):
            return None
        owner = self._owners.get(key := _get_memory_key(value))
        if owner is None or owner is value or owner.dtype != value.dtype:
            self._copies.setdefault(key, value)
            return None
        if isinstance(value, np.ndarray):
            return owner, (value.shape, value.strides, value.ctypes.data - owner.ctypes.data)
        return owner, (tuple(value.shape), value.stride(), value.storage_offset())


def build_view(owner: Any, layout: Layout) -> Any:
    """Return the view of `owner` with `layout`. NumPy and torch reject a layout that is out of bounds."""
    shape, strides, offset = layout
    if isinstance(owner, np.ndarray):
        return np.ndarray(shape, owner.dtype, owner, offset, strides)
    return owner.detach().as_strided(shape, strides, offset)


def _is_tensor(value: Any) -> bool:
    """Return whether `value` is a dense, nonempty torch tensor."""
    torch = sys.modules.get("torch")
    return bool(torch and isinstance(value, torch.Tensor) and value.layout == torch.strided and value.numel())


def _is_parameter(value: Any) -> bool:
    return _is_tensor(value) and value.is_leaf and value.requires_grad


def _get_memory_key(value: Any) -> object:
    """Return a key that is equal for all arrays or tensors that share the memory of `value`."""
    if isinstance(value, np.ndarray):
        return id(value if value.base is None else value.base)
    return value.device, value.untyped_storage().data_ptr()
