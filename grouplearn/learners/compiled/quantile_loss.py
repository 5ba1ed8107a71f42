"""QR-DQN's quantile Huber loss and its gradient. `learners/torch/qr_dqn.py` is the reference."""

import numpy as np
from numba import types

from grouplearn.learners.compiled.arena import MATRIX_TYPE
from grouplearn.learners.compiled.simd import ONE
from grouplearn.state import Array
from grouplearn.utils.jit import compile_entry_point

HALF = np.float32(0.5)


@compile_entry_point(MATRIX_TYPE, MATRIX_TYPE, types.float32, MATRIX_TYPE, MATRIX_TYPE)
def add_quantile_losses(quantiles: Array, targets: Array, kappa: np.float32, losses: Array, gradient: Array) -> None:
    """Add the loss of each of `quantiles` against its row of `targets` to `losses`, and its derivative to `gradient`.

    `kappa` is the threshold of the Huber loss. All matrices have the same shape.
    """
    row_count, count = quantiles.shape
    spacing = ONE / np.float32(count)
    scale = spacing / kappa
    for row in range(row_count):
        for target_index in range(count):
            target = targets[row, target_index]
            for index in range(count):  # the iterations are independent, so this loop is vectorized
                error, midpoint = target - quantiles[row, index], (np.float32(index) + HALF) * spacing
                clipped = min(max(error, -kappa), kappa)
                slope = (HALF * clipped + (midpoint - HALF) * abs(clipped)) * scale
                losses[row, index] += slope * (error - HALF * clipped)
                gradient[row, index] -= slope
