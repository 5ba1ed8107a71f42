"""Entry points for the separate passes of a convolutional network, as in `passes_on_vectors.py`."""

from numba import types

from grouplearn.learners.compiled import convolutions
from grouplearn.learners.compiled.arena import MATRIX_TYPE
from grouplearn.learners.compiled.image_network import IMAGE_NETWORK_TYPES, forward_image_network
from grouplearn.learners.compiled.layers import backward_later_layers, load_output_gradient, store_outputs
from grouplearn.learners.compiled.reference_image import compute_reference
from grouplearn.learners.compiled.simd import get_ptr
from grouplearn.state import Array
from grouplearn.utils.jit import compile_entry_point


@compile_entry_point(*IMAGE_NETWORK_TYPES, types.boolean, MATRIX_TYPE)
def run_forward(
    floats: Array,
    network_table: Array,
    layers: Array,
    conv_layers: Array,
    flags: Array,
    indices: Array,
    reference: Array,
    frames: Array,
    frame_indices: Array,
    use_target: bool,
    outputs: Array,
) -> None:
    """Write to `outputs` the result for each image, from the target network if `use_target`.

    `floats`, `network_table`, `layers`, `conv_layers`, `flags`, `indices` and `reference` are the arena's tables. Each
    row of `frame_indices` selects the channels of one image from `frames`.
    """
    arena, network, row_count = get_ptr(floats, 0), network_table[0], len(frame_indices)
    conv_tables = conv_layers, get_ptr(flags, 0), indices, get_ptr(reference, 0)
    images = get_ptr(frames, 0), get_ptr(frame_indices, 0), frame_indices.shape[1]
    parameters = get_ptr(arena, network.target if use_target else network.online)
    compute_reference(conv_tables[3], conv_layers[0], images, row_count)
    store_outputs(
        outputs, network, forward_image_network(arena, network, layers, conv_tables, parameters, images, row_count)
    )


@compile_entry_point(*IMAGE_NETWORK_TYPES, MATRIX_TYPE)
def run_backward(
    floats: Array,
    network_table: Array,
    layers: Array,
    conv_layers: Array,
    flags: Array,
    indices: Array,
    reference: Array,
    frames: Array,
    frame_indices: Array,
    output_gradient: Array,
) -> None:
    """Backpropagate `output_gradient` to the online parameters, after the online network's `run_forward`.

    `floats`, `network_table`, `layers`, `conv_layers`, `flags`, `indices`, `reference`, `frames` and `frame_indices`
    are those of that call.
    """
    arena, network, row_count = get_ptr(floats, 0), network_table[0], len(frame_indices)
    conv_tables = conv_layers, get_ptr(flags, 0), indices, get_ptr(reference, 0)
    images = get_ptr(frames, 0), get_ptr(frame_indices, 0), frame_indices.shape[1]
    load_output_gradient(arena, network, output_gradient)
    gradient = backward_later_layers(arena, network, layers, row_count)
    convolutions.backward_convolutions(arena, network, conv_tables, images, gradient, row_count)
