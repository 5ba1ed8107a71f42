"""Presents a PettingZoo parallel environment to the training loop as one Gymnasium environment."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY, build_action_adapter
from grouplearn.envs.adapter.observations import ImageAdapter, VectorAdapter, build_observation_adapter
from grouplearn.envs.adapter.seeding import EnvRngSeeder
from grouplearn.envs.adapter.validation import InvalidEnvError, NonFiniteError, validate_reward
from grouplearn.envs.adapter.wrapper import MAX_EPISODE_STEPS
from grouplearn.envs.base import AGENT_RETURNS_KEY, UNWRAPPED_RETURN_KEY, Spaces
from grouplearn.envs.multi_agent.names import convert_agent_ids
from grouplearn.envs.multi_agent.team_step import TeamStep
from grouplearn.replay.batch import with_mask
from grouplearn.state import Array

OBSERVATION_KEY = "observation"  # PettingZoo puts an observation under this key of a Dict, beside its action mask
NO_MASK: dict[str, Any] = {}


class AgentAdapter(gym.Env[Any, Any]):
    """Validates and converts the observations, actions and masks of the agent `agent_id` of `parallel_env`."""

    enforces_action_mask = True

    def __init__(self, parallel_env: Any, agent_id: Any) -> None:
        self.agent_id, space = agent_id, parallel_env.observation_space(agent_id)
        self._is_nested = isinstance(space, gym.spaces.Dict) and space.keys() == {OBSERVATION_KEY, ACTION_MASK_KEY}
        self.observation_space = space[OBSERVATION_KEY] if self._is_nested else space
        self.action_space = parallel_env.action_space(agent_id)
        self.action_adapter, self.observation_adapter = build_action_adapter(self), build_observation_adapter([self])
        self.action_space, self.observation_space = self.action_adapter.space, self.observation_adapter.space

    def convert_outputs(self, raw_obs: Any, info: Mapping[str, Any]) -> tuple[Array, dict[str, Any]]:
        """Return the converted `raw_obs`, and an info dict with the action mask from `raw_obs` or `info`, if any."""
        obs = self.observation_adapter.convert_observation(raw_obs[OBSERVATION_KEY] if self._is_nested else raw_obs)
        mask = self.action_adapter.get_mask([raw_obs], info) if info or isinstance(raw_obs, dict) else None
        return (obs, NO_MASK) if mask is None else (with_mask(obs, mask), {ACTION_MASK_KEY: mask})


class TeamEnv(gym.Env[Any, Any]):
    """Adapts `parallel_env`. An action is a list with one entry per agent, and the reward is the mean over agents.

    An episode ends when no agent is present, or is truncated after `max_steps` steps. `raw_returns`, if set, is where
    a wrapper inside the user's wrappers accumulates each agent's unmodified return, by agent id.
    """

    def __init__(self, parallel_env: Any, max_steps: int | None, raw_returns: dict[Any, float] | None = None) -> None:
        self.parallel_env, self._max_steps, self._raw_returns = parallel_env, max_steps, raw_returns
        self.raw_env = parallel_env.unwrapped  # as an attribute, so that its random generators are found and seeded
        self.metadata, self.render_mode = parallel_env.metadata, getattr(self.raw_env, "render_mode", None)
        self.agent_ids = list(getattr(parallel_env, "possible_agents", ()))
        if not self.agent_ids:
            raise InvalidEnvError("The environment must list every agent that can appear in `possible_agents`.")
        self._index_by_id = {agent_id: index for index, agent_id in enumerate(self.agent_ids)}
        self.agent_adapters = [self._build_agent_adapter(agent_id) for agent_id in self.agent_ids]
        observation_spaces = [adapter.observation_space for adapter in self.agent_adapters]
        self.observation_space = gym.spaces.Tuple(observation_spaces)
        self.action_space = gym.spaces.Tuple(adapter.action_space for adapter in self.agent_adapters)
        self._blank_observations = [np.zeros(space.shape or (), space.dtype) for space in observation_spaces]
        self._latest_step: TeamStep
        self.wrapper_chain: list[Any] = [self.raw_env]
        self.should_read_state = self.has_seen_mask = self._is_closed = False
        self._state_adapter: VectorAdapter | None = None
        self._rng_seeder = EnvRngSeeder([self])

    def _build_agent_adapter(self, agent_id: Any) -> AgentAdapter:
        try:
            return AgentAdapter(self.parallel_env, agent_id)
        except InvalidEnvError as error:
            raise InvalidEnvError(f"Agent {agent_id}: {error}") from None

    def warm_up_env(self, seed: int) -> None:
        """Reset with `seed` and take one step, to trigger lazy initialization and to find the global state."""
        with suppress(NonFiniteError):  # this episode is discarded
            _, info = self.reset(seed=seed)
            with suppress(NotImplementedError):  # PettingZoo's default `state` raises this
                if np.ndim(state := self.parallel_env.state()) == 1:
                    self._state_adapter = VectorAdapter(gym.spaces.Box(-np.inf, np.inf, np.shape(state)))
            self.step(self.sample_legal_action(info, np.random.default_rng(seed)))
        self._rng_seeder = EnvRngSeeder([self])

    def describe_spaces(self) -> Spaces:
        """Return the spaces of all agents, with their names."""
        names = convert_agent_ids(self.agent_ids)
        state_size = self._state_adapter.space.shape[0] if self._state_adapter else 0
        return Spaces.from_agents(dict(zip(names, map(Spaces.from_env, self.agent_adapters), strict=True)), state_size)

    def sample_legal_action(self, info: Mapping[str, Any], rng: np.random.Generator) -> list[Any]:
        """Sample, with `rng`, a legal action for each agent at the latest step. `info` is unused."""
        pairs = zip(self.agent_adapters, self._latest_step.infos, strict=True)
        return [adapter.action_adapter.sample_legal_action(agent_info, rng) for adapter, agent_info in pairs]

    def validate_contrast(self) -> None:
        """Raise InvalidEnvError if an agent's images have differed too little to be distinguished as uint8."""
        for adapter in self.agent_adapters:
            if isinstance(adapter.observation_adapter, ImageAdapter):
                adapter.observation_adapter.validate_contrast()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[TeamStep, dict[str, Any]]:
        """Seed all of the environment's random generators from `seed`, if it is set, and reset with `options`."""
        if seed is not None:
            self._rng_seeder.seed_all_rngs(seed)
        result = self.parallel_env.reset(seed=seed, options=options)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
            raise InvalidEnvError("The environment's reset must return (observations, infos), as dicts by agent.")
        count = len(self.agent_ids)
        self._step_count, self._returns = 0, [0.0] * count
        step = TeamStep(
            list(self._blank_observations), [NO_MASK] * count, [False] * count, [0.0] * count, [False] * count, None
        )
        for agent_id in self.parallel_env.agents:
            step.is_present[self._get_index(agent_id)] = True
        if not any(step.is_present):
            raise InvalidEnvError("The environment's `agents` is empty after reset.")
        return self._finish_step(step, step.is_present, *result), {}

    def step(self, action: Sequence[Any]) -> tuple[TeamStep, float, bool, bool, dict[str, Any]]:
        """Step with the entries of `action` for the agents that are present. The episode's last `info` has returns."""
        previous, count = self._latest_step, len(self.agent_ids)
        actions = {
            adapter.agent_id: adapter.action_adapter.convert_action(agent_action)
            for adapter, agent_action, is_present in zip(self.agent_adapters, action, previous.is_present, strict=True)
            if is_present
        }
        result = self.parallel_env.step(actions)
        if not (isinstance(result, tuple) and len(result) == 5 and isinstance(result[1], Mapping)):
            raise InvalidEnvError(
                "The environment's step must return (observations, rewards, terminations, truncations, infos), as "
                "dicts by agent."
            )
        raw_observations, raw_rewards, terminations, truncations, infos = result
        self._step_count += 1
        step = TeamStep(
            list(previous.observations), list(previous.infos), [False] * count, [0.0] * count, [False] * count, None
        )
        for agent_id, raw_reward in raw_rewards.items():
            index = self._get_index(agent_id)
            step.rewards[index] = validate_reward(raw_reward)
            self._returns[index] += step.rewards[index]
        for agent_id in self.parallel_env.agents:
            step.is_present[self._get_index(agent_id)] = not (terminations.get(agent_id) or truncations.get(agent_id))
        needs_observation = list(step.is_present)
        for agent_id in actions:
            if not step.is_present[index := self._index_by_id[agent_id]]:
                # An agent that is removed without a truncation has terminated.
                step.terminations[index] = bool(terminations.get(agent_id)) or not truncations.get(agent_id)
                needs_observation[index] = not step.terminations[index]
        is_over = not any(step.is_present) or self._is_at_time_limit()
        if is_over:
            step.is_present[:] = needs_observation
        terminated = is_over and not any(needs_observation)
        info = {AGENT_RETURNS_KEY: self._get_returns()}
        info[UNWRAPPED_RETURN_KEY] = sum(info[AGENT_RETURNS_KEY]) / count  # type: ignore[assignment]
        step = self._finish_step(step, needs_observation, raw_observations, infos)
        return step, sum(step.rewards) / count, terminated, is_over and not terminated, info

    def _finish_step(
        self, step: TeamStep, needs_observation: list[bool], raw_observations: Mapping[Any, Any], infos: Any
    ) -> TeamStep:
        """Convert `raw_observations` and the masks in `infos` into `step`, and add the state."""
        for index, adapter in enumerate(self.agent_adapters):
            agent_id = adapter.agent_id
            if agent_id in raw_observations and (needs_observation[index] or step.terminations[index]):
                try:
                    outputs = adapter.convert_outputs(raw_observations[agent_id], infos.get(agent_id, NO_MASK))
                except InvalidEnvError as error:
                    raise type(error)(f"Agent {agent_id}: {error}") from None
                step.observations[index], step.infos[index] = outputs
                self.has_seen_mask |= outputs[1] is not NO_MASK
            elif needs_observation[index]:
                raise InvalidEnvError(f"The environment returned no observation for {agent_id}, which is in `agents`.")
        if self.should_read_state and self._state_adapter:
            # No value is bootstrapped from a terminal state, and some environments cannot describe it.
            has_state = any(needs_observation)
            state = self.parallel_env.state() if has_state else self._latest_step.state
            step = step._replace(state=self._state_adapter.convert_observation(state))
        self._latest_step = step
        return step

    def _get_index(self, agent_id: Any) -> int:
        if agent_id not in self._index_by_id:
            raise InvalidEnvError(f"The environment has the agent {agent_id!r}, which is not in `possible_agents`.")
        return self._index_by_id[agent_id]

    def _get_returns(self) -> list[float]:
        if self._raw_returns is None:
            return list(self._returns)
        return [self._raw_returns.get(agent_id, 0.0) for agent_id in self.agent_ids]

    def _is_at_time_limit(self) -> bool:
        if self._max_steps is None and self._step_count >= MAX_EPISODE_STEPS:
            raise InvalidEnvError(
                f"An episode has reached {MAX_EPISODE_STEPS:,} steps without terminating, and has no time limit. "
                "Set env.max_steps to the maximum episode length."
            )
        return self._step_count == self._max_steps

    def render(self) -> Any:
        """Return what the environment renders."""
        return self.parallel_env.render()

    def close(self) -> None:
        """Close the environment only once: training and evaluation share it, and a second close may fail."""
        if not self._is_closed:
            self._is_closed = True
            self.parallel_env.close()
