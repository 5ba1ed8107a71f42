"""Builds torch networks: the built-in one, and a user's plug-in."""

from typing import Any

import numpy as np
import torch
from torch import nn

from grouplearn.learners.architecture import LOG_TEMPERATURE, Architecture
from grouplearn.learners.base import Weights


class StandardModule(nn.Module):
    """The built-in network that `architecture` describes, initialized to `weights`."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        super().__init__()
        input_channels = [architecture.obs_shape[0], *(channels for channels, _, _ in architecture.convolutions)]
        self.conv = nn.ModuleList(
            nn.Conv2d(channels, *layer)
            for channels, layer in zip(input_channels, architecture.convolutions, strict=False)
        )
        self.dense = nn.ModuleList(nn.Linear(*sizes) for sizes in architecture.dense_sizes)
        self.slope = nn.ParameterList(
            torch.zeros(width) for width in architecture.hidden_sizes if architecture.has_prelu
        )
        if architecture.is_actor:
            _add_temperature(self)
        self.load_state_dict({name: torch.from_numpy(value) for name, value in weights.items()})

    def forward(self, x: torch.Tensor, action: torch.Tensor | None = None) -> torch.Tensor:
        """Return the outputs for the observations `x`. A critic concatenates `action` after its convolutions."""
        if self.conv:
            x = x.contiguous(memory_format=torch.channels_last)
            for conv in self.conv:
                x = conv(x).relu_()
            x = x.flatten(1)
        if action is not None:
            x = torch.cat([x, action], 1)
        *hidden, output = self.dense
        for index, layer in enumerate(hidden):
            x = nn.functional.prelu(layer(x), self.slope[index]) if self.slope else layer(x).relu_()
        outputs: torch.Tensor = output(x)
        return outputs


def build_plugin_network(
    factory: Any, options: dict[str, Any], architecture: Architecture, rng: np.random.Generator
) -> nn.Module:
    """Call the user's `factory` with `options` and the sizes in `architecture`, and check its output shape.

    Torch's global generator, which initializes the weights, is first seeded from `rng`.
    """
    torch.manual_seed(int(rng.integers(2**63)))
    output_size, obs_shape = architecture.dense_sizes[-1][1], architecture.obs_shape
    if architecture.action_input_size:  # a critic's one input is the observation and then the action
        obs_shape = (architecture.dense_sizes[0][0],)
    network: nn.Module = factory(obs_shape=obs_shape, outputs=output_size, hidden=architecture.hidden_sizes, **options)
    with torch.no_grad():
        shape = tuple(network.eval()(torch.zeros(2, *obs_shape)).shape)
    if shape != (2, output_size):
        raise ValueError(f"for a batch of 2 observations it gives shape {shape}, not {(2, output_size)}")
    if architecture.is_actor:
        _add_temperature(network)
    return network


def _add_temperature(actor: nn.Module) -> None:
    """Register SAC's log temperature as a parameter of `actor`, so that it is optimized and saved with the others."""
    actor.register_parameter(LOG_TEMPERATURE, nn.Parameter(torch.zeros(1)))
