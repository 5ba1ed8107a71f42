"""Presents a compiled network to torch code as differentiable functions of tensors."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grouplearn.learners.architecture import LOG_TEMPERATURE
from grouplearn.learners.base import Weights
from grouplearn.learners.compiled.arena import Arena
from grouplearn.learners.compiled.network import CompiledNetwork, Inputs
from grouplearn.learners.torch.frame_source import get_frame_source
from grouplearn.learners.torch.networks import StandardModule
from grouplearn.state import State


class _InputFunction(torch.autograd.Function):
    """An online network's outputs as a function of its last inputs: a critic's action, or a message."""

    @staticmethod
    def forward(context: Any, action: Tensor, network: CompiledNetwork, inputs: Inputs) -> Tensor:
        context.network, context.inputs = network, inputs
        return torch.from_numpy(network.run_forward(inputs, use_target=False))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, None, None]:
        gradient = context.network.compute_input_gradient(context.inputs, output_gradient.numpy())
        return torch.from_numpy(gradient), None, None


class CompiledNetworkAdapter:
    """A `Trainable` whose parameters and optimizer are those of `arena`.

    The kernels serve the usual calls. Any other call, such as one on augmented images, on more rows than a batch or
    with a gradient for the observations, runs in torch on views of the same parameters.
    """

    has_modes = False

    def __init__(self, arena: Arena) -> None:
        self._arena, self.kernels = arena, CompiledNetwork(arena)
        self.architecture = architecture = arena.architecture
        self._input_shape = (architecture.obs_shape[0] + architecture.action_input_size,)
        self._parameters = self._view_block("online")
        for parameter in self._parameters.values():
            parameter.requires_grad_()
        self._target_parameters, self._gradients = self._view_block("target"), self._view_block("gradient")
        self._is_training = False
        self._training_pass: tuple[Inputs, Tensor] | None = None  # the inputs and outputs that the kernels computed
        self._has_torch_pass = False
        self._gradient_block = arena.get_block("gradient")
        self._inputs_by_tensor_id: dict[int, Inputs] = {}

    def register_inputs(self, obs: Tensor) -> None:
        """Check the batch `obs` once, instead of at each call. The caller must keep it, and change only its values."""
        if inputs := self._get_kernel_inputs(obs, None):
            self._inputs_by_tensor_id[id(obs)] = inputs

    def _view_block(self, name: str) -> dict[str, Tensor]:
        views = self._arena.get_parameter_views(self._arena.get_block(name))
        return {parameter_name: torch.from_numpy(view) for parameter_name, view in views.items()}

    def online(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """Return the online network's outputs for `obs` and, if it is a critic, `action`."""
        if (message_size := self.architecture.message_size) and obs.requires_grad:
            obs, action = obs.detach()[:, :-message_size], obs[:, -message_size:]
        inputs, is_training = self._get_kernel_inputs(obs, action), self._is_training and torch.is_grad_enabled()
        if inputs is None or (is_training and self._training_pass):
            self._has_torch_pass |= is_training
            return self._forward_in_torch(self._parameters, obs, action)
        if action is not None and action.requires_grad and torch.is_grad_enabled():
            outputs: Tensor = _InputFunction.apply(action, self.kernels, inputs)
        else:
            outputs = torch.from_numpy(self.kernels.run_forward(inputs, use_target=False)).requires_grad_(is_training)
        if not is_training:
            return outputs
        self._training_pass = inputs, outputs
        return outputs.clone()  # the caller may modify it in place, which a leaf does not allow

    def target(self, obs: Tensor, action: Tensor | None = None) -> Tensor:
        """Return the target network's outputs for `obs` and, if it is a critic, `action`."""
        if id(obs) in self._inputs_by_tensor_id and not obs.requires_grad:
            return torch.from_numpy(self.kernels.run_forward(self._inputs_by_tensor_id[id(obs)], True))
        inputs = self._get_kernel_inputs(obs, action)
        if inputs is None or (action is not None and action.requires_grad and torch.is_grad_enabled()):
            return self._forward_in_torch(self._target_parameters, obs, action)
        return torch.from_numpy(self.kernels.run_forward(inputs, use_target=True))

    def _get_kernel_inputs(self, obs: Tensor, action: Tensor | None) -> Inputs | None:
        """Return `obs` and `action` as the kernels take them, or None if they cannot."""
        if (obs.requires_grad and torch.is_grad_enabled()) or not obs.ndim:
            return None
        if not 0 < obs.shape[0] <= self.kernels.max_row_count:
            return None
        if self.architecture.convolutions:
            return get_frame_source(obs)
        matrix = obs.numpy(force=True)
        if action is not None:
            matrix = np.concatenate([matrix, action.numpy(force=True)], axis=1)
        is_valid = matrix.dtype == np.float32 and matrix.shape[1:] == self._input_shape
        return (np.ascontiguousarray(matrix),) if is_valid else None

    @functools.cached_property
    def _module(self) -> StandardModule:
        with torch.random.fork_rng(devices=[]):  # initializing its unused weights must not advance the generator
            return StandardModule(self.architecture, self.get_weights())

    def _forward_in_torch(self, parameters: dict[str, Tensor], obs: Tensor, action: Tensor | None) -> Tensor:
        shapes = self.architecture.parameter_shapes
        reshaped = {name: parameter.reshape(shapes[name]) for name, parameter in parameters.items()}
        return torch.func.functional_call(self._module, reshaped, (obs, action))

    def get_parameter(self, name: str) -> Tensor:
        """Return the online parameter `name`, as a view of the arena."""
        return self._parameters[name]

    @contextmanager
    def use_training_mode(self) -> Iterator[None]:
        """Record the online network's passes inside this context, for `apply_gradients`."""
        self._is_training, self._training_pass, self._has_torch_pass = True, None, False
        try:
            yield
        finally:
            self._is_training = False

    def use_exploration_mode(self) -> AbstractContextManager[None]:
        """Return a context that does nothing, since the built-in network has no noise."""
        return nullcontext()

    def prepare_backward(self) -> list[Tensor]:
        """Return the outputs of the kernels' recorded pass, and the parameters that torch itself has used."""
        self._torch_parameter_names = [n for n in self._parameters if self._has_torch_pass or n == LOG_TEMPERATURE]
        parameters = [self._parameters[name] for name in self._torch_parameter_names]
        for parameter in parameters:
            parameter.grad = None
        return [*parameters, self._training_pass[1]] if self._training_pass else parameters

    def apply_gradients(self) -> None:
        """Continue the backward pass in the kernels, and step the compiled optimizer."""
        self._gradient_block.fill(0)
        if self._training_pass and (output_gradient := self._training_pass[1].grad) is not None:
            self.kernels.run_backward(self._training_pass[0], output_gradient.numpy())
        for name in self._torch_parameter_names:
            if (gradient := self._parameters[name].grad) is not None:
                self._gradients[name] += gradient
        self.kernels.step_optimizer()

    def sync_target(self, tau: float) -> None:
        """Move the target parameters towards the online ones by the fraction `tau`."""
        self._arena.sync_target(tau)

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient, before clipping."""
        return self._arena.get_gradient_norm()

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the optimizer's step size to `learning_rate`."""
        self._arena.network["lr"] = learning_rate

    def get_weights(self) -> Weights:
        """Return a copy of the online parameters."""
        return self._arena.read_block("online")

    def set_weights(self, weights: Weights) -> None:
        """Overwrite the online parameters with `weights`."""
        self._arena.write_block("online", weights)

    def state(self) -> State:
        """Return the checkpoint state of both networks and the optimizer."""
        return self._arena.state()

    def load(self, state: State) -> None:
        """Restore `state`, as either backend wrote it."""
        self._arena.load(state)
