"""The memory layout of a convolutional network. The first dense layer is a convolution that covers its whole input."""

import numpy as np

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights
from grouplearn.learners.compiled.arena import Arena, OffsetAllocator, build_fields, pad_to_lanes
from grouplearn.learners.compiled.simd import CACHE_LINE_FLOATS
from grouplearn.settings import LearnerSettings
from grouplearn.state import Array

# The patches per GEMM: enough to fill the tiles, and few enough that their images stay in the cache.
PATCHES_PER_CHUNK = 400

# A layer's input and output are *feature maps*: height × width × channels per sample, with the channels padded to a
# multiple of LANES. Only the input images are channels-first.
CONVOLUTION_DTYPE = np.dtype(
    build_fields(np.int64, "height width in_channels pixel_stride channel_stride input_size")  # one sample's input
    + build_fields(np.int64, "kernel_height kernel_width stride")
    + build_fields(np.int64, "band_height band_count")  # a band is up to `stride` consecutive rows of the kernel
    + build_fields(np.int64, "out_height out_width out_channels pitch output_size")  # pitch is out_channels, padded
    + build_fields(np.int64, "chunk_size")  # samples per GEMM
    + build_fields(np.int64, "weight weight_pitch bias")  # parameters: a row of weights for each (y, x, channel)
    + build_fields(np.int64, "input output input_gradient output_gradient")  # feature maps
    + build_fields(np.int64, "input_sum output_sum")  # activations summed over the batch: 0 if never active
    + build_fields(np.int64, "transposed_gradient transposed_result")  # scratch buffers for the input gradient
    + build_fields(np.int64, "input_changed output_changed band_changed")  # offsets in `flags`: a byte per pixel
)


# The rows of `indices`. Each is a list of offsets that `indexed_gemm` or `convolutions` fills.
INDEX_LIST_COUNT = 9
(
    CORNER_PIXELS,
    CORNER_OFFSETS,
    PATCH_CORNERS,
    PATCH_OUTPUTS,
    TAP_INPUTS,
    TAP_WEIGHTS,
    BAND_STARTS,
    NONZERO_OUTPUTS,
    TRANSPOSED_ROWS,
) = range(INDEX_LIST_COUNT)


class ImageArena(Arena):
    """The arena of a convolutional network of `architecture`, for the batch size and options in `config`.

    It adds four tables: `convolutions` describes the layers, `flags` marks the pixels that differ from the reference
    image, each row of `indices` is a list of offsets, and `reference` holds the reference image and its vote counters.
    """

    def __init__(self, architecture: Architecture, config: LearnerSettings) -> None:
        self.convolutions = np.zeros(len(architecture.convolutions) + 1, CONVOLUTION_DTYPE)
        super().__init__(architecture, config)
        self.tables += (self.convolutions, self.flags, self.indices, self.reference)

    def _get_dense_sizes(self) -> list[tuple[int, int]]:
        (_, first_hidden_size), *later_sizes = self.architecture.dense_sizes
        return [(0, first_hidden_size), *later_sizes]  # the first layer's weights are stored as a convolution's

    def _allocate_layers(
        self, parameter_allocator: OffsetAllocator, arena_allocator: OffsetAllocator, row_count: int
    ) -> None:
        """Assign the offsets of the dense and convolutional layers for `row_count` rows, and allocate the tables."""
        super()._allocate_layers(parameter_allocator, arena_allocator, row_count)
        self._set_convolution_shapes(sample_count=row_count + 1)  # the reference image is an extra sample
        flag_allocator, previous_layer = OffsetAllocator(), None
        for layer in self.convolutions:
            tap_count = layer["kernel_height"] * layer["kernel_width"] * layer["in_channels"]
            pixel_count, patch_count = layer["height"] * layer["width"], layer["out_height"] * layer["out_width"]
            layer["weight"] = parameter_allocator.allocate_range(tap_count * layer["weight_pitch"])
            layer["bias"] = parameter_allocator.allocate_range(layer["pitch"])
            if previous_layer is None:  # images are converted to floats one chunk at a time
                layer["input"] = arena_allocator.allocate_range(layer["chunk_size"] * layer["input_size"])
                layer["input_changed"] = flag_allocator.allocate_range((layer["chunk_size"] + 2) * pixel_count)
            else:
                for suffix in ("", "_gradient", "_sum", "_changed"):
                    layer[f"input{suffix}"] = previous_layer[f"output{suffix}"]
                padded_patch_count = pad_to_lanes(layer["chunk_size"] * patch_count)
                layer["transposed_gradient"] = arena_allocator.allocate_range(
                    layer["out_channels"] * padded_patch_count
                )
                layer["transposed_result"] = arena_allocator.allocate_range(
                    tap_count // layer["kernel_height"] * layer["band_height"] * padded_patch_count
                )
            for name, sample_count in ("output", row_count + 1), ("output_gradient", row_count + 1), ("output_sum", 1):
                layer[name] = arena_allocator.allocate_range(sample_count * layer["output_size"])
            # `mark_changed_bands` reads past the last sample.
            layer["output_changed"] = flag_allocator.allocate_range((row_count + 3) * patch_count)
            layer["band_changed"] = flag_allocator.allocate_range(2 * (layer["chunk_size"] + 2) * pixel_count)
            previous_layer = layer
        self.convolutions[-1]["bias"] = self.layers[0]["bias"]
        self.flags = np.zeros(flag_allocator.end, np.uint8)
        self.reference = np.zeros(2 * self.convolutions[0]["input_size"], np.uint8)
        self.indices = np.zeros((INDEX_LIST_COUNT, self._compute_max_index_count()), np.int64)

    def _set_convolution_shapes(self, sample_count: int) -> None:
        """Fill in each convolution's shape fields. A chunk has at most `sample_count` samples."""
        architecture = self.architecture
        in_channels, height, width = architecture.obs_shape
        pixel_stride, channel_stride, map_size = 1, height * width, in_channels * height * width
        layer_specs = [
            (out_channels, kernel, kernel, stride) for out_channels, kernel, stride in architecture.convolutions
        ]
        _, last_height, last_width = architecture.feature_shape
        layer_specs.append((architecture.hidden_sizes[0], last_height, last_width, 1))
        for layer, (out_channels, kernel_height, kernel_width, stride) in zip(
            self.convolutions, layer_specs, strict=True
        ):
            layer["height"], layer["width"], layer["in_channels"] = height, width, in_channels
            layer["pixel_stride"], layer["channel_stride"], layer["input_size"] = pixel_stride, channel_stride, map_size
            layer["kernel_height"], layer["kernel_width"], layer["stride"] = kernel_height, kernel_width, stride
            layer["band_height"], layer["band_count"] = min(stride, kernel_height), -(-kernel_height // stride)
            height, width = (height - kernel_height) // stride + 1, (width - kernel_width) // stride + 1
            in_channels, pixel_stride, channel_stride = out_channels, pad_to_lanes(out_channels), 1
            map_size = height * width * pixel_stride
            layer["out_height"], layer["out_width"], layer["out_channels"] = height, width, out_channels
            layer["pitch"], layer["output_size"] = pixel_stride, map_size
            layer["chunk_size"] = min(sample_count, max(1, PATCHES_PER_CHUNK // (height * width)))
            # Pad a weight pitch that is a multiple of a large power of two, to avoid cache set conflicts.
            layer["weight_pitch"] = (
                pixel_stride if pixel_stride % (8 * CACHE_LINE_FLOATS) else pixel_stride + CACHE_LINE_FLOATS
            )

    def _compute_max_index_count(self) -> int:
        layers = self.convolutions
        tap_counts = layers["kernel_height"] * layers["kernel_width"] * layers["in_channels"]
        patch_counts = layers["chunk_size"] * layers["out_height"] * layers["out_width"]
        return int(np.max([tap_counts + 1, patch_counts + 1, layers["out_channels"]]))

    def get_parameter_views(self, block: Array) -> Weights:
        """Return a view of each parameter in `block`, by name, with its elements in torch's order."""
        views = super().get_parameter_views(block)
        for index, layer in enumerate(self.convolutions):
            kernel_shape = layer["kernel_height"], layer["kernel_width"], layer["in_channels"], layer["weight_pitch"]
            weight = block[layer["weight"] :][: np.prod(kernel_shape)].reshape(kernel_shape)
            weight = weight[..., : layer["out_channels"]]
            if index < len(self.convolutions) - 1:
                views[f"conv.{index}.weight"] = weight.transpose(3, 2, 0, 1)
                views[f"conv.{index}.bias"] = block[layer["bias"] :][: layer["out_channels"]]
            else:
                views["dense.0.weight"] = weight.transpose(3, 2, 0, 1)
        return views
