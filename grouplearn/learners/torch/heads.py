"""Q-values that form several heads, each of which selects one discrete action, and DQN on such heads."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from grouplearn.learners.torch.dqn import Minibatch, QFunction, TorchDQN, compute_td_losses
from grouplearn.settings import LearnerSettings


class ActionHeads:
    """Consecutive groups of columns with `sizes`, in a matrix on `device`. An action is a column index per head."""

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.starts = tuple(sizes), np.cumsum([0, *sizes[:-1]])
        self._starts = torch.tensor(self.starts, device=device)
        # Heads of one size are processed together, as a block of shape (heads, size) that holds their columns.
        head_order = np.argsort(sizes, kind="stable")
        self._blocks = [
            torch.tensor(self.starts[np.equal(sizes, size)][:, None] + np.arange(size), device=device)
            for size in sorted(set(sizes))
        ]
        self._head_positions = torch.tensor(head_order.argsort(), device=device)
        self._column_positions = self._head_positions.repeat_interleave(
            torch.tensor(sizes, device=device), output_size=sum(sizes)
        )

    def select_greedy_columns(self, q_values: Tensor) -> Tensor:
        """Return the column of each head's maximum in each row of `q_values`."""
        if len(self._blocks) == 1:
            return q_values.unflatten(1, (len(self.sizes), -1)).argmax(2) + self._starts
        actions = torch.cat([q_values[:, block].argmax(2) for block in self._blocks], 1)
        return actions[:, self._head_positions] + self._starts

    def average_each_head(self, values: Tensor) -> Tensor:
        """Return a tensor of the shape of `values`, in which each element is the mean of its head."""
        return torch.cat([values[:, block].mean(2) for block in self._blocks], 1)[:, self._column_positions]


class BranchingDQN(TorchDQN):
    """DQN for MultiDiscrete actions, with one of `heads` per dimension (Tavakoli et al. 2018).

    All heads share one TD target, which bootstraps from the mean of their greedy values.
    """

    def __init__(self, heads: ActionHeads) -> None:
        self._heads = heads

    def goals(self, batch: Minibatch, online: QFunction, target: QFunction, settings: LearnerSettings) -> Tensor:
        """Return the TD target of each transition in `batch`, from the networks `online` and `target`."""
        next_q_values = target(batch.next_obs)
        selection_q_values = online(batch.next_obs) if settings.double else next_q_values
        next_columns = self._heads.select_greedy_columns(selection_q_values.masked_fill(batch.next_illegal, -torch.inf))
        return torch.addcmul(batch.reward, batch.discount, next_q_values.gather(1, next_columns).mean(1))

    def losses(self, batch: Minibatch, q: Tensor, goals: Tensor, settings: LearnerSettings) -> Tensor:
        """Return, for each transition in `batch`, the mean over heads of the loss between `q` and the TD target."""
        action_values = q.gather(1, batch.action)
        return compute_td_losses(action_values, goals[:, None].expand_as(action_values), settings).mean(1)
