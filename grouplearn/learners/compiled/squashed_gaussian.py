"""SAC's tanh-squashed Gaussian policy. The actor outputs the action's means, then its log standard deviations."""

import math

import numpy as np

from grouplearn.learners.algorithms import MAX_LOG_STD, MIN_LOG_STD
from grouplearn.learners.compiled.simd import ONE, ZERO
from grouplearn.utils.jit import Pointer, compile_kernel

HALF, TWO = np.float32(0.5), np.float32(2)
MIN_LOG_STD_F32, MAX_LOG_STD_F32 = np.float32(MIN_LOG_STD), np.float32(MAX_LOG_STD)
# The constant terms of the log density: the Gaussian's, and log 4 from the derivative of tanh.
LOG_NORMALIZER = np.float32(0.5 * math.log(2 * math.pi) + 2 * math.log(2))


@compile_kernel
def sample_action(action: Pointer, outputs: Pointer, noise: Pointer, action_size: int) -> np.float32:
    """Write one sample's `action` of `action_size` components, and return its log density.

    `outputs` are the actor's outputs for that sample, and `noise` is standard normal.
    """
    log_density = ZERO
    for j in range(action_size):
        log_std = min(max(outputs[action_size + j], MIN_LOG_STD_F32), MAX_LOG_STD_F32)
        pre_tanh = outputs[j] + np.exp(log_std) * noise[j]
        # With e = exp(−2|x|), tanh |x| = (1 − e) / (1 + e), and 1 − tanh² x = 4e / (1 + e)².
        e = np.exp(-TWO * abs(pre_tanh))
        action[j] = np.copysign((ONE - e) / (ONE + e), pre_tanh)
        log_density += TWO * (abs(pre_tanh) + np.log(ONE + e)) - HALF * noise[j] * noise[j] - log_std - LOG_NORMALIZER
    return log_density


@compile_kernel
def backward_sample(
    output_gradient: Pointer,
    outputs: Pointer,
    noise: Pointer,
    action: Pointer,
    action_gradient: Pointer,
    log_density_gradient: np.float32,
    action_size: int,
) -> None:
    """Backpropagate `action_gradient` and `log_density_gradient` through `sample_action` to `output_gradient`.

    `outputs`, `noise`, `action` and `action_size` are the arguments of that call.
    """
    for j in range(action_size):
        squashed, log_std = action[j], outputs[action_size + j]
        output_gradient[j] = action_gradient[j] * (ONE - squashed * squashed) + log_density_gradient * TWO * squashed
        is_clamped = log_std < MIN_LOG_STD_F32 or log_std > MAX_LOG_STD_F32
        output_gradient[action_size + j] = (
            ZERO if is_clamped else output_gradient[j] * np.exp(log_std) * noise[j] - log_density_gradient
        )
