"""The counters and episode statistics of a run, which selectors, ε schedules and stop criteria read."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from grouplearn.settings import Budget
from grouplearn.state import State


class TrainingCounters(NamedTuple):
    """A snapshot of the totals that a budget limits. The field names are checkpoint keys, so they must not change."""

    episodes: int
    steps: int
    updates: int
    solved_at: int | None  # the episode count at which the stop criterion was first met

    def compute_budget_fraction(self, budget: Budget) -> float:
        """Return the largest fraction used of any limit in `budget`: episodes, steps or updates."""
        return max(
            self.episodes / budget.episodes if budget.episodes else 0.0,
            self.steps / budget.max_steps if budget.max_steps else 0.0,
            self.updates / budget.max_updates if budget.max_updates else 0.0,
        )

    def should_stop(self, budget: Budget) -> bool:
        """Return whether `budget` is exhausted, or the task is solved and `budget.stop_when_solved` is set."""
        return self.compute_budget_fraction(budget) >= 1 or (budget.stop_when_solved and self.solved_at is not None)

    def is_within_budget(self, budget: Budget) -> bool:
        """Return whether a run with `budget` would reach these counter values, at the latest when it stops."""
        if budget.stop_when_solved and self.solved_at not in (None, self.episodes):
            return False
        # Steps may have followed the last update, and a run with exactly that `max_updates` would stop before them.
        return self.compute_budget_fraction(budget) <= 1 and self.updates != budget.max_updates


class CumulativeSeries:
    """One value per episode, stored as cumulative sums so that the mean of any window takes constant time."""

    def __init__(self) -> None:
        self.cumulative_sums = array("d", [0.0])

    def __len__(self) -> int:
        return len(self.cumulative_sums) - 1

    def append(self, value: float) -> None:
        """Add the `value` of the latest episode."""
        self.cumulative_sums.append(self.cumulative_sums[-1] + value)

    def mean(self, last: int | None = None) -> float:
        """Return the mean of the latest `last` values, or of all values if `last` is None, 0 or too large."""
        count = min(last or len(self), len(self))
        return (self.cumulative_sums[-1] - self.cumulative_sums[-1 - count]) / count


class EpisodeHistory:
    """The `length`, episode return (`reward`) and win flag (`won`) of finished training episodes, oldest first."""

    def __init__(self) -> None:
        self.length, self.reward, self.won = CumulativeSeries(), CumulativeSeries(), CumulativeSeries()

    def __len__(self) -> int:
        return len(self.length)

    def append(self, length: int, episode_return: float, won: bool) -> None:
        """Add an episode with its `length`, its `episode_return` and whether it was `won`."""
        self.length.append(length)
        self.reward.append(episode_return)
        self.won.append(won)


class Progress:
    """The training progress of a run with the named `agents`, each of which has `learners_per_agent` learners.

    Attributes:
        episode: The number of finished episodes, which is also the index of the current one.
        steps: The number of environment steps, over all agents.
        actor: The index of the acting agent or, of simultaneous agents, the one that is selecting its action.
        own_steps: For each agent, the number of steps in which it acted.
        updates: For each agent, the number of gradient updates per learner. An ensemble's voters update together.
        solved_at: The value of `episode` when the stop criterion was first met, or None.
        history: The statistics of all episodes.
        own_history: For each agent, the statistics of the episodes in which it acted.
        used_budget: Whether training has read `fraction_done`, so that its results depend on `budget`.
    """

    def __init__(self, agents: list[str], budget: Budget, learners_per_agent: int = 1) -> None:
        self.agents, self._learners_per_agent = agents, learners_per_agent
        self._budget = budget
        self.used_budget = False
        self.episode = 0
        self.steps = 0
        self.actor = 0
        self.own_steps = [0] * len(agents)
        self.updates = [0] * len(agents)
        self.solved_at: int | None = None
        self.history = EpisodeHistory()
        self.own_history = [EpisodeHistory() for _ in agents]

    @property
    def total_updates(self) -> int:
        """The number of gradient updates, summed over all learners of all agents."""
        return sum(self.updates) * self._learners_per_agent

    @property
    def counters(self) -> TrainingCounters:
        """A snapshot of the totals that the budget limits."""
        return TrainingCounters(self.episode, self.steps, self.total_updates, self.solved_at)

    @property
    def fraction_done(self) -> float:
        """The fraction of the budget that is used. A run that reads it cannot be extended to a larger budget."""
        self.used_budget = True
        return self.counters.compute_budget_fraction(self._budget)

    def end_episode(self, length: int, episode_return: float, won: bool, agent_returns: Sequence[float] = ()) -> None:
        """Record an episode of the acting agent, with its `length`, its `episode_return` and whether it was `won`.

        With `agent_returns`, every agent has acted in it, and earned its entry.
        """
        self.episode += 1
        self.history.append(length, episode_return, won)
        for index, own_return in enumerate(agent_returns) if agent_returns else [(self.actor, episode_return)]:
            self.own_history[index].append(length, own_return, won)

    def state(self) -> State:
        """Return the checkpoint state."""
        return {
            "counters": {
                "episode": self.episode,
                "steps": self.steps,
                "actor": self.actor,
                "own_steps": self.own_steps,
                "updates": self.updates,
                "solved_at": self.solved_at,
                "used_budget": self.used_budget,
            },
            "series": [np.array(series.cumulative_sums) for series in self._list_series()],
        }

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        counters = state["counters"]
        self.episode, self.steps, self.actor = counters["episode"], counters["steps"], counters["actor"]
        self.own_steps, self.updates, self.solved_at = counters["own_steps"], counters["updates"], counters["solved_at"]
        self.used_budget = counters.get("used_budget", self.used_budget)  # older checkpoints lack this key
        for series, cumulative_sums in zip(self._list_series(), state["series"], strict=True):
            series.cumulative_sums = array("d", cumulative_sums)

    def _list_series(self) -> list[CumulativeSeries]:
        """Return the series of all histories, in the order in which checkpoints store them."""
        histories = (self.history, *self.own_history)
        return [series for history in histories for series in (history.length, history.reward, history.won)]
