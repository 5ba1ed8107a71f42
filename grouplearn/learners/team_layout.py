"""Where each member of a jointly trained team finds its data in a replay row. A member is an agent or a voter."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import numpy as np

from grouplearn.replay.batch import RowLayout
from grouplearn.state import Array


class MemberColumns(NamedTuple):
    """The columns of simultaneous agents that follow their actions in a row. Each has one value per agent."""

    reward: Array
    discount: Array
    is_present: Array  # 1 if the agent acted
    is_next_present: Array


class VoteConstraint(NamedTuple):
    """The joint votes that a decision rule stores. The TD target must not bootstrap from any others."""

    voter_counts: tuple[int, ...]  # of each action dimension
    allows_several: bool  # whether several voters of a dimension may store "take". At least one always does


@dataclass(frozen=True)
class TeamLayout:
    """The parts of a joint observation, in elements of a vector or channels of an image, and each member's heads.

    Voters all read the whole observation, and share the row's reward. For simultaneous agents, the joint observation
    is each agent's and then, for vectors, one presence flag per agent and any state of the environment.
    """

    obs_shape: tuple[int, ...]
    obs_slices: tuple[slice, ...]
    state_slice: slice
    head_sizes: tuple[tuple[int, ...], ...]  # by member
    presence_slice: slice | None = None
    has_member_columns: bool = False
    vote_constraint: VoteConstraint | None = None

    @classmethod
    def for_voters(cls, obs_shape: tuple[int, ...], voter_count: int, constraint: VoteConstraint | None) -> Self:
        """Return the layout of `voter_count` voters with observations of `obs_shape`, and any vote `constraint`."""
        whole = slice(0, obs_shape[0])
        return cls(obs_shape, (whole,) * voter_count, whole, ((2,),) * voter_count, vote_constraint=constraint)

    @classmethod
    def for_agents(
        cls, obs_shapes: Sequence[tuple[int, ...]], head_sizes: Sequence[tuple[int, ...]], state_size: int
    ) -> Self:
        """Return the layout of simultaneous agents with `obs_shapes` and `head_sizes`.

        If `state_size` is 0, the joint observation serves as the state.
        """
        bounds, frame_shape = list(accumulate((shape[0] for shape in obs_shapes), initial=0)), obs_shapes[0][1:]
        obs_slices = tuple(slice(*pair) for pair in pairwise(bounds))
        if frame_shape:
            return cls((bounds[-1], *frame_shape), obs_slices, slice(0, bounds[-1]), tuple(head_sizes), None, True)
        state_start = bounds[-1] + len(obs_shapes)
        state_slice = slice(state_start, state_start + state_size) if state_size else slice(0, state_start)
        presence_slice = slice(bounds[-1], state_start)
        return cls((state_start + state_size,), obs_slices, state_slice, tuple(head_sizes), presence_slice, True)

    @property
    def state_shape(self) -> tuple[int, ...]:
        """The shape of the input of a mixer's networks."""
        return (self.state_slice.stop - self.state_slice.start, *self.obs_shape[1:])

    @property
    def has_env_state(self) -> bool:
        """Whether the joint observation ends with the environment's own state."""
        return self.state_slice.start > 0

    @property
    def all_head_sizes(self) -> tuple[int, ...]:
        """The size of every head of every member, in order."""
        return tuple(size for sizes in self.head_sizes for size in sizes)

    def build_row_layout(self) -> RowLayout:
        """Return the layout of the replay rows of simultaneous agents."""
        sizes, extra_size = self.all_head_sizes, len(MemberColumns._fields) * len(self.head_sizes)
        return RowLayout(self.obs_shape[0], mask_size=sum(sizes), action_sizes=sizes, extra_action_size=extra_size)

    def split_action_columns(self, columns: Array) -> tuple[Array, MemberColumns]:
        """Return views of the actions and of the other values in `columns`, the action columns of some rows."""
        head_count = columns.shape[1] - len(MemberColumns._fields) * len(self.head_sizes)
        blocks = columns[:, head_count:].reshape(len(columns), len(MemberColumns._fields), len(self.head_sizes))
        return columns[:, :head_count], MemberColumns(*np.swapaxes(blocks, 0, 1))

    def extract_member_rows(self, rows: Array, member: int, layout: RowLayout) -> tuple[Array, Array]:
        """Return the transitions of the agent at index `member` in the joint `rows`, as rows with its own `layout`.

        The second result marks the `rows` in which that agent acted. The first has only those.
        """
        joint_layout = self.build_row_layout()
        actions, columns = self.split_action_columns(rows[:, joint_layout.action_column : joint_layout.mask_column])
        earlier_sizes = [size for sizes in self.head_sizes[:member] for size in sizes]
        observations = np.hsplit(rows[:, : joint_layout.reward_column], 2)
        origins = rows[:, joint_layout.origin_column :].copy()
        origins[:, 0] = member
        parts = [
            *(joint_obs[:, self.obs_slices[member]] for joint_obs in observations),
            columns.reward[:, member],
            columns.discount[:, member],
            rows[:, joint_layout.weight_column],
            actions[:, len(earlier_sizes) :][:, : layout.action_size],
            rows[:, joint_layout.mask_column + sum(earlier_sizes) :][:, : layout.mask_size],
            origins,
        ]
        is_present = columns.is_present[:, member] != 0
        return np.column_stack(parts)[is_present], is_present
