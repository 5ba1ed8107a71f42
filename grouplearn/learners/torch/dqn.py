"""DQN's TD targets and losses in torch. A plug-in algorithm subclasses `TorchDQN` and overrides a method."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from grouplearn.learners.torch.algorithm import TorchAlgorithm, is_overridden
from grouplearn.settings import LearnerSettings

QFunction = Callable[[Tensor], Tensor]
"""Maps a batch of observations to Q-values of shape (batch, actions)."""


class Minibatch(NamedTuple):
    """A batch of transitions, on the learner's device. Images are floats from 0 to 1."""

    obs: Tensor
    action: Tensor  # as an index
    reward: Tensor
    discount: Tensor  # γ to the power of the steps to next_obs, or 0 at a terminal
    next_obs: Tensor
    next_illegal: Tensor  # True for each action that the environment masks at next_obs


class TorchDQN(TorchAlgorithm[QFunction]):
    """DQN and Double DQN, and the base class of plug-in algorithms for discrete actions."""

    outputs_per_action = 1
    """With more than 1, such as quantiles, the networks return the shape (batch, actions, outputs_per_action)."""

    def compute_q_values(self, outputs: Tensor) -> Tensor:
        """Reduce `outputs`, of shape (batch, actions, outputs_per_action), to Q-values. The default is their mean."""
        return outputs.mean(2)

    def goals(self, batch: Minibatch, online: QFunction, target: QFunction, settings: LearnerSettings) -> Any:
        """Return the TD target of each transition in `batch`. No gradient flows through it.

        `online` and `target` are the two Q-networks, and `settings` has the agent's `learner` settings. An
        algorithm that overrides `losses` too may return anything that its `losses` takes, such as distributions.
        """
        next_q_values = target(batch.next_obs)
        selection_q_values = online(batch.next_obs) if settings.double else next_q_values
        next_actions = selection_q_values.masked_fill(batch.next_illegal, -torch.inf).argmax(1)
        return torch.addcmul(batch.reward, batch.discount, of_actions(next_q_values, next_actions))

    def losses(self, batch: Minibatch, q: Tensor, goals: Any, settings: LearnerSettings) -> Tensor:
        """Return the loss of each transition in `batch`, before importance weights.

        `q` has the online network's outputs for every action, `goals` has the TD targets, and `settings` has the
        agent's `learner` settings.
        """
        return compute_td_losses(of_actions(q, batch.action), validate_td_targets(goals, batch.reward), settings)


def validate_algorithm(algorithm: TorchDQN) -> TorchDQN:
    """Return `algorithm` if its `outputs_per_action` is a positive integer that its methods can handle."""
    output_count = algorithm.outputs_per_action
    if type(output_count) is not int or output_count < 1:
        raise TypeError(f"outputs_per_action must be a positive integer, not {output_count!r}")
    inherited = [name for name in ("goals", "losses") if not is_overridden(algorithm, TorchDQN, name)]
    if output_count > 1 and inherited:
        raise TypeError(f"with outputs_per_action={output_count}, it must override {' and '.join(inherited)}")
    return algorithm


def compute_td_losses(q_values: Tensor, td_targets: Tensor, settings: LearnerSettings) -> Tensor:
    """Return the loss that `settings.loss` names between each of `q_values` and its element of `td_targets`."""
    loss_function = nn.functional.huber_loss if settings.loss == "huber" else nn.functional.mse_loss
    return loss_function(q_values, td_targets, reduction="none")


def validate_td_targets(td_targets: object, rewards: Tensor) -> Tensor:
    """Return `td_targets` if they have the shape of `rewards`. Another shape would broadcast without an error."""
    if not isinstance(td_targets, Tensor) or td_targets.shape != rewards.shape:
        raise ValueError(f"goals() must give one number for each sample, not {_describe_value(td_targets)}.")
    return td_targets


def validate_losses(losses: object, rewards: Tensor) -> Tensor:
    """Return `losses` with one element for each of `rewards`, or as one number for the whole batch."""
    if not isinstance(losses, Tensor) or losses.numel() not in (1, len(rewards)):
        raise ValueError(f"losses() must give one number for each sample, not {_describe_value(losses)}.")
    return losses.reshape(-1) if losses.ndim > 1 else losses


def validate_q_values(q_values: object, outputs: Tensor) -> Tensor:
    """Return `q_values` if they have one element for each sample and action of `outputs`."""
    if not isinstance(q_values, Tensor) or q_values.shape != outputs.shape[:2]:
        expected = tuple(outputs.shape[:2])
        raise ValueError(f"compute_q_values() must give shape {expected}, not {_describe_value(q_values)}.")
    return q_values


def _describe_value(value: object) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"


def of_actions(values: Tensor, actions: Tensor) -> Tensor:
    """Gather from each row of `values` the element, or the vector, at that row's index in `actions`."""
    if values.ndim == 2:
        return values.gather(1, actions.view(-1, 1)).view(-1)
    return values.gather(1, actions.reshape(-1, 1, 1).expand(-1, 1, values.shape[2])).squeeze(1)
