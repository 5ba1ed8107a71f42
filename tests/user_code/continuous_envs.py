"""Environments with continuous actions."""

import gymnasium as gym
import numpy as np

ACTION_SPACES = {
    "uneven": gym.spaces.Box(np.float32([10, -0.1]), np.float32([30, 0.7])),
    "matrix": gym.spaces.Box(0.1, 0.3, (2, 2), np.float64),
    "scalar": gym.spaces.Box(-3, 5, ()),
    "pinned": gym.spaces.Box(np.float32([0, 2]), np.float32([1, 2])),
    "endless": gym.spaces.Box(-np.inf, 1, (2,)),
    "largest": gym.spaces.Box(0, np.finfo(np.float32).max, (2,)),
    "whole": gym.spaces.Box(0, 5, (2,), np.int64),
}


class Aim(gym.Env):
    """The observation is a target in [0, 1]. The best action has each component at that fraction of its range."""

    def __init__(self, box="uneven", image=False):
        self.action_space, self.image = ACTION_SPACES[box], image
        self.observation_space = gym.spaces.Box(0, 255, (6, 6, 1), np.uint8) if image else gym.spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_observation(), {}

    def sample_observation(self):
        self.target = self.np_random.uniform(0.1, 0.9)
        if self.image:
            return (self.np_random.random((6, 6, 1)) < self.target).astype(np.uint8) * 255
        return np.float32([self.target])

    def step(self, action):
        assert isinstance(action, np.ndarray) and action.dtype == self.action_space.dtype
        assert self.action_space.contains(action), action
        low, high = self.action_space.low, self.action_space.high
        error = (action - low) / np.maximum(high - low, 1e-9) - self.target
        action[...] = 0  # some environments write into their argument
        self.step_count += 1
        return self.sample_observation(), -10 * float(np.mean(error**2)), self.step_count == 5, False, {}


gym.register("Aim-v0", Aim)
