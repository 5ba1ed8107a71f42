"""The forward pass of a whole team: messages, each member's Q-values, and a mixer's state networks."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from grouplearn.learners.communication import average_other_messages
from grouplearn.learners.team_layout import TeamLayout
from grouplearn.learners.torch.frame_source import select_inputs
from grouplearn.learners.torch.learner import TorchQLearner


class Member(NamedTuple):
    """The networks of one agent or voter. Members that share parameters have the same learners."""

    q_learner: TorchQLearner
    message_learner: TorchQLearner | None
    is_frozen: bool


class TeamOutputs(NamedTuple):
    """The outputs of a team's online or target networks for a batch of joint observations."""

    q_values: Tensor  # those of all members, side by side
    state_outputs: list[Tensor]  # of each of the mixer's networks


def _group_members(learners: Sequence[TorchQLearner | None]) -> dict[TorchQLearner, list[int]]:
    """Return the indices in `learners` of each distinct learner."""
    return {
        learner: [index for index, other in enumerate(learners) if other is learner] for learner in learners if learner
    }


class TeamNetwork:
    """The networks of `members` and a mixer's `state_learners`, as functions of joint observations with `layout`."""

    def __init__(self, members: Sequence[Member], state_learners: Sequence[TorchQLearner], layout: TeamLayout) -> None:
        self._layout, self.state_learners = layout, state_learners
        self._q_groups = _group_members([member.q_learner for member in members])
        self._message_groups = _group_members([member.message_learner for member in members])
        self.learners = [*self._q_groups, *self._message_groups, *state_learners]
        frozen = [learner for member in members if member.is_frozen for learner in member[:2]]
        self.trained_networks: list[Any] = [learner.network for learner in self.learners if learner not in frozen]

    def forward_team(self, obs: Tensor, use_target: bool, needs_state: bool = True) -> TeamOutputs:
        """Return the outputs for the joint observations `obs`, from the target networks if `use_target`.

        Without `needs_state`, the mixer's networks are skipped.
        """
        received = None
        if self._message_groups:
            messages = torch.stack(self._forward_members(self._message_groups, obs, None, use_target))
            flags = self._layout.presence_slice
            is_present = obs[:, flags].T.unsqueeze(2) if flags else obs.new_ones(len(messages), 1, 1)
            received = average_other_messages(messages, is_present).unbind()
        q_values = torch.cat(self._forward_members(self._q_groups, obs, received, use_target), 1)
        if not (needs_state and self.state_learners):
            return TeamOutputs(q_values, [])
        state = select_inputs(obs, [self._layout.state_slice])
        networks = [learner.target if use_target else learner.online for learner in self.state_learners]
        return TeamOutputs(q_values, [network(state) for network in networks])

    def _forward_members(
        self, groups: dict[TorchQLearner, list[int]], obs: Tensor, received: Sequence[Tensor] | None, use_target: bool
    ) -> list[Tensor]:
        """Return each member's outputs. Members that share a network go through it as one batch."""
        outputs: dict[int, Tensor] = {}
        for learner, indices in groups.items():
            inputs = select_inputs(obs, [self._layout.obs_slices[index] for index in indices])
            if received:
                messages = torch.cat([received[index] for index in indices]) if indices[1:] else received[indices[0]]
                inputs = torch.cat([inputs, messages], 1)
            rows = learner.target(inputs) if use_target else learner.online(inputs)
            outputs.update(zip(indices, rows.chunk(len(indices)) if indices[1:] else [rows], strict=True))
        return [outputs[index] for index in range(len(outputs))]

    def use_training_mode(self) -> AbstractContextManager[Any]:
        """Return the context for the forward pass of the loss."""
        stack = ExitStack()
        for network in self.trained_networks:
            stack.enter_context(network.use_training_mode())
        return stack
