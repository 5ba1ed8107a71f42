"""SIMD primitives in LLVM vector code, because Numba's auto-vectorizer cannot keep a GEMM tile in registers.

An `@intrinsic` runs while its caller is compiled. It returns a signature and a `generate` function, which emits LLVM
instructions through llvmlite's `builder`. The `emit_*` functions are helpers for `generate`.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from grouplearn.utils.jit import CPU_FEATURES, Pointer, compile_kernel

HAS_AVX512 = "+avx512f" in CPU_FEATURES
LANES = 16 if HAS_AVX512 else 8  # floats per SIMD vector
CACHE_LINE_FLOATS = 16

ZERO, ONE = np.float32(0), np.float32(1)
NO_FLOOR = np.float32(-np.inf)  # as a GEMM's `floor`, the lower bound on its results, this applies no activation

FLOAT_POINTER = types.CPointer(types.float32)
FLOAT_VECTOR = ir.VectorType(ir.FloatType(), LANES)
INT_VECTOR = ir.VectorType(ir.IntType(32), LANES)


def emit_switch(builder: IRBuilder, value: Value, cases: Iterable[int]) -> Iterator[int]:
    """Emit a switch on `value` with `builder`, and yield each of `cases`. The caller's loop body emits that case."""
    exit_block = builder.append_basic_block()
    switch = builder.switch(value, exit_block)
    for case_value in cases:
        case_block = builder.append_basic_block()
        switch.add_case(case_value, case_block)
        builder.position_at_end(case_block)
        yield case_value
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


def get_element_ptr(builder: IRBuilder, base: Value, stride: Value, row: int, column: int = 0) -> Value:
    """Emit the address `base` + `row` × `stride` + `column` with `builder`, for a constant row and column."""
    return builder.gep(base, [builder.add(builder.mul(stride, stride.type(row)), stride.type(column))])


def get_row_ptr(builder: IRBuilder, base: Value, stride: Value, row: Value) -> Value:
    """Emit the address `base` + `row` × `stride` with `builder`, for a row that is known only at run time."""
    return builder.gep(base, [builder.mul(row, stride)])


def emit_load(builder: IRBuilder, address: Value, vector_type: ir.VectorType = FLOAT_VECTOR) -> Value:
    """Emit an unaligned load of one `vector_type` from `address` with `builder`."""
    return builder.load(builder.bitcast(address, vector_type.as_pointer()), align=1, typ=vector_type)


def emit_store(builder: IRBuilder, value: Value, address: Value) -> None:
    """Emit an unaligned store of the vector `value` to `address` with `builder`."""
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=4)


def emit_prefetch(builder: IRBuilder, address: Value) -> None:
    """Emit a prefetch of `address` into the L2 cache with `builder`. An invalid address is safe."""
    int32 = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [address.type, int32, int32, int32])
    function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    builder.call(function, [address, int32(0), int32(2), int32(1)])  # a read, with L2 locality, of data


def emit_broadcast(builder: IRBuilder, scalar: Value) -> Value:
    """Emit a vector with `scalar` in every lane with `builder`."""
    vector = builder.insert_element(ir.VectorType(scalar.type, LANES)(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, INT_VECTOR([0] * LANES))


def call_llvm(builder: IRBuilder, name: str, *vectors: Value) -> Value:
    """Emit a call on `vectors` of the elementwise LLVM intrinsic `name`, such as sqrt, with `builder`."""
    signature = ir.FunctionType(FLOAT_VECTOR, [FLOAT_VECTOR] * len(vectors))
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{LANES}f32"), vectors)


def emit_fma(builder: IRBuilder, accumulator: Value, first: Value, second: Value) -> None:
    """Emit `accumulator` += `first` × `second` with `builder`. LLVM keeps the accumulator's alloca in a register."""
    builder.store(call_llvm(builder, "fmuladd", first, second, builder.load(accumulator)), accumulator)


def emit_max(builder: IRBuilder, values: Value, floor: Value) -> Value:
    """Emit the elementwise maximum of `values` and `floor` with `builder`."""
    # With this operand order, a NaN propagates, so divergence is detected.
    return builder.select(builder.fcmp_ordered(">", floor, values), floor, values)


@intrinsic
def get_ptr(_: Any, base: Any, offset: Any) -> Any:
    """Return a pointer `offset` elements past `base`, which is an array or a pointer."""

    def generate_code(context: Any, builder: IRBuilder, _: Any, args: Any) -> Value:
        is_array = isinstance(base, types.Array)
        start = context.make_array(base)(context, builder, args[0]).data if is_array else args[0]
        return builder.gep(start, [args[1]])

    return types.CPointer(base.dtype)(base, types.int64), generate_code


@intrinsic
def _copy_vector(_: Any, out: Any, source: Any) -> Any:
    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        emit_store(builder, emit_load(builder, args[1]), args[0])

    return types.void(out, source), generate_code


@compile_kernel
def copy_floats(out: Pointer, source: Pointer, count: int) -> None:
    """Copy `count` floats, a multiple of LANES, from `source` to `out`."""
    for i in range(0, count, LANES):
        _copy_vector(get_ptr(out, i), get_ptr(source, i))


@intrinsic
def add_scaled_vector(_: Any, out: Any, source: Any, scale: Any) -> Any:
    """Compute `out` += `scale` × `source` for one SIMD vector."""

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        accumulator = cgutils.alloca_once_value(builder, emit_load(builder, args[0]))
        emit_fma(builder, accumulator, emit_broadcast(builder, args[2]), emit_load(builder, args[1]))
        emit_store(builder, builder.load(accumulator), args[0])

    return types.void(FLOAT_POINTER, FLOAT_POINTER, types.float32), generate_code


def _interleave_rows(builder: IRBuilder, rows: list[Value]) -> list[Value]:
    """Interleave four `rows`. Applied twice, this transposes each of their 4 × 4 blocks."""
    masks = [[i // 4 * 4 + first + i % 4 // 2 + i % 2 * LANES for i in range(LANES)] for first in (0, 2)]
    return [builder.shuffle_vector(rows[r], rows[r + 2], INT_VECTOR(mask)) for r in range(2) for mask in masks]


def _swap_blocks(builder: IRBuilder, rows: list[Value], block_size: int) -> None:
    """In each 2 × 2 group of square blocks of `block_size`, swap the top right block with the bottom left one."""
    upper = INT_VECTOR([i + LANES - block_size if i & block_size else i for i in range(LANES)])
    lower = INT_VECTOR([i + LANES if i & block_size else i + block_size for i in range(LANES)])
    for r in range(LANES):
        if not r & block_size:
            pair = rows[r], rows[r + block_size]
            rows[r], rows[r + block_size] = builder.shuffle_vector(*pair, upper), builder.shuffle_vector(*pair, lower)


@intrinsic
def transpose_block(_: Any, out: Any, out_stride: Any, source: Any, source_stride: Any) -> Any:
    """Transpose LANES × LANES floats from `source` to `out`, whose row strides are `source_stride` and `out_stride`.

    The first shuffles stay within groups of four lanes, where they are cheapest.
    """

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        rows = [emit_load(builder, get_element_ptr(builder, args[2], args[3], r)) for r in range(LANES)]
        for r in range(0, LANES, 4):
            rows[r : r + 4] = _interleave_rows(builder, _interleave_rows(builder, rows[r : r + 4]))
        for block_size in (4, 8) if HAS_AVX512 else (4,):
            _swap_blocks(builder, rows, block_size)
        for r, row in enumerate(rows):
            emit_store(builder, row, get_element_ptr(builder, args[0], args[1], r))

    return types.void(FLOAT_POINTER, types.int64, FLOAT_POINTER, types.int64), generate_code


def _emit_prelu_scaling(builder: IRBuilder, pre_activation: Value, slope: Value, values: Value) -> tuple[Value, Value]:
    """Return `values` times PReLU's derivative at `pre_activation`, and the mask of positive pre-activations."""
    is_positive = builder.fcmp_ordered(">", pre_activation, FLOAT_VECTOR(None))
    # Selecting between the two results instead would compile to a masked store, which is slow on AMD CPUs.
    return builder.fmul(values, builder.select(is_positive, FLOAT_VECTOR([1.0] * LANES), slope)), is_positive


@intrinsic
def forward_prelu(_: Any, out: Any, pre_activation: Any, slope: Any, row_count: Any, stride: Any) -> Any:
    """Write to `out` the PReLU of `pre_activation` with `slope`, for one SIMD vector in each of `row_count` rows.

    Both matrices have the row stride `stride`.
    """

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        out, pre_activation, slope, row_count, stride = args
        slope = emit_load(builder, slope)
        with cgutils.for_range(builder, row_count) as row:
            z = emit_load(builder, get_row_ptr(builder, pre_activation, stride, row.index))
            emit_store(
                builder, _emit_prelu_scaling(builder, z, slope, z)[0], get_row_ptr(builder, out, stride, row.index)
            )

    return types.void(*[FLOAT_POINTER] * 3, types.int64, types.int64), generate_code


@intrinsic
def backward_prelu(
    _: Any, gradient: Any, pre_activation: Any, slope: Any, slope_gradient: Any, row_count: Any, stride: Any
) -> Any:
    """Backpropagate `gradient` through PReLU in place, for one SIMD vector in each of `row_count` rows.

    `pre_activation` and `slope` are the forward pass's inputs, and `stride` is the matrices' row stride. The gradient
    of the slopes is written to `slope_gradient`.
    """

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        gradient, pre_activation, slope, slope_gradient, row_count, stride = args
        slope, accumulator = emit_load(builder, slope), cgutils.alloca_once_value(builder, FLOAT_VECTOR(None))
        with cgutils.for_range(builder, row_count) as row:
            gradient_address = get_row_ptr(builder, gradient, stride, row.index)
            output_gradient = emit_load(builder, gradient_address)
            z = emit_load(builder, get_row_ptr(builder, pre_activation, stride, row.index))
            input_gradient, is_positive = _emit_prelu_scaling(builder, z, slope, output_gradient)
            slope_term = builder.select(is_positive, FLOAT_VECTOR(None), builder.fmul(output_gradient, z))
            builder.store(builder.fadd(builder.load(accumulator), slope_term), accumulator)
            emit_store(builder, input_gradient, gradient_address)
        emit_store(builder, builder.load(accumulator), slope_gradient)

    return types.void(*[FLOAT_POINTER] * 4, types.int64, types.int64), generate_code
