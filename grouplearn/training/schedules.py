"""ε schedules for ε-greedy exploration.

A schedule is called as `schedule(progress)` before each step, and returns the acting agent's ε. A schedule that sets
`per_episode = True` is called only at the start of each episode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal

from grouplearn.settings import Fraction, PositiveInt
from grouplearn.state import State
from grouplearn.training.progress import Progress

Schedule = Callable[[Progress], float]


def is_per_episode(schedule: Schedule) -> bool:
    """Return the `per_episode` flag of `schedule`, which may be any callable. Default: False."""
    if hasattr(schedule, "per_episode"):
        return bool(schedule.per_episode)
    # A plug-in function is wrapped in a `partial` that binds its options and does not expose its attributes.
    return isinstance(schedule, partial) and is_per_episode(schedule.func)


@dataclass
class NoEpsilon:
    """No ε-greedy exploration. For continuous actions, where the algorithm has its own exploration."""


@dataclass
class Harmonic:
    """Harmonic decay: ε = floor + alpha · scale / (1 + episode), where episode counts all agents' episodes from 0."""

    alpha: Fraction = 1.0
    """Multiplier of the decaying term: 1 for epsilon=standard, and 0.5 for epsilon=half."""
    scale: Fraction = 0.9
    """Initial value of the decaying term, before multiplication by alpha."""
    floor: Fraction = 0.001
    """The limit to which ε converges."""

    per_episode = True

    def __call__(self, progress: Progress) -> float:
        """Return ε for the episode in `progress`."""
        return min(1.0, self.floor + self.alpha * self.scale / (1 + progress.episode))


@dataclass
class Exponential:
    """Exponential decay: ε = max(floor, start · decay^count)."""

    per: Literal["step", "update", "episode"] = "step"
    """The unit of count: the acting agent's steps, the acting agent's updates, or all agents' episodes."""
    start: Fraction = 1.0
    """Initial ε."""
    decay: Fraction = 0.995
    """Decay factor per step, update or episode."""
    floor: Fraction = 0.01
    """Minimum ε."""

    def __call__(self, progress: Progress) -> float:
        """Return ε for the step, update or episode count in `progress`."""
        if self.per == "episode":
            count = progress.episode
        else:
            count = (progress.own_steps if self.per == "step" else progress.updates)[progress.actor]
        return max(self.floor, self.start * self.decay**count)


@dataclass
class Linear:
    """Linear decay from start to floor, over the environment steps of all agents."""

    start: Fraction = 1.0
    """Initial ε."""
    floor: Fraction = 0.05
    """Final ε."""
    steps: PositiveInt = 10_000
    """Number of steps until ε reaches the floor."""

    def __call__(self, progress: Progress) -> float:
        """Return ε for the step count in `progress`."""
        return self.floor + (self.start - self.floor) * max(0.0, 1 - progress.steps / self.steps)


@dataclass
class WinRate:
    """Constant ε, lowered permanently once the win rate of the latest training episodes exceeds a threshold."""

    start: Fraction = 0.1
    """ε before the threshold is exceeded."""
    floor: Fraction = 0.05
    """ε after the threshold is exceeded."""
    window: PositiveInt = 24
    """Number of episodes in the win rate."""
    threshold: Fraction = 0.9
    """The win rate to exceed."""

    per_episode = True
    _lowered = False

    def __call__(self, progress: Progress) -> float:
        """Return ε for the recent win rate in `progress`."""
        wins = progress.history.won
        self._lowered = self._lowered or (len(wins) >= self.window and wins.mean(self.window) > self.threshold)
        return self.floor if self._lowered else self.start

    def state(self) -> State:
        """Return the checkpoint state: whether ε has been lowered."""
        return {"lowered": self._lowered}

    def load(self, state: State) -> None:
        """Restore the checkpoint `state`."""
        self._lowered = state["lowered"]
