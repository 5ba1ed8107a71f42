"""The agent group in which every agent that is present acts at each step."""

from dataclasses import dataclass
from typing import Any

from grouplearn.settings import TEAM_NAME
from grouplearn.training.agent import Action, Agent, Info, LatestUpdate
from grouplearn.training.group import ActingAgent, AgentGroup
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord, UpdateRecord
from grouplearn.training.simultaneous.joint_writer import JointWriter
from grouplearn.training.simultaneous.policy import TeamInputs


@dataclass
class SimultaneousGroup(AgentGroup):
    """It is its own acting agent, for a `TeamEnv`: an observation is a `TeamStep`, and an action is a list."""

    inputs: TeamInputs
    network_groups: list[list[int]]  # the indices of the agents that use each network
    joint_writer: JointWriter | None  # with joint learning, it stores the transitions

    name = TEAM_NAME

    def begin_episode(self, progress: Progress) -> ActingAgent:
        """Start the next episode of `progress` for every agent, and return this group."""
        self._progress, self._start_step, self._start_updates = progress, progress.steps, list(progress.updates)
        self.acting_indices.clear()
        for agent in self.trainable_agents:
            agent.begin_episode(progress)
        for agent in self.agents:
            progress.actor = agent.index
            agent.begin_acting(progress, self.exploration_rng)
        return self

    def select_action(self, obs: Any, info: Info) -> list[Action]:
        """Return the training action of each agent for the `TeamStep` `obs`, or None for an absent one."""
        progress, step = self._progress, self._progress.steps - self._start_step
        if not step:
            self._observations = self.inputs.append_indices(obs)
            if self.joint_writer:
                self.joint_writer.begin_episode(progress.episode + 1, obs, self._observations)
        acting_indices = [index for index, is_present in enumerate(obs.is_present) if is_present]
        if acting_indices != self.acting_indices:
            for index in set(acting_indices).difference(self.acting_indices):
                self._writers[index].begin_episode(progress.episode + 1, step)
            self.acting_indices[:] = acting_indices
        inputs, actions = self.inputs.append_messages(self._observations, obs), [None] * len(self.agents)
        for index in acting_indices:
            progress.actor = index  # an ε schedule may read this agent's counters
            actions[index] = self.agents[index].select_action(inputs[index], obs.infos[index])
        return actions

    def store_transition(
        self, obs: Any, action: Action, reward: float, next_obs: Any, terminated: bool, done: bool
    ) -> None:
        """Store each acting agent's transition from `obs` to `next_obs`, with its entry of `action`.

        `reward`, `terminated` and `done` are the team's. An agent's own episode also ends when it leaves.
        """
        observations, self._observations = self._observations, self.inputs.append_indices(next_obs)
        if self.joint_writer:
            self.joint_writer.write_transition(action, reward, next_obs, self._observations, done)
            return
        for index in self.acting_indices:
            self._writers[index].write_transition(
                observations[index],
                self.agents[index].get_stored_action(action[index]),
                next_obs.rewards[index],
                self._observations[index],
                next_obs.terminations[index],
                done or not next_obs.is_present[index],
            )

    def end_acting(self) -> ActionRecord:
        """End the episode, and return the mean of the agents' final ε. Actions are not counted."""
        epsilons = [record.epsilon for record in [agent.end_acting() for agent in self.agents]]
        values = [epsilon for epsilon in epsilons if epsilon is not None]
        # The mean of equal values could differ from them by rounding.
        return ActionRecord(sum(values) / len(values) if len(set(values)) > 1 else next(iter(values), None), [])

    def end_episode(self, progress: Progress) -> list[UpdateRecord]:
        """End the episode of `progress`, and return each agent's update metrics, which are those of its network."""
        records = super().end_episode(progress)
        for indices in () if self.joint_updater else self.network_groups:
            update_count = sum(progress.updates[index] - self._start_updates[index] for index in indices)
            if len(indices) > 1 and update_count:
                # The first agent has popped the sums over all of the network's updates.
                q_mean, loss_mean = self.agents[indices[0]].compute_metric_means(update_count)
                for index in indices:
                    records[index] = records[index]._replace(q=q_mean, loss=loss_mean)
        return records

    def list_latest_updates(self, agent: Agent) -> list[LatestUpdate]:
        """Return the data of the latest update of `agent`.

        If a later agent has updated the same network since, the TD errors are computed again. A plug-in algorithm is
        not called for that, so it has data only for the network's last agent.
        """
        indices = next(indices for indices in self.network_groups if agent.index in indices)
        if len(indices) > 1 and not self.joint_updater:
            if not agent.settings.needs_torch and not agent.batches[0].layout.continuous_action_size:
                agent.learners[0].compute_td_errors(agent.batches[0])
            elif agent.index != indices[-1]:
                return []
        return super().list_latest_updates(agent)
