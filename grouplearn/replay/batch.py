"""Transitions, and the row layout that replay buffers and minibatches share, so that sampling only copies rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from grouplearn.replay.origin import ORIGIN_COLUMN_COUNT, UNKNOWN, Origin
from grouplearn.state import Array


class Experience(NamedTuple):
    """A transition, as a replay buffer stores it. It spans one environment step, or n steps with n-step returns."""

    obs: Array
    action: int | list[int] | Array  # an index, one per dimension, one vote per voter, or floats in [−1, 1]
    reward: float
    discount: float  # γⁿ for a transition of n steps, or 0 if `next_obs` is terminal
    next_obs: Array


class MaskedObservation(np.ndarray[Any, Any]):
    """An observation with tags attached: its action mask, and the origins of the steps from and to it.

    The tags reach the replay buffer through n-step returns and any sharing rule, even one that delays a transition,
    unpacks it or does arithmetic on it. Checkpoints of plug-ins store this class by name.
    """

    mask: Array | None = None
    outgoing_step: Origin | None = None
    incoming_step: Origin | None = None

    def __array_finalize__(self, source: object) -> None:
        if type(source) is MaskedObservation:
            self.__dict__.update(source.__dict__)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False, /) -> Any:
        # A reduction such as `obs.sum()` must return a scalar, as it does for an array without tags.
        return array[()] if return_scalar else super().__array_wrap__(array, context, return_scalar)


def get_origin(experience: Experience) -> Origin | None:
    """Return the origin that is attached to the observations of the transition `experience`, or None."""
    return getattr(experience[0], "outgoing_step", None) or getattr(experience[4], "incoming_step", None)


def with_mask(obs: Array, mask: Array) -> Array:
    """Return a view of `obs` with the action mask `mask` attached."""
    masked_obs = obs.view(MaskedObservation)
    masked_obs.mask = mask
    return masked_obs


def mask_of(obs: object) -> Array | None:
    """Return the action mask that is attached to `obs`, or None."""
    return obs.mask if isinstance(obs, MaskedObservation) else None


def find_illegal_actions(masks: Array, head_sizes: Sequence[int] = ()) -> Array:
    """Return True for each action that the rows of stored `masks` forbid.

    `head_sizes` divides the columns into dimensions. An all-zero row, or dimension of a row, allows every action.
    """
    is_legal, sizes = masks != 0, head_sizes
    if not sizes:
        return ~is_legal & is_legal.any(1, keepdims=True)
    has_mask = np.logical_or.reduceat(is_legal, np.cumsum([0, *sizes[:-1]]), axis=1)
    return ~is_legal & has_mask.repeat(sizes, axis=1)


@dataclass(frozen=True)
class RowLayout:
    """The float32 columns of a transition: obs, next_obs, reward, discount, weight, action (or votes), mask, origin."""

    obs_size: int  # for images, the number of frames in an observation
    voter_count: int = 1
    mask_size: int = 0  # one column per output of each network, 1 if legal after next_obs. 0 columns without masks
    continuous_action_size: int = 0  # 0 for discrete actions
    action_sizes: tuple[int, ...] = ()  # the number of values in each dimension of a MultiDiscrete or joint action
    extra_action_size: int = 0  # columns after a joint action, for the values of each of its agents

    @property
    def action_size(self) -> int:
        """The number of columns of the action or the votes."""
        if self.voter_count > 1:
            return self.voter_count
        return self.continuous_action_size or len(self.action_sizes) + self.extra_action_size or 1

    @property
    def has_scalar_action(self) -> bool:
        """Whether the action is one index, and not a sequence."""
        return self.voter_count == 1 and not (self.continuous_action_size or self.action_sizes)

    @property
    def reward_column(self) -> int:
        """The index of the reward. The discount follows it."""
        return 2 * self.obs_size

    @property
    def weight_column(self) -> int:
        """The index of the importance weight."""
        return self.reward_column + 2

    @property
    def action_column(self) -> int:
        """The index of the first column of the action or the votes."""
        return self.reward_column + 3

    @property
    def mask_column(self) -> int:
        """The index of the first column of the action mask."""
        return self.action_column + self.action_size

    @property
    def origin_column(self) -> int:
        """The index of the source agent, which the other fields of `Origin` follow."""
        return self.mask_column + self.mask_size

    @property
    def width(self) -> int:
        """The number of columns."""
        return self.origin_column + ORIGIN_COLUMN_COUNT


class Batch:
    """One learner's preallocated minibatch: `size` rows with `layout`.

    `obs`, `action`, `reward` and the other fields are views of `rows`. In a voting ensemble, `action` and `next_mask`
    are the columns of the voter at `voter_index`. `source_agent` is the roster index of the agent that collected each
    row, as a float, or −1 if that is unknown.

    With image observations the rows hold frame indices, and `frame_indices` is their int32 view. On the CPU they index
    `frames`. On a GPU, `images` is the uint8 tensor of the gathered obs and next_obs.
    """

    def __init__(self, size: int, layout: RowLayout, voter_index: int = 0) -> None:
        self.rows = np.zeros((size, layout.width), np.float32)
        self.layout = layout
        self.obs = self.rows[:, : layout.obs_size]
        self.next_obs = self.rows[:, layout.obs_size : layout.reward_column]
        self.frame_indices = self.rows[:, : layout.reward_column].view(np.int32)
        self.frames: Array | None = None
        self.images: Any = None
        self.reward, self.discount, self.weight = self.rows.T[layout.reward_column : layout.action_column]
        self.action_columns = self.rows[:, layout.action_column : layout.mask_column]
        action_end = layout.action_column + layout.continuous_action_size
        self.continuous_action = self.rows[:, layout.action_column : action_end]
        self.source_agent = self.rows[:, layout.origin_column]
        self.weight[:], self.source_agent[:] = 1, UNKNOWN
        self.select_voter(voter_index)

    def select_voter(self, voter_index: int) -> None:
        """Make `action` and `next_mask` the columns of the voter at `voter_index`."""
        layout, voter_mask_size = self.layout, self.layout.mask_size // self.layout.voter_count
        self.action_column = layout.action_column + voter_index
        # For the kernels, a `mask_column` past the last column means that there are no masks.
        self.mask_column = layout.mask_column + voter_index * voter_mask_size if layout.mask_size else layout.width
        self.action = self.rows[:, self.action_column]
        self.next_mask = self.rows[:, self.mask_column : self.mask_column + voter_mask_size]
