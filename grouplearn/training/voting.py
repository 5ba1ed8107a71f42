"""Class-specific DQN (CS-DQN): a voting ensemble with one Q-network, a voter, for each action.

A voter has two outputs: the Q-values of the votes "don't" (0) and "take" (1) for its action.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np

from grouplearn.envs.adapter.actions import get_legal_actions, split_action_masks
from grouplearn.envs.base import Spaces
from grouplearn.learners.base import QLearner
from grouplearn.learners.communication import CommunicatingLearner, build_voter_inputs
from grouplearn.state import Array, StatefulComponents
from grouplearn.training.agent import Action, AgentSetup, Info
from grouplearn.training.decisions import Ballot, DecisionRule, encode_one_hot
from grouplearn.training.dqn_agent import EpsilonGreedyAgent, select_uniformly
from grouplearn.training.progress import Progress
from grouplearn.training.schedules import Schedule

TAKE_VOTE = 1


class VotingPolicy:
    """Takes the action that the rule `decision` derives from the votes of `voters`.

    `masked` is whether the environment provides action masks, and `epsilon` is the probability of a random legal
    action. The rule breaks ties at random, so the policy is stochastic even if `epsilon` is 0.
    """

    def __init__(self, voters: list[QLearner], decision: DecisionRule, masked: bool, epsilon: float = 0.0) -> None:
        self.voters, self.decision, self._is_masked, self._epsilon = voters, decision, masked, epsilon
        self._is_communicating = isinstance(voters[0], CommunicatingLearner)
        self.margins: list[float] = []  # of the latest vote: see `Ballot.margins`
        self.reset_episode(np.random.default_rng(0).random)

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Start an episode, in which random choices are drawn from `rng`."""
        self.reset_episode(rng.random)

    def reset_episode(self, sample_uniform: Callable[[], float]) -> None:
        """Start an episode, in which random choices call `sample_uniform` for a sample in [0, 1)."""
        self._sample_uniform = sample_uniform
        self.previous_action = 0

    def select_action(self, obs: Array, info: Info) -> Action:
        """Return the action for `obs`, among those that the action mask in `info` allows."""
        if self._epsilon and self._sample_uniform() < self._epsilon:
            return self.sample_action(info)
        return self.collect_votes(obs, info, voter_epsilon=0.0)[0]

    def sample_action(self, info: Info) -> Action:
        """Return a uniformly random action among those that the mask in `info` allows, with no vote."""
        self.previous_action = self._select_randomly(get_legal_actions(info, len(self.voters)))
        return self.previous_action

    def list_voter_indices(self, action: Action) -> list[int]:
        """Return the index of each voter whose "take" stands for `action`."""
        return [action]

    def collect_votes(self, obs: Array, info: Info, voter_epsilon: float) -> tuple[Action, list[int]]:
        """Return the action that the ensemble selects for `obs`, and the vote to store for each voter.

        Each voter votes at random with probability `voter_epsilon`. `info` may contain an action mask.
        """
        margins, inputs = [], build_voter_inputs(self.voters, obs) if self._is_communicating else None
        for index, voter in enumerate(self.voters):
            if voter_epsilon and self._sample_uniform() < voter_epsilon:
                margins.append(math.inf if self._sample_uniform() < 0.5 else -math.inf)
            else:
                q_dont, q_take = voter.compute_q_values(inputs[index] if inputs else obs).tolist()
                margins.append(q_take - q_dont)
        return self.apply_decision(margins, info)

    def apply_decision(self, margins: list[float], info: Info) -> tuple[Action, list[int]]:
        """Return the action and the stored votes for the voters' `margins`, and any action mask in `info`."""
        self.margins = margins
        legal_actions = get_legal_actions(info, len(margins))
        # `tuple.__new__` is faster than the named tuple's constructor.
        ballot = tuple.__new__(Ballot, (margins, self.previous_action, legal_actions, self._select_randomly))
        has_illegal = self._is_masked and len(legal_actions) < len(margins)
        self.previous_action, votes = self._select_legal_action(ballot) if has_illegal else self.decision(ballot)
        return self.previous_action, votes

    def compute_q_value(self, obs: Array, action: Action) -> float:
        """Return the Q-value of the vote "take" at `obs`, from the voter of `action`, or the mean of its voters."""
        inputs, indices = build_voter_inputs(self.voters, obs), self.list_voter_indices(action)
        return statistics.fmean(self.voters[index].compute_q_values(inputs[index])[TAKE_VOTE] for index in indices)

    def _select_legal_action(self, ballot: Ballot) -> tuple[int, list[int]]:
        """Apply the decision rule, after forcing "don't" for illegal actions, and "take" for a sole legal action."""
        for action in set(range(len(self.voters))).difference(ballot.legal):
            ballot.margins[action] = -math.inf
        if len(ballot.legal) == 1:
            ballot.margins[ballot.legal[0]] = math.inf
        action, votes = self.decision(ballot)
        if action in ballot.legal:
            return action, votes
        # The rule can still return an illegal action, for example by repeating the previous one.
        action = self._select_randomly(ballot.legal)
        return action, encode_one_hot(action, len(self.voters))

    def _select_randomly(self, candidates: Sequence[int]) -> int:
        return select_uniformly(candidates, self._sample_uniform())


class MultiDiscreteVotingPolicy(VotingPolicy):
    """Has one of `voters` per dimension and value, for dimensions with `sizes`. `decision` applies to each."""

    def __init__(self, voters: list[QLearner], decision: DecisionRule, sizes: Sequence[int], epsilon: float) -> None:
        self._sizes, self._starts = sizes, list(accumulate(sizes[:-1], initial=0))
        self._dimensions = [
            VotingPolicy(voters[start : start + size], decision, masked=True)
            for start, size in zip(self._starts, sizes, strict=True)
        ]
        super().__init__(voters, decision, True, epsilon)

    def reset_episode(self, sample_uniform: Callable[[], float]) -> None:
        """Start an episode in each dimension, whose random choices call `sample_uniform`."""
        super().reset_episode(sample_uniform)
        for dimension in self._dimensions:
            dimension.reset_episode(sample_uniform)

    def sample_action(self, info: Info) -> Action:
        """Return a uniformly random action among those that the mask in `info` allows, with no vote."""
        return list(map(VotingPolicy.sample_action, self._dimensions, split_action_masks(info, self._sizes)))

    def list_voter_indices(self, action: Action) -> list[int]:
        """Return the index of the voter of each dimension's value in `action`."""
        return [start + value for start, value in zip(self._starts, action, strict=True)]

    def apply_decision(self, margins: list[float], info: Info) -> tuple[Action, list[int]]:
        """Return each dimension's value and all stored votes, for the voters' `margins` and any mask in `info`."""
        self.margins, action, votes = margins, [], []
        dimensions = zip(self._dimensions, self._starts, split_action_masks(info, self._sizes), strict=True)
        for dimension, start, dimension_info in dimensions:
            value, own_votes = dimension.apply_decision(margins[start : start + len(dimension.voters)], dimension_info)
            action.append(value)
            votes += own_votes
        return action, votes


def build_voting_policy(
    voters: list[QLearner], decision: DecisionRule, spaces: Spaces, epsilon: float = 0.0
) -> VotingPolicy:
    """Create the policy of `voters` under `decision` for `spaces`. `epsilon` is the probability of a random action."""
    if spaces.action_sizes:
        return MultiDiscreteVotingPolicy(voters, decision, spaces.action_sizes, epsilon)
    return VotingPolicy(voters, decision, spaces.masked, epsilon)


class VotingAgent(EpsilonGreedyAgent):
    """A voting ensemble as one agent, with the decision rule `decision`. It stores its votes as the action.

    If `is_exploration_joint`, the ensemble takes a random legal action with probability ε. Otherwise each voter
    independently votes at random with probability ε.
    """

    def __init__(
        self,
        setup: AgentSetup[QLearner],
        spaces: Spaces,
        schedule: Schedule,
        decision: DecisionRule,
        is_exploration_joint: bool,
    ) -> None:
        super().__init__(setup, spaces, schedule)
        self._policy = build_voting_policy(setup.learners, decision, spaces)
        self._is_exploration_joint = is_exploration_joint

    def begin_acting(self, progress: Progress, rng: np.random.Generator) -> None:
        """Start an episode. ε depends on `progress`, and both exploration and tie-breaking draw from `rng`."""
        super().begin_acting(progress, rng)
        self._policy.reset_episode(self._sample_uniform)

    def select_action(self, obs: Array, info: Info) -> Action:
        """Return the training action for `obs`, among those that the action mask in `info` allows."""
        if self._is_epsilon_per_step:
            self._update_epsilon()
        if not self._is_exploration_joint:
            action, self._votes = self._policy.collect_votes(obs, info, voter_epsilon=self.epsilon)
        elif self._sample_uniform() < self.epsilon:
            action = self._policy.sample_action(info)
            self._votes = [0] * self._action_count
            for index in self._policy.list_voter_indices(action):
                self._votes[index] = TAKE_VOTE
        else:
            action, self._votes = self._policy.collect_votes(obs, info, voter_epsilon=0.0)
        for index in self._policy.list_voter_indices(action):
            self._action_histogram[index] += 1
        return action

    def get_stored_action(self, action: Action) -> list[int]:
        """Return the votes behind `action`, which `select_action` has just returned."""
        return self._votes

    def get_stateful_components(self) -> StatefulComponents:
        """Return the learners, the samplers, the ε schedule and the decision rule."""
        return super().get_stateful_components() | {"decision": self._policy.decision}
