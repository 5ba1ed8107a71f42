"""The forward and backward passes of a stack of dense layers.

Weights are inputs × outputs, and activations are rows × units, with one row per sample. The first layer has separate
functions, because for images the convolutions compute it.
"""

import numpy as np

from grouplearn.learners.compiled import delta_inputs
from grouplearn.learners.compiled.gemm import compute_gemm, transpose_matrix
from grouplearn.learners.compiled.simd import LANES, NO_FLOOR, ONE, ZERO, backward_prelu, forward_prelu, get_ptr
from grouplearn.learners.compiled.sparse_gemm import MIN_PANEL_WIDTH, compute_sparse_gemm
from grouplearn.state import Array
from grouplearn.utils.jit import Pointer, Record, compile_kernel, to_int64

StridedMatrix = tuple[Pointer, int]  # (pointer, row stride)


@compile_kernel
def _pad_to_lanes(float_count: int) -> int:
    return -(-float_count // LANES) * LANES


@compile_kernel
def get_activation_floor(network: Record) -> np.float32:
    """Return the lower bound that a GEMM applies to the hidden layers of `network`.

    A floor of 0 fuses ReLU into the GEMM. PReLU needs the pre-activations, so it has no floor.
    """
    return NO_FLOOR if network.has_prelu else ZERO


@compile_kernel
def _multiply_activations(
    arena: Pointer,
    network: Record,
    out: Pointer,
    initial: Pointer,
    inputs: StridedMatrix,
    right: Pointer,
    sizes: tuple[int, int, int],
    floor: np.float32,
) -> None:
    """Run the GEMM for `inputs` that passed an activation: sparse after ReLU. `sizes` is (rows, depth, columns)."""
    if network.has_prelu:
        compute_gemm(out, initial, (inputs[0], inputs[1], to_int64(1)), right, *sizes, floor)
    else:
        compute_sparse_gemm(out, initial, inputs, right, *sizes, floor, get_ptr(arena, network.packed))


@compile_kernel
def forward_dense(
    arena: Pointer, network: Record, layers: Array, parameters: Pointer, inputs: StridedMatrix, row_count: int
) -> Pointer:
    """Return a pointer to the outputs that the block `parameters` gives for `row_count` rows of `inputs`.

    `network` and `layers` describe the network, and its activations stay in `arena`.
    """
    layer, left = layers[0], (inputs[0], inputs[1], to_int64(1))
    network.is_delta_encoded = delta_inputs.encode_differences(arena, network, layer, inputs, row_count)
    if network.is_delta_encoded:
        delta_inputs.forward_first_layer(arena, network, layer, parameters, row_count)
    else:
        out = get_ptr(arena, layer.pre_activation)
        bias = get_ptr(parameters, layer.bias)
        weight = get_ptr(parameters, layer.weight)
        compute_gemm(out, bias, left, weight, row_count, layer.input_count, layer.stride, get_activation_floor(network))
    return forward_later_layers(arena, network, layers, parameters, row_count)


@compile_kernel
def forward_later_layers(
    arena: Pointer, network: Record, layers: Array, parameters: Pointer, row_count: int
) -> Pointer:
    """Apply the `layers` after the first to `row_count` rows, and return a pointer to the outputs.

    The first layer's result must be in `arena`. `parameters` is the online or target block of `network`.
    """
    last_index = len(layers) - 1
    for index in range(1, last_index + 1):
        layer, previous_layer = layers[index], layers[index - 1]
        pre_activation = get_ptr(arena, previous_layer.pre_activation)
        activation = get_ptr(arena, previous_layer.activation)
        if network.has_prelu:
            slope = get_ptr(parameters, previous_layer.slope)
            for j in range(0, previous_layer.stride, LANES):
                forward_prelu(
                    get_ptr(activation, j),
                    get_ptr(pre_activation, j),
                    get_ptr(slope, j),
                    row_count,
                    previous_layer.stride,
                )
        floor = NO_FLOOR if index == last_index else get_activation_floor(network)
        out = get_ptr(arena, layer.pre_activation)
        bias = get_ptr(parameters, layer.bias)
        weight = get_ptr(parameters, layer.weight)
        _multiply_activations(
            arena,
            network,
            out,
            bias,
            (activation, previous_layer.stride),
            weight,
            (row_count, layer.input_count, layer.stride),
            floor,
        )
    return get_ptr(arena, layers[last_index].pre_activation)


@compile_kernel
def backward_dense(arena: Pointer, network: Record, layers: Array, inputs: StridedMatrix, row_count: int) -> None:
    """Backpropagate `network.output_gradient` through `layers`, and fill the gradient block in `arena`.

    The last forward pass must have been the online network's, on the same `row_count` rows of `inputs`.
    """
    layer, gradient = layers[0], backward_later_layers(arena, network, layers, row_count)
    _compute_bias_gradient(arena, network, layer, gradient, row_count)
    if network.is_delta_encoded:
        delta_inputs.compute_weight_gradient(arena, network, layer, gradient)
    else:
        _compute_weight_gradient(arena, network, layer, inputs, gradient, row_count, np.bool_(False))


@compile_kernel
def backward_to_inputs(
    out: Pointer, arena: Pointer, network: Record, layers: Array, first_input: int, row_count: int
) -> None:
    """Backpropagate `network.output_gradient` in `arena` through `layers` to the inputs from `first_input` on.

    `out` gets `row_count` rows, each padded to a multiple of LANES. No weight or bias gradient is computed.
    """
    gradient, spare_gradient = get_ptr(arena, network.output_gradient), get_ptr(arena, network.spare_gradient)
    for index in range(len(layers) - 1, 0, -1):
        _backward_layer(spare_gradient, arena, network, layers, index, gradient, row_count)
        gradient, spare_gradient = spare_gradient, gradient
    width = _pad_to_lanes(layers[0].input_count - first_input)
    _compute_input_gradient(out, arena, network, layers[0], first_input, width, gradient, row_count)


@compile_kernel
def backward_later_layers(arena: Pointer, network: Record, layers: Array, row_count: int) -> Pointer:
    """Backpropagate `row_count` rows of `network.output_gradient` through the `layers` after the first.

    Write their parameter gradients to `arena`, and return the gradient of the first layer's pre-activations.
    """
    gradient, spare_gradient = get_ptr(arena, network.output_gradient), get_ptr(arena, network.spare_gradient)
    for index in range(len(layers) - 1, 0, -1):
        layer, previous_layer = layers[index], layers[index - 1]
        _compute_weight_gradient(
            arena,
            network,
            layer,
            (get_ptr(arena, previous_layer.activation), previous_layer.stride),
            gradient,
            row_count,
            np.bool_(True),
        )
        _compute_bias_gradient(arena, network, layer, gradient, row_count)
        _backward_layer(spare_gradient, arena, network, layers, index, gradient, row_count)
        gradient, spare_gradient = spare_gradient, gradient
    return gradient


@compile_kernel
def _backward_layer(
    out: Pointer, arena: Pointer, network: Record, layers: Array, index: int, gradient: Pointer, row_count: int
) -> None:
    """Backpropagate the pre-activation `gradient` of layer `index` to the previous layer's pre-activations in `out`."""
    previous_layer = layers[index - 1]
    _compute_input_gradient(out, arena, network, layers[index], to_int64(0), previous_layer.stride, gradient, row_count)
    _backward_activation(arena, network, previous_layer, out, row_count)


@compile_kernel
def _compute_weight_gradient(
    arena: Pointer,
    network: Record,
    layer: Record,
    inputs: StridedMatrix,
    gradient: Pointer,
    row_count: int,
    is_hidden: bool,
) -> None:
    """Compute `inputs`ᵀ @ `gradient`. If `is_hidden`, `inputs` are a hidden layer's activations, padded to LANES."""
    weight_gradient, zeros = get_ptr(arena, network.gradient + layer.weight), get_ptr(arena, network.zeros)
    sizes, transposed = (layer.input_count, row_count, layer.stride), get_ptr(arena, network.transposed)
    if is_hidden and not network.has_prelu and layer.stride >= MIN_PANEL_WIDTH:
        transpose_matrix(transposed, inputs[0], _pad_to_lanes(row_count), inputs[1])
        _multiply_activations(
            arena, network, weight_gradient, zeros, (transposed, _pad_to_lanes(row_count)), gradient, sizes, NO_FLOOR
        )
    elif (
        is_hidden and layer.stride == LANES and layer.input_count >= MIN_PANEL_WIDTH and layer.input_count % LANES == 0
    ):
        # With few outputs, most lanes would be padding, so compute the transposed gradient and transpose it back.
        transposed_result = get_ptr(transposed, LANES * _pad_to_lanes(row_count))
        packed = get_ptr(arena, network.packed)
        transpose_matrix(transposed, gradient, _pad_to_lanes(row_count), layer.stride)
        compute_sparse_gemm(
            transposed_result,
            zeros,
            (transposed, _pad_to_lanes(row_count)),
            inputs[0],
            layer.stride,
            row_count,
            inputs[1],
            NO_FLOOR,
            packed,
        )
        transpose_matrix(weight_gradient, transposed_result, layer.stride, inputs[1])
    else:
        compute_gemm(weight_gradient, zeros, (inputs[0], to_int64(1), inputs[1]), gradient, *sizes, NO_FLOOR)


@compile_kernel
def _compute_bias_gradient(arena: Pointer, network: Record, layer: Record, gradient: Pointer, row_count: int) -> None:
    # The result has one row, which is the tile height of the sparse GEMM.
    out = get_ptr(arena, network.gradient + layer.bias)
    zeros = get_ptr(arena, network.zeros)
    ones = get_ptr(arena, network.ones)
    compute_sparse_gemm(
        out,
        zeros,
        (ones, row_count),
        gradient,
        to_int64(1),
        row_count,
        layer.stride,
        NO_FLOOR,
        get_ptr(arena, network.packed),
    )


@compile_kernel
def _compute_input_gradient(
    out: Pointer,
    arena: Pointer,
    network: Record,
    layer: Record,
    first_input: int,
    width: int,
    gradient: Pointer,
    row_count: int,
) -> None:
    """Write `gradient` @ weightsᵀ to `out`, for `width` inputs of `layer` from `first_input` on."""
    # Padding to LANES reads past the last row of weights. Those values reach only the padding columns, which the
    # activation's derivative then zeroes.
    transposed = get_ptr(arena, network.transposed)
    transpose_matrix(
        transposed, get_ptr(arena, network.online + layer.weight + first_input * layer.stride), width, layer.stride
    )
    zeros, sizes = get_ptr(arena, network.zeros), (row_count, layer.output_count, width)
    _multiply_activations(arena, network, out, zeros, (gradient, layer.stride), transposed, sizes, NO_FLOOR)


@compile_kernel
def _backward_activation(arena: Pointer, network: Record, layer: Record, gradient: Pointer, row_count: int) -> None:
    """Backpropagate `gradient` through the activation of `layer`, in place. For PReLU, also fill the slope gradient."""
    width, pre_activation = layer.stride, get_ptr(arena, layer.pre_activation)
    if not network.has_prelu:
        for i in range(row_count * width):
            gradient[i] *= ONE if pre_activation[i] > 0 else ZERO
        return
    slope, slope_gradient = get_ptr(arena, network.online + layer.slope), get_ptr(arena, network.gradient + layer.slope)
    for j in range(0, width, LANES):
        backward_prelu(
            get_ptr(gradient, j),
            get_ptr(pre_activation, j),
            get_ptr(slope, j),
            get_ptr(slope_gradient, j),
            row_count,
            width,
        )


@compile_kernel
def store_outputs(outputs: Array, network: Record, padded_outputs: Pointer) -> None:
    """Copy `padded_outputs`, whose rows have the stride of `network`'s last layer, to the matrix `outputs`."""
    for row in range(len(outputs)):
        source = get_ptr(padded_outputs, row * network.output_stride)
        destination = get_ptr(outputs, row * outputs.shape[1])
        for column in range(outputs.shape[1]):
            destination[column] = source[column]


@compile_kernel
def load_output_gradient(arena: Pointer, network: Record, output_gradient: Array) -> None:
    """Copy the matrix `output_gradient` to where the backward pass of `network` reads it in `arena`, with padding."""
    column_count = output_gradient.shape[1]
    for row in range(len(output_gradient)):
        source = get_ptr(output_gradient, row * column_count)
        destination = get_ptr(arena, network.output_gradient + row * network.output_stride)
        for column in range(column_count):
            destination[column] = source[column]
        for column in range(column_count, network.output_stride):
            destination[column] = 0
