"""The entry points of SAC on vector observations: one call selects an action, and one runs an update.

Each network has its own arena, and is passed as `NetworkTables`: (arena, network, layers). `critic_inputs` is a scratch
matrix with one row of observation and action per sample. `replay/batch.py` defines the columns of `batch`.
"""

import numpy as np
from numba import types

from grouplearn.learners.compiled.arena import MATRIX_TYPE, NETWORK_TYPES
from grouplearn.learners.compiled.layers import backward_dense, backward_to_inputs, forward_dense
from grouplearn.learners.compiled.losses import compute_td_loss
from grouplearn.learners.compiled.optimizer import step_optimizer
from grouplearn.learners.compiled.simd import ONE, ZERO, get_ptr
from grouplearn.learners.compiled.squashed_gaussian import HALF, backward_sample, sample_action
from grouplearn.replay.origin import ORIGIN_COLUMN_COUNT
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_entry_point, compile_kernel, to_int64

# The stages of an update, as bits: the TD targets, the TD errors, the critics' gradient step and the actor's.
TARGET_STAGE, TD_ERROR_STAGE, CRITIC_STAGE, ACTOR_STAGE = 1, 2, 4, 8

NetworkTables = tuple[Pointer, Record, Array]

_MATRICES_TYPE = types.float32[:, :, ::1]


@compile_kernel
def _forward_network(tables: NetworkTables, block_offset: int, inputs: Array, column: int) -> Pointer:
    """Return the outputs of the parameters at `block_offset` for the rows of `inputs`, read from `column` on."""
    arena, network, layers = tables
    return forward_dense(
        arena, network, layers, get_ptr(arena, block_offset), (get_ptr(inputs, column), inputs.shape[1]), len(inputs)
    )


@compile_kernel
def _step_network(tables: NetworkTables, inputs: Array) -> None:
    """Backpropagate the network's `output_gradient` for `inputs`, and step its optimizer."""
    arena, network, layers = tables
    backward_dense(arena, network, layers, (get_ptr(inputs, 0), inputs.shape[1]), len(inputs))
    step_optimizer(arena, network)


@compile_kernel
def _zero_output_gradient(tables: NetworkTables, row_count: int) -> Pointer:
    output_gradient = get_ptr(tables[0], tables[1].output_gradient)
    for i in range(row_count * tables[1].output_stride):
        output_gradient[i] = 0
    return output_gradient


@compile_kernel
def _copy_columns(out: Array, out_column: int, batch: Array, batch_column: int, count: int) -> None:
    """Copy `count` columns of `batch`, from `batch_column` on, to `out`, from `out_column` on."""
    for row in range(len(batch)):
        source = get_ptr(batch, row * batch.shape[1] + batch_column)
        destination = get_ptr(out, row * out.shape[1] + out_column)
        for j in range(count):
            destination[j] = source[j]


@compile_kernel
def _sample_critic_inputs(
    actor: NetworkTables, batch: Array, column: int, noise: Array, critic_inputs: Array, log_densities: Pointer
) -> None:
    """Fill `critic_inputs` with each observation at `column` of `batch` and an action that `actor` samples for it."""
    _, network, layers = actor
    obs_size, action_size = layers[0].input_count, network.action_count
    _copy_columns(critic_inputs, to_int64(0), batch, column, obs_size)
    outputs = _forward_network(actor, network.online, batch, column)
    for row in range(len(batch)):
        action = get_ptr(critic_inputs, row * critic_inputs.shape[1] + obs_size)
        log_densities[row] = sample_action(
            action, get_ptr(outputs, row * network.output_stride), get_ptr(noise, row * action_size), action_size
        )


@compile_kernel
def _get_temperature(actor: NetworkTables) -> np.float32:
    return np.exp(actor[0][actor[1].online + actor[1].log_temperature])


@compile_kernel
def _compute_td_targets(
    actor: NetworkTables, critics: tuple[NetworkTables, NetworkTables], batch: Array, noise: Array, critic_inputs: Array
) -> None:
    """Store reward + discount × (the target critics' minimum Q-value − temperature × log density) for each row.

    The TD targets' buffer first holds the log densities of the next actions.
    """
    arena, network, layers = actor
    td_targets = get_ptr(arena, network.td_targets)
    temperature = _get_temperature(actor)
    stride = critics[0][1].output_stride
    _sample_critic_inputs(actor, batch, layers[0].input_count, noise, critic_inputs, td_targets)
    first_q = _forward_network(critics[0], critics[0][1].target, critic_inputs, to_int64(0))
    second_q = _forward_network(critics[1], critics[1][1].target, critic_inputs, to_int64(0))
    for row in range(len(batch)):
        reward, discount = batch[row, network.reward_column], batch[row, network.reward_column + 1]
        td_targets[row] = reward + discount * (
            min(first_q[row * stride], second_q[row * stride]) - temperature * td_targets[row]
        )


@compile_kernel
def _update_critics(
    actor: NetworkTables,
    critics: tuple[NetworkTables, NetworkTables],
    batch: Array,
    td_targets: Pointer,
    critic_inputs: Array,
    is_training: bool,
) -> None:
    """Compute the TD errors and, if `is_training`, step both critics.

    The TD errors and the metrics are averaged over the two critics, and stored in the actor's arena.
    """
    arena, network, layers = actor
    row_count, obs_size, td_errors = len(batch), layers[0].input_count, get_ptr(arena, network.td_errors)
    _copy_columns(critic_inputs, to_int64(0), batch, to_int64(0), obs_size)
    _copy_columns(critic_inputs, obs_size, batch, network.reward_column + 3, network.action_count)
    for row in range(row_count):
        td_errors[row] = 0
    q_sum, loss_sum, mean_scale = 0.0, 0.0, ONE / np.float32(row_count)
    for critic in critics:
        q_values = _forward_network(critic, critic[1].online, critic_inputs, to_int64(0))
        stride = critic[1].output_stride
        output_gradient = _zero_output_gradient(critic, row_count)
        for row in range(row_count):
            td_error, weight = td_targets[row] - q_values[row * stride], batch[row, network.reward_column + 2]
            loss, derivative = compute_td_loss(critic[1], td_error)
            output_gradient[row * stride] = -derivative * weight * mean_scale
            td_errors[row] += HALF * td_error
            q_sum += q_values[row * stride]
            loss_sum += weight * loss
        if is_training:
            _step_network(critic, critic_inputs)
    if is_training:
        network.metric_sums[0] += q_sum / (2 * row_count)
        network.metric_sums[1] += loss_sum / (2 * row_count)


@compile_kernel
def _select_min_critic(first_q: Pointer, second_q: Pointer, index: int) -> int:
    return 0 if first_q[index] <= second_q[index] else 1


@compile_kernel
def _update_actor(
    actor: NetworkTables,
    critics: tuple[NetworkTables, NetworkTables],
    batch: Array,
    noise: Array,
    critic_inputs: Array,
    action_gradients: Array,
    target_entropy: float,
) -> None:
    """Step the actor to minimize temperature × log density − the critics' minimum Q-value.

    The same step raises the temperature while the entropy is below `target_entropy`, and lowers it otherwise.
    """
    arena, network, layers = actor
    row_count = len(batch)
    obs_size = layers[0].input_count
    action_size = network.action_count
    stride = critics[0][1].output_stride
    log_densities, mean_scale = get_ptr(arena, network.td_targets), ONE / np.float32(row_count)
    _sample_critic_inputs(actor, batch, to_int64(0), noise, critic_inputs, log_densities)
    first_q = _forward_network(critics[0], critics[0][1].online, critic_inputs, to_int64(0))
    second_q = _forward_network(critics[1], critics[1][1].online, critic_inputs, to_int64(0))
    for critic_index in range(2):
        output_gradient = _zero_output_gradient(critics[critic_index], row_count)
        for row in range(row_count):
            # The other rows stay zero, so the sparse GEMM skips them.
            if critic_index == _select_min_critic(first_q, second_q, row * stride):
                output_gradient[row * stride] = -mean_scale
        backward_to_inputs(get_ptr(action_gradients[critic_index], 0), *critics[critic_index], obs_size, row_count)

    outputs = get_ptr(arena, layers[-1].pre_activation)
    output_gradient = _zero_output_gradient(actor, row_count)
    log_density_sum = ZERO
    log_density_gradient = mean_scale * _get_temperature(actor)
    for row in range(row_count):
        start, action = row * network.output_stride, get_ptr(critic_inputs, row * critic_inputs.shape[1] + obs_size)
        action_gradient = get_ptr(action_gradients[_select_min_critic(first_q, second_q, row * stride), row], 0)
        backward_sample(
            get_ptr(output_gradient, start),
            get_ptr(outputs, start),
            get_ptr(noise, row * action_size),
            action,
            action_gradient,
            log_density_gradient,
            action_size,
        )
        log_density_sum += log_densities[row]
    if not np.isnan(target_entropy):
        arena[network.gradient + network.log_temperature] = -(log_density_sum * mean_scale + target_entropy)
    _step_network(actor, batch)


@compile_entry_point(*NETWORK_TYPES, MATRIX_TYPE, types.float32[::1], types.float32[::1])
def select_action(floats: Array, network_table: Array, layers: Array, obs: Array, noise: Array, action: Array) -> None:
    """Write to `action` the actor's sample for `obs`, given standard normal `noise`. Zero noise is deterministic.

    `floats`, `network_table` and `layers` are the tables of the actor's arena.
    """
    outputs = _forward_network(
        (get_ptr(floats, 0), network_table[0], layers), network_table[0].online, obs, to_int64(0)
    )
    sample_action(get_ptr(action, 0), outputs, get_ptr(noise, 0), network_table[0].action_count)


@compile_entry_point(*NETWORK_TYPES, MATRIX_TYPE)
def compute_q_value(floats: Array, network_table: Array, layers: Array, critic_input: Array) -> float:
    """Return the Q-value of `critic_input` under the critic with the tables `floats`, `network_table` and `layers`."""
    return _forward_network(
        (get_ptr(floats, 0), network_table[0], layers), network_table[0].online, critic_input, to_int64(0)
    )[0]


@compile_entry_point(
    *NETWORK_TYPES * 3, MATRIX_TYPE, _MATRICES_TYPE, MATRIX_TYPE, _MATRICES_TYPE, types.float64, types.int64
)
def update_networks(
    actor_floats: Array,
    actor_network_table: Array,
    actor_layers: Array,
    first_floats: Array,
    first_network_table: Array,
    first_layers: Array,
    second_floats: Array,
    second_network_table: Array,
    second_layers: Array,
    batch: Array,
    noise: Array,
    critic_inputs: Array,
    action_gradients: Array,
    target_entropy: float,
    stages: int,
) -> None:
    """Run the `stages` of an update on `batch`. The TD targets and the TD errors are stored in the actor's arena.

    The first nine arguments are the arena tables of the actor, the first critic and the second critic. `noise` stacks
    the standard normal samples for the TD targets and for the actor's loss. `critic_inputs` and `action_gradients` are
    scratch buffers. A `target_entropy` of NaN keeps the temperature fixed.
    """
    actor = (get_ptr(actor_floats, 0), actor_network_table[0], actor_layers)
    critics = (
        (get_ptr(first_floats, 0), first_network_table[0], first_layers),
        (get_ptr(second_floats, 0), second_network_table[0], second_layers),
    )
    network, (row_count, column_count) = actor_network_table[0], batch.shape
    is_contiguous = row_count == 1 or batch.strides[0] == 4 * column_count
    if (
        row_count > network.max_row_count
        or not is_contiguous
        or column_count != network.reward_column + 3 + network.action_count + ORIGIN_COLUMN_COUNT
    ):
        # The kernels check no bounds, so an invalid batch would overrun the arenas.
        raise ValueError(
            "The batch does not fit this learner: it exceeds learner.batch_size or has another row layout."
        )

    if stages & TARGET_STAGE:
        _compute_td_targets(actor, critics, batch, noise[0], critic_inputs[:row_count])
    if stages & TD_ERROR_STAGE:
        td_targets = get_ptr(actor[0], network.td_targets)
        _update_critics(actor, critics, batch, td_targets, critic_inputs[:row_count], (stages & CRITIC_STAGE) != 0)
    if stages & ACTOR_STAGE:
        _update_actor(actor, critics, batch, noise[1], critic_inputs[:row_count], action_gradients, target_entropy)
