"""Environments with images in nested spaces, with many actions or with several lives, and a voting plug-in."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from grouplearn.training.sharing import ClassSpecific


class Beacon(gym.Env):
    """The even or the odd rows of a noisy image are bright, and `flip` inverts the correct action.

    The optimal return is 10, and that of a random policy is 5.
    """

    action_space = spaces.Discrete(2)

    def __init__(self, dtype="uint8"):
        self.dtype = dtype
        image = spaces.Box(0, 255 if dtype == "uint8" else 1, (12, 12), dtype)
        self.observation_space = spaces.Dict(flip=spaces.Discrete(2), sensors=spaces.Tuple([image]))

    def sample_observation(self):
        parity, flip = self.np_random.integers(2, size=2)
        self.correct_action = parity ^ flip
        image = self.np_random.integers(60, size=(12, 12), dtype=np.uint8)
        image[parity::2] += 150
        return {"flip": flip, "sensors": (image if self.dtype == "uint8" else image / np.float32(255),)}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.sample_observation(), {}

    def step(self, action):
        reward = float(action == self.correct_action)
        return self.sample_observation(), reward, False, False, {}


class Bandit(gym.Env):
    """A bandit with 16 arms, of which only arm 5 has a reward."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(16)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(action == 5), False, False, {}


class ThreeLives(gym.Env):
    """Has a reward of 1 per step, and loses a life every four steps. The observation is the step index."""

    observation_space, action_space = spaces.Box(0, 12, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.step_index = 0
        return np.zeros(1, np.float32), {"lives": 3}

    def step(self, action):
        self.step_index += 1
        info = {"lives": 3 - self.step_index // 4}
        return np.full(1, self.step_index, np.float32), 1.0, self.step_index == 12, False, info


class EndOnLifeLoss(gym.Wrapper):
    """Terminates at each lost life. With `skip_resets`, it resets only after the last, as in Stable-Baselines3."""

    def __init__(self, env, skip_resets):
        super().__init__(env)
        self.skip_resets, self.needs_reset = skip_resets, True

    def reset(self, **kwargs):
        if self.needs_reset or not self.skip_resets:
            obs, info = self.env.reset(**kwargs)
        else:
            obs, *_, info = self.env.step(0)
        self.life_count = info["lives"]
        return obs, info

    def step(self, action):
        obs, reward, terminated, truncated, info = self.env.step(action)
        self.needs_reset, lost_life = terminated or truncated, info["lives"] < self.life_count
        self.life_count = info["lives"]
        return obs, reward, terminated or lost_life, truncated, info


class EndEarly(gym.Wrapper):
    """Terminates the episode at step 6, regardless of lives."""

    def step(self, action):
        obs, reward, _, truncated, info = self.env.step(action)
        return obs, reward, obs[0] == 6, truncated, info


class VotingWithoutExplore(ClassSpecific):
    def __init__(self):
        """Unlike the base class, accept no `explore` argument."""


gym.register("Beacon-v0", Beacon, max_episode_steps=10)
gym.register("Bandit-v0", Bandit, max_episode_steps=100)
gym.register("ThreeLives-v0", ThreeLives)
