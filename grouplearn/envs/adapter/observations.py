"""Observation adapters for users' environments.

They validate each observation and convert it to a new, flat float32 vector or a channels-first uint8 image. Except for
the scaling of pixel values, a vector equals the result of Gymnasium's `flatten`. That function alone would accept any
shape, and would cast or wrap around values that are outside the space.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.passive_env_checker import check_observation_space

from grouplearn.envs.adapter.scaling import compute_pixel_divisors, has_image_shape
from grouplearn.envs.adapter.validation import InvalidEnvError, build_shape_error, validate_finite
from grouplearn.envs.base import Env
from grouplearn.state import Array

MAX_MONITORED_IMAGES = 256  # the number of images that the contrast check covers

Flattener = Callable[[Any], Array]


class VectorAdapter:
    """Converts observations of `source_space` to flat float32 vectors, with discrete values one-hot encoded.

    With `scale_pixels`, pixel values are divided by their bound. The bounds of a Box are not validated.
    """

    def __init__(self, source_space: gym.Space[Any], scale_pixels: bool = True) -> None:
        flatten, divisors = _build_flattener(source_space, "observation"), _compute_divisors(source_space)
        self.scales_pixels = scale_pixels and bool((divisors != 1).any())
        self.convert_observation: Flattener = (
            partial(_flatten_and_scale, flatten, divisors) if self.scales_pixels else flatten
        )
        self.space = Box(-np.inf, np.inf, (gym.spaces.flatdim(source_space),), np.float32)


def _compute_divisors(space: gym.Space[Any]) -> Array:
    """Return the divisor of each element of a flattened observation of `space`."""
    if isinstance(space, Dict | Tuple):
        return np.concatenate(
            [_compute_divisors(subspace) for subspace in (space.values() if isinstance(space, Dict) else space)]
        )
    divisors = compute_pixel_divisors(space) if isinstance(space, Box) else None
    return np.ones(gym.spaces.flatdim(space), np.float32) if divisors is None else divisors


def _flatten_and_scale(flatten: Flattener, divisors: Array, value: Any) -> Array:
    return flatten(value) / divisors


def _build_flattener(space: gym.Space[Any], name: str) -> Flattener:
    """Return a function that validates and flattens a value of `space`. `name` identifies it in error messages."""
    if isinstance(space, Box | MultiBinary):
        return partial(_flatten_array, name, space.shape)
    if isinstance(space, Discrete):
        return partial(_flatten_discrete, name, range(space.start, space.start + space.n))
    if isinstance(space, MultiDiscrete):
        return partial(_flatten_multi_discrete, name, space)
    if isinstance(space, Dict):
        return partial(
            _flatten_dict,
            name,
            {key: _build_flattener(subspace, f"{name}[{key!r}]") for key, subspace in space.items()},
        )
    if isinstance(space, Tuple):
        return partial(
            _flatten_tuple,
            name,
            [_build_flattener(subspace, f"{name}[{index}]") for index, subspace in enumerate(space)],
        )
    return partial(_flatten_generic, name, space)


def _flatten_array(name: str, shape: tuple[int, ...], value: Any) -> Array:
    array = np.array(value, np.float32)
    # Adding or removing dimensions of size 1 is harmless. Any other difference in shape would misorder the elements.
    if array.shape != shape and array.squeeze().shape != tuple(size for size in shape if size != 1):
        raise build_shape_error(name, array.shape, shape)
    validate_finite(name, array)
    return array.ravel()


def _flatten_discrete(name: str, valid_values: range, value: Any) -> Array:
    array = np.asarray(value)
    if array.size != 1 or array.item() not in valid_values:
        raise InvalidEnvError(
            f"The environment's {name} is {value!r}, outside its space of {valid_values[0]} to {valid_values[-1]}."
        )
    vector = np.zeros(len(valid_values), np.float32)
    vector[valid_values.index(array.item())] = 1
    return vector


def _flatten_multi_discrete(name: str, space: MultiDiscrete, value: Any) -> Array:
    array = np.asarray(value)
    validate_finite(name, array)
    integers = array.astype(space.dtype)
    if integers not in space or (integers != array).any():
        raise InvalidEnvError(f"The environment's {name} is {array}, outside its space, {space}.")
    return _flatten_generic(name, space, integers)


def _flatten_dict(name: str, flatteners: dict[str, Flattener], value: Any) -> Array:
    if not isinstance(value, Mapping) or not flatteners.keys() <= value.keys():
        raise InvalidEnvError(f"The environment's {name} must be a dict with its space's keys, {list(flatteners)}.")
    return np.concatenate([flatten(value[key]) for key, flatten in flatteners.items()])


def _flatten_tuple(name: str, flatteners: list[Flattener], value: Any) -> Array:
    if not isinstance(value, Sequence | np.ndarray) or len(value) != len(flatteners):
        raise InvalidEnvError(f"The environment's {name} must be a tuple of its space's length, {len(flatteners)}.")
    return np.concatenate([flatten(item) for flatten, item in zip(flatteners, value, strict=True)])


def _flatten_generic(name: str, space: gym.Space[Any], value: Any) -> Array:
    vector = np.array(gym.spaces.flatten(space, value), np.float32)
    validate_finite(name, vector)
    return vector


def build_observation_adapter(wrapper_chain: Sequence[Env]) -> "VectorAdapter | ImageAdapter":
    """Return the adapter for the observations of `wrapper_chain`. Raise InvalidEnvError if their size varies."""
    space = wrapper_chain[0].observation_space
    check_observation_space(space)
    if isinstance(space, Box | MultiBinary) and is_image(wrapper_chain):
        frame_shape = _get_frame_shape(wrapper_chain, space)
        return ImageAdapter(space, channels_last=len(frame_shape) == 3 and _is_channels_last(frame_shape))
    is_minigrid = type(wrapper_chain[-1]).__module__.startswith("minigrid") or hasattr(
        wrapper_chain[-1], "gen_obs_grid"
    )
    if not _has_fixed_size(space):
        example = ", as in 'env.wrappers=[{_target_:minigrid.wrappers.ImgObsWrapper}]'" if is_minigrid else ""
        description = f"with the keys {', '.join(map(str, space))}" if isinstance(space, Dict) else f"of {space}"
        raise InvalidEnvError(
            f"Observations {description} have no fixed size. Add a wrapper that makes their size fixed{example}."
        )
    return VectorAdapter(space, scale_pixels=not is_minigrid)  # MiniGrid declares 0 to 255 for codes of 0 to 10


def is_image(wrapper_chain: Sequence[Env]) -> bool:
    """Return whether the observations of `wrapper_chain`, outermost first, are images for a convolutional network."""
    space = wrapper_chain[0].observation_space
    if not isinstance(space, Box | MultiBinary):
        return False
    frame_shape = _get_frame_shape(wrapper_chain, space)
    return (
        len(frame_shape) in (2, 3)
        and has_image_shape(frame_shape)
        and (_has_unit_range(space) or space.dtype == np.uint8)
    )


def _get_frame_shape(wrapper_chain: Sequence[Env], space: Box | MultiBinary) -> tuple[int, ...]:
    """Return the shape of `space` without its frame-stacking dimension, if it has one."""
    stack_wrappers = (env for env in wrapper_chain if isinstance(env, gym.wrappers.FrameStackObservation))
    is_stacked = len(space.shape) == 4 or any(
        wrapper.observation_space.shape == space.shape for wrapper in stack_wrappers
    )
    return space.shape[1:] if is_stacked else space.shape


class ImageAdapter:
    """Converts images of `source_space` to channels-first uint8, moving the channels if `channels_last` is true.

    Values in [0, 1], and integers with an upper bound below 128, are scaled to span the uint8 range.
    """

    def __init__(self, source_space: Box | MultiBinary, channels_last: bool) -> None:
        self._source_space, self._is_channels_last = source_space, channels_last
        self._max_value = 1 if _has_unit_range(source_space) else 255
        self.scales_codes = isinstance(source_space, Box) and 1 < int(source_space.high.max()) <= 255 // 2
        if isinstance(source_space, Box) and self.scales_codes:  # unscaled, a cell code of 2 would be input as 2/255
            self._max_value = int(source_space.high.max())
        self.space = Box(0, 255, self._move_channels_first(np.zeros(source_space.shape)).shape, np.uint8)
        self._monitored_count = 0
        self._pixel_min, self._pixel_max = np.full(source_space.shape, np.inf), np.full(source_space.shape, -np.inf)

    def convert_observation(self, obs: Any) -> Array:
        """Validate `obs` and return it as a new array of shape (channels, height, width)."""
        image = np.asarray(obs)
        if image.shape != self._source_space.shape:
            raise build_shape_error("observation", image.shape, self._source_space.shape)
        if image.dtype == bool:
            image = image.view(np.uint8) * np.uint8(255 // self._max_value)
        elif image.dtype != np.uint8 or self._max_value != 255:
            image = self._quantize_image(image)
        return np.array(self._move_channels_first(image), np.uint8, order="C")

    def validate_contrast(self) -> None:
        """Raise InvalidEnvError if the images seen so far differ too little to be distinguished as uint8."""
        if not self._monitored_count:
            return
        pixel_ranges = self._pixel_max - self._pixel_min
        pixel_ranges[pixel_ranges < 1e-5 * self._pixel_max] = 0  # ignore float32 rounding errors
        for channel in self._move_channels_first(pixel_ranges):
            # Ignore the near-zero tails of a bright object, which carry no information.
            nonzero_ranges = channel[channel > 1e-4 * channel.max()]
            if nonzero_ranges.size and (median := np.median(nonzero_ranges)) < 1 / 255:
                raise InvalidEnvError(
                    f"The environment's observations are images whose pixels change by about {median:.2g}, which is "
                    "lost in conversion to uint8 (steps of 1/255). Scale them to span 0 to 1, or keep them as "
                    "floats with 'env.wrappers=[{_target_:gymnasium.wrappers.FlattenObservation}]'."
                )

    def _quantize_image(self, image: Array) -> Array:
        """Scale and round `image` to integers from 0 to 255, and record its values for `validate_contrast`."""
        validate_finite("observation", image)
        scaled = image * np.float32(255 // self._max_value)
        rounded: Array = np.rint(scaled)
        if rounded.min() < 0 or rounded.max() > 255:
            raise InvalidEnvError(
                f"The environment's observation ranges from {image.min():g} to {image.max():g}, outside its space, "
                f"{self._source_space}. Set the bounds and dtype of observation_space to match the observations."
            )
        if self._max_value != 1 and (rounded != scaled).any():
            raise InvalidEnvError(
                f"The environment's observation contains non-integer values, up to {image.max():g}. They are outside "
                f"its space, {self._source_space}, and are lost in conversion to uint8. For values from 0 to 1, "
                "declare Box(0, 1, shape, np.float32)."
            )
        if self._max_value == 1 and self._monitored_count < MAX_MONITORED_IMAGES:
            self._monitored_count += 1
            self._pixel_min, self._pixel_max = np.minimum(self._pixel_min, image), np.maximum(self._pixel_max, image)
        return rounded

    def _move_channels_first(self, image: Array) -> Array:
        if self._is_channels_last:
            image = np.moveaxis(image, -1, -3)
        return image.reshape(-1, *image.shape[-2:])


def _has_fixed_size(space: gym.Space[Any]) -> bool:
    try:
        return space.is_np_flattenable
    except NotImplementedError:  # a third-party space class
        return False


def _is_channels_last(shape: tuple[int, ...]) -> bool:
    """Return whether the channel dimension of `shape` is the last.

    Two equal adjacent dimensions are the height and width. Otherwise the smaller of the first and last dimensions is
    the channel dimension.
    """
    return shape[0] == shape[1] or (shape[1] != shape[2] and shape[2] <= shape[0])


def _has_unit_range(space: Box | MultiBinary) -> bool:
    return isinstance(space, MultiBinary) or bool(space.low.min() == 0 and space.high.max() == 1)
