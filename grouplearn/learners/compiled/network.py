"""A compiled network's forward pass, backward pass and optimizer as separate calls on NumPy arrays."""

from functools import partial

import numpy as np

from grouplearn.learners.compiled import passes_on_vectors
from grouplearn.learners.compiled.arena import Arena, pad_to_lanes
from grouplearn.state import Array

Inputs = tuple[Array] | tuple[Array, Array]
"""A contiguous float32 matrix of vectors; or uint8 frames, and each image's contiguous int32 indices into them."""


class CompiledNetwork:
    """The online and target networks in `arena`. They share one set of activations: that of the last forward pass."""

    def __init__(self, arena: Arena) -> None:
        self.arena, self.max_row_count = arena, int(arena.network["max_row_count"])
        self._output_size = arena.architecture.dense_sizes[-1][1]
        self._last_online_inputs: Inputs | None = None
        self._passes = passes_on_vectors
        if arena.architecture.convolutions:
            from grouplearn.learners.compiled import passes_on_images  # importing it compiles it

            self._passes = passes_on_images  # type: ignore[misc]
        self._forward_kernel = partial(self._passes.run_forward, *arena.tables)

    def run_forward(self, inputs: Inputs, use_target: bool) -> Array:
        """Return the outputs for up to `max_row_count` `inputs`, from the target network if `use_target`."""
        outputs = np.empty((len(inputs[-1]), self._output_size), np.float32)
        self._forward_kernel(*inputs, use_target, outputs)
        self._last_online_inputs = None if use_target else inputs
        return outputs

    def run_backward(self, inputs: Inputs, output_gradient: Array) -> None:
        """Overwrite the gradient block, given the loss's `output_gradient` for the online outputs of `inputs`."""
        self._restore_activations(inputs)
        self._passes.run_backward(*self.arena.tables, *inputs, np.ascontiguousarray(output_gradient, np.float32))

    def compute_input_gradient(self, inputs: Inputs, output_gradient: Array) -> Array:
        """Return the gradient of the action or the message in `inputs`, given the online outputs' `output_gradient`."""
        self._restore_activations(inputs)
        size = self.arena.architecture.differentiable_input_size
        output_gradient = np.ascontiguousarray(output_gradient, np.float32)
        gradient = np.empty((len(output_gradient), pad_to_lanes(size)), np.float32)
        first_input = inputs[0].shape[1] - size
        passes_on_vectors.compute_input_gradient(*self.arena.tables, output_gradient, first_input, gradient)
        return gradient[:, :size]

    def step_optimizer(self) -> None:
        """Apply the gradient block to the online parameters."""
        passes_on_vectors.step_optimizer(*self.arena.tables[:2])

    def _restore_activations(self, inputs: Inputs) -> None:
        if self._last_online_inputs is not inputs:
            self.run_forward(inputs, use_target=False)
