"""Schedules the updates of a joint learner, which trains all simultaneous agents or all voters from one loss."""

import copy
from typing import Any

import numpy as np

from grouplearn.learners.team_layout import TeamLayout
from grouplearn.replay.batch import Batch, RowLayout
from grouplearn.training.agent import Agent, AgentSetup, LatestUpdate
from grouplearn.training.progress import Progress


class JointUpdater(Agent):
    """Updates the joint learner in `setup` as an agent updates its own. It never acts.

    Args:
        trained_indices: The agents whose update counts it increments. The first is that of `setup`.
        team_layout: The layout of the joint transitions.
        member_layouts: The layout in which each simultaneous agent would store its own transitions.
    """

    def __init__(
        self,
        setup: AgentSetup[Any],
        trained_indices: list[int],
        team_layout: TeamLayout,
        member_layouts: list[RowLayout],
    ) -> None:
        super().__init__(setup)
        self._joint_learner, self._other_indices = setup.learners[0], trained_indices[1:]
        self._team_layout, self._member_layouts = team_layout, member_layouts

    def run_due_updates(self, progress: Progress) -> None:
        """Run the updates that are due at `progress.steps`, and count them for every trained agent."""
        super().run_due_updates(progress)
        for index in self._other_indices:
            progress.updates[index] = progress.updates[self.index]

    def extract_member_batch(self, batch: Batch, agent: Agent) -> tuple[Batch, Any]:
        """Return the transitions of `agent` in the joint `batch`, and an index of the rows of `batch` that have one."""
        if not self._team_layout.has_member_columns:
            return batch, slice(None)
        layout = self._member_layouts[agent.index]
        rows, is_present = self._team_layout.extract_member_rows(batch.rows, agent.index, layout)
        member_batch = Batch(len(rows), layout)
        member_batch.rows[...], member_batch.frames = rows, batch.frames
        if batch.images is not None:
            channels = self._team_layout.obs_slices[agent.index]
            member_batch.images = batch.images[:, np.flatnonzero(is_present).tolist(), channels]
        return member_batch, is_present

    def list_member_updates(self, agent: Agent) -> list[LatestUpdate]:
        """Return the data of the latest update for each learner of `agent`."""
        batch, rows = self.extract_member_batch(self.batches[0], agent)
        updates = []
        for voter_index, learner in enumerate(agent.learners):
            voter_batch = copy.copy(batch)
            voter_batch.select_voter(voter_index)
            td_errors = self._joint_learner.get_member_td_errors(agent.index + voter_index)[rows]
            updates.append(LatestUpdate(voter_batch, td_errors, learner.get_gradient_norm()))
        return updates
