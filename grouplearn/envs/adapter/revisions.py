"""Lists the changes to this package that affect an environment's results, so that only affected runs are stale."""

from typing import Any

import gymnasium as gym
import numpy as np

from grouplearn.envs.adapter.actions import MAX_FLOAT_BOUND
from grouplearn.envs.adapter.observations import VectorAdapter
from grouplearn.envs.adapter.scaling import has_box
from grouplearn.envs.adapter.wrapper import EnvAdapter
from grouplearn.envs.base import Env


def find_revisions(env: Env, rescale: bool) -> frozenset[str]:
    """Return the revisions that apply to `env`. `rescale` is the value of `env.rescale`."""
    if not isinstance(env, EnvAdapter):
        return frozenset()
    if isinstance(env.observation_adapter, VectorAdapter):
        spaces = [wrapper.observation_space for wrapper in env.wrapper_chain]
        is_scaled = env.observation_adapter.scales_pixels or (rescale and any(map(_has_revised_rescaling, spaces)))
    else:  # earlier releases flattened a float image when rescaling it
        is_scaled = env.observation_adapter.scales_codes or (rescale and _is_float_box(env.env.observation_space))
    revisions = {"scaled_observations": is_scaled, "life_loss": env.life_monitor is not None}
    return frozenset(name for name, is_applied in revisions.items() if is_applied)


def _is_float_box(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box) and np.issubdtype(space.dtype, np.floating)


def _has_revised_rescaling(space: gym.Space[Any]) -> bool:
    """Return whether earlier releases rescaled `space` differently."""
    if isinstance(space, gym.spaces.Box) and _is_float_box(space):
        bounds = np.abs(np.array([space.low, space.high], np.float64))
        return bool((np.isfinite(bounds) & (bounds > MAX_FLOAT_BOUND)).any())
    return has_box(space)
