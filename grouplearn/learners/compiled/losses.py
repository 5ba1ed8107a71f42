"""The loss on a TD error, shared by DQN and SAC."""

import numpy as np

from grouplearn.learners.compiled.simd import ONE
from grouplearn.utils.jit import Record, compile_kernel


@compile_kernel
def compute_td_loss(network: Record, td_error: np.float32) -> tuple[np.float32, np.float32]:
    """Return the Huber or squared loss, as `network` selects, and its derivative at `td_error`."""
    if network.uses_huber:
        derivative = max(min(td_error, ONE), -ONE)
        return derivative * (td_error - np.float32(0.5) * derivative), derivative
    return td_error * td_error, td_error + td_error
