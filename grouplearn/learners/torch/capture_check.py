"""Decides whether a computation that calls a plug-in can be replayed from a CUDA graph, by tracing its eager calls."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# Operations whose result the host must read, such as `item`, `nonzero` and indexing with a mask.
SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _Tracer(TorchDispatchMode):
    """Records each operation with its scalar arguments, and whether all of them can run without the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations: list[object] = []
        self.is_capturable = True
        self._device_type = device.type

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        arguments = tree_leaves((args, kwargs))
        tensors = [value for value in [*arguments, *tree_leaves(result)] if isinstance(value, torch.Tensor)]
        # Indexing has the tag in any case, but its output's shape depends on the data only with a mask.
        is_mask_free_index = operation is torch.ops.aten.index.Tensor and all(
            index is None or index.dtype not in (torch.bool, torch.uint8) for index in args[1]
        )
        if (SYNCHRONIZING_TAGS.intersection(operation.tags) and not is_mask_free_index) or (
            operation is torch.ops.aten.lift_fresh.default  # a tensor from Python data, which is copied from the host
            or any(tensor.device.type != self._device_type for tensor in tensors)
        ):
            self.is_capturable = False
        if operation.namespace == "aten":
            self.operations.append(
                (operation, [value.shape if isinstance(value, torch.Tensor) else value for value in arguments])
            )
        return result


def trace_operations(function: Callable[[], None], device: torch.device) -> list[object] | None:
    """Call `function`, and return the torch operations that it ran, or None if a replay could differ from a call.

    A replay runs no Python, so the function must keep to `device`, read no tensor's value, and leave Python's and
    NumPy's global random generators alone.
    """
    rng_states = _serialize_global_rngs()
    with _Tracer(device) as tracer:
        function()
    return tracer.operations if tracer.is_capturable and rng_states == _serialize_global_rngs() else None


def _serialize_global_rngs() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
