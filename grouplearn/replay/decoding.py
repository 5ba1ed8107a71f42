"""Converts the rows of a replay buffer or a minibatch to named arrays."""

from typing import Any

import numpy as np

from grouplearn.replay.batch import RowLayout, find_illegal_actions
from grouplearn.replay.origin import Origin
from grouplearn.state import Array


class ImageArray:
    """Image observations, of which number i consists of `frames[frame_indices[i]]`. Indexing returns a NumPy array.

    Consecutive observations share most frames, so `np.asarray` of the whole needs several times as much memory.
    """

    def __init__(self, frames: Array, frame_indices: Array) -> None:
        self._frames, self._frame_indices = frames, frame_indices
        self.shape, self.dtype = (*frame_indices.shape, *frames.shape[1:]), frames.dtype

    def __len__(self) -> int:
        return len(self._frame_indices)

    def __getitem__(self, index: Any) -> Array:
        if not isinstance(index, tuple):
            return self._frames[self._frame_indices[index]]
        row_indices = self._frame_indices[index[0]]
        return self._frames[row_indices][(slice(None),) * (row_indices.ndim - 1) + index[1:]]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        return f"ImageArray(shape={self.shape}, dtype={self.dtype})"


def decode_rows(rows: Array, layout: RowLayout, frames: Array | None = None) -> dict[str, Any]:
    """Return copies of the columns of `rows`, which have `layout`, by name. `load_replay` documents the names.

    For image observations, `frames` is the array that the rows index, and `obs` and `next_obs` are `ImageArray`s.
    """
    arrays: dict[str, Any] = {}
    for name, start in (("obs", 0), ("next_obs", layout.obs_size)):
        columns = rows[:, start : start + layout.obs_size].copy()
        arrays[name] = columns if frames is None else ImageArray(frames, columns.view(np.int32))
    actions = rows[:, layout.action_column : layout.mask_column]
    if layout.continuous_action_size:
        arrays["action"] = actions.copy()
    else:
        arrays["action"] = (actions[:, 0] if layout.has_scalar_action else actions).astype(np.int64)
    arrays["reward"], arrays["discount"] = rows[:, layout.reward_column : layout.weight_column].T.copy()
    masks = rows[:, layout.mask_column : layout.origin_column]
    if masks.any():
        masks = masks if layout.voter_count == 1 else masks[:, 1::2]  # each voter's "take" column
        arrays["next_mask"] = ~find_illegal_actions(masks, layout.action_sizes)
    origins = dict(zip(Origin._fields, rows[:, layout.origin_column :].T, strict=True))
    arrays |= {name: origins[name].astype(np.int64) for name in ("source_agent", "episode", "step")}
    arrays["step_reward"], arrays["terminated"] = origins["step_reward"].copy(), origins["terminated"] != 0
    arrays["truncated"] = (origins["done"] != 0) & ~arrays["terminated"]
    return arrays
