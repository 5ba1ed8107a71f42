"""Selectors, which choose the acting agent of each episode.

A selector is called as `selector(progress, rng)`, and returns an agent's index in the roster.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

import numpy as np

from grouplearn.settings import Fraction, NonNegativeInt, PositiveInt
from grouplearn.training.progress import Progress

Selector = Callable[[Progress, np.random.Generator], int]


@runtime_checkable
class SingleAgentSelector(Protocol):
    """A selector that always returns the same agent, so that validation can check that the others can still learn."""

    @property
    def only_actor(self) -> int:
        """The index of the only acting agent."""


def get_only_actor(selector: object) -> int | None:
    """Return the index of the agent that `selector` always returns, or None if it does not declare `only_actor`."""
    return selector.only_actor if isinstance(selector, SingleAgentSelector) else None


@dataclass
class Random:
    """Select the acting agent uniformly at random."""

    def __call__(self, progress: Progress, rng: np.random.Generator) -> int:
        """Return the index of an agent in `progress`, drawn uniformly from `rng`."""
        return int(rng.integers(len(progress.agents)))


@dataclass
class Performance:
    """Select the agent with the highest mean over its recent episodes. Agents with no episodes are selected first."""

    explore: Fraction = 0.2
    """Probability of selecting an agent uniformly at random instead."""
    window: PositiveInt | None = None
    """Number of each agent's latest episodes in the mean. null: all."""
    rank_by: Literal["length", "return"] = "return"
    """The episode statistic that is averaged."""

    def __call__(self, progress: Progress, rng: np.random.Generator) -> int:
        """Return the agent with the best recent episodes in `progress`. `rng` explores and breaks ties."""
        candidates = [agent_index for agent_index, history in enumerate(progress.own_history) if not history]
        if not candidates:
            if rng.random() < self.explore:
                return int(rng.integers(len(progress.agents)))
            means = [
                (history.length if self.rank_by == "length" else history.reward).mean(self.window)
                for history in progress.own_history
            ]
            candidates = [agent_index for agent_index, mean in enumerate(means) if mean == max(means)]
        return candidates[rng.integers(len(candidates))]


@dataclass
class RoundRobin:
    """Cycle through the agents in roster order, one episode each."""

    def __call__(self, progress: Progress, rng: np.random.Generator) -> int:
        """Return the index of the next agent in `progress`. `rng` is unused."""
        return progress.episode % len(progress.agents)


@dataclass
class Fixed:
    """Always select the same agent. The others learn from its transitions."""

    agent: NonNegativeInt = 0
    """Index of the acting agent in the roster, from 0."""

    @property
    def only_actor(self) -> int:
        """The index of the only acting agent."""
        return self.agent

    def __call__(self, progress: Progress, rng: np.random.Generator) -> int:
        """Return `agent`. `progress` and `rng` are unused."""
        return self.agent
