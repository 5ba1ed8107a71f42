"""The first layer for delta-encoded inputs, which differ little between samples, as grids and one-hot vectors do.

The layer is affine: f(x) = f(reference) + (x − reference) @ weights. The reference input is therefore multiplied once,
and each element that differs from it adds one scaled row of weights. Any reference gives the same result, up to
rounding.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.cpython.unsafe.numbers import trailing_zeros
from numba.extending import intrinsic

from grouplearn.learners.compiled.gemm import compute_gemm
from grouplearn.learners.compiled.simd import (
    FLOAT_POINTER,
    LANES,
    NO_FLOOR,
    ONE,
    ZERO,
    add_scaled_vector,
    copy_floats,
    emit_load,
    get_ptr,
)
from grouplearn.learners.compiled.sparse_gemm import compute_sparse_gemm
from grouplearn.utils.jit import Pointer, Record, compile_kernel, to_int64

# Below these sizes, the dense GEMM is as fast. No threshold depends on the CPU, so rounding does not either.
MIN_INPUT_COUNT, MIN_ROW_COUNT = 32, 8
INPUTS_PER_DIFFERENCE = 8  # a batch is delta-encoded only if at most 1 element in this many differs
# The number of inputs compared at a time, one per bit. HALF_WORD_BITS must not exceed MIN_INPUT_COUNT.
WORD_BITS, HALF_WORD_BITS = 64, 32
DIFFERENCE_SIZE = 3  # floats per entry of the difference list: row, input index and difference


@compile_kernel
def encode_differences(
    arena: Pointer, network: Record, layer: Record, inputs: tuple[Pointer, int], row_count: int
) -> bool:
    """Delta-encode `row_count` rows of `inputs`, which is (pointer, row stride), for the first `layer`.

    The reference and the list of differences are stored in `arena`, at the offsets in `network`. Return False if the
    batch is too small or has too many differences for the encoding to be faster.
    """
    if layer.input_count < MIN_INPUT_COUNT or row_count < MIN_ROW_COUNT:
        return False
    reference, differences = get_ptr(arena, network.reference), get_ptr(arena, network.differences)
    first, second, third = inputs[0], get_ptr(inputs[0], inputs[1]), get_ptr(inputs[0], 2 * inputs[1])
    for i in range(layer.input_count):  # the median of three samples excludes any one sample's outliers
        reference[i] = max(min(first[i], second[i]), min(max(first[i], second[i]), third[i]))
    count, max_count = 0, row_count * layer.input_count // INPUTS_PER_DIFFERENCE
    for row in range(row_count):
        sample = get_ptr(inputs[0], row * inputs[1])
        for start in range(0, layer.input_count, WORD_BITS):
            difference_mask = _compare_word(
                get_ptr(sample, start), get_ptr(reference, start), min(WORD_BITS, layer.input_count - start)
            )
            while difference_mask:
                if count == max_count:
                    return False
                i, entry = start + trailing_zeros(difference_mask), get_ptr(differences, count * DIFFERENCE_SIZE)
                entry[0], entry[1], entry[2] = row, i, sample[i] - reference[i]
                difference_mask &= difference_mask - 1
                count += 1
    network.difference_count = count
    return True


@intrinsic
def _compare_half_word(_: Any, first: Any, second: Any) -> Any:
    """Return a bitmask of the HALF_WORD_BITS positions at which `first` and `second` differ. NaNs always differ."""

    def generate_code(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        values = [emit_load(builder, address, ir.VectorType(ir.FloatType(), HALF_WORD_BITS)) for address in args]
        bits = builder.bitcast(builder.fcmp_unordered("!=", *values), ir.IntType(HALF_WORD_BITS))
        return builder.zext(bits, ir.IntType(WORD_BITS))

    return types.int64(FLOAT_POINTER, FLOAT_POINTER), generate_code


@compile_kernel
def _compare_word(first: Pointer, second: Pointer, count: int) -> int:
    """Return a bitmask of the positions at which `first` and `second` differ, for `count` ≤ WORD_BITS floats.

    The last load ends at `count` and overlaps earlier data, because reading further could overrun the batch.
    """
    tail_offset = count - HALF_WORD_BITS
    tail_mask = _compare_half_word(get_ptr(first, tail_offset), get_ptr(second, tail_offset))
    if tail_offset <= 0:
        return tail_mask >> -tail_offset
    return _compare_half_word(first, second) | (tail_mask << tail_offset)


@compile_kernel
def _add_scaled_row(out: Pointer, row: Pointer, scale: np.float32, width: int) -> None:
    for j in range(0, width, LANES):
        add_scaled_vector(get_ptr(out, j), get_ptr(row, j), scale)


@compile_kernel
def forward_first_layer(arena: Pointer, network: Record, layer: Record, parameters: Pointer, row_count: int) -> None:
    """Compute the first `layer` with `parameters` for the `row_count` rows that `encode_differences` encoded.

    The result is stored in `arena` as the dense GEMM would store it: after ReLU, unless `network` has PReLU.
    """
    out, weight, width = get_ptr(arena, layer.pre_activation), get_ptr(parameters, layer.weight), layer.stride
    reference, bias = (get_ptr(arena, network.reference), layer.input_count), get_ptr(parameters, layer.bias)
    compute_sparse_gemm(
        out, bias, reference, weight, to_int64(1), layer.input_count, width, NO_FLOOR, get_ptr(arena, network.packed)
    )
    for start in range(width, row_count * width, width):
        copy_floats(get_ptr(out, start), out, width)
    for index in range(network.difference_count):
        entry = get_ptr(arena, network.differences + index * DIFFERENCE_SIZE)
        _add_scaled_row(get_ptr(out, int(entry[0]) * width), get_ptr(weight, int(entry[1]) * width), entry[2], width)
    if not network.has_prelu:
        for i in range(row_count * width):
            out[i] *= ONE if out[i] > 0 else ZERO  # multiplying propagates a NaN


@compile_kernel
def compute_weight_gradient(arena: Pointer, network: Record, layer: Record, output_gradient: Pointer) -> None:
    """Write to `arena` the weight gradient of the first `layer` of `network`, given its `output_gradient`.

    The bias gradient must be computed first: it is the sum of the rows of `output_gradient`, and the reference's term
    is its outer product with the reference.
    """
    weight_gradient = get_ptr(arena, network.gradient + layer.weight)
    bias_gradient = get_ptr(arena, network.gradient + layer.bias)
    one, width = to_int64(1), layer.stride
    reference = (get_ptr(arena, network.reference), one, one)
    compute_gemm(
        weight_gradient,
        get_ptr(arena, network.zeros),
        reference,
        bias_gradient,
        layer.input_count,
        one,
        width,
        NO_FLOOR,
    )
    for index in range(network.difference_count):
        entry = get_ptr(arena, network.differences + index * DIFFERENCE_SIZE)
        _add_scaled_row(
            get_ptr(weight_gradient, int(entry[1]) * width),
            get_ptr(output_gradient, int(entry[0]) * width),
            entry[2],
            width,
        )
