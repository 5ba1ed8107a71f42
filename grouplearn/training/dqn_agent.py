"""ε-greedy agents and the greedy policy, for discrete actions."""

from collections.abc import Iterator, Sequence

import numpy as np

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY, get_legal_actions
from grouplearn.envs.base import Spaces
from grouplearn.learners.base import QLearner
from grouplearn.state import Array, StatefulComponents
from grouplearn.training.agent import Agent, AgentSetup, Info
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord
from grouplearn.training.schedules import Schedule, is_per_episode


def _generate_uniforms(rng: np.random.Generator) -> Iterator[float]:
    """Yield uniform samples in [0, 1), drawn in blocks: one call to `rng` takes as long as a CartPole step."""
    while True:
        yield from rng.random(128).tolist()


def select_uniformly(candidates: Sequence[int], uniform: float) -> int:
    """Return a random element of `candidates`, selected by `uniform`, a uniform sample in [0, 1)."""
    return int(candidates[int(uniform * len(candidates))])


class EpsilonGreedyAgent(Agent):
    """The base class of agents with discrete actions. It reads ε from `schedule`, and counts each episode's actions."""

    def __init__(self, setup: AgentSetup[QLearner], spaces: Spaces, schedule: Schedule) -> None:
        super().__init__(setup)
        self._action_count, self._schedule = spaces.actions, schedule
        self._q_learners = setup.learners
        self._is_epsilon_per_step = not is_per_episode(schedule)
        self.epsilon = 0.0

    def begin_acting(self, progress: Progress, rng: np.random.Generator) -> None:
        """Start an episode as the acting agent. ε depends on `progress`, and exploration draws from `rng`."""
        self._progress, self._action_histogram = progress, [0] * self._action_count
        # The previous episode's unused samples are discarded, so that a checkpoint needs only the state of `rng`.
        self._sample_uniform = _generate_uniforms(rng).__next__
        self._set_exploring(True)
        if not self._is_epsilon_per_step:
            self._update_epsilon()

    def end_acting(self) -> ActionRecord:
        """End the episode as the acting agent, and return its final ε and how often each action was taken."""
        self._set_exploring(False)
        return ActionRecord(self.epsilon, self._action_histogram)

    def get_stateful_components(self) -> StatefulComponents:
        """Return the learners, the samplers and the ε schedule."""
        return super().get_stateful_components() | {"schedule": self._schedule}

    def _set_exploring(self, is_exploring: bool) -> None:
        """Set `is_exploring` on each learner. It enables a plug-in network's noise during action selection."""
        for learner in self._q_learners:
            learner.is_exploring = is_exploring

    def _update_epsilon(self) -> None:
        self.epsilon = self._schedule(self._progress)
        if not 0 <= self.epsilon <= 1:
            raise ValueError(f"The ε schedule returned {self.epsilon!r}, not a probability from 0 to 1.")


class GreedyPolicy:
    """Takes the action with the highest Q-value under `learner`, or a random legal action with probability `epsilon`.

    `masked` is whether the environment provides action masks.
    """

    def __init__(self, learner: QLearner, masked: bool, epsilon: float = 0.0) -> None:
        self._learner, self._is_masked, self._epsilon = learner, masked, epsilon

    def begin_episode(self, rng: np.random.Generator) -> None:
        """Start an episode, in which random actions are drawn from `rng`."""
        self._rng = rng

    def select_action(self, obs: Array, info: Info) -> int:
        """Return the action for `obs`, among those that the action mask in `info` allows."""
        if self._epsilon and self._rng.random() < self._epsilon:
            action_count = len(self._learner.compute_q_values(obs))
            return select_uniformly(get_legal_actions(info, action_count), self._rng.random())
        if self._is_masked and info.get(ACTION_MASK_KEY) is not None:
            q_values = self._learner.compute_q_values(obs)
            legal_actions = get_legal_actions(info, len(q_values))
            return legal_actions[int(q_values.take(legal_actions).argmax())]
        return self._learner.select_greedy_action(obs)

    def compute_q_value(self, obs: Array, action: int) -> float:
        """Return Q(`obs`, `action`)."""
        return float(self._learner.compute_q_values(obs)[action])


class DQNAgent(EpsilonGreedyAgent):
    """The standard DQN agent: one Q-network, with ε-greedy exploration."""

    def __init__(self, setup: AgentSetup[QLearner], spaces: Spaces, schedule: Schedule) -> None:
        super().__init__(setup, spaces, schedule)
        self._learner = setup.learners[0]
        self._masked_policy = GreedyPolicy(self._learner, masked=True) if spaces.masked else None

    def select_action(self, obs: Array, info: Info) -> int:
        """Return the ε-greedy action for `obs`, among those that the action mask in `info` allows."""
        if self._is_epsilon_per_step:
            self._update_epsilon()
        if self._sample_uniform() < self.epsilon:
            action = select_uniformly(get_legal_actions(info, self._action_count), self._sample_uniform())
        elif self._masked_policy:
            action = self._masked_policy.select_action(obs, info)
        else:
            action = self._learner.select_greedy_action(obs)
        self._action_histogram[action] += 1
        return action
