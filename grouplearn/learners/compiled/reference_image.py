"""Delta encoding of images. Most of a game's screen is constant, so a batch is a reference image plus differences.

A convolution is linear: conv(x) = conv(reference) + conv(x − reference). Sample 0 of every feature map is therefore the
reference, and each other sample is a difference from it, whose many zeros are skipped. Any reference gives the same
result, up to rounding. This module uses each pixel's majority value.

An `ImageBatch` is (frames, frame indices, row stride). Channel c of row r is the frame at frame_indices[r × row_stride
+ c].
"""

import numpy as np

from grouplearn.learners.compiled.simd import ONE, ZERO, get_ptr
from grouplearn.utils.jit import Pointer, Record, compile_kernel

ImageBatch = tuple[Pointer, Pointer, int]

PIXEL_SCALE = np.float32(1 / 255)
MAJORITY_SAMPLE_COUNT = 11  # the reference is the majority of this many samples


@compile_kernel
def _get_frame(images: ImageBatch, row: int, channel: int, pixel_count: int) -> Pointer:
    frames, frame_indices, row_stride = images
    return get_ptr(frames, frame_indices[row * row_stride + channel] * pixel_count)


@compile_kernel
def compute_reference(reference: Pointer, layer: Record, images: ImageBatch, row_count: int) -> None:
    """Write to `reference` each pixel's Boyer-Moore majority vote over the first of `row_count` `images`.

    `layer` is the first convolution. The vote finds the majority value if there is one. Its counters are stored in
    `reference`, after the image.
    """
    pixel_count = layer.channel_stride
    vote_counts = get_ptr(reference, layer.input_size)
    for channel in range(layer.in_channels):
        candidates = get_ptr(reference, channel * pixel_count)
        for i in range(pixel_count):
            vote_counts[i] = 0
        for row in range(min(row_count, MAJORITY_SAMPLE_COUNT)):
            frame = _get_frame(images, row, channel, pixel_count)
            for i in range(pixel_count):
                vote, candidate = frame[i], candidates[i]
                candidates[i] = candidate if vote_counts[i] else vote
            for i in range(pixel_count):  # a separate loop, because LLVM cannot vectorize the fused one
                vote_counts[i] += 1 if candidates[i] == frame[i] else -1


@compile_kernel
def load_sample(
    out: Pointer, changed: Pointer, reference: Pointer, layer: Record, images: ImageBatch, sample: int
) -> None:
    """Write `sample` of the input of the first `layer` to `out`, as floats scaled by 1 / 255.

    Sample 0 is `reference`, and sample i is row i − 1 of `images` minus the reference. `changed` gets a nonzero byte
    for each pixel that must be computed. Converting just before use keeps the floats in the cache.
    """
    pixel_count = layer.channel_stride
    for i in range(pixel_count):
        changed[i] = sample == 0
    if sample == 0:
        for i in range(layer.input_size):
            out[i] = np.float32(reference[i]) * PIXEL_SCALE
        return
    for channel in range(layer.in_channels):
        frame = _get_frame(images, sample - 1, channel, pixel_count)
        reference_plane = get_ptr(reference, channel * pixel_count)
        plane = get_ptr(out, channel * pixel_count)
        for i in range(pixel_count):
            changed[i] |= frame[i] ^ reference_plane[i]
        for i in range(pixel_count):
            plane[i] = np.float32(np.int32(np.int32(frame[i]) - np.int32(reference_plane[i]))) * PIXEL_SCALE


@compile_kernel
def _apply_relu(value: np.float32) -> np.float32:
    return ZERO if value < 0 else value  # this comparison propagates a NaN, so divergence is detected


@compile_kernel
def forward_activation(arena: Pointer, layer: Record, sample_count: int) -> None:
    """Apply ReLU in place to `sample_count` outputs of `layer` in `arena`, and sum the activations over the samples.

    ReLU is not linear, so each difference is decoded, activated and encoded again.
    """
    size, reference, output_sum = layer.output_size, get_ptr(arena, layer.output), get_ptr(arena, layer.output_sum)
    for i in range(size):
        output_sum[i] = _apply_relu(reference[i])
    for sample in range(1, sample_count):
        difference = get_ptr(reference, sample * size)
        for i in range(size):
            activation = _apply_relu(reference[i] + difference[i])
            output_sum[i] += activation
            difference[i] = activation - _apply_relu(reference[i])
    for i in range(size):
        reference[i] = _apply_relu(reference[i])


@compile_kernel
def backward_activation(arena: Pointer, layer: Record, sample_count: int) -> None:
    """Backpropagate through `forward_activation` in place, for `sample_count` outputs of `layer` in `arena`.

    A sample contributes to the reference's gradient wherever their ReLU derivatives differ.
    """
    size = layer.output_size
    reference = get_ptr(arena, layer.output)
    reference_gradient = get_ptr(arena, layer.output_gradient)
    for i in range(size):
        reference_gradient[i] *= ONE if reference[i] > 0 else ZERO
    for sample in range(1, sample_count):
        difference, gradient = get_ptr(reference, sample * size), get_ptr(reference_gradient, sample * size)
        for i in range(size):
            derivative = ONE if reference[i] + difference[i] > 0 else ZERO
            reference_derivative = ONE if reference[i] > 0 else ZERO
            reference_gradient[i] += (derivative - reference_derivative) * gradient[i]
            gradient[i] *= derivative
