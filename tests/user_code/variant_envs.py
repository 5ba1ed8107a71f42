"""An environment whose return reveals its options, for tests of evaluation on variants."""

from pathlib import Path

import gymnasium as gym
import numpy as np


class Constant(gym.Env):
    """Has the reward `reward` at each of `length` steps. Only one instance can be open at a time.

    The reward comes from `reward_file` if that is set.
    """

    open_count = 0
    action_space = gym.spaces.Discrete(2)

    def __init__(self, reward=1.0, length=3, size=1, is_negated=False, reward_file=None):
        if length < 1:
            raise ValueError(f"length={length} must be positive")
        if Constant.open_count:
            raise RuntimeError("another instance is open")
        Constant.open_count += 1
        reward = float(Path(reward_file).read_text()) if reward_file else reward
        self.reward, self.length = -reward if is_negated else reward, length
        self.observation_space = gym.spaces.Box(0, 1, (size,))

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(self.observation_space.shape, np.float32), {}

    def step(self, action):
        self.step_count += 1
        return (
            np.zeros(self.observation_space.shape, np.float32),
            self.reward,
            self.step_count == self.length,
            False,
            {},
        )

    def close(self):
        Constant.open_count -= 1


gym.register("Constant-v0", Constant)
