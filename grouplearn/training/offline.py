"""Offline training: the replay buffers hold a dataset, and the environment is used only for evaluation.

The training loop is unchanged. It gets an agent group in which no agent acts, and a placeholder environment whose
episodes only count steps, so that budgets, update schedules, logs, callbacks and checkpoints work as they do online.
"""

import math
from collections.abc import Callable
from dataclasses import fields, replace
from typing import Any, cast

import gymnasium as gym
import numpy as np

from grouplearn.envs.base import Env, Spaces
from grouplearn.plugins.registry import resolve_component
from grouplearn.settings import AgentSettings, Budget, Condition
from grouplearn.state import Array
from grouplearn.training.agent import Action, Agent, Info
from grouplearn.training.dataset import OfflineDataset
from grouplearn.training.group import ActingAgent, AgentGroup
from grouplearn.training.progress import Progress
from grouplearn.training.records import ActionRecord
from grouplearn.training.sharing import has_capability
from grouplearn.utils.errors import UsageError

EPOCH_STEPS = 1000  # the length of an offline "episode", the unit of logging, evaluation and checkpointing


def fit_replay_to_dataset(condition: Condition, step_count: int) -> Condition:
    """Return `condition` with replay buffers that hold `step_count` transitions, and no warm-up.

    The result is only for allocating buffers: its budget is `step_count` too, since a budget limits their size.
    """
    is_split = has_capability(resolve_component("sharing", condition.sharing.kind), "splits_capacity")
    capacity = step_count * (len(condition.agent_names) if is_split else 1)

    def fit_settings(settings: AgentSettings) -> AgentSettings:
        return replace(settings, replay=replace(settings.replay, capacity=capacity, warmup=1))

    per_agent = tuple(map(fit_settings, condition.agent_settings))
    return replace(condition, per_agent=per_agent, train=Budget(episodes=None, max_steps=step_count))


def build_offline_training(
    condition: Condition, env: Env, outcome_keys: tuple[str, ...], build_group: Callable[[Condition], AgentGroup]
) -> tuple[Env, AgentGroup]:
    """Return the trainer's environment and agent group for `condition`, which has a dataset.

    `env` is the real environment, with its `outcome_keys`. `build_group` creates the agent group of a condition.
    """
    assert condition.dataset
    dataset = OfflineDataset(condition.dataset, env)
    online_group = build_group(fit_replay_to_dataset(condition, dataset.step_count))
    group = OfflineGroup(online_group, dataset, Spaces.from_env(env))
    return PlaceholderEnv(env, outcome_keys, group.sample_observations), group


class PlaceholderAgent:
    """Replaces the acting agent `agent`, in an environment with `spaces`. It selects no actions."""

    def __init__(self, agent: Agent, spaces: Spaces) -> None:
        self.index, self.name = agent.index, agent.name
        self._voter_count, self._action_count = len(agent.learners), spaces.counted_action_count

    def select_action(self, obs: Array, info: Info) -> None:
        """Return no action for `obs` and `info`."""

    def get_stored_action(self, action: Action) -> Action:
        """Return the dataset's `action` or, for a voting ensemble, the votes in which only its voter takes it."""
        return action if self._voter_count == 1 else [int(voter == action) for voter in range(self._voter_count)]

    def end_acting(self) -> ActionRecord:
        """Return a record with no ε, and a count of 0 for each action."""
        return ActionRecord(epsilon=None, action_counts=[0] * self._action_count)


class OfflineGroup(AgentGroup):
    """The agents and pipelines of `group`, whose replay buffers hold `dataset` and get no other transitions.

    `spaces` describes the environment.
    """

    def __init__(self, group: AgentGroup, dataset: OfflineDataset, spaces: Spaces) -> None:
        super().__init__(**{field.name: getattr(group, field.name) for field in fields(group) if field.init})
        self._dataset = dataset
        self._placeholders = [PlaceholderAgent(agent, spaces) for agent in self.agents]

    def begin_episode(self, progress: Progress) -> ActingAgent:
        """Start the next epoch of `progress`, and return a placeholder for the agent that its log row names."""
        if not progress.steps:  # a resumed run has the dataset in its checkpoint
            self._store_dataset()
        progress.actor = self.acting_indices[0] = progress.episode % len(self.agents)
        for agent in self.trainable_agents:
            agent.begin_episode(progress)
        return self._placeholders[progress.actor]

    def store_transition(
        self, obs: Array, action: Action, reward: float, next_obs: Array, terminated: bool, done: bool
    ) -> None:
        """Discard the placeholder transition (`obs`, `action`, `reward`, `next_obs`, `terminated`, `done`)."""

    def sample_observations(self, rng: np.random.Generator, count: int) -> Array:
        """Return `count` of the dataset's vector observations, drawn with `rng` from the largest replay buffer.

        For images, which a run does not sample, they are frame indices.
        """
        buffers = [buffer for pipeline in self.pipelines for buffer in pipeline.context.memories]
        buffer = max(buffers, key=lambda buffer: buffer.size)
        return buffer.table[rng.integers(buffer.size, size=count), : buffer.layout.obs_size]

    def _store_dataset(self) -> None:
        """Pass each episode of the dataset to the replay pipelines, as if one of the agents had collected it.

        That is the agent that did, if the dataset was exported from a run with the same roster. Otherwise the episodes
        are assigned to the agents in turn.
        """
        has_same_roster = self._dataset.agent_names == [agent.name for agent in self.agents]
        for index, episode in enumerate(self._dataset.iterate_episodes()):
            is_source_known = has_same_roster and episode.source_agent in range(len(self.agents))
            source_index = cast(int, episode.source_agent) if is_source_known else index % len(self.agents)
            writer, get_stored_action = self._writers[source_index], self._placeholders[source_index].get_stored_action
            writer.begin_episode(index + 1)
            observations, last_step = episode.observations, len(episode.rewards) - 1
            steps = zip(map(get_stored_action, episode.actions), episode.rewards, episode.terminations, strict=True)
            for step, (action, reward, terminated) in enumerate(steps):
                done = terminated or step == last_step
                writer.write_transition(observations[step], action, reward, observations[step + 1], terminated, done)
        for agent in self.trainable_agents:
            if not all(sampler.available() for sampler in agent.samplers):
                raise UsageError(
                    f"dataset={self._dataset.id} leaves the replay buffer of agent {agent.name} empty: none of its "
                    f"{self._dataset.episode_count} episodes is assigned to that agent. Set sharing=shared."
                )


class PlaceholderEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Has the spaces of `env`, but never steps it. Each episode has `EPOCH_STEPS` steps.

    Rewards and the values of `outcome_keys` are NaN. `sample_observations(rng, count)` provides the observations, so
    that the run's stored sample of observations comes from the dataset.
    """

    def __init__(
        self, env: Env, outcome_keys: tuple[str, ...], sample_observations: Callable[[np.random.Generator, int], Array]
    ) -> None:
        super().__init__(env)
        self.enforces_action_mask = Spaces.from_env(env).masked
        self._info, self._sample_observations = dict.fromkeys(outcome_keys, math.nan), sample_observations
        self._observations: list[Array] = []

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, Info]:
        """Start an epoch, whose observations `seed` selects. `options` is unused."""
        observations = self._sample_observations(np.random.default_rng(seed), EPOCH_STEPS + 1)
        # Copies, since a view that the run retains would keep all the epoch's observations in memory.
        self._observations = list(map(np.array, observations))
        return self._observations.pop(), self._info

    def step(self, action: Any) -> tuple[Array, float, bool, bool, Info]:
        """Return the next observation, and truncate the epoch after its last step. `action` is unused."""
        obs = self._observations.pop()
        return obs, math.nan, False, not self._observations, self._info
