"""Adam and RMSprop as torch.optim defines them, gradient clipping, and the Polyak update of a target network."""

from typing import Any, NamedTuple

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from grouplearn.learners.compiled.simd import (
    FLOAT_POINTER,
    FLOAT_VECTOR,
    LANES,
    ONE,
    call_llvm,
    emit_broadcast,
    emit_load,
    emit_max,
    emit_store,
    get_ptr,
)
from grouplearn.state import Array
from grouplearn.utils.jit import JIT_OPTIONS, Pointer, Record, compile_entry_point, compile_kernel

# The moments of dead units decay toward denormals, on which some CPUs are 100 times slower, so smaller moments are
# flushed to zero.
MIN_MOMENT = np.float32(1e-30)
MIN_MOMENT_SQRT = np.float32(1e-15)
# A tiny gradient's term in `exp_avg_sq` would also be denormal. This lower bound is normal, and rounds away when added
# to MIN_MOMENT.
MIN_SQUARED_TERM = 2e-38
# The moment update, the square root and the division each depend on the previous one. Software pipelining runs them
# this many floats apart, so that their latencies overlap.
PIPELINE_LAG = 8 * LANES


class MomentCoefficients(NamedTuple):
    """The coefficients and lower bounds for the moving averages of the gradient (m) and of its square (v)."""

    beta1: Any
    one_minus_beta1: Any
    min_exp_avg: Any
    beta2: Any
    one_minus_beta2: Any
    min_gradient: Any


@compile_kernel
def _get_moment_coefficients(network: Record) -> MomentCoefficients:
    # RMSprop is Adam with beta1 = 0 and no bias correction. Centered RMSprop keeps the mean gradient in `exp_avg`.
    beta1 = network.beta2 if network.is_centered else network.beta1
    return MomentCoefficients(
        beta1=np.float32(beta1),
        one_minus_beta1=np.float32(1 - beta1),
        min_exp_avg=MIN_MOMENT_SQRT if network.is_centered else MIN_MOMENT,
        beta2=np.float32(network.beta2),
        one_minus_beta2=np.float32(1 - network.beta2),
        min_gradient=np.float32(np.sqrt(MIN_SQUARED_TERM / (1 - network.beta2))),
    )


def _flush_to_zero(builder: IRBuilder, values: Value, magnitudes: Value, threshold: Value) -> Value:
    """Emit `values` with zeros in the lanes whose `magnitudes` are below `threshold`."""
    return builder.select(builder.fcmp_ordered("<", magnitudes, threshold), FLOAT_VECTOR(None), values)


@intrinsic
def _update_moments(_: Any, exp_avg: Any, exp_avg_sq: Any, gradient: Any, coefficients: Any) -> Any:
    """Update the moving averages `exp_avg` and `exp_avg_sq` with one SIMD vector of `gradient`."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        exp_avg, exp_avg_sq, gradient = args[:3]
        broadcast = MomentCoefficients(
            *(emit_broadcast(builder, coefficient) for coefficient in cgutils.unpack_tuple(builder, args[3]))
        )
        add, multiply = builder.fadd, builder.fmul
        g = emit_load(builder, gradient)
        m = add(multiply(broadcast.beta1, emit_load(builder, exp_avg)), multiply(broadcast.one_minus_beta1, g))
        m = _flush_to_zero(builder, m, call_llvm(builder, "fabs", m), broadcast.min_exp_avg)
        magnitude = emit_max(builder, call_llvm(builder, "fabs", g), broadcast.min_gradient)
        v = add(
            multiply(broadcast.beta2, emit_load(builder, exp_avg_sq)),
            multiply(multiply(broadcast.one_minus_beta2, magnitude), magnitude),
        )
        v = _flush_to_zero(builder, v, v, FLOAT_VECTOR([float(MIN_MOMENT)] * LANES))
        emit_store(builder, m, exp_avg)
        emit_store(builder, v, exp_avg_sq)

    return types.void(*[FLOAT_POINTER] * 3, coefficients), generate_code


@intrinsic
def _compute_rms(_: Any, out: Any, exp_avg_sq: Any, bias_correction: Any) -> Any:
    """Compute `out` = √(`exp_avg_sq` × `bias_correction`) for one SIMD vector."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        corrected = builder.fmul(emit_load(builder, args[1]), emit_broadcast(builder, args[2]))
        emit_store(builder, call_llvm(builder, "sqrt", corrected), args[0])

    return types.void(FLOAT_POINTER, FLOAT_POINTER, types.float32), generate_code


@intrinsic
def _compute_centered_rms(_: Any, out: Any, exp_avg_sq: Any, exp_avg: Any) -> Any:
    """Compute `out` = √(`exp_avg_sq` − `exp_avg`²), the gradient's standard deviation, for one SIMD vector."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        v, m = emit_load(builder, args[1]), emit_load(builder, args[2])
        variance = emit_max(builder, builder.fsub(v, builder.fmul(m, m)), FLOAT_VECTOR(None))
        emit_store(builder, call_llvm(builder, "sqrt", variance), args[0])

    return types.void(FLOAT_POINTER, FLOAT_POINTER, FLOAT_POINTER), generate_code


@intrinsic
def _update_weights(_: Any, weight: Any, direction: Any, rms: Any, step_size: Any, eps: Any) -> Any:
    """Compute `weight` −= `step_size` × `direction` / (`rms` + `eps`) for one SIMD vector."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        weight, direction, rms = (emit_load(builder, address) for address in args[:3])
        step_size, eps = (emit_broadcast(builder, scalar) for scalar in args[3:])
        step = builder.fdiv(builder.fmul(step_size, direction), builder.fadd(rms, eps))
        emit_store(builder, builder.fsub(weight, step), args[0])

    return types.void(*[FLOAT_POINTER] * 3, types.float32, types.float32), generate_code


@compile_kernel
def step_optimizer(arena: Pointer, network: Record) -> None:
    """Apply the gradient block in `arena` to the online parameters, with the optimizer that `network` configures."""
    weight, gradient, block_size = get_ptr(arena, network.online), get_ptr(arena, network.gradient), network.block_size
    exp_avg = get_ptr(arena, network.exp_avg)
    exp_avg_sq = get_ptr(arena, network.exp_avg_sq)
    rms_buffer = get_ptr(arena, network.packed)
    if network.clip_norm > 0:
        network.unclipped_norm = _clip_gradient(gradient, block_size, network.clip_norm)
    network.step_count += 1
    coefficients = _get_moment_coefficients(network)
    direction = gradient if network.is_centered else exp_avg
    step_size, eps = np.float32(network.lr / (1 - network.beta1**network.step_count)), np.float32(network.eps)
    bias_correction = ONE if network.uses_rmsprop else np.float32(1 / (1 - network.beta2**network.step_count))
    for moment_offset in range(0, block_size + 2 * PIPELINE_LAG, LANES):
        rms_offset, weight_offset = moment_offset - PIPELINE_LAG, moment_offset - 2 * PIPELINE_LAG
        # This ring-buffer entry holds the RMS for `weight_offset` until that for `rms_offset` overwrites it.
        rms = get_ptr(rms_buffer, moment_offset % PIPELINE_LAG)
        if moment_offset < block_size:
            _update_moments(
                get_ptr(exp_avg, moment_offset),
                get_ptr(exp_avg_sq, moment_offset),
                get_ptr(gradient, moment_offset),
                coefficients,
            )
        if weight_offset >= 0:
            _update_weights(get_ptr(weight, weight_offset), get_ptr(direction, weight_offset), rms, step_size, eps)
        if 0 <= rms_offset < block_size:
            if network.is_centered:
                _compute_centered_rms(rms, get_ptr(exp_avg_sq, rms_offset), get_ptr(exp_avg, rms_offset))
            else:
                _compute_rms(rms, get_ptr(exp_avg_sq, rms_offset), bias_correction)


@compile_kernel
def _clip_gradient(gradient: Pointer, count: int, max_norm: float) -> float:
    """Scale `count` floats of `gradient` in place, so that their L2 norm is at most `max_norm`. Return the old norm."""
    norm = _compute_norm(gradient, count)
    scale = np.float32(max_norm / (norm + 1e-6))
    if scale < 1:
        for i in range(count):
            gradient[i] *= scale
    return norm


@njit(**JIT_OPTIONS, no_cpython_wrapper=True, no_cfunc_wrapper=True, fastmath={"reassoc"})
def _compute_norm(values: Pointer, count: int) -> float:
    total = 0.0
    for i in range(count):
        total += np.float64(values[i]) ** 2
    return float(np.sqrt(total))


@compile_kernel
def interpolate_floats(target: Pointer, online: Pointer, count: int, tau: np.float32) -> None:
    """Move `count` parameters of `target` toward `online` by the fraction `tau`: a Polyak update."""
    for i in range(count):
        target[i] += tau * (online[i] - target[i])


@compile_entry_point(types.float32[::1], types.float32[::1], types.float32)
def apply_polyak_update(target: Array, online: Array, tau: np.float32) -> None:
    """Move the array `target` toward `online` by the fraction `tau`, in place."""
    interpolate_floats(get_ptr(target, 0), get_ptr(online, 0), len(target), tau)
