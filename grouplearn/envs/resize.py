"""Resizes a grayscale image by area interpolation: each output pixel is the mean of the input area that it covers.

The float32 sums run in the same order as in OpenCV's INTER_AREA, the standard choice for Atari preprocessing, so the
results are bit-identical. OpenCV itself takes longer to resize a frame than the NES emulator takes for a step.
"""

import math

import numpy as np
from numba import types

from grouplearn.state import Array
from grouplearn.utils.jit import compile_entry_point, compile_kernel

PIXELS_PER_WORD = 4  # adjacent pixels that are read as one 32-bit word
MIN_OVERLAP = 1e-3  # a smaller fraction of a pixel is a rounding error


def _compute_area_weights(input_size: int, output_size: int) -> tuple[Array, Array]:
    """Return the interpolation table for one axis.

    It consists of the index of the first input pixel that each output pixel reads, and the weights of that pixel and
    the following ones, with shape (window size, `output_size`).
    """
    scale = input_size / output_size
    starts = np.arange(output_size) * scale
    pixels = np.arange(input_size)[:, None]
    overlap = np.minimum(starts + scale, pixels + 1) - np.maximum(starts, pixels)
    weights = np.where(overlap > MIN_OVERLAP, overlap / np.minimum(scale, input_size - starts), 0)
    window_size = min(input_size, PIXELS_PER_WORD * math.ceil((weights > 0).sum(0).max() / PIXELS_PER_WORD))
    first_indices = np.minimum((weights > 0).argmax(0), input_size - window_size)
    window_weights = np.take_along_axis(weights, first_indices + np.arange(window_size)[:, None], 0)
    return first_indices.astype(np.uint32), window_weights.astype(np.float32)


@compile_kernel
def _resize_row(row: Array, first_columns: Array, weights: Array, words: Array, out: Array) -> None:
    """Resize `row` horizontally into `out`. `words` is a scratch buffer with one element per output pixel."""
    for x in range(len(out)):
        out[x] = 0
    for offset in range(0, len(weights), PIXELS_PER_WORD):
        for x in range(len(out)):  # gather first, so that the arithmetic below compiles to SIMD
            column = np.uint64(first_columns[x]) + np.uint64(offset)
            word = np.uint32(0)
            for byte in range(PIXELS_PER_WORD):
                word |= np.uint32(row[column + np.uint64(byte)]) << np.uint32(8 * byte)
            words[x] = word
        for x in range(len(out)):
            total = out[x]
            for byte in range(PIXELS_PER_WORD):
                total += np.float32(np.int32(words[x] >> 8 * byte & 0xFF)) * weights[np.uint64(offset + byte), x]
            out[x] = total


@compile_kernel
def _is_repeated_row(image: Array, y: int) -> bool:
    """Return whether row `y` of `image` equals the previous row."""
    previous_row, row, differences = image[y - 1].view(np.uint64), image[y].view(np.uint64), np.uint64(0)
    for index in range(len(row)):
        differences |= previous_row[index] ^ row[index]
    return not differences


_AXIS_TYPES = (types.uint32[::1], types.float32[:, ::1])


@compile_entry_point(
    types.uint8[:, ::1], *_AXIS_TYPES, *_AXIS_TYPES, types.uint32[::1], types.float32[:, ::1], types.uint8[:, ::1]
)
def _resize_image(
    image: Array,
    first_rows: Array,
    row_weights: Array,
    first_columns: Array,
    column_weights: Array,
    words: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Resize `image` into `out`, with the tables from `_compute_area_weights`. `words` and `scratch` are buffers."""
    # `resized_row` caches row `cached_y` of the image, resized horizontally.
    resized_row, total, cached_y = scratch[0], scratch[1], -2
    for output_y in range(len(out)):
        for x in range(len(total)):
            total[x] = 0
        for offset in range(len(row_weights)):
            y, weight = first_rows[output_y] + offset, row_weights[offset, output_y]
            if weight:
                if y != cached_y and not (y == cached_y + 1 and _is_repeated_row(image, y)):
                    _resize_row(image[y], first_columns, column_weights, words, resized_row)
                cached_y = y
                for x in range(len(total)):
                    total[x] += weight * resized_row[x]
        for x in range(len(total)):
            out[output_y, x] = np.int32(np.rint(total[x]))


class AreaResizer:
    """Resizes uint8 images from `input_shape` to `output_shape`. The input width must be a multiple of 8."""

    def __init__(self, input_shape: tuple[int, int], output_shape: tuple[int, int]) -> None:
        rows, columns = map(_compute_area_weights, input_shape, output_shape)
        width = output_shape[1]
        self._output = np.zeros(output_shape, np.uint8)
        self._arguments = (*rows, *columns, np.zeros(width, np.uint32), np.zeros((2, width), np.float32), self._output)

    def __call__(self, image: Array) -> Array:
        """Return the resized `image`, in a buffer that the next call overwrites."""
        _resize_image(image, *self._arguments)
        return self._output
