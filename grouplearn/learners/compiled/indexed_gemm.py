"""A GEMM over indexed rows and terms, by which convolutions skip zeros and avoid an im2col copy.

An `IndexSelection` is (count, offsets in the left operand, offsets in another matrix). For each selected row i and each
column j:

    out[rows.other[i] + j] += Σ over selected t of left[rows.left[i] + terms.left[t]] × right[terms.other[t] + j]

A *tap* is one (y, x, channel) of the convolution kernel, a *patch* is the receptive field of one output pixel, and a
*band* is up to `stride` consecutive rows of the kernel. A tap is skipped if its input is 0 throughout the batch, as
after a dead ReLU. A band of a patch is skipped if it does not differ from the reference image.
"""

from typing import Any

from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from grouplearn.learners.compiled.image_arena import (
    BAND_STARTS,
    CORNER_OFFSETS,
    CORNER_PIXELS,
    PATCH_CORNERS,
    PATCH_OUTPUTS,
    TAP_INPUTS,
    TAP_WEIGHTS,
)
from grouplearn.learners.compiled.simd import (
    HAS_AVX512,
    LANES,
    emit_broadcast,
    emit_fma,
    emit_load,
    emit_prefetch,
    emit_store,
    get_ptr,
)
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_kernel, to_int64

IndexSelection = tuple[int, Pointer, Pointer]

# The tile height for widths of 1, 2, 3 and 4 SIMD vectors: as many rows as the registers hold.
TILE_ROWS_1, TILE_ROWS_2, TILE_ROWS_3, TILE_ROWS_4 = (8, 8, 8, 6) if HAS_AVX512 else (8, 6, 4, 1)
MAX_TILE_VECTORS = 4 if HAS_AVX512 else 2
# The floats of the right operand per block, chosen so that a block stays cached while all rows use it.
BLOCK_FLOATS = 4096
MIN_BLOCK_TERMS = 64


@intrinsic(prefer_literal=True)
def _multiply_tile(
    _: Any, height: Any, vector_count: Any, out: Any, left: Any, right: Any, rows: Any, terms: Any
) -> Any:
    """Accumulate one tile: the first `height` selected `rows`, by `vector_count` SIMD vectors.

    If fewer rows remain, the last one is computed repeatedly, and each repeat stores the same result.
    """
    cells = [(row, vector) for row in range(height.literal_value) for vector in range(vector_count.literal_value)]
    # The hardware prefetcher cannot predict indexed rows, so prefetch two tiles ahead.
    prefetch_distance = 2 * vector_count.literal_value

    def generate_code(_context: Any, builder: IRBuilder, _signature: Any, args: Any) -> None:
        out, left, right = args[2:5]
        (row_count, rows_left, rows_out), (depth, terms_left, terms_right) = (
            cgutils.unpack_tuple(builder, selection) for selection in args[5:]
        )

        def get_indexed_ptr(base: Value, offsets: Value, index: Value) -> Value:
            return builder.gep(base, [builder.load(builder.gep(offsets, [index]))])

        def get_vector_ptr(base: Value, vector: int) -> Value:
            return builder.gep(base, [row_count.type(vector * LANES)])

        last_row, sources, destinations = builder.sub(row_count, row_count.type(1)), [], []
        for row in map(row_count.type, range(height.literal_value)):
            index = builder.select(builder.icmp_signed("<", row, row_count), row, last_row)
            sources.append(get_indexed_ptr(left, rows_left, index))
            destinations.append(get_indexed_ptr(out, rows_out, index))
            emit_prefetch(builder, get_vector_ptr(destinations[-1], prefetch_distance))
        accumulators = {
            (r, v): cgutils.alloca_once_value(builder, emit_load(builder, get_vector_ptr(destinations[r], v)))
            for r, v in cells
        }
        with cgutils.for_range(builder, depth) as term_loop:
            values = get_indexed_ptr(right, terms_right, term_loop.index)
            emit_prefetch(builder, get_vector_ptr(values, prefetch_distance))
            for r, v in cells:
                scale = emit_broadcast(builder, builder.load(get_indexed_ptr(sources[r], terms_left, term_loop.index)))
                emit_fma(builder, accumulators[r, v], scale, emit_load(builder, get_vector_ptr(values, v)))
        for r, v in cells:
            emit_store(builder, builder.load(accumulators[r, v]), get_vector_ptr(destinations[r], v))

    return types.void(height, vector_count, out, left, right, rows, terms), generate_code


@compile_kernel
def slice_selection(selection: IndexSelection, start: int, end: int) -> IndexSelection:
    """Return the entries of `selection` in [`start`, `end`), clipped to its length."""
    count, left, other = selection
    return min(count, end) - start, get_ptr(left, start), get_ptr(other, start)


@compile_kernel
def add_indexed_gemm(
    out: Pointer, left: Pointer, right: Pointer, rows: IndexSelection, terms: IndexSelection, width: int
) -> None:
    """Add to `out` the product of `left` and `right` over the selected `rows` and `terms`.

    `width` is the number of columns, a multiple of LANES.
    """
    row_count, block_depth = rows[0], max(MIN_BLOCK_TERMS, BLOCK_FLOATS // width)
    for first_term in range(0, terms[0], block_depth):
        term_block = slice_selection(terms, first_term, first_term + block_depth)
        column = to_int64(0)
        while column < width:
            vectors_left = (width - column) // LANES
            vector_count = vectors_left if vectors_left <= 3 else 4 if row_count == 1 else MAX_TILE_VECTORS
            out_panel, panel = get_ptr(out, column), get_ptr(right, column)
            if vector_count == 1:
                for row in range(0, row_count, TILE_ROWS_1):
                    _multiply_tile(
                        TILE_ROWS_1, 1, out_panel, left, panel, slice_selection(rows, row, row_count), term_block
                    )
            elif vector_count == 2:
                for row in range(0, row_count, TILE_ROWS_2):
                    _multiply_tile(
                        TILE_ROWS_2, 2, out_panel, left, panel, slice_selection(rows, row, row_count), term_block
                    )
            elif vector_count == 3:
                for row in range(0, row_count, TILE_ROWS_3):
                    _multiply_tile(
                        TILE_ROWS_3, 3, out_panel, left, panel, slice_selection(rows, row, row_count), term_block
                    )
            else:
                for row in range(0, row_count, TILE_ROWS_4):
                    _multiply_tile(
                        TILE_ROWS_4, 4, out_panel, left, panel, slice_selection(rows, row, row_count), term_block
                    )
            column += vector_count * LANES


@compile_kernel
def get_index_list(indices: Array, list_index: int) -> Pointer:
    """Return a pointer to row `list_index` of `indices`."""
    return get_ptr(indices, list_index * indices.shape[1])


@compile_kernel
def select_taps(arena: Pointer, indices: Array, layer: Record, selects_all: bool) -> None:
    """List in `indices` each active tap of `layer`: its offset in a patch, and that of its row of weights.

    A tap is active if `selects_all`, or if its input in `arena` is nonzero anywhere in the batch.
    """
    input_offsets = get_index_list(indices, to_int64(TAP_INPUTS))
    weight_offsets = get_index_list(indices, to_int64(TAP_WEIGHTS))
    band_starts, input_sum = get_index_list(indices, to_int64(BAND_STARTS)), get_ptr(arena, layer.input_sum)
    count = weight_offset = 0
    for y in range(layer.kernel_height):
        if y % layer.band_height == 0:
            band_starts[y // layer.band_height] = count
        for x in range(layer.kernel_width):
            for channel in range(layer.in_channels):
                offset = (y * layer.width + x) * layer.pixel_stride + channel * layer.channel_stride
                input_offsets[count], weight_offsets[count] = offset, weight_offset
                count += selects_all or _is_tap_active(get_ptr(input_sum, offset), layer)
                weight_offset += layer.weight_pitch
    band_starts[layer.band_count] = count


@compile_kernel
def _is_tap_active(input_sum: Pointer, layer: Record) -> bool:
    for y in range(layer.out_height):
        for x in range(layer.out_width):
            if input_sum[(y * layer.width + x) * layer.stride * layer.pixel_stride] != 0:
                return True
    return False


@compile_kernel
def get_band_taps(indices: Array, band: int) -> IndexSelection:
    """Return the taps of `band` that `select_taps` listed in `indices`."""
    start, end = indices[BAND_STARTS, band], indices[BAND_STARTS, band + 1]
    input_offsets = get_index_list(indices, to_int64(TAP_INPUTS))
    weight_offsets = get_index_list(indices, to_int64(TAP_WEIGHTS))
    return end - start, get_ptr(input_offsets, start), get_ptr(weight_offsets, start)


@compile_kernel
def mark_changed_bands(flags: Pointer, layer: Record, changed: Pointer, sample_count: int) -> None:
    """Mark in `flags` each input pixel of `layer` that is the top left corner of a band with a `changed` pixel.

    The `sample_count` samples are treated as one flat array, so that the loops vectorize. Wraparound marks only corners
    that `select_patches` never reads, or an unchanged band, which does not affect the result.
    """
    count = sample_count * layer.height * layer.width
    band_changed = get_ptr(flags, layer.band_changed)
    column_changed = get_ptr(band_changed, count)
    _dilate_flags(column_changed, changed, count + layer.kernel_width, layer.band_height, layer.width)
    _dilate_flags(band_changed, column_changed, count, layer.kernel_width, to_int64(1))


@compile_kernel
def _dilate_flags(out: Pointer, source: Pointer, count: int, window_size: int, stride: int) -> None:
    """Set each of `count` flags in `out` to the OR of `window_size` flags of `source` that are `stride` apart."""
    for i in range(count):
        out[i] = source[i]
    for shift in range(1, window_size):
        shifted = get_ptr(source, shift * stride)
        for i in range(count):
            out[i] |= shifted[i]


@compile_kernel
def list_patch_corners(indices: Array, layer: Record) -> None:
    """List in `indices` the top left corner of each patch in a chunk of `layer`, in pixels and in floats."""
    patch = 0
    for sample in range(layer.chunk_size):
        for y in range(layer.out_height):
            for x in range(layer.out_width):
                pixel = (y * layer.width + x) * layer.stride
                indices[CORNER_PIXELS, patch] = sample * layer.height * layer.width + pixel
                indices[CORNER_OFFSETS, patch] = sample * layer.input_size + pixel * layer.pixel_stride
                patch += 1


@compile_kernel
def select_patches(
    flags: Pointer, indices: Array, layer: Record, band: int, first_sample: int, sample_count: int
) -> IndexSelection:
    """Return the patches of `layer` whose `band` has changed, in `sample_count` samples from `first_sample` on.

    The selection is stored in `indices`, and holds each patch's input and output offsets from the chunk's start. The
    patches' output pixels are marked as changed in `flags`.
    """
    corner_pixels = get_index_list(indices, to_int64(CORNER_PIXELS))
    corner_offsets = get_index_list(indices, to_int64(CORNER_OFFSETS))
    corners = get_index_list(indices, to_int64(PATCH_CORNERS))
    output_offsets = get_index_list(indices, to_int64(PATCH_OUTPUTS))
    band_changed = get_ptr(flags, layer.band_changed + band * layer.band_height * layer.width)
    patches_per_sample, pitch, count = layer.out_height * layer.out_width, layer.pitch, 0
    for patch in range(sample_count * patches_per_sample):
        output_offsets[count] = patch
        count += band_changed[corner_pixels[patch]] != 0  # branchless, because the branch would be unpredictable
    output_changed = get_ptr(flags, layer.output_changed + first_sample * patches_per_sample)
    for index in range(count):
        patch = output_offsets[index]
        corners[index], output_offsets[index], output_changed[patch] = corner_offsets[patch], patch * pitch, 1
    return count, corners, output_offsets
