"""Times the GEMM kernel against BLAS, both called from compiled code: python -m benchmarks.gemm."""

import functools
import timeit

import numpy as np
from numba import njit
from threadpoolctl import threadpool_limits

from benchmarks.common import print_table
from grouplearn.learners.compiled.arena import allocate_aligned
from grouplearn.learners.compiled.gemm import compute_gemm
from grouplearn.learners.compiled.simd import NO_FLOOR, get_ptr
from grouplearn.state import Array

SIZES = [(1, 64, 64), (32, 4, 64), (32, 16, 16), (32, 64, 64), (32, 256, 256), (256, 512, 512)]


@njit
def _run_kernel_gemm(out: Array, zero_bias: Array, left: Array, right: Array, repeat_count: int) -> None:
    """Compute `out` = `zero_bias` + `left` @ `right` with the GEMM kernel, `repeat_count` times."""
    row_count, depth = left.shape
    for _ in range(repeat_count):
        compute_gemm(
            get_ptr(out, 0),
            get_ptr(zero_bias, 0),
            (get_ptr(left, 0), depth, np.int64(1)),
            get_ptr(right, 0),
            row_count,
            depth,
            len(zero_bias),
            NO_FLOOR,
        )


@njit
def _run_blas_gemm(out: Array, zero_bias: Array, left: Array, right: Array, repeat_count: int) -> None:
    """Compute `out` = `left` @ `right` with BLAS, `repeat_count` times. `zero_bias` is unused."""
    for _ in range(repeat_count):
        np.dot(left, right, out)


def main() -> None:
    """Check both implementations against NumPy at each of SIZES, and print their single-thread times."""
    rng, table_rows = np.random.default_rng(0), []
    for row_count, depth, column_count in SIZES:
        out, left, right = (
            allocate_aligned(height * width).reshape(height, width)
            for height, width in ((row_count, column_count), (row_count, depth), (depth, column_count))
        )
        left[:], right[:] = rng.normal(size=left.shape), rng.normal(size=right.shape)
        arguments, timings = (out, np.zeros(column_count, np.float32), left, right), []
        repeat_count = max(5, 10**9 // (row_count * depth * column_count + 20_000))
        for run_gemm in (_run_kernel_gemm, _run_blas_gemm):
            run_gemm(*arguments, 1)
            np.testing.assert_allclose(out, left @ right, atol=1e-3)
            with threadpool_limits(1):
                timer = timeit.Timer(functools.partial(run_gemm, *arguments, repeat_count))
                timings.append(min(timer.repeat(5, 1)) / repeat_count * 1e6)
        table_rows.append(
            [
                f"{row_count} × {depth} × {column_count}",
                *(f"{timing:.3g}" for timing in timings),
                f"{timings[1] / timings[0]:.2f}×",
            ]
        )
    print_table("One matrix product, µs", ["Rows × depth × columns", "Kernel", "OpenBLAS", "Ratio"], table_rows)


if __name__ == "__main__":
    main()
