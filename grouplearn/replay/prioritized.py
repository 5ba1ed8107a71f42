"""Proportional prioritized experience replay (Schaul et al. 2016), with a sum tree.

The tree is an array: node 1 is the root, node i has the children 2i and 2i + 1, and the second half holds the leaves.
The otherwise unused node 0 holds the maximum priority so far, which new transitions get.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import njit, types

from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.replay.samplers import SamplerProgress
from grouplearn.settings import ReplaySettings
from grouplearn.state import Array, State
from grouplearn.utils.jit import JIT_OPTIONS, compile_entry_point

PRIORITY_EPSILON = 1e-6  # gives every transition a nonzero sampling probability

_TREE_TYPE, _ROWS_TYPE, _INDICES_TYPE = types.float64[::1], types.float32[:, ::1], types.int64[::1]


@njit(**JIT_OPTIONS)
def _set_priority(tree: Any, row: int, priority: float) -> None:
    """Set the leaf of the buffer's `row` to `priority`, and update its ancestors."""
    node = np.uint64(len(tree) // 2 + row)
    tree[node] = priority
    one = np.uint64(1)
    while node > one:
        priority += tree[node ^ one]  # recomputed from the two children, so rounding errors never accumulate
        node >>= one
        tree[node] = priority


@compile_entry_point(_TREE_TYPE, types.int64, types.int64, types.int64)
def _initialize_priorities(tree: Any, seen_count: int, added_count: int, capacity: int) -> None:
    """Give the maximum priority to the transitions that were added after the first `seen_count`."""
    for transition_index in range(max(seen_count, added_count - capacity), added_count):
        _set_priority(tree, transition_index % capacity, tree[0])


@compile_entry_point(_TREE_TYPE, _ROWS_TYPE, _TREE_TYPE, _INDICES_TYPE, _ROWS_TYPE, types.int64, types.float64)
def _sample_rows(tree: Any, table: Any, masses: Any, indices: Any, into: Any, weight_column: int, beta: float) -> None:
    """Fill `into` with rows of `table`, sampled in proportion to their priorities, and `indices` with their indices.

    `masses` holds one uniform sample in [0, 1) per row, and is overwritten. The importance weights, with the exponent
    `beta` and divided by the batch's largest, are written to `weight_column`.
    """
    if into.shape[1] != table.shape[1] or (len(into) > 1 and into.strides[0] != table.strides[0]):
        raise ValueError("sample(into) requires consecutive rows of a batch, with all their columns.")
    row_count, leaf_count = len(into), len(tree) // 2
    for row in range(row_count):
        masses[row] = (row + masses[row]) * tree[1] / row_count  # stratified: one sample from each equal range
        indices[row] = 1
    # All rows descend the tree together, level by level, so that their memory loads overlap.
    while row_count and indices[0] < leaf_count:
        for row in range(row_count):
            left_child = 2 * indices[row]
            is_right = (masses[row] >= tree[left_child]) & (tree[left_child + 1] > 0)
            masses[row] -= tree[left_child] * is_right
            indices[row] = left_child + is_right
    min_priority = np.inf
    for row in range(row_count):
        min_priority = min(min_priority, tree[indices[row]])
    for row in range(row_count):
        priority_ratio = np.float32(min_priority / tree[indices[row]])
        indices[row] -= leaf_count
        for column in range(table.shape[1]):
            into[row, column] = table[indices[row], column]
        into[row, weight_column] = priority_ratio ** np.float32(beta)


@compile_entry_point(_TREE_TYPE, _INDICES_TYPE, types.float32[::1], types.float64)
def _set_priorities(tree: Any, indices: Any, td_errors: Any, alpha: float) -> None:
    """Set the priorities at `indices` to (|`td_errors`| + `PRIORITY_EPSILON`) ** `alpha`."""
    for row in range(len(td_errors)):
        priority = np.float64(np.float32(abs(td_errors[row]) + PRIORITY_EPSILON) ** np.float32(alpha))
        if np.isfinite(priority):  # a diverged run must continue to the loss check at the end of its episode
            tree[0] = max(tree[0], priority)
            _set_priority(tree, indices[row], priority)


class PrioritizedSampler:
    """Samples `buffer` by priority, with `rng`. Learners that share a buffer each have their own priorities.

    `settings` provides α and the schedule of β. Importance weights are written to the batch's `weight_column`.
    """

    def __init__(
        self, buffer: ReplayBuffer, rng: np.random.Generator, settings: ReplaySettings, weight_column: int
    ) -> None:
        self._buffer, self._rng, self._weight_column = buffer, rng, weight_column
        self._settings, self._alpha, self._beta = settings, settings.alpha, settings.beta
        self._tree = np.zeros(2 << (buffer.capacity - 1).bit_length())
        self._tree[0] = 1
        self._seen_count = 0  # the buffer's `added_count` at the latest sample
        self._first_fraction = 0.0  # the elapsed fraction of the β schedule in the episode of the first update
        self._sampled_indices = np.zeros(0, np.int64)
        self.feedback: Callable[[Array], None] | None = self._update_priorities

    @property
    def buffers(self) -> list[ReplayBuffer]:
        """The replay buffers that this sampler draws from."""
        return [self._buffer]

    def available(self) -> int:
        """Return the number of transitions in the buffer."""
        return self._buffer.size

    def begin_episode(self, progress: SamplerProgress) -> None:
        """Set β from `progress`.

        It rises linearly to 1, from the episode of the first update to `replay.beta_steps` or the end of the budget.
        """
        initial_beta, final_step = self._settings.beta, self._settings.beta_steps
        fraction = progress.steps / final_step if final_step else progress.fraction_done
        if not self._seen_count:
            self._first_fraction = fraction
        annealed_fraction = (fraction - self._first_fraction) / (1 - self._first_fraction) if fraction < 1 else 1.0
        self._beta = initial_beta + (1 - initial_beta) * annealed_fraction

    def sample(self, into: Array) -> None:
        """Fill each row of `into` with a sampled transition and its importance weight."""
        buffer = self._buffer
        _initialize_priorities(self._tree, self._seen_count, buffer.added_count, buffer.capacity)
        self._seen_count = buffer.added_count
        if len(self._sampled_indices) != len(into):
            self._sampled_indices = np.zeros(len(into), np.int64)
        uniforms = self._rng.random(len(into))
        _sample_rows(self._tree, buffer.table, uniforms, self._sampled_indices, into, self._weight_column, self._beta)

    def state(self) -> State:
        """Return the checkpoint state."""
        return {
            "tree": self._tree,
            "seen": self._seen_count,
            "first_fraction": self._first_fraction,
            "rng": self._rng.bit_generator.state,
        }

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self._tree[:], self._seen_count, self._rng.bit_generator.state = state["tree"], state["seen"], state["rng"]
        self._first_fraction = state.get("first_fraction", 0.0)  # version 0.3.1 annealed β from step 0

    def _update_priorities(self, td_errors: Array) -> None:
        """Set the priorities of the latest sample from its `td_errors`."""
        if len(td_errors) != len(self._sampled_indices):
            raise ValueError(f"feedback() got {len(td_errors)} TD errors for {len(self._sampled_indices)} rows.")
        _set_priorities(self._tree, self._sampled_indices, np.ascontiguousarray(td_errors, np.float32), self._alpha)
