"""Storage of image observations. Each frame is stored once, as uint8, on the training device.

On the CPU the frames are in a NumPy array. Only the GPU storage, in device_frames.py, imports torch.
"""

import math
from collections import OrderedDict
from collections.abc import Iterable
from typing import Protocol

import numpy as np

from grouplearn.replay.batch import Batch
from grouplearn.state import Array, State

CHUNK_BYTES = 64 << 20  # checkpoints split frames and replay rows into arrays of at most this size
MAX_PENDING_FRAMES = 64  # new frames are written in groups, because each transfer interrupts other runs on the GPU


class FramePool(Protocol):
    """An array of uint8 frames that can grow. Its length is its capacity."""

    def __len__(self) -> int: ...

    def grow_capacity(self, capacity: int) -> None:
        """Reallocate the array for `capacity` frames, keeping its contents."""

    def write_frames(self, indices: Array, frames: Array) -> None:
        """Store `frames` at `indices`."""

    def read_frames(self, start: int, stop: int) -> Array:
        """Return the frames from index `start` to `stop` (exclusive), in host memory."""

    def attach_frames(self, batch: Batch) -> None:
        """Give `batch` access to the frames that its rows index, as `batch.frames` or `batch.images`."""


class HostFramePool:
    """A `FramePool` in a NumPy array of `shape`."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._frames = np.empty(shape, np.uint8)

    def __len__(self) -> int:
        return len(self._frames)

    def grow_capacity(self, capacity: int) -> None:
        """Reallocate the array for `capacity` frames, keeping its contents."""
        new_frames = np.empty((capacity, *self._frames.shape[1:]), np.uint8)
        new_frames[: len(self)] = self._frames
        self._frames = new_frames

    def write_frames(self, indices: Array, frames: Array) -> None:
        """Store `frames` at `indices`."""
        self._frames[indices] = frames

    def read_frames(self, start: int, stop: int) -> Array:
        """Return a view of the frames from index `start` to `stop` (exclusive)."""
        return self._frames[start:stop]

    def attach_frames(self, batch: Batch) -> None:
        """Set `batch.frames` to the entire array, which the learner indexes directly, with no intermediate copy."""
        batch.frames = self._frames


def build_frame_pool(shape: tuple[int, ...], device: str) -> FramePool:
    """Create a pool on `device`. `shape` is its capacity, followed by the shape of a frame."""
    if device == "cpu":
        return HostFramePool(shape)
    from grouplearn.replay.device_frames import DeviceFramePool

    return DeviceFramePool(shape, device)


class FrameStore:
    """Reference-counted frames on `device`, shared by all replay buffers of a run.

    A frame is one channel of an observation of `obs_shape`. A frame that equals a recent one reuses its index, which
    deduplicates frame stacks, and obs against next_obs, without tracking episodes. `n_step` is the longest transition
    in steps, and `writer_count` agents store one at each step. Both determine how many frames count as recent. The
    pool starts with `initial_capacity` frames.
    """

    def __init__(
        self, obs_shape: tuple[int, ...], initial_capacity: int, n_step: int, device: str, writer_count: int = 1
    ) -> None:
        self._frame_shape = obs_shape[1:]
        self._pool = build_frame_pool((initial_capacity, *self._frame_shape), device)
        self._scratch_pool = build_frame_pool((2 * obs_shape[0], *self._frame_shape), device)  # for one transition
        self._reference_counts: list[int] = []
        self._free_indices: list[int] = []
        self._recent_frames: OrderedDict[bytes, int] = OrderedDict()  # an LRU cache. Each entry holds one reference
        self._max_recent_count = 2 * obs_shape[0] * (n_step + 1) * writer_count
        self._pending_frames: dict[int, bytes] = {}  # by index: frames that are not yet in the pool

    def add_observation(self, image: Array) -> Array:
        """Store the frames of the observation `image`, add a reference to each, and return their indices."""
        indices = []
        for frame in image:
            frame_bytes = frame.tobytes()
            if frame_bytes not in self._recent_frames:
                self._recent_frames[frame_bytes] = self._allocate_frame(frame_bytes)
            self._recent_frames.move_to_end(frame_bytes)
            indices.append(self._recent_frames[frame_bytes])
            self._reference_counts[indices[-1]] += 1
        while len(self._recent_frames) > self._max_recent_count:
            self.release_frames([self._recent_frames.popitem(last=False)[1]])
        if len(self._pending_frames) >= MAX_PENDING_FRAMES:
            self._flush_pending()
        return np.array(indices, np.int32)

    def release_frames(self, indices: Iterable[int]) -> None:
        """Remove one reference from each frame in `indices`, and free those that have none left."""
        for index in indices:
            self._reference_counts[index] -= 1
            if not self._reference_counts[index]:
                self._free_indices.append(index)

    def attach_frames(self, batch: Batch) -> None:
        """Give `batch` access to the frames that its rows index. Call after sampling it."""
        self._flush_pending()
        self._pool.attach_frames(batch)

    def attach_unstored_transition(self, batch: Batch, obs: Array, next_obs: Array) -> None:
        """Make `obs` and `next_obs` the images of the single row of `batch`, without adding them to the store."""
        indices = np.arange(len(self._scratch_pool))
        self._scratch_pool.write_frames(indices, np.concatenate([obs, next_obs]))
        batch.frame_indices[0] = indices
        self._scratch_pool.attach_frames(batch)

    def state(self) -> State:
        """Return the checkpoint state. The frames are split into chunks, so that `load` can free each after use."""
        self._flush_pending()
        reference_counts = np.array(self._reference_counts, np.int64)
        reference_counts[list(self._recent_frames.values())] -= 1  # the cache of recent frames is not saved
        frames_per_chunk, frame_count = max(1, CHUNK_BYTES // math.prod(self._frame_shape)), len(reference_counts)
        chunks = [
            self._pool.read_frames(start, min(start + frames_per_chunk, frame_count))
            for start in range(0, frame_count, frames_per_chunk)
        ]
        return {"references": reference_counts, "chunks": chunks}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`. Its chunks are removed as they are copied, so no frame is in RAM twice."""
        self._reference_counts = state["references"].tolist()
        self._free_indices = np.flatnonzero(state["references"] == 0).tolist()
        self._ensure_capacity()
        start = 0
        while state["chunks"]:
            chunk = state["chunks"].pop(0)
            self._pool.write_frames(np.arange(start, start + len(chunk)), chunk)
            start += len(chunk)

    def _allocate_frame(self, frame_bytes: bytes) -> int:
        """Queue `frame_bytes` for writing at a free index, with one reference, and return that index."""
        if not self._free_indices:
            self._free_indices.append(len(self._reference_counts))
            self._reference_counts.append(0)
        index = self._free_indices.pop()
        self._reference_counts[index] = 1
        self._pending_frames[index] = frame_bytes
        return index

    def _ensure_capacity(self) -> None:
        """Grow the pool if necessary: very short episodes need more frames per transition than estimated."""
        if len(self._reference_counts) > len(self._pool):
            self._pool.grow_capacity(len(self._reference_counts) * 5 // 4)

    def _flush_pending(self) -> None:
        """Write the queued frames to the pool in one transfer."""
        if self._pending_frames:
            self._ensure_capacity()
            frames = np.frombuffer(bytearray().join(self._pending_frames.values()), np.uint8)
            self._pool.write_frames(
                np.array(list(self._pending_frames), np.int64), frames.reshape(-1, *self._frame_shape)
            )
            self._pending_frames.clear()
