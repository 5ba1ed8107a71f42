"""Replay buffers: ring buffers with one row per transition. The samplers are in uniform.py and prioritized.py."""

import struct

import numpy as np

from grouplearn.replay.batch import Experience, RowLayout, get_origin, mask_of, with_mask
from grouplearn.replay.frame_store import CHUNK_BYTES, FrameStore
from grouplearn.replay.origin import ORIGIN_COLUMN_COUNT, Origin, OriginTracker
from grouplearn.state import Array, State


class ReplayBuffer:
    """Stores the latest `capacity` transitions in `table`, each as one row with `layout`.

    `origins` provides the origin of a transition whose observations have none attached.
    """

    def __init__(self, capacity: int, layout: RowLayout, origins: OriginTracker | None = None) -> None:
        self.capacity, self.layout, self._origins = capacity, layout, origins or OriginTracker()
        self.table = np.zeros((capacity, layout.width), np.float32)  # a row uses no RAM until it is written
        self.added_count = 0  # including overwritten transitions
        self.size = 0
        self._obs = self.table[:, : layout.obs_size]
        self._next_obs = self.table[:, layout.obs_size : layout.reward_column]
        self._has_scalar_action = layout.has_scalar_action
        # Writes all columns after the observations, with 0 for the mask, five times as fast as a NumPy assignment.
        scalar_format = f"{layout.mask_column - layout.reward_column}f {4 * layout.mask_size}x {ORIGIN_COLUMN_COUNT}f"
        self._pack_scalars = struct.Struct(scalar_format).pack_into
        self._masks = self.table[:, layout.mask_column : layout.origin_column] if layout.mask_size else None
        self._bytes = self.table.reshape(-1).view(np.uint8).data
        self._row_bytes, self._reward_byte_offset = 4 * layout.width, 4 * layout.reward_column

    def add(self, experience: Experience, origin: Origin | None = None) -> None:
        """Store the transition `experience`, overwriting the oldest one if the buffer is full.

        `origin` is needed only for a transition that was delayed, and whose observations were both replaced.
        """
        obs, action, reward, discount, next_obs = experience
        if origin is None:
            is_untagged = type(obs) is type(next_obs) is np.ndarray
            origin = self._origins.current if is_untagged else get_origin(experience) or self._origins.current
        row = self.added_count % self.capacity
        self._obs[row] = obs
        self._next_obs[row] = next_obs
        byte_offset = row * self._row_bytes + self._reward_byte_offset
        if self._has_scalar_action:
            source_agent, episode, step, step_reward, terminated, done = origin  # faster than `*origin` in the call
            self._pack_scalars(
                self._bytes, byte_offset, reward, discount, 1.0, action,
                source_agent, episode, step, step_reward, terminated, done,
            )  # fmt: skip
        else:
            self._pack_scalars(self._bytes, byte_offset, reward, discount, 1.0, *action, *origin)  # type: ignore[misc]
        if self._masks is not None and (mask := mask_of(next_obs)) is not None:
            self._masks[row] = self._encode_mask(mask)
        self.added_count += 1
        if self.size < self.capacity:
            self.size += 1

    def state(self) -> State:
        """Return the checkpoint state. Large tables are split into chunks, so that `load` can free each after use."""
        rows, rows_per_chunk = self.table[: self.size], max(1, CHUNK_BYTES // self._row_bytes)
        chunks = [rows[start : start + rows_per_chunk] for start in range(0, self.size, rows_per_chunk)]
        return {"rows": chunks if len(chunks) > 1 else rows, "added": self.added_count}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`. Its chunks are removed as they are copied, so no row is in RAM twice."""
        chunks = state["rows"] if isinstance(state["rows"], list) else [state["rows"]]
        self.added_count, self.size = state["added"], 0
        while chunks:
            chunk = chunks.pop(0)
            # The rows of an older checkpoint are narrower, because they have no origin, or no mask columns either.
            rows = self.table[self.size : self.size + len(chunk)]
            rows[:, self.layout.origin_column :] = Origin()
            rows[:, : chunk.shape[1]] = chunk
            self.size += len(chunk)

    def _encode_mask(self, mask: Array) -> Array:
        """Return the mask columns for `mask`. Without a mask they are all 0, which means that all actions are legal."""
        if self.layout.voter_count == 1:
            return mask
        # For each voter, "don't" is legal if any other action of its dimension is, and "take" if its own action is.
        sizes = self.layout.action_sizes
        legal_counts = (
            np.add.reduceat(mask, np.cumsum([0, *sizes[:-1]]), dtype=int).repeat(sizes) if sizes else mask.sum()
        )
        return np.column_stack([legal_counts > mask, mask]).reshape(-1)


class FrameReplayBuffer(ReplayBuffer):
    """A replay buffer for image observations. Its rows hold indices into the frame store `frames`."""

    def __init__(
        self, capacity: int, layout: RowLayout, frames: FrameStore, origins: OriginTracker | None = None
    ) -> None:
        super().__init__(capacity, layout, origins)
        self._frames = frames
        self._frame_indices: Array = self.table[:, : layout.reward_column].view(np.int32)

    def add(self, experience: Experience, origin: Origin | None = None) -> None:
        """Store the transition `experience` with its `origin`, and release the frames of the one that it overwrites."""
        obs, action, reward, discount, next_obs = experience
        if self.size == self.capacity:
            self._frames.release_frames(self._frame_indices[self.added_count % self.capacity].tolist())
        # The int32 indices are reinterpreted, not converted: float32 represents integers exactly only up to 2²⁴.
        obs_indices, next_obs_indices = (
            self._frames.add_observation(np.asarray(image)).view(np.float32) for image in (obs, next_obs)
        )
        if (mask := mask_of(next_obs)) is not None:
            next_obs_indices = with_mask(next_obs_indices, mask)
        super().add(
            Experience(obs_indices, action, reward, discount, next_obs_indices), origin or get_origin(experience)
        )
