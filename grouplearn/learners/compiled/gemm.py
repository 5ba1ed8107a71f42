"""The dense matrix multiplication (GEMM) behind the forward and backward passes of dense layers.

Matrices are row-major, and each row is zero-padded to a multiple of LANES. The output is computed in *panels* of a few
SIMD vectors' width. Each panel is split by rows into *tiles*, whose accumulators fit in registers.
"""

from typing import Any

import numpy as np
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from grouplearn.learners.compiled.simd import (
    CACHE_LINE_FLOATS,
    HAS_AVX512,
    LANES,
    NO_FLOOR,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_max,
    emit_store,
    emit_switch,
    get_element_ptr,
    get_ptr,
    get_row_ptr,
    transpose_block,
)
from grouplearn.utils.jit import Pointer, compile_kernel, to_int64

# For each tile width in SIMD vectors, the tile heights in rows that leave registers free for the operands.
TILE_HEIGHTS = (
    {1: (8, 4, 1), 2: (8, 4, 1), 3: (4, 1), 4: (4, 1)} if HAS_AVX512 else {1: (8, 4, 1), 2: (4, 1), 3: (4, 1)}
)
MAX_TILE_VECTORS = max(TILE_HEIGHTS)
# The number of rows of the right operand per block, chosen so that a block stays in the L1 cache.
DEPTH_BLOCK = 128


def _emit_tile(builder: IRBuilder, height: int, vector_count: int, first_row: Value, args: Any) -> None:
    """Emit the microkernel for one tile: `height` rows from `first_row`, by `vector_count` SIMD vectors."""
    (out, out_stride), (initial, initial_stride), (left, left_row_stride, left_column_stride), (right, right_stride) = (
        cgutils.unpack_tuple(builder, matrix) for matrix in args[:4]
    )
    depth, floor = args[4], emit_broadcast(builder, args[5])
    out = get_row_ptr(builder, out, out_stride, first_row)
    initial = get_row_ptr(builder, initial, initial_stride, first_row)
    left = get_row_ptr(builder, left, left_row_stride, first_row)
    accumulators = {
        (r, v): cgutils.alloca_once_value(
            builder, emit_load(builder, get_element_ptr(builder, initial, initial_stride, r, v * LANES))
        )
        for r in range(height)
        for v in range(vector_count)
    }
    with cgutils.for_range(builder, depth) as depth_loop:
        left_column = get_row_ptr(builder, left, left_column_stride, depth_loop.index)
        right_row_ptr = get_row_ptr(builder, right, right_stride, depth_loop.index)
        for (r, v), accumulator in accumulators.items():
            scale = emit_broadcast(builder, builder.load(get_element_ptr(builder, left_column, left_row_stride, r)))
            emit_fma(
                builder,
                accumulator,
                scale,
                emit_load(builder, get_element_ptr(builder, right_row_ptr, right_stride, 0, v * LANES)),
            )
    for (r, v), accumulator in accumulators.items():
        emit_store(
            builder,
            emit_max(builder, builder.load(accumulator), floor),
            get_element_ptr(builder, out, out_stride, r, v * LANES),
        )


@intrinsic
def _multiply_panel(
    _: Any, row_count: Any, vector_count: Any, out: Any, initial: Any, left: Any, right: Any, depth: Any, floor: Any
) -> Any:
    """Compute all rows of a `compute_gemm` panel of `vector_count` SIMD vectors, in the tallest tiles that fit."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        row_count = args[0]
        for vector_count in emit_switch(builder, args[1], TILE_HEIGHTS):
            start_row = row_count.type(0)
            for height in TILE_HEIGHTS[vector_count]:
                end_row = builder.sub(row_count, builder.urem(row_count, row_count.type(height)))
                with cgutils.for_range_slice(builder, start_row, end_row, row_count.type(height)) as (first_row, _):
                    _emit_tile(builder, height, vector_count, first_row, args[2:])
                start_row = end_row

    return types.void(types.int64, types.int64, out, initial, left, right, types.int64, floor), generate_code


@compile_kernel
def compute_gemm(
    out: Pointer,
    initial: Pointer,
    left: tuple[Pointer, int, int],
    right: Pointer,
    row_count: int,
    depth: int,
    column_count: int,
    floor: np.float32,
) -> None:
    """Compute `out` = max(`initial` + `left` @ `right`, `floor`).

    `left` is `row_count` × `depth`, given as (pointer, row stride, column stride) so that it can be read transposed.
    `right` and `out` have `column_count` columns, and `initial` is one row, such as a bias. Each sum is accumulated in
    index order in any tile, so the result does not depend on LANES.
    """
    left_base, left_row_stride, left_column_stride = left
    column = 0
    while column < column_count:
        vectors_left = (column_count - column) // LANES
        # Avoid a last panel of one vector, which is the slowest width.
        vector_count = (
            MAX_TILE_VECTORS - 1 if vectors_left == MAX_TILE_VECTORS + 1 else min(vectors_left, MAX_TILE_VECTORS)
        )
        out_panel = (get_ptr(out, column), column_count)
        for depth_start in range(0, depth, DEPTH_BLOCK):
            block_depth = min(DEPTH_BLOCK, depth - depth_start)
            block_floor = floor if depth_start + block_depth == depth else NO_FLOOR
            partial_sums = out_panel if depth_start else (get_ptr(initial, column), to_int64(0))
            left_block = (get_ptr(left_base, depth_start * left_column_stride), left_row_stride, left_column_stride)
            _multiply_panel(
                row_count,
                vector_count,
                out_panel,
                partial_sums,
                left_block,
                (get_ptr(right, depth_start * column_count + column), column_count),
                block_depth,
                block_floor,
            )
        column += vector_count * LANES


@compile_kernel
def transpose_matrix(out: Pointer, source: Pointer, row_count: int, column_count: int) -> None:
    """Write to `out` the transpose of `source`, whose `row_count` and `column_count` are multiples of LANES."""
    # Fill each cache line of `out` while it is cached: rows with a power-of-two stride evict each other.
    for first_row in range(0, row_count, CACHE_LINE_FLOATS):
        for j in range(0, column_count, LANES):
            for i in range(first_row, min(first_row + CACHE_LINE_FLOATS, row_count), LANES):
                transpose_block(
                    get_ptr(out, j * row_count + i), row_count, get_ptr(source, i * column_count + j), column_count
                )
