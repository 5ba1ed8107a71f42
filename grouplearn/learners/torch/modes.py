"""Switches a plug-in network between training mode and evaluation mode, in which it otherwise stays."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.dropout import _DropoutNd


@contextmanager
def use_training_mode(network: nn.Module) -> Iterator[None]:
    """Put all of `network` in training mode, for the forward pass of a loss."""
    network.train()
    try:
        yield
    finally:
        network.eval()


@contextmanager
def use_exploration_mode(network: nn.Module) -> Iterator[None]:
    """Put the user's own modules of `network` in training mode, so that their noise applies to a training action.

    Torch's layers stay in evaluation mode: batch norm cannot train on one observation, and dropout is no exploration.
    """
    with use_training_mode(network):
        for module in network.modules():
            if isinstance(module, _NormBase | _DropoutNd) or type(module).__module__.startswith("torch."):
                module.training = False
        yield
