"""Frame storage in GPU memory, so that each frame is transferred to the device only once."""

import torch

from grouplearn.replay.batch import Batch
from grouplearn.state import Array


def upload_array(array: Array, device: torch.device) -> torch.Tensor:
    """Transfer `array` to `device` asynchronously. The caller may overwrite `array` immediately."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


def gather_images(frames: torch.Tensor, batch: Batch) -> torch.Tensor:
    """Return the obs and the next_obs of `batch`, stacked in that order, by indexing `frames`."""
    batch_frames = frames.index_select(0, upload_array(batch.frame_indices.ravel(), frames.device))
    return batch_frames.view(len(batch.rows), 2, -1, *frames.shape[1:]).transpose(0, 1)


def get_images(batch: Batch) -> torch.Tensor:
    """Return the stacked obs and next_obs of `batch`, from host or device memory. Call after `attach_frames`."""
    return batch.images if batch.frames is None else gather_images(torch.from_numpy(batch.frames), batch)


class DeviceFramePool:
    """A `FramePool` in a tensor of `shape` on `device`."""

    def __init__(self, shape: tuple[int, ...], device: str) -> None:
        self._frames = torch.empty(shape, dtype=torch.uint8, device=device)

    def __len__(self) -> int:
        return len(self._frames)

    def grow_capacity(self, capacity: int) -> None:
        """Reallocate the tensor for `capacity` frames, keeping its contents."""
        new_frames = self._frames.new_empty((capacity, *self._frames.shape[1:]))
        new_frames[: len(self)] = self._frames
        self._frames = new_frames

    def write_frames(self, indices: Array, frames: Array) -> None:
        """Upload `frames` and store them at `indices`."""
        device = self._frames.device
        self._frames.index_copy_(0, upload_array(indices, device), upload_array(frames, device))

    def read_frames(self, start: int, stop: int) -> Array:
        """Return the frames from index `start` to `stop` (exclusive), in host memory."""
        return self._frames[start:stop].cpu().numpy()

    def attach_frames(self, batch: Batch) -> None:
        """Gather the frames that the rows of `batch` index into `batch.images`."""
        batch.images = gather_images(self._frames, batch)
