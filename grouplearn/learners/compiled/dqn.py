"""The steps of a DQN update between the network's passes, shared by dense and convolutional networks.

`q_values` points to the network's outputs, one row per sample. `replay/batch.py` defines the columns of `batch`.
The outputs form one head for a Discrete action, and one head per dimension for a MultiDiscrete one.
"""

import numpy as np

from grouplearn.learners.compiled.losses import compute_td_loss
from grouplearn.learners.compiled.simd import ONE, ZERO, get_ptr
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_kernel


@compile_kernel
def _get_head(arena: Pointer, network: Record, head: int) -> tuple[int, int]:
    """Return the index of the first output of `head`, and the head's size."""
    bounds = get_ptr(arena, network.head_bounds + head)
    return int(bounds[0]), int(bounds[1] - bounds[0])


@compile_kernel
def validate_batch(arena: Pointer, network: Record, batch: Array, action_column: int, mask_column: int) -> None:
    """Raise ValueError unless `batch`, with its `action_column` and `mask_column`, fits `network` in `arena`.

    The kernels check no bounds, so an invalid batch would overrun the arena.
    """
    row_count, column_count = batch.shape
    is_contiguous = row_count == 1 or batch.strides[0] == 4 * column_count
    columns_fit = network.reward_column + 3 <= action_column <= mask_column - network.head_count
    mask_fits = mask_column == column_count or mask_column + network.action_count <= column_count
    if row_count > network.max_row_count or not (is_contiguous and columns_fit and mask_fits):
        raise ValueError(
            "The batch does not fit this learner: it exceeds learner.batch_size or has another row layout."
        )
    for head in range(network.head_count):
        size = _get_head(arena, network, head)[1]
        for row in range(row_count):
            if not 0 <= batch[row, action_column + head] < size:
                raise ValueError("The batch contains an action index that this network has no output for.")


@compile_kernel
def combine_dueling_outputs(arena: Pointer, network: Record, outputs: Pointer) -> None:
    """Convert one sample's `outputs` to Q-values in place, if `network` in `arena` is dueling.

    A dueling network outputs the advantages and then the state value.
    """
    if network.is_dueling:
        for head in range(network.head_count):
            start, size = _get_head(arena, network, head)
            advantages, total = get_ptr(outputs, start), ZERO
            for action in range(size):
                total += advantages[action]
            shift = outputs[network.action_count] - total / np.float32(size)
            for action in range(size):
                advantages[action] += shift


@compile_kernel
def find_argmax(values: Pointer, count: int) -> int:
    """Return the index of the first maximum of `count` `values`."""
    best_index, best_value = 0, values[0]
    for index in range(1, count):
        best_index = index if values[index] > best_value else best_index
        best_value = max(best_value, values[index])
    return best_index


@compile_kernel
def _find_masked_argmax(values: Pointer, mask: Pointer, count: int) -> int:
    best_index = -1
    for index in range(count):
        if mask[index] and (best_index < 0 or values[index] > values[best_index]):
            best_index = index
    # An all-zero mask means that every action is legal.
    return best_index if best_index >= 0 else find_argmax(values, count)


@compile_kernel
def select_next_actions(arena: Pointer, network: Record, q_values: Pointer, batch: Array, mask_column: int) -> None:
    """Store the greedy legal action for each next observation of `batch`, given their `q_values`.

    The action masks start at `mask_column`. Each head's action is stored at `network.next_actions` in `arena`.
    """
    if network.is_dueling:
        for row in range(len(batch)):
            combine_dueling_outputs(arena, network, get_ptr(q_values, row * network.output_stride))
    for head in range(network.head_count):
        start, size = _get_head(arena, network, head)
        next_actions = get_ptr(arena, network.next_actions + head * len(batch))
        for row in range(len(batch)):
            values = get_ptr(q_values, row * network.output_stride + start)
            if mask_column < batch.shape[1]:
                mask = get_ptr(batch, row * batch.shape[1] + mask_column + start)
                next_actions[row] = start + _find_masked_argmax(values, mask, size)
            else:
                next_actions[row] = start + find_argmax(values, size)


@compile_kernel
def compute_td_targets(arena: Pointer, network: Record, q_values: Pointer, batch: Array, mask_column: int) -> None:
    """Store reward + discount × Q(next_obs, next action) for each row of `batch` at `network.td_targets` in `arena`.

    `q_values` are the target network's outputs. For Double DQN, `select_next_actions` must already have run on the
    online network's. Otherwise it runs here, with `mask_column`. With several heads, Q is their mean.
    """
    if network.is_double:
        for row in range(len(batch)):
            combine_dueling_outputs(arena, network, get_ptr(q_values, row * network.output_stride))
    else:
        select_next_actions(arena, network, q_values, batch, mask_column)
    td_targets, next_actions = get_ptr(arena, network.td_targets), get_ptr(arena, network.next_actions)
    head_scale = ONE / np.float32(network.head_count)
    for row in range(len(batch)):
        values = get_ptr(q_values, row * network.output_stride)
        next_value = values[int(next_actions[row])]
        for head in range(1, network.head_count):
            next_value += values[int(next_actions[head * len(batch) + row])]
        reward, discount = batch[row, network.reward_column], batch[row, network.reward_column + 1]
        td_targets[row] = reward + discount * (next_value * head_scale)


@compile_kernel
def compute_loss(
    arena: Pointer, network: Record, q_values: Pointer, batch: Array, action_column: int, is_training: bool
) -> None:
    """Store in `arena` the TD errors of `batch` and the gradient of the loss with respect to the network's outputs.

    `q_values` are the online outputs, and `action_column` holds the actions taken. If `is_training`, the mean Q-value
    and the mean loss are added to `network.metric_sums`. With several heads, each quantity is their mean.
    """
    td_targets = get_ptr(arena, network.td_targets)
    td_errors = get_ptr(arena, network.td_errors)
    output_gradient = get_ptr(arena, network.output_gradient)
    row_count, stride, action_count = len(batch), network.output_stride, network.action_count
    for i in range(row_count * stride):
        output_gradient[i] = 0
    for row in range(row_count):
        combine_dueling_outputs(arena, network, get_ptr(q_values, row * stride))
        td_errors[row] = 0
    term_count, head_scale = row_count * network.head_count, ONE / np.float32(network.head_count)
    q_sum, loss_sum, mean_scale = 0.0, 0.0, ONE / np.float32(term_count)
    for head in range(network.head_count):
        start, size = _get_head(arena, network, head)
        for row in range(row_count):
            head_offset, weight = row * stride + start, batch[row, network.reward_column + 2]
            action_offset = head_offset + int(batch[row, action_column + head])
            td_error = td_targets[row] - q_values[action_offset]
            td_errors[row] += td_error * head_scale
            loss, derivative = compute_td_loss(network, td_error)
            q_sum += q_values[action_offset]
            loss_sum += weight * loss
            q_gradient = output_gradient[action_offset] = -derivative * weight * mean_scale
            if network.is_dueling:
                for action in range(size):
                    output_gradient[head_offset + action] -= q_gradient / np.float32(size)
                output_gradient[row * stride + action_count] += q_gradient
    if is_training:
        network.metric_sums[0] += q_sum / term_count
        network.metric_sums[1] += loss_sum / term_count
