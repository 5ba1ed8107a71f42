"""The entry points of DQN on vector observations: one call selects an action, and one runs updates."""

import numpy as np
from numba import types

from grouplearn.learners.compiled import dqn
from grouplearn.learners.compiled.arena import NETWORK_TYPES
from grouplearn.learners.compiled.layers import backward_dense, forward_dense
from grouplearn.learners.compiled.optimizer import interpolate_floats, step_optimizer
from grouplearn.learners.compiled.simd import get_ptr
from grouplearn.replay.uniform import TABLE_TYPE, UNIFORMS_TYPE, copy_rows
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_entry_point, compile_kernel, to_int64


@compile_entry_point(*NETWORK_TYPES)
def select_greedy_action(floats: Array, network_table: Array, layers: Array) -> int:
    """Return the greedy action for the arena's observation. Its Q-values stay in the last layer's first row.

    `floats`, `network_table` and `layers` are the arena's tables.
    """
    arena, network = get_ptr(floats, 0), network_table[0]
    obs = (get_ptr(arena, network.observation), layers[0].input_count)
    q_values = forward_dense(arena, network, layers, get_ptr(arena, network.online), obs, to_int64(1))
    dqn.combine_dueling_outputs(arena, network, q_values)
    return dqn.find_argmax(q_values, network.action_count)


@compile_kernel
def _update_on_batch(
    arena: Pointer,
    network: Record,
    layers: Array,
    batch: Array,
    action_column: int,
    mask_column: int,
    is_training: bool,
) -> None:
    """Store the TD errors of `batch` in `arena` and, if `is_training`, take one gradient step."""
    row_count = len(batch)
    online, target = get_ptr(arena, network.online), get_ptr(arena, network.target)
    obs, next_obs = (get_ptr(batch, 0), batch.shape[1]), (get_ptr(batch, layers[0].input_count), batch.shape[1])
    dqn.validate_batch(arena, network, batch, action_column, mask_column)

    if not network.has_td_targets:
        if network.is_double:
            q_values = forward_dense(arena, network, layers, online, next_obs, row_count)
            dqn.select_next_actions(arena, network, q_values, batch, mask_column)
        q_values = forward_dense(arena, network, layers, target, next_obs, row_count)
        dqn.compute_td_targets(arena, network, q_values, batch, mask_column)
    q_values = forward_dense(arena, network, layers, online, obs, row_count)
    dqn.compute_loss(arena, network, q_values, batch, action_column, is_training)
    if is_training:
        backward_dense(arena, network, layers, obs, row_count)
        step_optimizer(arena, network)


@compile_entry_point(
    *NETWORK_TYPES,
    TABLE_TYPE,
    *[types.int64] * 2,
    types.boolean,
    TABLE_TYPE,
    UNIFORMS_TYPE,
    *[types.int64] * 3,
    types.float32,
)
def update_network(
    floats: Array,
    network_table: Array,
    layers: Array,
    batch: Array,
    action_column: int,
    mask_column: int,
    is_training: bool,
    table: Array,
    uniforms: Array,
    table_size: int,
    first_uniform: int,
    update_count: int,
    tau: np.float32,
) -> None:
    """Repeat `update_count` times: sample `batch` from `table`, update on it, and apply a Polyak update with `tau`.

    `floats`, `network_table` and `layers` are the arena's tables. `action_column` and `mask_column` are columns of
    `batch`. Unless `is_training`, only the TD errors are computed. With a `table_size` of 0 the batch is used as it is,
    and with a `tau` of 0 the target network is unchanged. `UniformSampler.reserve_batches` describes `uniforms`, which
    are read from `first_uniform` on. One entry point serves every case, so it is compiled once.
    """
    arena, network = get_ptr(floats, 0), network_table[0]
    for remaining_count in range(update_count - 1, -1, -1):
        if table_size:
            copy_rows(table, table_size, uniforms, first_uniform + remaining_count * len(batch), batch)
        _update_on_batch(arena, network, layers, batch, action_column, mask_column, is_training)
        if tau:
            interpolate_floats(get_ptr(arena, network.target), get_ptr(arena, network.online), network.block_size, tau)
