"""Links a tensor of float images to the uint8 frames behind it, which are what the compiled kernels read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grouplearn.replay.batch import Batch
from grouplearn.state import Array


def _attach_frames(images: Tensor, frames: Array, frame_indices: Array) -> None:
    images.frame_source = (frames, np.ascontiguousarray(frame_indices)), images._version  # type: ignore[attr-defined]


def attach_batch_frames(observations: Sequence[Tensor], batch: Batch) -> None:
    """Record that the two `observations` are the obs and next_obs of `batch`, if it has frames in host memory."""
    if batch.frames is not None:
        for images, frame_indices in zip(observations, np.hsplit(batch.frame_indices, 2), strict=True):
            _attach_frames(images, batch.frames, frame_indices)


def get_frame_source(images: Tensor) -> tuple[Array, Array] | None:
    """Return the frames and the frame indices of `images`, or None if it has none or was modified in place since."""
    source, version = getattr(images, "frame_source", (None, None))
    return source if version == images._version else None


def select_inputs(obs: Tensor, slices: Sequence[slice]) -> Tensor:
    """Return each of `slices` of the elements or channels of `obs`, concatenated along the batch dimension."""
    inputs = torch.cat([obs[:, part] for part in slices]) if len(slices) > 1 else obs[:, slices[0]]
    if obs.ndim > 2 and (source := get_frame_source(obs)):
        _attach_frames(inputs, source[0], np.concatenate([source[1][:, part] for part in slices]))
    return inputs
