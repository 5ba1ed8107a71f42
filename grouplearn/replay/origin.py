"""The origin of a transition: which agent collected it, and at which step of which episode.

`Experience` has no field for it. A replay buffer reads it from the transition's observations if they are tagged, and
otherwise from the `OriginTracker`, which describes the transition that the sharing rule is handling.
"""

from typing import NamedTuple

UNKNOWN = -1


class Origin(NamedTuple):
    """The environment step at which a transition starts. The fields are the last columns of a replay buffer's row."""

    source_agent: int = UNKNOWN  # the acting agent's index in the roster
    episode: int = UNKNOWN  # from 1, as in episodes.csv
    step: int = UNKNOWN  # the index in the episode, from 0
    step_reward: float = 0.0  # the reward of this step alone, whereas an n-step transition stores a sum
    terminated: bool = False  # whether this step reached a terminal state
    done: bool = False  # whether it did, or the episode was truncated after it


ORIGIN_COLUMN_COUNT = len(Origin._fields)


class OriginTracker:
    """Holds in `current` the origin of the transition that was last passed to a sharing rule."""

    __slots__ = ("current",)

    def __init__(self) -> None:
        self.current = Origin()
