"""Gymnasium's LunarLander-v3."""

import warnings
from dataclasses import dataclass

import gymnasium as gym

from grouplearn.envs.base import Env, EnvFactory, FastDiscrete
from grouplearn.settings import PositiveInt
from grouplearn.utils.extras import require_module


@dataclass
class LunarLander(EnvFactory):
    """LunarLander-v3: land a spacecraft between two flags."""

    max_steps: PositiveInt = 1000
    """The maximum episode length, in steps. Reaching it is a truncation."""

    distributions = ("Box2D", "box2d-py")

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create the environment with `render_mode`. `evaluation` has no effect."""
        require_module("Box2D")
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Box2D's SWIG types
            env = gym.make("LunarLander-v3", render_mode=render_mode).unwrapped
        env.action_space = FastDiscrete(4)
        return gym.wrappers.TimeLimit(env, self.max_steps)
