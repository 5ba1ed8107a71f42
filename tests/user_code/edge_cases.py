"""Environments and plug-ins with the unusual patterns and the bugs that occur in user code."""

import random
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple

from grouplearn.training.sharing import ClassSpecific, Shared

MODULE_RNG = np.random.default_rng()


class FixedLength(gym.Env):
    """Ignores its seed, and terminates after `length` steps. Subclasses define the observation, reward and info."""

    observation_space, action_space = Discrete(1), Discrete(3)
    length = 5

    def reset(self, *, seed=None, options=None):
        self.step_index = 0
        return self.get_observation(), self.get_info()

    def step(self, action):
        reward = self.compute_reward(action)
        self.step_index += 1
        return self.get_observation(), reward, self.step_index == self.length, False, self.get_info()

    def get_observation(self):
        return 0

    def compute_reward(self, action):
        return 1.0

    def get_info(self):
        return {}


class VariableLength(FixedLength):
    """Has episodes of `length` steps. With `hidden`, it keeps an unseeded sample that affects no episode."""

    def __init__(self, length, verbose: bool = False, hidden=False):
        self.length = length
        self.hidden_sample = tuple(np.random.default_rng().integers(2**40, size=int(hidden)))


class CombinationLock(FixedLength):
    """Rewards each correct digit of a code, which is sampled from `source`. Only one instance can be open at a time."""

    observation_space = Discrete(6)
    is_open = False

    def __init__(self, source="numpy"):
        assert not CombinationLock.is_open
        CombinationLock.is_open = True
        self.code = None
        if source == "torch":
            import torch

            self.code = torch.randint(3, (5,)).tolist()
        elif source != "first_reset":
            samplers = {"numpy": np.random.random, "python": random.random, "entropy": np.random.default_rng().random}
            self.code = [int(3 * samplers[source]()) for _ in range(5)]

    def reset(self, *, seed=None, options=None):
        self.code = self.code or np.random.randint(3, size=5).tolist()
        return super().reset()

    def close(self):
        assert CombinationLock.is_open
        CombinationLock.is_open = False

    def get_observation(self):
        return self.step_index

    def compute_reward(self, action):
        return float(action == self.code[self.step_index])


class RandomReward(FixedLength):
    """Samples each reward from the random generator that `source` names."""

    def __init__(self, source):
        self.source, self.rng, self.legacy_rng = source, np.random.default_rng(), np.random.RandomState(1)
        self.helper = FixedLength()
        self.helper.rng = random.Random()

    def compute_reward(self, action):
        if self.source == "torch":
            import torch

            return torch.rand(1)
        if self.source == "space":
            return self.action_space.sample()
        if self.source == "fresh":
            return np.random.default_rng().random()
        rngs = {"attribute": self.rng, "legacy": self.legacy_rng, "helper": self.helper.rng}
        rngs |= {"gymnasium": self.np_random, "python": random, "numpy": np.random, "module": MODULE_RNG}
        return rngs[self.source].random()


class MaskedActions(FixedLength):
    """Each of three actions is legal once, and has the reward action + 1. `form` selects the format of the mask."""

    length = 3

    def __init__(self, form="flat", pixels=False):
        self.form, self.pixels = form, pixels
        self.observation_space = Box(0, 255, (6, 6), np.uint8) if pixels else Box(0, 1, (3,))
        if form == "observed":
            self.observation_space = Dict(action_mask=self.observation_space)
        if form == "method":
            self.action_masks = lambda: self.mask

    def reset(self, *, seed=None, options=None):
        self.mask = np.ones(3, np.int8)  # modified in place throughout the episode
        return super().reset()

    def get_observation(self):
        if self.pixels:
            return np.resize(self.mask.astype(np.uint8) * 255, (6, 6))
        return {"action_mask": self.mask} if self.form == "observed" else self.mask

    def compute_reward(self, action):
        assert self.mask[action]
        self.mask[action] = 0
        return action + 1

    def get_info(self):
        mask = self.mask
        forms = {"flat": mask, "row": mask[None], "column": mask[:, None] * 1.0, "list": (mask > 0).tolist()}
        forms |= {"late": mask if self.step_index else None, "indices": np.arange(3), "short": mask[:2]}
        return {"action_mask": forms[self.form]} if self.form in forms else {}


class MovingRow(FixedLength):
    """Sets one image row per step to `pixel_value`, reusing one array. `high` and `space_dtype` define its space."""

    def __init__(self, high=255, space_dtype="uint8", pixel_value=255, dtype="uint8", shape=(6, 6), marker=0):
        self.observation_space = Box(0, high, tuple(shape), np.dtype(space_dtype).type)
        self.pixel_value, self.marker, self.image = pixel_value, marker, np.zeros(shape, dtype)

    def get_observation(self):
        self.image[...] = 0
        self.image[self.step_index % len(self.image)] = self.pixel_value
        if self.marker:
            self.image[0, self.step_index] = self.marker
        return self.image


class Faulty(FixedLength):
    """Has the bug that `fault` names, in each episode with `probability`."""

    observation_space = Dict(x=Box(-1, 1, (2,)), rest=Tuple([Discrete(2), MultiDiscrete([2, 2])]))

    def __init__(self, fault, probability=1.0):
        self.fault, self.probability = fault, probability

    def reset(self, *, seed=None, options=None):
        self.active_fault = self.fault if self.np_random.random() < self.probability else None
        result = super().reset()
        return result[0] if self.active_fault == "old_reset" else result

    def step(self, action):
        result = super().step(action)
        return (*result[:3], {}) if self.active_fault == "old_step" else result

    def get_observation(self):
        box_values = {"nan_obs": [0, np.nan], "overflow": [-np.inf, 0], "short": [0], "long": [0] * 3}
        tuple_values = {"negative": (-1, [0, 0]), "fractional": (0.5, [0, 0]), "too_large": (0, [0, 2])}
        x, rest = box_values.get(self.active_fault, [0, 0]), tuple_values.get(self.active_fault, (0, [0, 0]))
        return {"x": x} if self.active_fault == "missing" else {"x": x, "rest": rest}

    def compute_reward(self, action):
        rewards = {"nan_reward": np.nan, "huge_reward": 1e39, "no_reward": None, "vector_reward": np.ones(2)}
        return (rewards | {"array_reward": np.ones(1, np.float32)}).get(self.active_fault, 1.0)


class Curriculum(gym.Wrapper):
    """Doubles the rewards after `after` episodes."""

    def __init__(self, env, after):
        super().__init__(env)
        self.remaining_count = after

    def reset(self, **kwargs):
        self.remaining_count -= 1
        return self.env.reset(**kwargs)

    def step(self, action):
        obs, reward, *rest = self.env.step(action)
        return obs, reward * (2 if self.remaining_count < 0 else 1), *rest


for env_class in (VariableLength, CombinationLock, RandomReward, MaskedActions, MovingRow, Faulty):
    gym.register(f"EdgeCase{env_class.__name__}-v0", env_class)
gym.register("EdgeCaseNondeterministic-v0", RandomReward, kwargs={"source": "fresh"}, nondeterministic=True)


def make_plugin_env(wrapper=None, length=5, quiet=True):
    """Return an environment with the Gymnasium `wrapper` already applied, as a plug-in function may."""
    env = VariableLength(length)
    if wrapper == "ClipReward":
        return gym.wrappers.ClipReward(env, 0, 0.25)
    return getattr(gym.wrappers, wrapper)(gym.make("CartPole-v1")) if wrapper else env


@dataclass
class DelayedStore(Shared):
    """Stores each transition one step late, as an unpacked tuple with its observations doubled."""

    previous_transition = None

    def store(self, actor, experience):
        if self.previous_transition:
            obs, action, reward, discount, next_obs = self.previous_transition
            self.memory.add((2 * obs, action, reward, discount, 2 * next_obs))
        self.previous_transition = experience


class ClassSpecificSubclass(ClassSpecific):
    """Inherits everything from the built-in rule."""


def decay_by_steps(progress, scale):
    return scale / (1 + progress.steps)


decay_by_steps.per_episode = True
