"""A team's forward and backward passes on compiled networks alone, with one tensor for all members' Q-values.

It gives the results of `TeamNetwork`, whose tensor operations for each member cost several times the kernels' work.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from grouplearn.learners.communication import average_other_messages, backpropagate_messages
from grouplearn.learners.compiled.network import CompiledNetwork, Inputs
from grouplearn.learners.team_layout import TeamLayout
from grouplearn.learners.torch.compiled.network import CompiledNetworkAdapter
from grouplearn.learners.torch.joint.network import Member, TeamNetwork, TeamOutputs
from grouplearn.learners.torch.learner import TorchQLearner
from grouplearn.state import Array


class _Block(NamedTuple):
    """One network, and the members whose rows go through it, one member after another."""

    network: CompiledNetwork
    member_indices: list[int]
    is_trained: bool

    def stack_rows(self, matrices: Any) -> Array:
        """Return the entries of `matrices` for this block's members, as one contiguous matrix."""
        return np.concatenate([matrices[index] for index in self.member_indices])

    def split_rows(self, rows: Array, matrices: Any) -> None:
        """Store each member's part of `rows` in `matrices`."""
        row_count = len(rows) // len(self.member_indices)
        for position, index in enumerate(self.member_indices):
            matrices[index] = rows[position * row_count : (position + 1) * row_count]


class CompiledTeamNetwork(TeamNetwork):
    """The `TeamNetwork` of `members`, `state_learners` and `layout`, if `is_supported` holds for its learners."""

    def __init__(self, members: Sequence[Member], state_learners: Sequence[TorchQLearner], layout: TeamLayout) -> None:
        super().__init__(members, state_learners, layout)

        def build_blocks(groups: dict[Any, list[int]]) -> list[_Block]:
            return [
                _Block(learner.network.kernels, indices, learner.network in self.trained_networks)
                for learner, indices in groups.items()
            ]

        self._q_blocks, self._message_blocks = build_blocks(self._q_groups), build_blocks(self._message_groups)
        self._state_blocks = build_blocks({learner: [0] for learner in state_learners})
        self._q_slices = [slice(*pair) for pair in pairwise(accumulate(map(sum, layout.head_sizes), initial=0))]
        self.trained_networks, self._is_training = [self], False
        self._inputs: dict[CompiledNetwork, Inputs] = {}  # of each network's latest forward pass

    @staticmethod
    def is_supported(learners: Sequence[TorchQLearner]) -> bool:
        """Return whether all `learners` have compiled networks of vectors, whose raw outputs are their Q-values."""
        return all(
            isinstance(learner.network, CompiledNetworkAdapter)
            and not (learner.network.architecture.convolutions or learner.network.architecture.is_dueling)
            for learner in learners
        )

    def forward_team(self, obs: Tensor, use_target: bool, needs_state: bool = True) -> TeamOutputs:
        """Return the outputs for the joint observations `obs`, for `use_target` and `needs_state`."""
        rows, layout = obs.numpy(), self._layout
        inputs = [rows[:, part] for part in layout.obs_slices]
        if self._message_blocks:
            flags = layout.presence_slice
            self._is_present = rows[:, flags].T[:, :, None] if flags else np.ones((len(inputs), 1, 1), np.float32)
            messages = np.array(self._forward_blocks(self._message_blocks, inputs, use_target))
            received = average_other_messages(messages, self._is_present)
            inputs = [np.concatenate(pair, 1) for pair in zip(inputs, received, strict=True)]
        arrays = [np.concatenate(self._forward_blocks(self._q_blocks, inputs, use_target), 1)]
        for block in self._state_blocks if needs_state else ():
            arrays += self._forward_blocks([block], [rows[:, layout.state_slice]], use_target)
        tensors = list(map(torch.from_numpy, arrays))
        if self._is_training:
            self._leaves = [tensor.requires_grad_() for tensor in tensors]
        return TeamOutputs(tensors[0], tensors[1:])

    def _forward_blocks(self, blocks: list[_Block], inputs: list[Array], use_target: bool) -> list[Array]:
        outputs = list(inputs)
        for block in blocks:
            self._inputs[block.network] = block_inputs = (block.stack_rows(inputs),)
            block.split_rows(block.network.run_forward(block_inputs, use_target), outputs)
        return outputs

    @contextmanager
    def use_training_mode(self) -> Iterator[None]:
        """Make the outputs of the forward pass in this context the leaves of the backward pass."""
        self._is_training = True
        yield
        self._is_training = False

    def prepare_backward(self) -> list[Tensor]:
        """Return the outputs of the training pass."""
        return self._leaves

    def apply_gradients(self) -> None:
        """Continue the backward pass from the outputs' gradients, and step the optimizer of each trained network."""
        q_gradient, *state_gradients = (
            np.zeros(leaf.shape, np.float32) if leaf.grad is None else leaf.grad.numpy() for leaf in self._leaves
        )
        gradients = [q_gradient[:, part] for part in self._q_slices]
        if self._message_blocks:
            received_gradients = list(gradients)
            for block in self._q_blocks:
                rows = block.network.compute_input_gradient(self._inputs[block.network], block.stack_rows(gradients))
                block.split_rows(rows, received_gradients)
            self._step_blocks(
                self._message_blocks, backpropagate_messages(np.array(received_gradients), self._is_present)
            )
        self._step_blocks(self._q_blocks, gradients)
        for block, gradient in zip(self._state_blocks, state_gradients, strict=True):
            self._step_blocks([block], [gradient])

    def _step_blocks(self, blocks: list[_Block], gradients: Any) -> None:
        for block in blocks:
            if block.is_trained:
                block.network.run_backward(self._inputs[block.network], block.stack_rows(gradients))
                block.network.step_optimizer()
