"""The agents and policies for MultiDiscrete actions. Each dimension is selected separately, from its own outputs."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from grouplearn.envs.adapter.actions import get_legal_actions, split_action_masks
from grouplearn.envs.base import Spaces
from grouplearn.learners.base import QLearner
from grouplearn.state import Array
from grouplearn.training.agent import AgentSetup, Info
from grouplearn.training.dqn_agent import EpsilonGreedyAgent, select_uniformly
from grouplearn.training.schedules import Schedule


class BranchingPolicy:
    """Takes the greedy value of each head of `learner`, or with probability `epsilon` a random legal action.

    `sizes` has the number of values of each dimension.
    """

    def __init__(self, learner: QLearner, sizes: Sequence[int], epsilon: float = 0.0) -> None:
        self._learner, self._sizes, self._epsilon = learner, sizes, epsilon
        self.starts = list(accumulate(sizes[:-1], initial=0))

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Start an episode, in which random actions are drawn from `rng`."""
        self._rng = rng

    def select_action(self, obs: Array, info: Info) -> list[int]:
        """Return the action for `obs`, among those that the action mask in `info` allows."""
        if self._epsilon and self._rng.random() < self._epsilon:
            return self.sample_action(info, self._rng.random)
        q_values = self._learner.compute_q_values(obs).tolist()
        return [
            max(legal_actions, key=q_values[start : start + size].__getitem__)
            for start, size, legal_actions in zip(self.starts, self._sizes, self._list_legal_actions(info), strict=True)
        ]

    def sample_action(self, info: Info, sample_uniform: Callable[[], float]) -> list[int]:
        """Return a uniformly random action that the mask in `info` allows, using samples from `sample_uniform`."""
        return [select_uniformly(legal_actions, sample_uniform()) for legal_actions in self._list_legal_actions(info)]

    def compute_q_value(self, obs: Array, action: Sequence[int]) -> float:
        """Return Q(`obs`, `action`): the mean over the heads."""
        return float(self._learner.compute_q_values(obs)[np.add(self.starts, action)].mean())

    def _list_legal_actions(self, info: Info) -> list[Sequence[int]]:
        return list(map(get_legal_actions, split_action_masks(info, self._sizes), self._sizes))


class BranchingAgent(EpsilonGreedyAgent):
    """DQN with one head per dimension. With probability ε, the whole action is random."""

    def __init__(self, setup: AgentSetup[QLearner], spaces: Spaces, schedule: Schedule) -> None:
        super().__init__(setup, spaces, schedule)
        self._policy = BranchingPolicy(setup.learners[0], spaces.action_sizes)

    def select_action(self, obs: Array, info: Info) -> list[int]:
        """Return the ε-greedy action for `obs`, among those that the action mask in `info` allows."""
        if self._is_epsilon_per_step:
            self._update_epsilon()
        if self._sample_uniform() < self.epsilon:
            action = self._policy.sample_action(info, self._sample_uniform)
        else:
            action = self._policy.select_action(obs, info)
        for start, value in zip(self._policy.starts, action, strict=True):
            self._action_histogram[start + value] += 1
        return action
