"""The entry points of DQN on images: one call selects an action, and one runs an update."""

from numba import types

from grouplearn.learners.compiled import convolutions, dqn
from grouplearn.learners.compiled.arena import MATRIX_TYPE
from grouplearn.learners.compiled.image_network import IMAGE_NETWORK_TYPES, forward_image_network
from grouplearn.learners.compiled.layers import backward_later_layers
from grouplearn.learners.compiled.optimizer import step_optimizer
from grouplearn.learners.compiled.reference_image import compute_reference
from grouplearn.learners.compiled.simd import get_ptr
from grouplearn.state import Array
from grouplearn.utils.jit import Record, compile_entry_point, compile_kernel


@compile_kernel
def _validate_frames(first_layer: Record, frames: Array, frame_indices: Array) -> None:
    if frames.shape[1] != first_layer.height or frames.shape[2] != first_layer.width:
        raise ValueError("The frames do not fit this learner: their height or width differs from the network's.")
    for row in range(len(frame_indices)):
        for column in range(2 * first_layer.in_channels):
            if not 0 <= frame_indices[row, column] < len(frames):
                raise ValueError("The batch contains a frame index that is out of range for the frame store.")


@compile_entry_point(*IMAGE_NETWORK_TYPES)
def select_greedy_action(
    floats: Array,
    network_table: Array,
    layers: Array,
    conv_layers: Array,
    flags: Array,
    indices: Array,
    reference: Array,
    frames: Array,
    frame_indices: Array,
) -> int:
    """Return the greedy action for one image. Its Q-values stay in the last layer's first row.

    `floats`, `network_table`, `layers`, `conv_layers`, `flags`, `indices` and `reference` are the arena's tables.
    `frame_indices` selects the image's channels from `frames`.
    """
    arena = get_ptr(floats, 0)
    network = network_table[0]
    conv_tables = (conv_layers, get_ptr(flags, 0), indices, get_ptr(reference, 0))
    obs, row_count = (get_ptr(frames, 0), get_ptr(frame_indices, 0), frame_indices.shape[1]), len(frame_indices)
    compute_reference(conv_tables[3], conv_layers[0], obs, row_count)
    q_values = forward_image_network(
        arena, network, layers, conv_tables, get_ptr(arena, network.online), obs, row_count
    )
    dqn.combine_dueling_outputs(arena, network, q_values)
    return dqn.find_argmax(q_values, network.action_count)


@compile_entry_point(*IMAGE_NETWORK_TYPES, MATRIX_TYPE, types.int64, types.int64, types.boolean)
def update_network(
    floats: Array,
    network_table: Array,
    layers: Array,
    conv_layers: Array,
    flags: Array,
    indices: Array,
    reference: Array,
    frames: Array,
    frame_indices: Array,
    batch: Array,
    action_column: int,
    mask_column: int,
    is_training: bool,
) -> None:
    """Store the TD errors of `batch` in the arena and, if `is_training`, take one gradient step.

    `floats`, `network_table`, `layers`, `conv_layers`, `flags`, `indices` and `reference` are the arena's tables.
    `action_column` and `mask_column` are columns of `batch`. `frame_indices` is an int32 view of the batch, whose
    observation columns index `frames`.
    """
    arena = get_ptr(floats, 0)
    network = network_table[0]
    conv_tables = (conv_layers, get_ptr(flags, 0), indices, get_ptr(reference, 0))
    online = get_ptr(arena, network.online)
    target = get_ptr(arena, network.target)
    row_count = len(batch)
    first_layer = conv_layers[0]
    obs = (get_ptr(frames, 0), get_ptr(frame_indices, 0), frame_indices.shape[1])
    next_obs = (get_ptr(frames, 0), get_ptr(frame_indices, first_layer.in_channels), frame_indices.shape[1])
    dqn.validate_batch(arena, network, batch, action_column, mask_column)
    _validate_frames(first_layer, frames, frame_indices)

    compute_reference(conv_tables[3], first_layer, obs, row_count)
    if not network.has_td_targets:
        if network.is_double:
            q_values = forward_image_network(arena, network, layers, conv_tables, online, next_obs, row_count)
            dqn.select_next_actions(arena, network, q_values, batch, mask_column)
        q_values = forward_image_network(arena, network, layers, conv_tables, target, next_obs, row_count)
        dqn.compute_td_targets(arena, network, q_values, batch, mask_column)
    q_values = forward_image_network(arena, network, layers, conv_tables, online, obs, row_count)
    dqn.compute_loss(arena, network, q_values, batch, action_column, is_training)
    if is_training:
        convolutions.backward_convolutions(
            arena, network, conv_tables, obs, backward_later_layers(arena, network, layers, row_count), row_count
        )
        step_optimizer(arena, network)
