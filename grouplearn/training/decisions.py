"""Decision rules, which reduce the votes of a voting ensemble (class-specific DQN) to one action.

A rule is called with a `Ballot`. It returns the action, and the vote (0 or 1) that is stored for each voter.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from grouplearn.settings import NonNegativeInt
from grouplearn.utils.errors import UsageError


class Ballot(NamedTuple):
    """The input of a decision rule at one step."""

    margins: list[float]
    """Each voter's Q(take) − Q(don't). Above 0 is a vote to take. ±infinity if exploration or a mask sets the vote."""
    previous: int
    """The previous action, or 0 at the start of an episode."""
    legal: Sequence[int]
    """The actions that the action mask allows."""
    choose: Callable[[Sequence[int]], int]
    """Return a uniformly random element of the argument, using the run's seeded random generator."""


DecisionRule = Callable[[Ballot], tuple[int, list[int]]]


@runtime_checkable
class ActionCheckingRule(Protocol):
    """A decision rule whose options are validated against the action space. `isinstance` also accepts its class."""

    def check_actions(self, action_count: int, /) -> None:
        """Raise `UsageError` if the options are invalid for an environment with `action_count` actions."""


@runtime_checkable
class VoteCountingRule(Protocol):
    """A decision rule that declares which votes it can store, so that a mixer bootstraps only from those."""

    @property
    def may_store_no_vote(self) -> bool:
        """Whether all voters may store "don't" at one step."""

    @property
    def may_store_several_votes(self) -> bool:
        """Whether several voters may store "take" at one step."""


def encode_one_hot(action: int, action_count: int) -> list[int]:
    """Return `action_count` votes, with 1 at index `action` and 0 elsewhere."""
    votes = [0] * action_count
    votes[action] = 1
    return votes


@dataclass
class Cancel:
    """The CS-DQN paper's rule: votes for opposite actions cancel, and one remaining vote is selected at random."""

    opposites: tuple[tuple[NonNegativeInt, NonNegativeInt], ...] = ()
    """Pairs of actions that cancel when both are voted for."""
    otherwise: Literal["repeat", "random"] = "random"
    """If no vote remains: repeat the previous action and store the votes, or take and store a random legal action."""

    may_store_several_votes = True

    @property
    def may_store_no_vote(self) -> bool:
        """Whether all voters may store "don't" at one step."""
        return self.otherwise == "repeat"

    def check_actions(self, action_count: int) -> None:
        """Raise `UsageError` unless each pair in `opposites` has two different actions below `action_count`."""
        for pair in self.opposites:
            if max(pair) >= action_count or pair[0] == pair[1]:
                raise UsageError(f"decision.opposites: {list(pair)} is not two of the actions 0 to {action_count - 1}.")

    def __call__(self, ballot: Ballot) -> tuple[int, list[int]]:
        """Return the action that the votes in `ballot` select, and the vote that each voter stores."""
        votes, candidates = [0] * len(ballot.margins), []
        for action, margin in enumerate(ballot.margins):
            if margin > 0:
                votes[action] = 1
                candidates.append(action)
        for first, second in self.opposites:
            if votes[first] and votes[second]:
                candidates = [action for action in candidates if action not in (first, second)]
        if candidates:
            return ballot.choose(candidates), votes
        if self.otherwise == "repeat":
            return ballot.previous, votes
        action = ballot.choose(ballot.legal)
        return action, encode_one_hot(action, len(votes))


@dataclass
class Margin:
    """Take the action with the largest Q(take) − Q(don't). Its voter stores "take", and the others store "don't"."""

    may_store_no_vote = may_store_several_votes = False

    def __call__(self, ballot: Ballot) -> tuple[int, list[int]]:
        """Return the action with the largest margin in `ballot`, and the vote that each voter stores."""
        max_margin = max(ballot.margins)
        # Unlike `==`, `not <` is true for NaN, so a diverged run continues to the loss check, which reports it.
        action = ballot.choose([action for action, margin in enumerate(ballot.margins) if not margin < max_margin])
        return action, encode_one_hot(action, len(ballot.margins))
