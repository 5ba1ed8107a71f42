"""Entry points for the separate passes of a dense network, from which a plug-in algorithm's update is assembled.

No bounds are checked here: the caller, `torch/compiled/network.py`, checks every shape.
"""

from numba import types

from grouplearn.learners.compiled import optimizer
from grouplearn.learners.compiled.arena import MATRIX_TYPE, NETWORK_TYPES
from grouplearn.learners.compiled.layers import (
    backward_dense,
    backward_to_inputs,
    forward_dense,
    load_output_gradient,
    store_outputs,
)
from grouplearn.learners.compiled.simd import get_ptr
from grouplearn.state import Array
from grouplearn.utils.jit import compile_entry_point


@compile_entry_point(*NETWORK_TYPES, MATRIX_TYPE, types.boolean, MATRIX_TYPE)
def run_forward(
    floats: Array, network_table: Array, layers: Array, inputs: Array, use_target: bool, outputs: Array
) -> None:
    """Write to `outputs` the result for each row of `inputs`, from the target network if `use_target`.

    `floats`, `network_table` and `layers` are the arena's tables, here and below.
    """
    arena, network = get_ptr(floats, 0), network_table[0]
    parameters = get_ptr(arena, network.target if use_target else network.online)
    result = forward_dense(arena, network, layers, parameters, (get_ptr(inputs, 0), inputs.shape[1]), len(inputs))
    store_outputs(outputs, network, result)


@compile_entry_point(*NETWORK_TYPES, MATRIX_TYPE, MATRIX_TYPE)
def run_backward(floats: Array, network_table: Array, layers: Array, inputs: Array, output_gradient: Array) -> None:
    """Backpropagate `output_gradient` to the online parameters of `floats`, `network_table` and `layers`.

    The last forward pass must have been the online network's, on `inputs`.
    """
    arena, network = get_ptr(floats, 0), network_table[0]
    load_output_gradient(arena, network, output_gradient)
    backward_dense(arena, network, layers, (get_ptr(inputs, 0), inputs.shape[1]), len(inputs))


@compile_entry_point(*NETWORK_TYPES, MATRIX_TYPE, types.int64, MATRIX_TYPE)
def compute_input_gradient(
    floats: Array, network_table: Array, layers: Array, output_gradient: Array, first_input: int, input_gradient: Array
) -> None:
    """Backpropagate `output_gradient` through the last forward pass of `floats`, `network_table` and `layers`.

    `input_gradient` gets the gradient of the inputs from `first_input` on, in rows padded to a multiple of LANES.
    """
    arena, network = get_ptr(floats, 0), network_table[0]
    load_output_gradient(arena, network, output_gradient)
    backward_to_inputs(get_ptr(input_gradient, 0), arena, network, layers, first_input, len(output_gradient))


@compile_entry_point(*NETWORK_TYPES[:2])
def step_optimizer(floats: Array, network_table: Array) -> None:
    """Apply the gradient block of the arena that `floats` and `network_table` describe to its online parameters."""
    optimizer.step_optimizer(get_ptr(floats, 0), network_table[0])
