"""Loads a saved agent's network as a standard torch module."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from grouplearn.envs.base import ActionBounds
from grouplearn.learners.architecture import Architecture
from grouplearn.learners.base import Weights, select_network_weights
from grouplearn.learners.factory import build_dqn_algorithm, build_torch_module
from grouplearn.learners.torch.dqn import TorchDQN
from grouplearn.store.policies import allow_user_code, resolve_agent_name
from grouplearn.store.stored_run import StoredRun
from grouplearn.store.weights import build_agent_architectures, load_agent_weights
from grouplearn.utils.errors import UsageError
from grouplearn.utils.seeding import preserve_global_rngs


def load_network(
    run_dir: str | Path,
    agent: str | None = None,
    *,
    step: int | None = None,
    trust_code: bool = False,
    config_dir: str | Path | None = None,
) -> nn.Module:
    """Load an agent's final network from a finished run, as a torch module on the CPU in eval mode.

    Args:
        run_dir: The run's directory, as in the `run_dir` column of `load_results`.
        agent: The agent's name. It may be omitted if the run has only one agent.
        step: The environment step of a snapshot (see `snapshot_every_steps`) to load instead of the final weights. The
            run need not have finished.
        trust_code: Whether to import the plug-in network, or distributional algorithm, that the run names.
        config_dir: The directory from which plug-ins are imported.

    Returns:
        A module whose input is a float batch of observations, with images scaled to [0, 1]. For discrete actions, its
        output is the Q-values, of shape (batch, actions). For a CS-DQN voting ensemble the shape is (batch, actions,
        2): each voter's value of not taking and of taking its action. For continuous actions, the output is the
        deterministic actions, in the shape, range and dtype of the environment's action space.

    Raises:
        UsageError: `run_dir` is not an intact, finished run; `agent` is unknown, or omitted although the run has
            several; `step` has no snapshot;
            the network is a plug-in and `trust_code` is false; or the agent is a plug-in voting ensemble.
    """
    run = StoredRun.open(run_dir)
    agent = resolve_agent_name(run, agent)
    settings = run.get_agent_settings(agent)
    architecture, weights = build_agent_architectures(run, agent)[0], load_agent_weights(run, agent, step)
    if architecture.message_size:
        raise UsageError(f"The networks of {agent} exchange messages, so they are not one module. Use load_policy.")
    if architecture.is_actor:
        weights = [select_network_weights("actor", weights[0])]
    output_count = architecture.outputs_per_action
    components = [settings.network, settings.algorithm] if output_count > 1 else [settings.network]
    allow_user_code([spec.kind for spec in components if spec.is_plugin], trust_code, config_dir)
    with preserve_global_rngs():  # initializing a layer must not advance the caller's generators
        if not settings.has_custom_network:
            layers = _build_standard_layers(architecture, weights)
        elif len(weights) == 1:
            layers = [build_torch_module(settings, architecture, np.random.default_rng(0))]
            layers[0].load_state_dict({name: torch.from_numpy(value) for name, value in weights[0].items()})
        else:
            raise UsageError("A voting ensemble of plug-in networks cannot be loaded as one module. Use load_policy.")
        if architecture.is_dueling:
            layers.append(_build_dueling_layer(architecture, len(weights)))
        if output_count > 1:
            layers.append(_QValueReduction(build_dqn_algorithm(settings, np.random.default_rng(0))))
        if bounds := run.spaces.agents.get(agent, run.spaces).bounds:
            layers += _build_action_layers(bounds)
    if run.condition.is_voting:
        layers.append(nn.Unflatten(1, (len(weights), architecture.action_count)))
    return (layers[0] if len(layers) == 1 else nn.Sequential(*layers)).eval()


def _build_standard_layers(architecture: Architecture, networks: list[Weights]) -> list[nn.Module]:
    """Return the layers of the built-in `architecture`, with the weights of `networks`.

    An ensemble's networks are merged into one. They share the input, and later layers are grouped or block-diagonal.
    """

    def get_tensors(name: str) -> list[torch.Tensor]:
        return [torch.from_numpy(weights[name]) for weights in networks]

    layers: list[nn.Module] = []
    for index, (_, kernel_size, stride) in enumerate(architecture.convolutions):
        weight = torch.cat(get_tensors(f"conv.{index}.weight"))
        groups = len(networks) if layers else 1
        convolution = nn.Conv2d(groups * weight.shape[1], len(weight), kernel_size, stride, groups=groups)
        convolution.load_state_dict({"weight": weight, "bias": torch.cat(get_tensors(f"conv.{index}.bias"))})
        layers += [convolution, nn.ReLU()]
    if layers:
        layers.append(nn.Flatten())
    for index in range(len(architecture.dense_sizes)):
        matrices = get_tensors(f"dense.{index}.weight")
        weight = torch.block_diag(*matrices) if layers else torch.cat(matrices)
        layers.append(_build_linear_layer(weight, torch.cat(get_tensors(f"dense.{index}.bias"))))
        if index < len(architecture.hidden_sizes) and architecture.has_prelu:
            layers.append(nn.PReLU(len(weight)))
            layers[-1].load_state_dict({"weight": torch.cat(get_tensors(f"slope.{index}"))})
        elif index < len(architecture.hidden_sizes):
            layers.append(nn.ReLU())
    return layers


class _QValueReduction(nn.Module):
    """Reduces each action's outputs to its Q-value, as `algorithm` does."""

    def __init__(self, algorithm: TorchDQN) -> None:
        super().__init__()
        self._algorithm = algorithm

    def forward(self, outputs: torch.Tensor) -> torch.Tensor:
        """Return the Q-values for the flat `outputs` of the network."""
        return self._algorithm.compute_q_values(outputs.unflatten(1, (-1, self._algorithm.outputs_per_action)))


def _build_dueling_layer(architecture: Architecture, network_count: int) -> nn.Module:
    """Return a fixed linear layer that computes Q = A − mean(A) + V. V is the last output of each network."""
    action_count = architecture.action_count
    centering = torch.block_diag(*[torch.eye(size) - 1 / size for size in architecture.head_sizes or [action_count]])
    block = torch.cat([centering, torch.ones(action_count, 1)], 1)
    weight = torch.block_diag(*[torch.kron(block, torch.eye(architecture.outputs_per_action))] * network_count)
    return _build_linear_layer(weight, torch.zeros(len(weight))).requires_grad_(False)


class _ActionScale(nn.Module):
    """Maps actions from [−1, 1] to `bounds` as `load_policy` does: in float64, rounded once to the space's dtype."""

    low: torch.Tensor
    high: torch.Tensor

    def __init__(self, bounds: ActionBounds) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(bounds.low, dtype=torch.float64))
        self.register_buffer("high", torch.tensor(bounds.high, dtype=torch.float64))
        self.dtype = torch.float64 if np.dtype(bounds.dtype).itemsize > 4 else getattr(torch, bounds.dtype)

    def forward(self, actions: torch.Tensor) -> torch.Tensor:
        """Return `actions` rescaled to the bounds."""
        scaled = self.low + (self.high - self.low) / 2 * (actions.double() + 1)
        return torch.minimum(scaled, self.high).to(self.dtype)


def _build_action_layers(bounds: ActionBounds) -> list[nn.Module]:
    """Return layers that select the means (the first half of an actor's outputs), apply tanh and scale to `bounds`."""
    action_size = len(bounds.low)
    mean_layer = _build_linear_layer(torch.eye(action_size, 2 * action_size), torch.zeros(action_size))
    layers: list[nn.Module] = [mean_layer.requires_grad_(False), nn.Tanh()]
    if bounds.dtype == "float32":  # nn.Linear is precise enough, and can be unpickled without grouplearn
        low, high = torch.tensor([bounds.low, bounds.high], dtype=torch.float64)
        layers.append(_build_linear_layer(torch.diag((high - low) / 2), (high + low) / 2).requires_grad_(False))
    else:
        layers.append(_ActionScale(bounds))
    if len(bounds.shape) != 1:
        layers.append(nn.Unflatten(1, bounds.shape) if bounds.shape else nn.Flatten(0))
    return layers


def _build_linear_layer(weight: torch.Tensor, bias: torch.Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], len(weight))
    layer.load_state_dict({"weight": weight, "bias": bias})
    return layer
