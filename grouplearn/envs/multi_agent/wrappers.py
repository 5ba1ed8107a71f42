"""The PettingZoo side of the adapter. Importing this module imports `pettingzoo`."""

from collections import defaultdict
from typing import Any

from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper

from grouplearn.envs.adapter.validation import validate_reward
from grouplearn.envs.multi_agent.team_env import TeamEnv
from grouplearn.envs.multi_agent.team_step import TeamStep
from grouplearn.utils.seeding import preserve_global_rngs


class ReturnRecorder(BaseParallelWrapper[Any, Any, Any]):
    """Accumulates in `returns` each agent's episode return in `env`, before the user's wrappers change the rewards."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.returns: dict[Any, float] = defaultdict(float)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Clear the returns, and reset with `seed` and `options`."""
        self.returns.clear()
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: dict[Any, Any]) -> Any:
        """Step with `actions`, and add the rewards to the returns."""
        result = self.env.step(actions)
        for agent_id, reward in result[1].items():
            self.returns[agent_id] += validate_reward(reward)
        return result


class ConvertedParallelEnv(ParallelEnv[Any, Any, Any]):
    """A parallel environment with the agent names, observations and actions that policies use in `team_env`."""

    def __init__(self, team_env: TeamEnv) -> None:
        self._team_env, self.metadata, self.render_mode = team_env, team_env.metadata, team_env.render_mode
        self.possible_agents = list(team_env.describe_spaces().agents)
        self._adapters = dict(zip(self.possible_agents, team_env.agent_adapters, strict=True))
        self.agents: list[str] = []

    def observation_space(self, agent: str) -> Any:
        """Return the space of the converted observations of `agent`."""
        return self._adapters[agent].observation_space

    def action_space(self, agent: str) -> Any:
        """Return the action space of `agent`, with discrete actions indexed from 0."""
        return self._adapters[agent].action_space

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        """Start an episode with `seed` and `options`, and return the observations and infos by agent name."""
        with preserve_global_rngs():  # the adapter seeds them
            step, _ = self._team_env.reset(seed=seed, options=options)
        self.agents = self._list_present_agents(step)
        return self._select_values(step.observations, self.agents), self._copy_infos(step, self.agents)

    def step(self, actions: dict[str, Any]) -> Any:
        """Step with `actions`, and return the observations, rewards, terminations, truncations and infos."""
        step, _, terminated, truncated, _ = self._team_env.step(
            [actions[name] if name in self.agents else None for name in self.possible_agents]
        )
        present_agents = self._list_present_agents(step)
        names = [name for name in self.possible_agents if name in self.agents or name in present_agents]
        self.agents = [] if terminated or truncated else present_agents
        observations, rewards, terminations = (
            self._select_values(values, names) for values in (step.observations, step.rewards, step.terminations)
        )
        truncations = {name: name not in self.agents and not terminations[name] for name in names}
        return observations, rewards, terminations, truncations, self._copy_infos(step, names)

    def _list_present_agents(self, step: TeamStep) -> list[str]:
        return [name for name, is_present in zip(self.possible_agents, step.is_present, strict=True) if is_present]

    def _select_values(self, values: list[Any], names: list[str]) -> dict[str, Any]:
        return {name: value for name, value in zip(self.possible_agents, values, strict=True) if name in names}

    def _copy_infos(self, step: TeamStep, names: list[str]) -> dict[str, Any]:
        return {name: dict(info) for name, info in self._select_values(step.infos, names).items()}

    def state(self) -> Any:
        """Return the environment's global state."""
        return self._team_env.parallel_env.state()

    def render(self) -> Any:
        """Return what the environment renders."""
        return self._team_env.render()

    def close(self) -> None:
        """Close the environment."""
        self._team_env.close()
