"""The forward pass of a whole convolutional network, and the argument types that its entry points share."""

from numba import from_dtype, types

from grouplearn.learners.compiled import convolutions
from grouplearn.learners.compiled.arena import NETWORK_TYPES
from grouplearn.learners.compiled.convolutions import ConvTables
from grouplearn.learners.compiled.image_arena import CONVOLUTION_DTYPE
from grouplearn.learners.compiled.layers import forward_later_layers, get_activation_floor
from grouplearn.learners.compiled.reference_image import ImageBatch
from grouplearn.learners.compiled.simd import get_ptr
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_kernel

# The types of `ImageArena.tables`, then of the frames and of the frame indices.
IMAGE_NETWORK_TYPES = (
    *NETWORK_TYPES,
    from_dtype(CONVOLUTION_DTYPE)[::1],
    types.uint8[::1],
    types.int64[:, ::1],
    types.uint8[::1],
    types.uint8[:, :, ::1],
    types.int32[:, ::1],
)


@compile_kernel
def forward_image_network(
    arena: Pointer,
    network: Record,
    layers: Array,
    conv_tables: ConvTables,
    parameters: Pointer,
    images: ImageBatch,
    row_count: int,
) -> Pointer:
    """Return the outputs that the block `parameters` gives for `row_count` `images`.

    `network`, `layers` and `conv_tables` describe the network, and its activations stay in `arena`.
    """
    convolutions.forward_convolutions(arena, conv_tables, parameters, images, row_count)
    first_output = get_ptr(arena, layers[0].pre_activation)
    convolutions.read_outputs(first_output, arena, conv_tables[0][-1], row_count, get_activation_floor(network))
    return forward_later_layers(arena, network, layers, parameters, row_count)
