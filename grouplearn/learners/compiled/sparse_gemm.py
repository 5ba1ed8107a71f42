"""The GEMM for a left operand with many zeros, such as ReLU's outputs and their gradients.

Each sum is accumulated in index order, as in `gemm`, so skipping the zeros gives bit-identical results.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from grouplearn.learners.compiled.gemm import compute_gemm
from grouplearn.learners.compiled.simd import (
    HAS_AVX512,
    LANES,
    NO_FLOOR,
    copy_floats,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_max,
    emit_store,
    emit_switch,
    get_element_ptr,
    get_ptr,
    get_row_ptr,
)
from grouplearn.utils.jit import Pointer, compile_kernel, to_int64

# Each row has its own zeros, so a tile is one row of a panel. A narrower panel than these limits stalls on FMA latency,
# and a wider one exceeds the registers or the L1 cache.
MIN_PANEL_VECTORS, MAX_PANEL_VECTORS = 5, 9 if HAS_AVX512 else 13
MIN_PANEL_WIDTH, MAX_PANEL_WIDTH = MIN_PANEL_VECTORS * LANES, MAX_PANEL_VECTORS * LANES
# The number of rows of the right operand per block: one per bit of the 64-bit mask of nonzero terms.
PANEL_DEPTH = 64
# With fewer rows than this, packing a block of the right operand costs more than it saves.
MIN_PACKING_ROWS = 8


def _emit_nonzero_mask(builder: IRBuilder, values: Value, count: Value) -> Value:
    """Emit a bitmask of the nonzeros, including NaNs, in the first `count` `values`. It loads PANEL_DEPTH values."""
    loaded, word_type = emit_load(builder, values, ir.VectorType(ir.FloatType(), PANEL_DEPTH)), count.type
    bits = builder.bitcast(builder.fcmp_unordered("!=", loaded, loaded.type(None)), word_type)
    return builder.and_(bits, builder.lshr(word_type(-1), builder.sub(word_type(PANEL_DEPTH), count)))


def _emit_nonzero_terms(
    builder: IRBuilder, accumulators: list[Value], nonzero_mask: Value, left: Value, right: Value, stride: Value
) -> None:
    """Emit a loop that adds `left`[i] × row i of `right` to `accumulators` for each set bit i of `nonzero_mask`."""
    word_type, remaining_mask = nonzero_mask.type, cgutils.alloca_once_value(builder, nonzero_mask)
    condition_block, body_block, exit_block = (builder.append_basic_block() for _ in range(3))
    builder.branch(condition_block)
    builder.position_at_end(condition_block)
    bits = builder.load(remaining_mask)
    builder.cbranch(builder.icmp_unsigned("!=", bits, word_type(0)), body_block, exit_block)

    builder.position_at_end(body_block)
    term = builder.cttz(bits, cgutils.true_bit)  # the lowest set bit, which the next line clears
    builder.store(builder.and_(bits, builder.sub(bits, word_type(1))), remaining_mask)
    scale = emit_broadcast(builder, builder.load(builder.gep(left, [term])))
    row = get_row_ptr(builder, right, stride, term)
    for v, accumulator in enumerate(accumulators):
        emit_fma(builder, accumulator, scale, emit_load(builder, get_element_ptr(builder, row, stride, 0, v * LANES)))
    builder.branch(condition_block)
    builder.position_at_end(exit_block)


@intrinsic
def _multiply_panel(
    _: Any, row_count: Any, vector_count: Any, out: Any, initial: Any, left: Any, right: Any, depth: Any, floor: Any
) -> Any:
    """Compute all rows of a panel of `vector_count` SIMD vectors. Each matrix is (pointer, row stride)."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        out, initial, left, right = (cgutils.unpack_tuple(builder, matrix) for matrix in args[2:6])
        row_count, depth, floor = args[0], args[6], emit_broadcast(builder, args[7])
        next_mask = cgutils.alloca_once_value(builder, _emit_nonzero_mask(builder, left[0], depth))
        for vector_count in emit_switch(builder, args[1], range(MIN_PANEL_VECTORS, MAX_PANEL_VECTORS + 1)):
            column_offsets = [[row_count.type(v * LANES)] for v in range(vector_count)]
            with cgutils.for_range(builder, row_count) as row:
                out_row, partial_sums, left_values = (
                    get_row_ptr(builder, base, stride, row.index) for base, stride in (out, initial, left)
                )
                nonzero_mask = builder.load(next_mask)
                # Compute the next row's mask now, to hide its latency.
                builder.store(
                    _emit_nonzero_mask(builder, get_element_ptr(builder, left_values, left[1], 1), depth), next_mask
                )
                accumulators = [
                    cgutils.alloca_once_value(builder, emit_load(builder, builder.gep(partial_sums, j)))
                    for j in column_offsets
                ]
                _emit_nonzero_terms(builder, accumulators, nonzero_mask, left_values, *right)
                for accumulator, j in zip(accumulators, column_offsets, strict=True):
                    emit_store(builder, emit_max(builder, builder.load(accumulator), floor), builder.gep(out_row, j))

    return types.void(types.int64, types.int64, out, initial, left, right, types.int64, floor), generate_code


@compile_kernel
def compute_sparse_gemm(
    out: Pointer,
    initial: Pointer,
    left: tuple[Pointer, int],
    right: Pointer,
    row_count: int,
    depth: int,
    column_count: int,
    floor: np.float32,
    packed: Pointer,
) -> None:
    """Compute `out` = max(`initial` + `left` @ `right`, `floor`), skipping the zeros of `left`.

    `left` is (pointer, row stride). `row_count`, `depth` and `column_count` are as in `compute_gemm`, which handles
    narrow matrices. `packed` is a scratch buffer of PANEL_DEPTH × MAX_PANEL_WIDTH floats.
    """
    left_base, left_stride = left
    if column_count < MIN_PANEL_WIDTH:
        compute_gemm(out, initial, (left_base, left_stride, to_int64(1)), right, row_count, depth, column_count, floor)
        return
    # Rows with a power-of-two stride map to the same few cache sets. A packed copy avoids those conflicts.
    should_pack = column_count > MAX_PANEL_WIDTH and column_count % 128 == 0 and row_count >= MIN_PACKING_ROWS
    column = 0
    for panels_left in range(-(-column_count // MAX_PANEL_WIDTH), 0, -1):
        vector_count = (column_count - column) // LANES // panels_left  # gives panels of nearly equal width
        out_panel, width = (get_ptr(out, column), column_count), vector_count * LANES
        for depth_start in range(0, depth, PANEL_DEPTH):
            block_depth = min(PANEL_DEPTH, depth - depth_start)
            block_floor = floor if depth_start + block_depth == depth else NO_FLOOR
            panel, panel_stride = get_ptr(right, depth_start * column_count + column), column_count
            if should_pack:
                for row in range(block_depth):
                    copy_floats(get_ptr(packed, row * width), get_ptr(panel, row * column_count), width)
                panel, panel_stride = packed, width
            partial_sums = out_panel if depth_start else (get_ptr(initial, column), to_int64(0))
            _multiply_panel(
                row_count,
                vector_count,
                out_panel,
                partial_sums,
                (get_ptr(left_base, depth_start), left_stride),
                (panel, panel_stride),
                block_depth,
                block_floor,
            )
        column += width
