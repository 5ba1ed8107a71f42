"""Quantile regression DQN (Dabney et al. 2018), written against the same interface as a plug-in algorithm."""

import torch
from torch import Tensor

from grouplearn.learners.torch.dqn import Minibatch, QFunction, TorchDQN, of_actions
from grouplearn.settings import LearnerSettings


class TorchQRDQN(TorchDQN):
    """Learns `quantiles` quantiles of each action's return, with a Huber loss whose threshold is `kappa`."""

    def __init__(self, quantiles: int, kappa: float) -> None:
        self.outputs_per_action, self.kappa = quantiles, kappa

    def goals(self, batch: Minibatch, online: QFunction, target: QFunction, settings: LearnerSettings) -> Tensor:
        """Return the target quantiles for `batch`. `online` selects the action if `settings.double`, else `target`."""
        next_quantiles = target(batch.next_obs)
        q_values = self.compute_q_values(online(batch.next_obs) if settings.double else next_quantiles)
        next_actions = q_values.masked_fill(batch.next_illegal, -torch.inf).argmax(1)
        return torch.addcmul(batch.reward[:, None], batch.discount[:, None], of_actions(next_quantiles, next_actions))

    def losses(self, batch: Minibatch, q: Tensor, goals: Tensor, settings: LearnerSettings) -> Tensor:
        """Return the quantile Huber loss between the quantiles `q` of the actions in `batch` and the targets `goals`.

        It replaces `settings.loss`.
        """
        quantiles, count = of_actions(q, batch.action), self.outputs_per_action
        errors = goals[:, None, :] - quantiles.detach()[:, :, None]  # by sample, quantile and target
        # Each pair's weight is τ for a positive error and 1 − τ for a negative one, where τ is the quantile's midpoint.
        midpoints = torch.linspace(0.5 / count, 1 - 0.5 / count, count, device=q.device)[:, None]
        clipped = errors.clamp(-self.kappa, self.kappa)
        slopes = torch.addcmul(clipped / 2, midpoints - 0.5, clipped.abs())  # weight × clipped error
        losses = (slopes * errors.sub_(clipped, alpha=0.5)).sum((1, 2))
        # The gradient is known, so autograd gets a term with that gradient and the value 0, not the pairs' graph.
        surrogate = ((quantiles.detach() - quantiles) * slopes.sum(2)).sum(1)
        return (losses + surrogate) / (count * self.kappa)
