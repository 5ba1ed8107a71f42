"""The forward and backward passes from the frames to the first dense layer's pre-activations.

Sample 0 of each feature map is the reference image, and the others are differences from it (see `reference_image`).
`ConvTables` is (layers, flags, indices, reference image), as `image_arena` defines them.
"""

import numpy as np

from grouplearn.learners.compiled import indexed_gemm, reference_image
from grouplearn.learners.compiled.image_arena import NONZERO_OUTPUTS, TRANSPOSED_ROWS
from grouplearn.learners.compiled.indexed_gemm import IndexSelection, add_indexed_gemm
from grouplearn.learners.compiled.reference_image import ImageBatch
from grouplearn.learners.compiled.simd import LANES, get_ptr
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_kernel, to_int64

ConvTables = tuple[Array, Pointer, Array, Pointer]


@compile_kernel
def _fill_zeros(values: Pointer, count: int) -> None:
    for i in range(count):
        values[i] = 0


@compile_kernel
def _prepare_chunk(
    arena: Pointer, conv_tables: ConvTables, layer_index: int, images: ImageBatch, first_sample: int, sample_count: int
) -> Pointer:
    """Return a pointer to a chunk of a layer's input, and mark the bands in which it differs from the reference."""
    layers, flags, _, reference = conv_tables
    layer = layers[layer_index]
    pixel_count = layer.height * layer.width
    inputs = get_ptr(arena, layer.input)
    changed = get_ptr(flags, layer.input_changed)
    if layer_index == 0:
        for sample in range(sample_count):
            destination = get_ptr(inputs, sample * layer.input_size)
            reference_image.load_sample(
                destination, get_ptr(changed, sample * pixel_count), reference, layer, images, first_sample + sample
            )
    else:
        inputs, changed = get_ptr(inputs, first_sample * layer.input_size), get_ptr(changed, first_sample * pixel_count)
    indexed_gemm.mark_changed_bands(flags, layer, changed, sample_count)
    return inputs


@compile_kernel
def forward_convolutions(
    arena: Pointer, conv_tables: ConvTables, parameters: Pointer, images: ImageBatch, row_count: int
) -> None:
    """Compute in `arena` the output of every layer in `conv_tables` for `row_count` `images`.

    `parameters` is the online or target block. No activation is applied to the last layer.
    """
    layers, flags, indices, _ = conv_tables
    for layer_index in range(len(layers)):
        layer = layers[layer_index]
        indexed_gemm.select_taps(arena, indices, layer, layer_index == 0)
        indexed_gemm.list_patch_corners(indices, layer)
        _fill_zeros(get_ptr(flags, layer.output_changed), (row_count + 3) * layer.out_height * layer.out_width)
        for first_sample in range(0, row_count + 1, layer.chunk_size):
            sample_count = min(layer.chunk_size, row_count + 1 - first_sample)
            inputs = _prepare_chunk(arena, conv_tables, layer_index, images, first_sample, sample_count)
            out = get_ptr(arena, layer.output + first_sample * layer.output_size)
            _fill_zeros(out, sample_count * layer.output_size)
            for band in range(layer.band_count):
                patches = indexed_gemm.select_patches(flags, indices, layer, band, first_sample, sample_count)
                taps = indexed_gemm.get_band_taps(indices, band)
                add_indexed_gemm(out, inputs, get_ptr(parameters, layer.weight), patches, taps, layer.pitch)
        reference, bias = get_ptr(arena, layer.output), get_ptr(parameters, layer.bias)
        for pixel in range(0, layer.output_size, layer.pitch):
            for channel in range(layer.pitch):
                reference[pixel + channel] += bias[channel]
        if layer_index < len(layers) - 1:
            reference_image.forward_activation(arena, layer, row_count + 1)


@compile_kernel
def read_outputs(out: Pointer, arena: Pointer, last_layer: Record, row_count: int, floor: np.float32) -> None:
    """Write to `out` max(reference + difference, `floor`) for `row_count` outputs of `last_layer` in `arena`."""
    reference, width = get_ptr(arena, last_layer.output), last_layer.pitch
    for row in range(row_count):
        difference, destination = get_ptr(reference, (row + 1) * width), get_ptr(out, row * width)
        for j in range(width):
            value = reference[j] + difference[j]
            destination[j] = floor if floor > value else value


@compile_kernel
def backward_convolutions(
    arena: Pointer,
    network: Record,
    conv_tables: ConvTables,
    images: ImageBatch,
    output_gradient: Pointer,
    row_count: int,
) -> None:
    """Backpropagate `output_gradient` through the layers in `conv_tables`, to the gradient block of `network`.

    `output_gradient` has `row_count` rows, and is that of the last layer's pre-activations. `arena` must hold the
    online network's `forward_convolutions` on the same `images`.
    """
    layers, flags, indices, _ = conv_tables
    _load_output_gradient(arena, layers[len(layers) - 1], output_gradient, row_count)
    for layer_index in range(len(layers) - 1, -1, -1):
        layer = layers[layer_index]
        if layer_index < len(layers) - 1:
            reference_image.backward_activation(arena, layer, row_count + 1)
        _compute_bias_gradient(get_ptr(arena, network.gradient + layer.bias), arena, layer)
        weight_gradient = get_ptr(arena, network.gradient + layer.weight)
        weights = get_ptr(arena, network.online + layer.weight)
        _fill_zeros(weight_gradient, layer.kernel_height * layer.kernel_width * layer.in_channels * layer.weight_pitch)
        indexed_gemm.select_taps(arena, indices, layer, layer_index == 0)
        indexed_gemm.list_patch_corners(indices, layer)
        for first_sample in range(0, row_count + 1, layer.chunk_size):
            sample_count = min(layer.chunk_size, row_count + 1 - first_sample)
            inputs = _prepare_chunk(arena, conv_tables, layer_index, images, first_sample, sample_count)
            output_gradients = get_ptr(arena, layer.output_gradient + first_sample * layer.output_size)
            input_gradients = get_ptr(arena, layer.input_gradient + first_sample * layer.input_size)
            if layer_index > 0:
                _fill_zeros(input_gradients, sample_count * layer.input_size)
            for band in range(layer.band_count):
                patches = indexed_gemm.select_patches(flags, indices, layer, band, first_sample, sample_count)
                taps = indexed_gemm.get_band_taps(indices, band)
                add_indexed_gemm(weight_gradient, inputs, output_gradients, taps, patches, layer.pitch)
                if layer_index > 0 and patches[0]:
                    _add_input_gradient(
                        input_gradients, output_gradients, weights, patches, taps, arena, indices, layer
                    )


@compile_kernel
def _load_output_gradient(arena: Pointer, last_layer: Record, output_gradient: Pointer, row_count: int) -> None:
    """Copy `output_gradient` to the last layer. The reference contributes to every row, so it gets the rows' sum."""
    reference, width = get_ptr(arena, last_layer.output_gradient), last_layer.pitch
    _fill_zeros(reference, width)
    for row in range(row_count):
        source, destination = get_ptr(output_gradient, row * width), get_ptr(reference, (row + 1) * width)
        for j in range(width):
            destination[j] = source[j]
            reference[j] += source[j]


@compile_kernel
def _compute_bias_gradient(gradient: Pointer, arena: Pointer, layer: Record) -> None:
    """Sum the reference's output gradient over pixels into `gradient`. The bias is added only to the reference."""
    output_gradient = get_ptr(arena, layer.output_gradient)
    _fill_zeros(gradient, layer.pitch)
    for pixel in range(0, layer.output_size, layer.pitch):
        for channel in range(layer.pitch):
            gradient[channel] += output_gradient[pixel + channel]


@compile_kernel
def _add_input_gradient(
    out: Pointer,
    output_gradients: Pointer,
    weights: Pointer,
    patches: IndexSelection,
    taps: IndexSelection,
    arena: Pointer,
    indices: Array,
    layer: Record,
) -> None:
    """Add the gradient of the selected `patches` and `taps` to `out`.

    It is computed as the taps × patches matrix `weights` @ `output_gradients`ᵀ, which avoids transposing the weights.
    Output channels whose gradient is all zero are skipped.
    """
    (patch_count, corners, output_offsets), (tap_count, tap_offsets, weight_rows) = patches, taps
    transposed_gradient, result = get_ptr(arena, layer.transposed_gradient), get_ptr(arena, layer.transposed_result)
    nonzero_channels = indexed_gemm.get_index_list(indices, to_int64(NONZERO_OUTPUTS))
    transposed_rows = indexed_gemm.get_index_list(indices, to_int64(TRANSPOSED_ROWS))
    width = -(-patch_count // LANES) * LANES
    for row in range(max(tap_count, layer.out_channels)):
        transposed_rows[row] = row * width

    nonzero_count = 0
    for channel in range(layer.out_channels):
        destination, is_nonzero = get_ptr(transposed_gradient, nonzero_count * width), False
        for patch in range(patch_count):
            destination[patch] = value = output_gradients[output_offsets[patch] + channel]
            is_nonzero |= value != 0
        nonzero_channels[nonzero_count] = channel
        nonzero_count += is_nonzero

    _fill_zeros(result, tap_count * width)
    add_indexed_gemm(
        result,
        weights,
        transposed_gradient,
        (tap_count, weight_rows, transposed_rows),
        (nonzero_count, nonzero_channels, transposed_rows),
        width,
    )
    for patch in range(patch_count):
        destination = get_ptr(out, corners[patch])
        for tap in range(tap_count):
            destination[tap_offsets[tap]] += result[tap * width + patch]
