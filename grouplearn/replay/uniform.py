"""Uniform sampling from a replay buffer, with replacement."""

from collections.abc import Callable

import numpy as np
from numba import types

from grouplearn.replay.buffer import ReplayBuffer
from grouplearn.replay.samplers import SamplerProgress
from grouplearn.state import Array, StatefulComponents, StatefulContainer
from grouplearn.utils.jit import compile_entry_point, compile_kernel

RANDOM_BLOCK_SIZE = 1024  # uniform samples per call to the random generator
TABLE_TYPE, UNIFORMS_TYPE = types.float32[:, ::1], types.float64[::1]


@compile_kernel
def copy_rows(table: Array, size: int, uniforms: Array, start: int, into: Array) -> None:
    """Fill `into` with random rows among the first `size` of `table`, selected by `uniforms` from index `start`."""
    if into.shape[1] != table.shape[1] or (len(into) > 1 and into.strides[0] != table.strides[0]):
        raise ValueError("sample(into) requires consecutive rows of a batch, with all their columns.")
    # The indices are unsigned, so that Numba omits its checks for negative indices.
    for row in range(np.uint64(len(into))):
        source_row = np.uint64(uniforms[np.uint64(start) + row] * size)
        for column in range(np.uint64(table.shape[1])):
            into[row, column] = table[source_row, column]


@compile_entry_point(TABLE_TYPE, types.int64, UNIFORMS_TYPE, types.int64, TABLE_TYPE)
def _sample_rows(table: Array, size: int, uniforms: Array, start: int, into: Array) -> None:
    """Call `copy_rows` from Python."""
    copy_rows(table, size, uniforms, start, into)


class UniformSampler(StatefulContainer):
    """Samples `buffer` uniformly, with `rng`."""

    feedback: Callable[[Array], None] | None = None

    def __init__(self, buffer: ReplayBuffer, rng: np.random.Generator) -> None:
        self.buffer, self._rng = buffer, rng
        self.uniforms = np.empty(RANDOM_BLOCK_SIZE)  # a block of samples in [0, 1), consumed from its end
        self.unused_count = 0

    @property
    def buffers(self) -> list[ReplayBuffer]:
        """The replay buffers that this sampler draws from."""
        return [self.buffer]

    def available(self) -> int:
        """Return the number of transitions in the buffer."""
        return self.buffer.size

    def begin_episode(self, progress: SamplerProgress) -> None:
        """Discard the unused `uniforms`, so that a checkpoint needs only the generator. `progress` is unused."""
        self.unused_count = 0

    def sample(self, into: Array) -> None:
        """Fill each row of `into` with a sampled transition."""
        self.reserve_batches(len(into), 1)
        _sample_rows(self.buffer.table, self.buffer.size, self.uniforms, self.unused_count, into)

    def reserve_batches(self, row_count: int, max_batch_count: int) -> int:
        """Reserve `uniforms` for 1 to `max_batch_count` batches of `row_count` rows, and return the batch count.

        The batches are in reverse order: the samples of the last start at `uniforms[unused_count]`, and are followed
        by those of the batch before it.
        """
        if self.unused_count < row_count:
            self.uniforms = self._rng.random(max(RANDOM_BLOCK_SIZE, row_count))
            self.unused_count = len(self.uniforms)
        batch_count = 1 if max_batch_count == 1 else min(max_batch_count, self.unused_count // row_count)
        self.unused_count -= batch_count * row_count
        return batch_count

    def get_stateful_components(self) -> StatefulComponents:
        """Return the random generator."""
        return {"rng": self._rng}
