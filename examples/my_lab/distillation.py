"""A plug-in algorithm that queries its partners: deep mutual learning (Zhang et al. 2018) applied to DQN."""

from dataclasses import dataclass

import torch
from torch import Tensor

from grouplearn.learners.torch.dqn import Minibatch, TorchDQN
from grouplearn.settings import LearnerSettings


@dataclass
class MutualDistillation(TorchDQN):
    """DQN, plus the KL divergence from each partner's softmax policy to the agent's."""

    weight: float  # of the divergence, relative to the TD loss
    temperature: float  # of the softmax

    def losses(self, batch: Minibatch, q: Tensor, goals: Tensor, settings: LearnerSettings) -> Tensor:
        """Return the TD loss of `q` towards `goals` under `settings`, plus the mean divergence, for each of `batch`."""
        losses = super().losses(batch, q, goals, settings)
        log_policy = torch.log_softmax(q / self.temperature, dim=1)
        for name, compute_partner_q_values in self.partners.items():
            partner_log_policy = torch.log_softmax(compute_partner_q_values(batch.obs) / self.temperature, dim=1)
            divergence = (partner_log_policy.exp() * (partner_log_policy - log_policy)).sum(1)
            self.log_metric(f"policy_divergence/{name}", divergence.mean())
            losses = losses + self.weight / len(self.partners) * divergence
        return losses
