"""The agent group, which selects the acting agent of each episode and routes its transitions to replay buffers.

A solo run has a group of one agent. So does class-specific DQN, whose voting ensemble is a single agent. The subclass
in simultaneous/group.py lets all agents act at each step.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from grouplearn.state import StatefulComponents, StatefulContainer, name_by_index
from grouplearn.training.agent import Action, Agent, Info, LatestUpdate
from grouplearn.training.joint_updater import JointUpdater
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord, UpdateRecord
from grouplearn.training.replay_pipeline import ReplayGroup, ReplayPipeline, TransitionWriter
from grouplearn.training.selectors import Selector


class ActingAgent(Protocol):
    """What selects the actions of one training episode: an `Agent`, or all simultaneous agents together."""

    name: str

    def select_action(self, obs: Any, info: Info) -> Action:
        """Return the training action for `obs` and `info`."""

    def end_acting(self) -> ActionRecord:
        """End the episode, and return its exploration statistics."""


@dataclass
class AgentGroup(StatefulContainer):
    """The agents of a run, with the selector and the replay pipelines that they share."""

    agents: list[Agent]
    replay_groups: list[ReplayGroup]
    selector: Selector | None  # None if there is only one agent
    selector_rng: np.random.Generator
    exploration_rng: np.random.Generator
    joint_updater: JointUpdater | None  # with a mixer or messages, it runs the updates instead of the agents

    def __post_init__(self) -> None:
        self.trainable_agents = [agent for agent in self.agents if not agent.settings.frozen]
        if self.joint_updater:
            self.trainable_agents = [self.joint_updater]
        self.acting_indices = [0]  # of the agents that act at the current step. The list is modified in place
        self._writers = [TransitionWriter(self.get_replay_group(agent), agent.index) for agent in self.agents]
        self._acting_agent, self._writer = self.agents[0], self._writers[0]

    @property
    def pipelines(self) -> list[ReplayPipeline]:
        """The pipelines of all replay groups."""
        return [pipeline for replay_group in self.replay_groups for pipeline in replay_group.pipelines]

    def get_replay_group(self, agent: Agent) -> ReplayGroup:
        """Return the replay group of `agent`."""
        return next(replay_group for replay_group in self.replay_groups if agent.index in replay_group.agent_indices)

    def begin_episode(self, progress: Progress) -> ActingAgent:
        """Select and return the acting agent of the next episode, and record its index in `progress.actor`."""
        index = self.selector(progress, self.selector_rng) if self.selector else 0
        if index not in range(len(self.agents)):
            raise ValueError(f"The selector returned {index!r}, not an index from 0 to {len(self.agents) - 1}.")
        progress.actor = self.acting_indices[0] = int(index)
        self._acting_agent, self._writer = self.agents[progress.actor], self._writers[progress.actor]
        self._writer.begin_episode(progress.episode + 1)
        for agent in self.trainable_agents:
            agent.begin_episode(progress)
        self._acting_agent.begin_acting(progress, self.exploration_rng)
        return self._acting_agent

    def store_transition(
        self, obs: Any, action: Action, reward: float, next_obs: Any, terminated: bool, done: bool
    ) -> None:
        """Store the acting agent's transition (`obs`, `action`, `reward`, `next_obs`).

        `terminated` and `done` are as in `TransitionWriter.write_transition`.
        """
        self._writer.write_transition(
            obs, self._acting_agent.get_stored_action(action), reward, next_obs, terminated, done
        )

    def end_episode(self, progress: Progress) -> list[UpdateRecord]:
        """End the episode of `progress` for every agent, and return the update metrics of each."""
        if not self.joint_updater:
            return [agent.end_episode(progress) for agent in self.agents]
        record = self.joint_updater.end_episode(progress)
        return [
            UpdateRecord(0, None, None)
            if agent.settings.frozen
            else record._replace(updates=record.updates * len(agent.learners))
            for agent in self.agents
        ]

    def list_latest_updates(self, agent: Agent) -> list[LatestUpdate]:
        """Return the data of the latest update of each learner of `agent`."""
        return self.joint_updater.list_member_updates(agent) if self.joint_updater else agent.list_latest_updates()

    def get_stateful_components(self) -> StatefulComponents:
        """Return the selector, the random generators, the agents, and the frame store and pipelines."""
        first_group, *other_groups = self.replay_groups
        return {
            "selector": self.selector,
            "selector_rng": self.selector_rng,
            "exploration_rng": self.exploration_rng,
            **name_by_index("agent", self.agents),
            "joint": self.joint_updater,
            **first_group.get_stateful_components(),
            **name_by_index("other_replay", other_groups),
        }
