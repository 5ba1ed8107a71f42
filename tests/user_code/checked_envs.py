"""Environments for the environment check: they look ahead, repeat actions, or sample their layout late."""

import copy
import itertools
import os
import pickle
import time

import gymnasium as gym
import numpy as np


def copy_attributes(env):
    """Return a shallow copy of `env` that bypasses the `copy` module."""
    clone = object.__new__(type(env))
    clone.__dict__.update(env.__dict__)
    return clone


COPY_FUNCTIONS = {
    "shallow": copy.copy,
    "deep": copy.deepcopy,
    "pickled": lambda env: pickle.loads(pickle.dumps(env)),
    "manual": copy_attributes,
}
INSTANCE_COUNTER = itertools.count()


class Chain(gym.Env):
    """An episode of eight steps, each with a reward of 1."""

    observation_space, action_space = gym.spaces.Discrete(9), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.position = 0
        return 0, {}

    def step(self, action):
        self.position += 1
        return min(self.position, 8), 1.0, self.position >= 8, False, {}


def simulate_step(env, method):
    """Step a copy of `env` if `method` is in `COPY_FUNCTIONS`. Otherwise step `env` itself, and roll it back."""
    if method in COPY_FUNCTIONS:
        COPY_FUNCTIONS[method](env).step(0)
    else:
        position = env.unwrapped.position
        env.step(0)
        env.unwrapped.position = position


class LookaheadMask(Chain):
    """Simulates a step with `method` whenever it computes its action mask."""

    def __init__(self, method):
        self.method = method

    def action_masks(self):
        simulate_step(self, self.method)
        return [1, 1]


class LookaheadWrapper(gym.Wrapper):
    """Simulates a step with `method`, before each real step or `after` it, on the unwrapped environment if `inner`."""

    def __init__(self, env, method, inner=True, after=False):
        super().__init__(env)
        self.method, self.inner, self.after = method, inner, after

    def step(self, action):
        result = self.env.step(action) if self.after else None
        simulate_step(self.unwrapped if self.inner else self.env, self.method)
        return result or self.env.step(action)


class DoubleStep(gym.Wrapper):
    """Takes each action twice, the first time on the unwrapped environment."""

    def step(self, action):
        self.unwrapped.step(action)
        return self.env.step(action)


class FrameSkip(gym.Wrapper):
    """Takes each action twice, unless the first step ends the episode."""

    def step(self, action):
        first_result = self.env.step(action)
        return first_result if first_result[2] or first_result[3] else self.env.step(action)


class LazyLayout(Chain):
    """Samples its layout in the first reset, from the random generator that `source` names."""

    def __init__(self, source, layout_seed=None):
        self.source, self.layout = source, None
        self.action_space = gym.spaces.Discrete(2, seed=layout_seed)
        self.rng = np.random.default_rng(layout_seed)
        if layout_seed is not None:
            self.np_random = np.random.default_rng(layout_seed)
            np.random.seed(layout_seed)

    def reset(self, **kwargs):
        if self.layout is None:
            space_rng = self.action_space.np_random
            rngs = {"attribute": self.rng, "gym": self.np_random, "space": space_rng, "global": np.random}
            self.layout = rngs[self.source].random(4)
        return super().reset(**kwargs)


class DelayedReward(Chain):
    """Keeps an unseeded sample in the form that `storage` names. Only "reward" affects an episode, at its last step."""

    def __init__(self, storage, length=100):
        rng, self.length = np.random.default_rng(), length
        self.start_time, self.instance_index, self.pid = time.time_ns(), next(INSTANCE_COUNTER), os.getpid()
        self.final_reward = rng.random() if storage == "reward" else 1.0
        if storage == "integers":
            self.row, self.column = rng.integers(30_000, size=2).tolist()
        if storage == "dict":
            self.targets = {"first": int(rng.integers(2**60))}

    def step(self, action):
        self.position += 1
        terminated = self.position == self.length
        return 0, self.final_reward * terminated, terminated, False, {}


for env_class in (Chain, LookaheadMask, LazyLayout, DelayedReward):
    gym.register(f"Checked{env_class.__name__}-v0", env_class)
