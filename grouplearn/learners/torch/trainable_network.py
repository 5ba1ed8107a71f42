"""One torch network with its target network and its optimizer."""

import copy
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import nn

from grouplearn.learners.base import Weights
from grouplearn.learners.torch import modes
from grouplearn.learners.torch.networks import StandardModule
from grouplearn.settings import LearnerSettings
from grouplearn.state import State

# For each optimizer, torch's name for each moment that a checkpoint stores.
MOMENT_KEYS = {
    "adam": {"momentum": "exp_avg", "square": "exp_avg_sq"},
    "rmsprop": {"square": "square_avg"},
    "centered_rmsprop": {"momentum": "grad_avg", "square": "square_avg"},
}


class Optimizable(Protocol):
    """Parameters with an optimizer, as `step_optimizers` uses them."""

    def prepare_backward(self) -> list[torch.Tensor]:
        """Clear the gradients, and return the tensors whose `grad` `apply_gradients` will read."""

    def apply_gradients(self) -> None:
        """Clip the gradient, and step the optimizer."""


class Trainable(Optimizable, Protocol):
    """An online network with its target network and its optimizer, as the torch learners use them."""

    @property
    def has_modes(self) -> bool:
        """Whether the network is a plug-in, whose output may depend on its training mode."""

    @property
    def online(self) -> Callable[..., torch.Tensor]:
        """The online network."""

    @property
    def target(self) -> Callable[..., torch.Tensor]:
        """The target network, or the online one if there is none."""

    def get_parameter(self, name: str) -> torch.Tensor:
        """Return the online parameter `name`."""

    def use_training_mode(self) -> AbstractContextManager[None]:
        """Return the context for the forward pass of the loss that `step_optimizers` then gets."""

    def use_exploration_mode(self) -> AbstractContextManager[None]:
        """Return the context for the forward pass of a training action."""

    def sync_target(self, tau: float) -> None:
        """Move the target parameters towards the online ones by the fraction `tau`."""

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient, before clipping."""

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the optimizer's step size to `learning_rate`."""

    def get_weights(self) -> Weights:
        """Return a copy of the online parameters."""

    def set_weights(self, weights: Weights) -> None:
        """Overwrite the online parameters with `weights`."""

    def state(self) -> State:
        """Return the checkpoint state of both networks and the optimizer."""

    def load(self, state: State) -> None:
        """Restore `state`."""


def step_optimizers(loss: torch.Tensor, *networks: Optimizable) -> None:
    """Backpropagate `loss` to the parameters of `networks` only, and step the optimizer of each."""
    loss.backward(inputs=[tensor for network in networks for tensor in network.prepare_backward()])
    for network in networks:
        network.apply_gradients()


def _convert_to_arrays(tensors: Iterable[tuple[str, torch.Tensor]]) -> Weights:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors}


def _convert_to_tensors(weights: Weights) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(value) for name, value in weights.items()}


class TrainableNetwork:
    """The online `network`, already on its device, with the optimizer and target network that `config` describes.

    If `has_target` is false, `target` is the online network. With `is_on_gpu`, the optimizer supports CUDA graphs.
    """

    def __init__(self, network: nn.Module, config: LearnerSettings, is_on_gpu: bool, has_target: bool = True) -> None:
        self._config, self.online = config, network.eval()
        self.target = copy.deepcopy(network) if has_target and config.target != "none" else network
        self._parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self._optimizer = self._build_optimizer(is_on_gpu)
        self._unclipped_norm: torch.Tensor | None = None  # of the latest gradient, if `clip_norm` is set
        # Switching modes visits every module, so it is done only for a network that may depend on them.
        self.has_modes = not isinstance(network, StandardModule)

    def get_parameter(self, name: str) -> torch.Tensor:
        """Return the online parameter `name`."""
        return self.online.get_parameter(name)

    def use_training_mode(self) -> AbstractContextManager[None]:
        """Return the context in which the online network is in training mode."""
        return modes.use_training_mode(self.online) if self.has_modes else nullcontext()

    def use_exploration_mode(self) -> AbstractContextManager[None]:
        """Return the context in which the online network's noise applies, but not its dropout or batch statistics."""
        return modes.use_exploration_mode(self.online) if self.has_modes else nullcontext()

    def _build_optimizer(self, is_on_gpu: bool) -> torch.optim.Optimizer:
        config, parameters = self._config, list(self._parameters.values())
        if config.optimizer == "adam":
            betas = config.beta1, config.beta2
            return torch.optim.Adam(parameters, config.lr, betas, config.eps, fused=True, capturable=is_on_gpu)
        centered = config.optimizer == "centered_rmsprop"
        return torch.optim.RMSprop(
            parameters, config.lr, config.alpha, config.eps, centered=centered, foreach=True, capturable=is_on_gpu
        )

    def prepare_backward(self) -> list[torch.Tensor]:
        """Clear the gradients, and return the parameters."""
        self._optimizer.zero_grad()
        return list(self._parameters.values())

    def apply_gradients(self) -> None:
        """Clip the gradient, and step the optimizer."""
        if self._config.clip_norm:
            self._unclipped_norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._config.clip_norm)
        # The moments of dead units decay into denormal numbers, which CPUs are slow on. The flag applies to all of
        # this thread's arithmetic, the environment's too, so it is set for this call only.
        torch.set_flush_denormal(True)
        try:
            self._optimizer.step()
        finally:
            torch.set_flush_denormal(False)

    @torch.no_grad()
    def sync_target(self, tau: float) -> None:
        """Move the target parameters towards the online ones by the fraction `tau`, and copy the buffers."""
        if self.target is self.online:
            return
        # In place: a captured graph keeps reading the same memory.
        targets, sources = tuple(self.target.parameters()), tuple(self.online.parameters())
        if tau == 1:
            torch._foreach_copy_(targets, sources)
        else:
            torch._foreach_lerp_(targets, sources, tau)
        for target_buffer, buffer in zip(self.target.buffers(), self.online.buffers(), strict=True):
            target_buffer.copy_(buffer)

    def get_gradient_norm(self) -> float:
        """Return the L2 norm of the latest update's gradient, before clipping."""
        if self._unclipped_norm is not None:
            return float(self._unclipped_norm)
        gradients = [parameter.grad for parameter in self._parameters.values() if parameter.grad is not None]
        return float(nn.utils.get_total_norm(gradients))

    def set_learning_rate(self, learning_rate: float) -> None:
        """Set the optimizer's step size to `learning_rate`. CUDA graphs must then be captured again."""
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate

    def get_weights(self) -> Weights:
        """Return a copy of the online network's `state_dict` as arrays."""
        return _convert_to_arrays(self.online.state_dict().items())

    def set_weights(self, weights: Weights) -> None:
        """Load `weights` into the online network."""
        self.online.load_state_dict(_convert_to_tensors(weights))

    def state(self) -> State:
        """Return the checkpoint state of both networks and the optimizer, in the format that both backends share."""
        moments, moment_keys = self._optimizer.state, MOMENT_KEYS[self._config.optimizer]
        state: State = {"online": self.get_weights(), "target": _convert_to_arrays(self.target.state_dict().items())}
        for block in ("momentum", "square"):
            state[block] = _convert_to_arrays(
                (name, moments.get(p, {}).get(moment_keys.get(block), torch.zeros_like(p)))
                for name, p in self._parameters.items()
            )
        state["steps"] = max((int(entry["step"]) for entry in moments.values()), default=0)
        return state

    def load(self, state: State) -> None:
        """Restore `state`. This replaces the optimizer's tensors, so CUDA graphs must be captured again."""
        self.target.load_state_dict(_convert_to_tensors(state["target"]))
        self.set_weights(state["online"])
        optimizer_state = self._optimizer.state_dict()
        for index, (name, parameter) in enumerate(self._parameters.items()):
            optimizer_state["state"][index] = {"step": torch.tensor(float(state["steps"]))} | {
                # The fused optimizer needs each moment laid out as its parameter is.
                key: torch.empty_like(parameter).copy_(torch.from_numpy(state[block][name]))
                for block, key in MOMENT_KEYS[self._config.optimizer].items()
            }
        self._optimizer.load_state_dict(optimizer_state)
