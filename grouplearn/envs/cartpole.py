"""Gymnasium's CartPole-v1, with the papers' limits and rewards."""

import math
from dataclasses import dataclass
from typing import Annotated, Any

import gymnasium as gym
import numpy as np
from annotated_types import Interval
from gymnasium.envs.classic_control import CartPoleEnv

from grouplearn.envs.base import Env, EnvFactory
from grouplearn.settings import PositiveInt
from grouplearn.state import Array


@dataclass
class CartPole(EnvFactory):
    """CartPole: balance a pole on a cart."""

    pole_limit: Annotated[float, Interval(gt=0, le=90)] = 12.0
    """The pole angle, in degrees from upright, beyond which the episode terminates."""
    max_steps: PositiveInt = 200
    """The maximum episode length, in steps."""
    success_from: PositiveInt | None = None
    """Use a sparse reward: on termination, −1 before this step and +1 from it on. null: Gymnasium's +1 per step."""
    cap_is_terminal: bool = False
    """Whether reaching max_steps is a termination, as a fall is, instead of a truncation."""

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create the environment with `render_mode`. `evaluation` has no effect."""
        return FastCartPoleEnv(self, render_mode)


class FastCartPoleEnv(CartPoleEnv):
    """Gymnasium's CartPoleEnv with the limits and rewards in `settings`, and a `step` that uses Python floats.

    That takes a third of the time of NumPy scalars. A test checks that the results are bit-identical.
    """

    def __init__(self, settings: CartPole, render_mode: str | None) -> None:
        super().__init__(render_mode=render_mode)
        self.theta_threshold_radians = settings.pole_limit * 2 * math.pi / 360
        assert isinstance(self.observation_space, gym.spaces.Box)
        high = self.observation_space.high.copy()
        high[2] = 2 * self.theta_threshold_radians
        self.observation_space = gym.spaces.Box(-high, high)
        self._settings, self._step_count = settings, 0
        self.state: Any

    def reset(self, **kwargs: Any) -> tuple[Array, dict[str, Any]]:
        """Start an episode, passing `kwargs` to Gymnasium's `reset`."""
        self._step_count = 0
        obs, info = super().reset(**kwargs)
        self.state = self.state.tolist()
        return obs, info

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Push the cart left (`action` 0) or right (`action` 1) for one time step."""
        if action not in (0, 1):
            raise ValueError(f"CartPole's action must be 0 or 1, not {action!r}.")
        x, velocity, angle, angular_velocity = self.state
        # NumPy's functions, which Gymnasium uses, may round differently from those of `math`.
        cosine, sine = float(np.cos(angle)), float(np.sin(angle))
        mass, pole_moment, time_step = self.total_mass, self.polemass_length, self.tau
        force = self.force_mag if action else -self.force_mag
        base_acceleration = (force + pole_moment * (angular_velocity * angular_velocity) * sine) / mass
        effective_length = self.length * (4 / 3 - self.masspole * (cosine * cosine) / mass)
        angular_acceleration = (self.gravity * sine - cosine * base_acceleration) / effective_length
        acceleration = base_acceleration - pole_moment * angular_acceleration * cosine / mass
        x, angle = x + time_step * velocity, angle + time_step * angular_velocity
        self.state = x, velocity + time_step * acceleration, angle, angular_velocity + time_step * angular_acceleration

        settings = self._settings
        self._step_count += 1
        is_at_time_limit = self._step_count >= settings.max_steps
        terminated = bool(abs(x) > self.x_threshold or abs(angle) > self.theta_threshold_radians)
        terminated = terminated or (is_at_time_limit and settings.cap_is_terminal)
        if settings.success_from is None:
            reward = 1.0
        elif terminated:
            reward = 1.0 if self._step_count >= settings.success_from else -1.0
        else:
            reward = 0.0
        if self.render_mode == "human":
            self.render()
        return np.array(self.state, np.float32), reward, terminated, is_at_time_limit and not terminated, {}
