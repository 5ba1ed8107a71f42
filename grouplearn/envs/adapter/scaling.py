"""Scales vector observations to a range in which a dense layer learns well."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Tuple

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY, MAX_FLOAT_BOUND
from grouplearn.envs.adapter.validation import build_shape_error
from grouplearn.envs.base import Env
from grouplearn.state import Array

MIN_IMAGE_DIMENSION = 5
MIN_PIXEL_BOUND, MAX_PIXEL_BOUND = 31, 65_535  # 5 to 16 bits. A smaller bound indicates cell codes
MAX_INTEGER_BOUND = 2**31 - 2  # the largest int32 or int64 means unbounded

Transform = Callable[[Any], Any]


def has_image_shape(shape: tuple[int, ...]) -> bool:
    """Return whether at least two dimensions of `shape` are large enough for a height and a width."""
    return sum(dimension >= MIN_IMAGE_DIMENSION for dimension in shape) >= 2


def compute_pixel_divisors(space: Box) -> Array | None:
    """Return per-element divisors that scale the pixel values of `space` into [−1, 1], or None if it has none.

    Pixel values are the elements bounded by 0 and 255, and all elements of an integer image of 5 to 16 bits. Other
    elements get the divisor 1.
    """
    low, high = space.low.astype(np.float64), space.high.astype(np.float64)
    if has_image_shape(space.shape) and np.issubdtype(space.dtype, np.integer):
        bound = max(-low.min(), high.max())
        if MIN_PIXEL_BOUND <= bound <= MAX_PIXEL_BOUND:
            return np.full(low.size, bound, np.float32)
    is_byte = (low == 0) & (high == 255)
    return np.where(is_byte, 255, 1).astype(np.float32).ravel() if is_byte.any() else None


def rescale_observations(env: Env) -> Env:
    """Wrap `env` so that each bounded element of a Box observation, at any depth, is mapped to [−1, 1].

    Gymnasium's RescaleObservation fails if a bound is missing, and supports neither Dict nor Tuple.
    """
    space, transform = _build_rescaler(env.observation_space, "observation")
    return gym.wrappers.TransformObservation(env, transform, space)


def has_box(space: gym.Space[Any]) -> bool:
    """Return whether `space` is a Box, or a Dict or Tuple that holds one at any depth."""
    if isinstance(space, Dict | Tuple):
        return any(map(has_box, space.values() if isinstance(space, Dict) else space))
    return isinstance(space, Box)


def _build_rescaler(space: gym.Space[Any], name: str) -> tuple[gym.Space[Any], Transform]:
    """Return the rescaled `space` and the function that rescales its values. `name` is for error messages."""
    if isinstance(space, Dict):
        rescalers_by_key = {
            key: _build_rescaler(subspace, f"{name}[{key!r}]")
            for key, subspace in space.items()
            if key != ACTION_MASK_KEY
        }
        spaces = [
            (key, rescalers_by_key[key][0] if key in rescalers_by_key else subspace) for key, subspace in space.items()
        ]
        return Dict(spaces), partial(
            _transform_dict, {key: transform for key, (_, transform) in rescalers_by_key.items()}
        )
    if isinstance(space, Tuple):
        rescalers = [_build_rescaler(subspace, f"{name}[{index}]") for index, subspace in enumerate(space)]
        return Tuple(subspace for subspace, _ in rescalers), partial(
            _transform_tuple, [transform for _, transform in rescalers]
        )
    if not isinstance(space, Box):
        return space, lambda value: value
    is_float = np.issubdtype(space.dtype, np.floating)
    low, high = (bound if is_float else bound.astype(np.float64) for bound in (space.low, space.high))
    limit = np.float64(MAX_FLOAT_BOUND if is_float else MAX_INTEGER_BOUND)
    is_bounded = (-limit <= low) & (low < high) & (high <= limit)
    low, high = np.where(is_bounded, low, -1), np.where(is_bounded, high, 1)  # unbounded elements are unchanged
    transform = partial(_rescale_box, name, low / 2 + high / 2, high / 2 - low / 2)
    return Box(-np.inf, np.inf, space.shape, np.float32), transform


def _rescale_box(name: str, midpoint: Array, half_range: Array, value: Any) -> Array:
    if np.squeeze(value).shape != midpoint.squeeze().shape:  # otherwise NumPy might broadcast it
        raise build_shape_error(name, np.shape(value), midpoint.shape)
    return (np.reshape(value, midpoint.shape) - midpoint) / half_range


# A value that does not match its space passes through these two functions, and `VectorAdapter` reports it.
def _transform_dict(transforms: dict[str, Transform], value: Any) -> Any:
    if not isinstance(value, Mapping):
        return value
    return {key: transforms[key](item) if key in transforms else item for key, item in value.items()}


def _transform_tuple(transforms: list[Transform], value: Any) -> Any:
    if not isinstance(value, Sequence | np.ndarray) or len(value) != len(transforms):
        return value
    return tuple(transform(item) for transform, item in zip(transforms, value, strict=True))
