"""The TD targets and losses of a team, with or without a mixer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from grouplearn.learners.mixers import Mixer
from grouplearn.learners.team_layout import TeamLayout
from grouplearn.learners.torch.algorithm import TorchAlgorithm
from grouplearn.learners.torch.dqn import QFunction, compute_td_losses
from grouplearn.learners.torch.heads import ActionHeads
from grouplearn.learners.torch.joint.network import TeamNetwork, TeamOutputs
from grouplearn.settings import LearnerSettings


class JointMinibatch(NamedTuple):
    """A batch of joint transitions. A value is the team's with a mixer, and otherwise there is one per head."""

    obs: Tensor
    action: Tensor  # for each head, its action's column in the team's Q-values
    value_reward: Tensor  # (batch, values)
    value_discount: Tensor
    next_obs: Tensor
    next_illegal: Tensor | None  # None if no row has an action mask
    is_present: Tensor | None  # for each head, 1 if its agent acted. None if no agent is absent in any row
    is_next_present: Tensor | None


class JointDQN(TorchAlgorithm[QFunction]):
    """DQN and Double DQN for the team of `network` and `layout`, on `device`.

    With a `mixer`, there is one TD error per transition, of the team's value. Without one, each member has its own,
    and only their messages couple them.
    """

    def __init__(
        self,
        network: TeamNetwork,
        layout: TeamLayout,
        mixer: Mixer | None,
        device: torch.device,
    ) -> None:
        self._network, self._mixer, self._vote_constraint = network, mixer, layout.vote_constraint
        self.heads = ActionHeads(layout.all_head_sizes, device)
        head_counts = list(map(len, layout.head_sizes))
        self.head_members = np.repeat(np.arange(len(head_counts)), head_counts)
        # As in `BranchingDQN`, the heads of one member share a TD target, and its loss is their mean.
        self._member_heads = ActionHeads(head_counts, device) if max(head_counts) > 1 else None
        scales = [1] if mixer else 1 / np.repeat(head_counts, head_counts)
        self._loss_scales = torch.tensor(scales, dtype=torch.float32, device=device)
        if layout.vote_constraint:
            self._dimensions = ActionHeads(layout.vote_constraint.voter_counts, device)
            self._dont_columns = torch.tensor(self.heads.starts, device=device)

    def compute_td_targets(self, batch: JointMinibatch, settings: LearnerSettings) -> Tensor:
        """Return the TD target of each value of each transition in `batch`, under the team's `settings`."""
        next_outputs = selection_outputs = self._network.forward_team(batch.next_obs, use_target=True)
        if settings.double:
            selection_outputs = self._network.forward_team(batch.next_obs, use_target=False, needs_state=False)
        q_values = selection_outputs.q_values
        if batch.next_illegal is not None:
            q_values = q_values.masked_fill(batch.next_illegal, -torch.inf)
        next_action = self._select_greedy_action(q_values)
        next_values = self.compute_values(next_outputs, next_action, batch.is_next_present)
        if self._member_heads and not self._mixer:
            next_values = self._member_heads.average_each_head(next_values)
        return torch.addcmul(batch.value_reward, batch.value_discount, next_values)

    def _select_greedy_action(self, q_values: Tensor) -> Tensor:
        if not self._vote_constraint:
            return self.heads.select_greedy_columns(q_values)
        margins = q_values[:, 1::2] - q_values[:, ::2]
        votes = margins > 0 if self._vote_constraint.allows_several else torch.zeros_like(margins, dtype=torch.bool)
        return self._dont_columns + votes.scatter(1, self._dimensions.select_greedy_columns(margins), True)

    def compute_values(self, outputs: TeamOutputs, action: Tensor, is_present: Tensor | None) -> Tensor:
        """Return the values of the joint `action` under `outputs`. A mixer gets 0 for heads that `is_present` omits."""
        q_values = outputs.q_values.gather(1, action)
        if not self._mixer:
            return q_values
        values = self._mixer.mix_values(
            q_values if is_present is None else q_values * is_present, *outputs.state_outputs
        )
        if not isinstance(values, Tensor) or values.shape != action.shape[:1]:
            raise ValueError(f"mix_values() must give a tensor of shape ({len(action)},), one number for each sample.")
        return values.unsqueeze(1)

    def compute_loss(
        self, batch: JointMinibatch, values: Tensor, td_targets: Tensor, weight: Tensor, settings: LearnerSettings
    ) -> Tensor:
        """Return the batch mean of the loss that `settings` names between `values` and `td_targets`, times `weight`.

        Without a mixer it is the sum of the members' losses, so that each gets the gradient it would get alone.
        """
        scales = weight.unsqueeze(1) * self._loss_scales / len(weight)
        if not self._mixer and batch.is_present is not None:
            scales = scales * batch.is_present
        return (compute_td_losses(values, td_targets, settings) * scales).sum()
