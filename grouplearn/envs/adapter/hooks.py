"""Method hooks that observe what an environment returns before its wrappers modify it.

The hooks intercept methods of the existing objects in the wrapper chain. Inserting extra wrappers would break a wrapper
that reads attributes of the `env` that it wraps. Copies of a hooked object behave as if it had no hooks.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, cast

import gymnasium as gym
import numpy as np

from grouplearn.envs.adapter.validation import InvalidEnvError, validate_reward
from grouplearn.envs.base import Env

# The wrappers that gymnasium.make adds. They store no observation.
PASSTHROUGH_WRAPPERS = (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)
ATARI_FRAME_RATE = 60

Method = Callable[..., Any]


def install_hooks(env: Env, **hooks: Method) -> None:
    """Redirect each method of `env` named in `hooks` to its hook, which gets the original method as first argument.

    The hooks are defined on a subclass that is created for this one object. As instance attributes, they would be
    copied by an environment that looks ahead on `copy.copy(self)`, and stepping the copy would then step the original.
    """
    original_class = type(env)
    members: dict[str, object] = {
        "__slots__": (),
        "__module__": original_class.__module__,
        "__qualname__": original_class.__qualname__,
        "__reduce_ex__": _build_reducer(original_class),
    }
    for name, hook in hooks.items():
        if name in vars(env):  # an instance attribute would shadow the subclass's method
            vars(env)[name] = functools.partial(hook, vars(env)[name])
        else:
            members[name] = _build_hooked_method(env, getattr(original_class, name), hook)
    env.__class__ = type(original_class.__name__, (original_class,), members)


def _build_hooked_method(env: Env, function: Method, hook: Method) -> Method:
    """Return a method that calls `hook` on the instance `env`, and `function` on any other instance."""
    bound_method = functools.partial(function, env)

    @functools.wraps(function)
    def call_hook(self: Env, *args: Any, **kwargs: Any) -> Any:
        return hook(bound_method, *args, **kwargs) if self is env else function(self, *args, **kwargs)

    return call_hook


def _build_reducer(original_class: type[Env]) -> Method:
    """Return a `__reduce_ex__` that pickles and copies as `original_class`, because the subclass is not importable."""

    def reduce_object(self: Env, protocol: int) -> tuple[Any, ...]:
        subclass, self.__class__ = type(self), original_class
        try:
            constructor, arguments, *state = cast(tuple[Any, ...], self.__reduce_ex__(protocol))
        finally:
            self.__class__ = subclass
        # Without the partial, pickle would reject a constructor whose class differs from type(self).
        return functools.partial(constructor, *arguments), (), *state

    return reduce_object


def get_wrapper_chain(env: Env) -> list[Env]:
    """Return `env` and everything that it wraps: the outermost wrapper first, and the unwrapped environment last."""
    wrapper_chain = [env]
    while isinstance(wrapper_chain[-1], gym.Wrapper):
        wrapper_chain.append(wrapper_chain[-1].env)
    return wrapper_chain


def compute_step_rate(wrapper_chain: Sequence[Env]) -> float | None:
    """Return the agent steps per second of simulated time for `wrapper_chain`, or None if that is unknown."""
    env = wrapper_chain[-1]
    rate: float | None = env.metadata.get("render_fps")
    if hasattr(env, "ale") and hasattr(env, "_frameskip"):  # ALE declares 30 for any frame skip
        rate = ATARI_FRAME_RATE / float(np.mean(env._frameskip))
    for wrapper in wrapper_chain[:-1]:
        if rate and isinstance(wrapper, gym.wrappers.AtariPreprocessing):
            rate /= wrapper.frame_skip
        elif rate and isinstance(wrapper, gym.wrappers.MaxAndSkipObservation):
            rate /= wrapper._skip
    return rate


def validate_reset_result(result: Any) -> tuple[Any, dict[str, Any]]:
    """Return `result`. Raise InvalidEnvError unless it is (observation, info)."""
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise InvalidEnvError(
            "The environment's reset() must return (observation, info), with a dict as info. "
            "Returning the observation alone is the old Gym API."
        )
    return result


def validate_step_result(result: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    """Return `result`. Raise InvalidEnvError unless it is (observation, reward, terminated, truncated, info)."""
    value_count = len(result) if isinstance(result, (tuple, list)) else 1
    if value_count != 5 or not isinstance(result[4], dict):
        old_api_hint = " It returns 4 values, which is the old Gym API." if value_count == 4 else ""
        raise InvalidEnvError(
            "The environment's step() must return (observation, reward, terminated, truncated, info), "
            f"with a dict as info.{old_api_hint}"
        )
    return result


class UnwrappedEnvMonitor:
    """Records the episode return, last observation and reset info of the unwrapped environment `env`."""

    def __init__(self, env: Env) -> None:
        self.episode_return: float | None = 0.0  # None for vector rewards, which only a wrapper can scalarize
        self.observation: object = None
        self.reset_info: dict[str, Any] = {}
        install_hooks(env, reset=self._record_reset, step=self._record_step)

    def _record_reset(self, reset: Method, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self.observation, self.reset_info = validate_reset_result(reset(*args, **kwargs))
        return self.observation, self.reset_info

    def _record_step(self, step: Method, *args: Any, **kwargs: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        # Read this first: step() may call itself for an opponent's action, whose reward must not be counted.
        previous_return = self.episode_return
        result = validate_step_result(step(*args, **kwargs))
        self.observation, reward = result[:2]
        is_vector = isinstance(reward, (np.ndarray, list, tuple)) and np.size(reward) > 1
        self.episode_return = (
            None if is_vector or previous_return is None else previous_return + validate_reward(reward)
        )
        return result


def copy_observations_for_wrappers(wrapper_chain: Sequence[Env]) -> None:
    """Install hooks that give each wrapper in `wrapper_chain` a copy of each observation.

    An environment may reuse one buffer, and a frame-stacking wrapper would then store the same array repeatedly.
    """
    for wrapper, wrapped in pairwise(wrapper_chain):
        if not isinstance(wrapper, PASSTHROUGH_WRAPPERS):
            install_hooks(wrapped, reset=_copy_observation, step=_copy_observation)


def _copy_observation(method: Method, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    obs, *rest = method(*args, **kwargs)
    return copy.deepcopy(obs), *rest
