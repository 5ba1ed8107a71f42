"""Stores one row per step for a whole team, as joint learning needs. `TeamLayout` describes the row."""

from typing import Any

import numpy as np

from grouplearn.envs.multi_agent.team_step import TeamStep
from grouplearn.learners.team_layout import TeamLayout
from grouplearn.replay.batch import Experience, mask_of, with_mask
from grouplearn.replay.n_step import NStepAccumulator
from grouplearn.replay.origin import UNKNOWN, Origin
from grouplearn.state import Array
from grouplearn.training.agent import Action
from grouplearn.training.replay_pipeline import ReplayPipeline


class JointWriter:
    """Writes joint transitions with `layout` to the replay buffer of `pipeline`."""

    def __init__(self, pipeline: ReplayPipeline, layout: TeamLayout) -> None:
        self._layout, self._gamma, (self._buffer,) = layout, pipeline.gamma, pipeline.context.memories
        self._accumulator = NStepAccumulator(pipeline.n_step, pipeline.gamma)
        self._blank_masks = [np.zeros(sum(sizes), np.int8) for sizes in layout.head_sizes]

    def begin_episode(self, episode: int, step: TeamStep, observations: list[Array]) -> None:
        """Start the episode with the number `episode` at `step`, with the agents' stored `observations`."""
        self._episode, self._episode_step = episode, 0
        self._obs, self._is_present = self._join_observations(step, observations), step.is_present

    def write_transition(
        self, actions: list[Action], reward: float, step: TeamStep, observations: list[Array], done: bool
    ) -> None:
        """Store the transition by which the agents' `actions` led to `step` and its `observations`.

        `reward` is the team's, and `done` is whether the episode ends here.
        """
        terminated = not any(step.is_present)
        head_actions: list[int] = []
        for action, sizes in zip(actions, self._layout.head_sizes, strict=True):
            head_actions += action if isinstance(action, list) else [action or 0] * len(sizes)
        origin = Origin(UNKNOWN, self._episode, self._episode_step, reward, terminated, done)
        next_obs = self._join_observations(step, observations)
        # The accumulator sums and discounts these vectors, which have the team's value and then each agent's.
        rewards: Any = np.array([reward, *step.rewards])
        discounts: Any = self._gamma * np.logical_not([terminated, *step.terminations])
        first_step: Any = head_actions, self._is_present, origin
        # No n-step transition may extend past an agent's departure.
        has_departure = any(was > is_now for was, is_now in zip(self._is_present, step.is_present, strict=True))
        transition = Experience(self._obs, first_step, rewards, discounts, next_obs)
        completed: Any = self._accumulator.add_transition(transition, done or has_departure)
        for obs, (head_actions, was_present, origin), rewards, discounts, _ in completed:
            (team_reward, *own_rewards), (team_discount, *own_discounts) = rewards.tolist(), discounts.tolist()
            columns = [*head_actions, *own_rewards, *own_discounts, *was_present, *step.is_present]
            self._buffer.add(Experience(obs, columns, team_reward, team_discount, next_obs), origin)
        self._obs, self._is_present, self._episode_step = next_obs, step.is_present, self._episode_step + 1

    def _join_observations(self, step: TeamStep, observations: list[Array]) -> Array:
        """Return the joint observation for `step` and the agents' `observations`, with their masks attached."""
        parts = list(observations)
        if self._layout.presence_slice:
            parts.append(np.array(step.is_present, np.float32))
            if step.state is not None:
                parts.append(step.state)
        joint_obs, masks = np.concatenate(parts), list(map(mask_of, observations))
        if all(mask is None for mask in masks):
            return joint_obs
        pairs = zip(masks, self._blank_masks, strict=True)
        return with_mask(joint_obs, np.concatenate([blank if mask is None else mask for mask, blank in pairs]))
