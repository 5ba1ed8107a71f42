"""SAC's TD targets and actor loss in torch. A plug-in algorithm for continuous actions subclasses `TorchSAC`.

Each element of an action runs from −1 to 1. `noise` is standard normal, with the shape of a batch of actions.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from grouplearn.learners.algorithms import MAX_LOG_STD, MIN_LOG_STD, SAC
from grouplearn.learners.torch.algorithm import TorchAlgorithm

Actor = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps a batch of observations to the mean and the log standard deviation of each action, before tanh."""
Critic = Callable[[Tensor, Tensor], Tensor]
"""Maps a batch of observations and a batch of actions to each pair's Q-value."""


class Transitions(NamedTuple):
    """A batch of transitions, on the learner's device. Images are floats from 0 to 1."""

    obs: Tensor
    action: Tensor
    reward: Tensor
    discount: Tensor  # γ to the power of the steps to next_obs, or 0 at a terminal
    next_obs: Tensor


class Networks(NamedTuple):
    """The networks and the temperature of one agent, as an algorithm's methods receive them."""

    actor: Actor
    critics: tuple[Critic, Critic]
    target_actor: Actor  # the actor itself, unless the algorithm `has_target_actor`
    target_critics: tuple[Critic, Critic]
    log_temperature: Tensor  # optimized with the actor


class TorchSAC(SAC, TorchAlgorithm[Networks]):
    """Soft actor-critic, and the base class of plug-in algorithms for continuous actions."""

    has_target_actor = False
    actor_every = 1
    """The actor's update and the Polyak updates happen at every n-th update of the critics."""

    def explore(self, obs: Tensor, networks: Networks, noise: Tensor) -> Tensor:
        """Return the training action for `obs`, from the actor in `networks` and `noise`. Evaluation uses the mean."""
        return sample_squashed_gaussian(*networks.actor(obs), noise)[0]

    def goals(self, batch: Transitions, networks: Networks, noise: Tensor) -> Tensor:
        """Return the critics' TD target for each transition in `batch`. No gradient flows through it.

        The next action is sampled from the actor in `networks` with `noise`.
        """
        action, log_prob = sample_squashed_gaussian(*networks.actor(batch.next_obs), noise)
        value = lower_value(networks.target_critics, batch.next_obs, action)
        return batch.reward + batch.discount * (value - networks.log_temperature.exp() * log_prob)

    def actor_loss(self, batch: Transitions, networks: Networks, noise: Tensor) -> Tensor:
        """Return the scalar loss of the actor and the temperature on `batch`, after the critics' update.

        The action is sampled from the actor in `networks` with `noise`.
        """
        action, log_prob = sample_squashed_gaussian(*networks.actor(batch.obs), noise)
        temperature = networks.log_temperature.detach().exp()
        loss = (temperature * log_prob - lower_value(networks.critics, batch.obs, action)).mean()
        if self.learn_temperature:
            entropy_deficit = log_prob.detach().mean() + self.get_target_entropy(action.shape[1])
            loss = loss - networks.log_temperature.sum() * entropy_deficit
        return loss


def sample_squashed_gaussian(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Return tanh(`mean` + exp(`log_std`) × `noise`), and its log probability density."""
    log_std = log_std.clamp(MIN_LOG_STD, MAX_LOG_STD)
    pre_tanh = mean + log_std.exp() * noise
    normal_log_prob = -0.5 * noise**2 - log_std - 0.5 * math.log(2 * math.pi)
    # log(1 − tanh²), in a form that stays exact where tanh rounds to 1.
    log_jacobian = 2 * (math.log(2) - pre_tanh - nn.functional.softplus(-2 * pre_tanh))
    return pre_tanh.tanh(), (normal_log_prob - log_jacobian).sum(1)


def lower_value(critics: tuple[Critic, Critic], obs: Tensor, action: Tensor) -> Tensor:
    """Return the minimum of the two `critics`' Q-values for `obs` and `action`: the clipped double-Q estimate."""
    return torch.minimum(critics[0](obs, action), critics[1](obs, action))
