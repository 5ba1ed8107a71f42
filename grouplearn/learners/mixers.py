"""Mixers, which combine the Q-values of several agents or voters into one team value for a joint TD loss.

A mixer's parameters are standard networks of the team's state, which the learner builds, trains and checkpoints on
either backend. The mixer itself is a function of their outputs.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from grouplearn.settings import PositiveInt

if TYPE_CHECKING:
    from torch import Tensor


class Mixer:
    """The base class of mixers. The team value must never decrease when one of the Q-values increases."""

    def get_layer_sizes(self, value_count: int) -> list[tuple[int, ...]]:
        """Return the hidden sizes and then the output size of each state network, to mix `value_count` Q-values."""
        return []

    def mix_values(self, q_values: "Tensor", *state_outputs: "Tensor") -> "Tensor":
        """Return the team value of each row of `q_values`, given the `state_outputs` of each state network."""
        raise NotImplementedError


@dataclass
class VDN(Mixer):
    """Value decomposition (Sunehag et al. 2018): the team value is the sum of the Q-values."""

    def mix_values(self, q_values: "Tensor", *state_outputs: "Tensor") -> "Tensor":
        """Return the sum of each row of `q_values`. There are no `state_outputs`."""
        return q_values.sum(1)


@dataclass
class QMIX(Mixer):
    """QMIX (Rashid et al. 2018): a monotonic network of the Q-values, whose weights depend on the state."""

    embedding_size: PositiveInt = 32
    """Width of the mixing network's hidden layer."""

    def get_layer_sizes(self, value_count: int) -> list[tuple[int, ...]]:
        """Return the sizes of the linear hypernetwork for `value_count` Q-values, and of the state value network."""
        return [((value_count + 2) * self.embedding_size,), (self.embedding_size, 1)]

    def mix_values(self, q_values: "Tensor", *state_outputs: "Tensor") -> "Tensor":
        """Return the mixing network's output for `q_values`, with its weights and biases from `state_outputs`."""
        from torch.nn.functional import elu

        parameters, state_value = state_outputs
        rows = parameters.unflatten(1, (-1, self.embedding_size))
        hidden_weights, hidden_bias, output_weights = rows.split([q_values.shape[1], 1, 1], 1)
        hidden = elu(hidden_bias.baddbmm(q_values.unsqueeze(1), hidden_weights.abs()))
        return (hidden * output_weights.abs()).sum((1, 2)) + state_value.squeeze(1)
