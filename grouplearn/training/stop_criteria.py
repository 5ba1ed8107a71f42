"""Stop criteria (the config section `solved`), which decide when a task counts as solved.

A criterion is called as `criterion(progress, evaluator)` after each complete training episode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from grouplearn.settings import PositiveInt
from grouplearn.training.evaluation import Evaluator
from grouplearn.training.progress import Progress

StopCriterion = Callable[[Progress, Evaluator], bool]


@runtime_checkable
class StartStateCriterion(Protocol):
    """A stop criterion that declares whether the environment must list its start states."""

    needs_starts: bool
    """Whether the criterion calls `Evaluator.wins_everywhere`, which reads the environment's `starts`."""


def needs_start_states(criterion: object) -> bool:
    """Return the `needs_starts` flag of `criterion`, which is an instance, a class or a function. Default: False."""
    return isinstance(criterion, StartStateCriterion) and bool(criterion.needs_starts)


@dataclass
class MeanReturn:
    """Solved when the mean return of the latest training episodes, exploration included, passes a threshold."""

    window: PositiveInt = 100
    """Number of episodes in the mean."""
    threshold: float = 200.0
    """The mean return to pass."""
    inclusive: bool = True
    """Whether a mean equal to the threshold counts as solved."""

    def __call__(self, progress: Progress, evaluator: Evaluator) -> bool:
        """Return whether the recent returns in `progress` meet the criterion. `evaluator` is unused."""
        returns = progress.history.reward
        if len(returns) < self.window:
            return False
        mean_return = returns.mean(self.window)
        return mean_return >= self.threshold if self.inclusive else mean_return > self.threshold


@dataclass
class WinsFromAllStarts:
    """Solved when the latest training episodes were all won, and the greedy policy wins from every start state."""

    window: PositiveInt = 24
    """Number of consecutive training episodes that must be won."""

    needs_starts = True

    def __call__(self, progress: Progress, evaluator: Evaluator) -> bool:
        """Return whether all recent episodes in `progress` were won, and `evaluator` wins from every start state."""
        wins = progress.history.won
        return len(wins) >= self.window and wins.mean(self.window) == 1 and evaluator.wins_everywhere(progress)
