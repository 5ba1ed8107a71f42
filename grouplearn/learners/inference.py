"""The forward pass of a built-in network in NumPy, from a copy of its weights, so that no learner is affected."""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights
from grouplearn.state import Array


class ForwardPass(NamedTuple):
    """The results of a network for a batch of observations."""

    outputs: Array  # the Q-values, or an actor's deterministic actions in [−1, 1]
    activations: list[Array]  # of each hidden layer, with one column per unit or convolution channel


def run_forward_pass(architecture: Architecture, weights: Weights, observations: Array) -> ForwardPass:
    """Return the results of the Q-network or actor with `architecture` and `weights` for a batch of `observations`.

    Images are uint8. A noisy network has no noise, and several outputs per action are reduced to their mean.
    """
    layer_names = [name.removesuffix(".weight") for name in weights if name.endswith(".weight")]
    layers = [(weights[f"{name}.weight"], weights[f"{name}.bias"]) for name in layer_names]
    layers.sort(key=lambda layer: -layer[0].ndim)  # the convolutions first, in their order
    values, activations = observations, []
    if architecture.obs_shape[1:]:
        values = values.astype(np.float32) / 255
    for (weight, bias), (_, kernel_size, stride) in zip(layers, architecture.convolutions, strict=False):
        patches = sliding_window_view(values, (kernel_size, kernel_size), (2, 3))[:, :, ::stride, ::stride]
        values = np.maximum(np.tensordot(patches, weight, ((1, 4, 5), (1, 2, 3))) + bias, 0)
        activations.append(values.reshape(-1, len(bias)))
        values = values.transpose(0, 3, 1, 2)
    *hidden_layers, (output_weight, output_bias) = layers[len(architecture.convolutions) :]
    values = values.reshape(len(values), -1).T  # one row per unit: NumPy is slow on a narrow layer's short rows
    for index, (weight, bias) in enumerate(hidden_layers):
        values = weight @ values
        values += bias[:, None]
        if architecture.has_prelu:
            values = np.where(values > 0, values, values * weights[f"slope.{index}"][:, None])
        else:
            np.maximum(values, 0, out=values)
        activations.append(values.T)
    outputs = (output_weight @ values + output_bias[:, None]).T
    if architecture.is_actor:
        return ForwardPass(np.tanh(outputs[:, : architecture.action_count]), activations)
    if architecture.outputs_per_action > 1:
        outputs = outputs.reshape(len(outputs), -1, architecture.outputs_per_action).mean(2)
    if architecture.is_dueling:
        heads = architecture.split_heads(outputs[:, :-1])
        outputs = np.hstack([head + outputs[:, -1:] - head.mean(1, keepdims=True) for head in heads])
    return ForwardPass(outputs, activations)
