"""Action adapters for users' environments: zero-based discrete and MultiDiscrete actions, and continuous ones."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.utils.passive_env_checker import check_action_space

from grouplearn.envs.adapter.validation import InvalidEnvError
from grouplearn.envs.base import Env
from grouplearn.state import Array

ACTION_MASK_KEY = "action_mask"
MAX_FLOAT_BOUND = 1e30  # some environments use the largest float to mean unbounded


def get_legal_actions(info: Mapping[str, Any], action_count: int) -> Sequence[int]:
    """Return the actions that the mask in `info` allows. With no mask or an all-zero one, return all `action_count`."""
    mask = info.get(ACTION_MASK_KEY)
    legal_actions: list[int] = [] if mask is None else mask.nonzero()[0].tolist()
    return legal_actions or range(action_count)


def split_action_masks(info: Mapping[str, Any], sizes: Sequence[int]) -> list[dict[str, Any]]:
    """Return an info dict for each dimension of a MultiDiscrete action with `sizes`, with its part of `info`."""
    mask = info.get(ACTION_MASK_KEY)
    if mask is None:
        return [{}] * len(sizes)
    return [{ACTION_MASK_KEY: mask[end - size : end]} for size, end in zip(sizes, accumulate(sizes), strict=True)]


def validate_mask(raw_mask: Any, action_count: int) -> Array:
    """Return `raw_mask` as a new, flat int8 array. Raise InvalidEnvError unless it has `action_count` 0s and 1s."""
    is_split = isinstance(raw_mask, tuple | list)  # Gymnasium's MultiDiscrete mask is a tuple, by dimension
    mask = np.concatenate(raw_mask, axis=None) if is_split and raw_mask else np.asarray(raw_mask).reshape(-1)
    if mask.size != action_count or not ((mask == 0) | (mask == 1)).all():
        raise InvalidEnvError(
            f"The environment's action mask is {np.array2string(mask, threshold=20)}. "
            f"It must contain 1 (legal) or 0 (illegal) for each of the {action_count} actions."
        )
    return mask.astype(np.int8)


class MaskReader:
    """Reads the action masks of `env`, which have `action_count` elements."""

    def __init__(self, env: Env, action_count: int) -> None:
        self._action_count = action_count
        self._get_action_masks = env.get_wrapper_attr("action_masks") if env.has_wrapper_attr("action_masks") else None

    def get_mask(self, observations: Sequence[object], info: Mapping[str, Any]) -> Array | None:
        """Return the validated action mask, or None if there is none.

        The first source that has one is used: `info` (Gymnasium's convention), a dict in `observations` (PettingZoo's
        and RLlib's), or the environment's `action_masks()` method (Stable-Baselines3's).
        """
        raw_mask = info.get(ACTION_MASK_KEY)
        for obs in observations:
            if raw_mask is None and isinstance(obs, dict):
                raw_mask = obs.get(ACTION_MASK_KEY)
        if raw_mask is None and callable(self._get_action_masks):
            raw_mask = self._get_action_masks()
        return None if raw_mask is None else validate_mask(raw_mask, self._action_count)


class DiscreteActionAdapter(MaskReader):
    """Maps zero-based action indices to the Discrete `space` of `env`."""

    def __init__(self, env: Env, space: gym.spaces.Discrete[Any]) -> None:
        super().__init__(env, int(space.n))
        self._start = int(space.start)
        self.space: gym.Space[Any] = gym.spaces.Discrete(self._action_count)

    def convert_action(self, action: int) -> int:
        """Return the environment's action for the zero-based index `action`."""
        return action + self._start

    def sample_legal_action(self, info: Mapping[str, Any], rng: np.random.Generator) -> int:
        """Sample uniformly, with `rng`, from the actions that the mask in `info` allows."""
        return int(rng.choice(get_legal_actions(info, self._action_count)))


class MultiDiscreteActionAdapter(MaskReader):
    """Maps flat sequences of zero-based indices to the MultiDiscrete or MultiBinary `space` of `env`.

    A mask has one element per dimension and value, as in Stable-Baselines3.
    """

    def __init__(self, env: Env, space: gym.spaces.MultiDiscrete | gym.spaces.MultiBinary) -> None:
        self._shape, self._dtype = space.shape, space.dtype
        self._start: Array = np.zeros(space.shape, space.dtype)
        sizes: Array = np.full(space.shape, 2)
        if isinstance(space, gym.spaces.MultiDiscrete):
            self._start, sizes = space.start, space.nvec
        self._sizes: list[int] = sizes.ravel().tolist()
        super().__init__(env, sum(self._sizes))
        self.space: gym.Space[Any] = gym.spaces.MultiDiscrete(self._sizes)

    def convert_action(self, action: Sequence[int]) -> Array:
        """Return the environment's action for the zero-based indices in `action`."""
        return np.array(action, self._dtype).reshape(self._shape) + self._start

    def sample_legal_action(self, info: Mapping[str, Any], rng: np.random.Generator) -> list[int]:
        """Sample each dimension uniformly, with `rng`, from the values that the mask in `info` allows."""
        dimensions = zip(split_action_masks(info, self._sizes), self._sizes, strict=True)
        return [int(rng.choice(get_legal_actions(*dimension))) for dimension in dimensions]


class BoxActionAdapter:
    """Passes continuous actions through, in the shape and bounds of `space`, which must be a bounded float Box."""

    def __init__(self, space: gym.spaces.Box) -> None:
        if not np.issubdtype(space.dtype, np.floating) or not space.low.size:
            raise InvalidEnvError(f"Continuous actions must be one or more floats, but action_space is {space}.")
        if max(np.abs(space.low).max(), np.abs(space.high).max()).item() > MAX_FLOAT_BOUND:
            raise InvalidEnvError(
                f"Continuous actions need bounds, but action_space is {space}. Set finite values for low and high. "
                "The ClipAction wrapper removes the bounds, and is not needed: actions always stay within them."
            )
        self.space: gym.Space[Any] = space
        self._low, self._high, self._dtype = space.low, space.high, space.dtype

    def convert_action(self, action: Array) -> Array:
        """Return `action` in the dtype of the action space."""
        return np.array(action, self._dtype)  # a copy, because the environment may store or modify it

    def sample_legal_action(self, info: Mapping[str, Any], rng: np.random.Generator) -> Array:
        """Sample uniformly within the bounds, with `rng`. `info` is ignored."""
        return np.asarray(rng.uniform(self._low, self._high))

    def get_mask(self, observations: Sequence[object], info: Mapping[str, Any]) -> None:
        """Return None for any `observations` and `info`, because continuous actions have no mask."""


def build_action_adapter(env: Env) -> DiscreteActionAdapter | MultiDiscreteActionAdapter | BoxActionAdapter:
    """Return the adapter for the action space of `env`. Raise InvalidEnvError if that space is unsupported."""
    space = env.action_space
    check_action_space(space)
    if isinstance(space, gym.spaces.Discrete):
        return DiscreteActionAdapter(env, space)
    if isinstance(space, gym.spaces.MultiDiscrete | gym.spaces.MultiBinary):
        return MultiDiscreteActionAdapter(env, space)
    if isinstance(space, gym.spaces.Box):
        return BoxActionAdapter(space)
    raise InvalidEnvError(
        f"The environment's action_space must be one Discrete, MultiDiscrete, MultiBinary or Box, but it is {space}."
    )
