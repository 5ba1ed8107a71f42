"""An algorithm plug-in for discrete actions: Munchausen DQN (Vieillard, Pietquin and Geist, 2020)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grouplearn.learners.torch.dqn import Minibatch, QFunction, TorchDQN, of_actions
from grouplearn.settings import LearnerSettings


@dataclass
class Munchausen(TorchDQN):
    """Soft DQN that adds the scaled log-probability of the taken action to the reward."""

    alpha: float  # the weight of that bonus
    tau: float  # the temperature of the softmax policy
    lowest_bonus: float = -1.0  # the lower clipping bound, since a log-probability is unbounded below

    def goals(self, batch: Minibatch, online: QFunction, target: QFunction, settings: LearnerSettings) -> Tensor:
        """Return the TD targets of `batch`, from the `target` network alone. `online` and `settings` are unused."""
        log_policy = torch.log_softmax(target(batch.obs) / self.tau, dim=1)
        bonus = (self.tau * of_actions(log_policy, batch.action)).clamp(self.lowest_bonus, 0)
        next_q = target(batch.next_obs).masked_fill(batch.next_illegal, -torch.inf)
        soft_value = self.tau * torch.logsumexp(next_q / self.tau, dim=1)
        return batch.reward + self.alpha * bonus + batch.discount * soft_value
