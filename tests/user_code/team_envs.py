"""Small PettingZoo environments with known solutions or known transitions, and one with MultiDiscrete actions."""

import random

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from pettingzoo import ParallelEnv
from pettingzoo.utils import BaseParallelWrapper, parallel_to_aec

from grouplearn import Mixer


class TwoAgentGame(ParallelEnv):
    metadata = {"name": "two_agent_game"}  # noqa: RUF012
    possible_agents = ("first", "second")
    action_count = 2

    def observation_space(self, agent):
        return Box(0, 1, (3,))

    def action_space(self, agent):
        return Discrete(self.action_count)

    def repeat_value(self, value):
        return dict.fromkeys(self.possible_agents, value)

    def build_result(self, observations, reward, is_over):
        self.agents = [] if is_over else list(self.possible_agents)
        return observations, *map(self.repeat_value, (reward, is_over, False, {}))


class TwoStepGame(TwoAgentGame):
    """The game of Rashid et al. 2018, Table 1. The first agent selects which matrix game the second step is."""

    PAYOFFS = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])

    def reset(self, seed=None, options=None):
        self.agents, self.stage = list(self.possible_agents), 0
        return self.repeat_value(self.state()), self.repeat_value({})

    def state(self):
        return np.eye(3, dtype=np.float32)[self.stage]

    def step(self, actions):
        reward, is_over = self.PAYOFFS[self.stage, actions["first"], actions["second"]], self.stage > 0
        self.stage = self.stage or 1 + actions["first"]
        return self.build_result(self.repeat_value(self.state()), reward, is_over)


class HiddenAnswer(TwoAgentGame):
    """Each agent must name one of three values, which only the other agent observes. Guessing returns 1/3."""

    action_count = 3

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.answers = np.random.default_rng(seed).integers(3, size=2)
        self.observations = dict(zip(self.agents, np.eye(3, dtype=np.float32)[self.answers[::-1]], strict=True))
        return self.observations, self.repeat_value({})

    def step(self, actions):
        rewards = {
            agent: float(actions[agent] == answer) for agent, answer in zip(self.agents, self.answers, strict=True)
        }
        observations, _, *others = self.build_result(self.observations, 0, is_over=True)
        return observations, rewards, *others


class Crowd(ParallelEnv):
    """Agents whose observation is (agent index, step, noise), and whose reward is 10 × index + step + 1.

    With `presence`, agent i acts at the steps in `presence[i]`. It terminates when it leaves, unless i is odd, in which
    case it is truncated. With `masks`, the action whose index is the step modulo 3 is illegal.
    """

    metadata = {"name": "crowd", "render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, actions=("discrete",) * 3, images=False, masks=False, presence=None, render_mode=None):
        self.possible_agents = [f"p{index}" for index in range(len(actions))]
        self.action_kinds = dict(zip(self.possible_agents, actions, strict=True))
        self.has_images, self.has_masks, self.render_mode = images, masks, render_mode
        self.presence = dict(zip(self.possible_agents, presence or [range(6)] * len(actions), strict=True))

    def observation_space(self, agent):
        space = Box(0, 255, (8, 8, 3), np.uint8) if self.has_images else Box(0, 10, (3,))
        return Dict(observation=space, action_mask=MultiBinary(3)) if self.has_masks else space

    def action_space(self, agent):
        return {
            "discrete": Discrete(3),
            "shifted": Discrete(4, start=-1),
            "multi": MultiDiscrete([2, 3]),
            "box": Box(-2, 2, (2,)),
        }[self.action_kinds[agent]]

    def observe(self, agent):
        obs = np.array([int(agent[1:]), self.step_count, self.rng.integers(10)], np.float32)
        if self.has_images:
            obs = np.tile(obs.astype(np.uint8), (8, 8, 1))
        return {"observation": obs, "action_mask": np.arange(3) != self.step_count % 3} if self.has_masks else obs

    def list_present_agents(self):
        return [agent for agent in self.possible_agents if self.step_count in self.presence[agent]]

    def reset(self, seed=None, options=None):
        self.step_count, self.rng = 0, np.random.default_rng(seed)
        self.agents = self.list_present_agents()
        return {agent: self.observe(agent) for agent in self.agents}, {agent: {} for agent in self.agents}

    def step(self, actions):
        assert list(actions) == self.agents
        for agent, action in actions.items():
            assert self.action_space(agent).contains(action)
            assert not (self.has_masks and action == self.step_count % 3)
        self.step_count += 1
        self.agents = self.list_present_agents()
        involved = [agent for agent in self.possible_agents if agent in actions or agent in self.agents]
        has_left = {agent: agent not in self.agents for agent in involved}
        return (
            {agent: self.observe(agent) for agent in involved},
            {agent: 10 * int(agent[1:]) + self.step_count if agent in actions else 0 for agent in involved},
            {agent: has_left[agent] and int(agent[1:]) % 2 == 0 for agent in involved},
            {agent: has_left[agent] and int(agent[1:]) % 2 == 1 for agent in involved},
            {agent: {} for agent in involved},
        )

    def render(self):
        return np.full((24, 32, 3), 40 * self.step_count, np.uint8)


class UnseededCrowd(Crowd):
    def observe(self, agent):
        return super().observe(agent) * np.float32(random.SystemRandom().random())


class ScaleRewards(BaseParallelWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def step(self, actions):
        observations, rewards, *others = self.env.step(actions)
        return observations, {agent: self.factor * reward for agent, reward in rewards.items()}, *others


def make_turn_based_env():
    return parallel_to_aec(Crowd())


class Switchboard(gym.Env):
    """One step. The reward is the fraction of dimensions that are set to the observed cue modulo their size."""

    def __init__(self, sizes=(2, 3, 4), start=0, binary=False, masks=False):
        self.sizes, self.start, self.has_masks = np.array(sizes), start, masks
        self.observation_space = Discrete(3)
        starts = np.full_like(self.sizes, start)
        self.action_space = MultiBinary(len(sizes)) if binary else MultiDiscrete(self.sizes, start=starts)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue = int(self.np_random.integers(3))
        return self.cue, self.build_info()

    def build_info(self):
        """With masks, the last value of each dimension is illegal."""
        masks = tuple((np.arange(size) < size - 1).astype(np.int8) for size in self.sizes.flat)
        return {"action_mask": masks} if self.has_masks else {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert not (self.has_masks and (action - self.start == self.sizes - 1).any())
        return self.cue, float(np.mean(action - self.start == self.cue % self.sizes)), True, False, self.build_info()


gym.register("Switchboard-v0", Switchboard)


class DriftingMixer(Mixer):
    """Weights the Q-values by a softmax of a state network, and keeps a call count that changes its results."""

    call_count = 0

    def get_layer_sizes(self, value_count):
        return [(8, value_count)]

    def mix_values(self, q_values, logits):
        self.call_count += 1
        return (q_values * logits.softmax(1)).sum(1) + self.call_count / 100
