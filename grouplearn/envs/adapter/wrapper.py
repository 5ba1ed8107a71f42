"""The wrapper between a user's environment and training. The built-in environments do not use it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import gymnasium as gym
import numpy as np

from grouplearn.envs.adapter.actions import ACTION_MASK_KEY, build_action_adapter
from grouplearn.envs.adapter.hooks import (
    UnwrappedEnvMonitor,
    compute_step_rate,
    copy_observations_for_wrappers,
    get_wrapper_chain,
    validate_reset_result,
    validate_step_result,
)
from grouplearn.envs.adapter.life_loss import LIVES_KEY, LifeMonitor, may_terminate_on_life_loss
from grouplearn.envs.adapter.observations import ImageAdapter, build_observation_adapter
from grouplearn.envs.adapter.seeding import EnvRngSeeder
from grouplearn.envs.adapter.validation import InvalidEnvError, NonFiniteError, validate_reward
from grouplearn.envs.base import UNWRAPPED_RETURN_KEY, Env
from grouplearn.replay.batch import with_mask
from grouplearn.state import Array
from grouplearn.utils.seeding import GlobalRngStates, preserve_global_rngs

MAX_EPISODE_STEPS = 1_000_000  # applies if there is no time limit. For comparison, Atari's limit is 27,000


class EnvAdapter(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Adapts a user's `env` for training.

    It seeds each episode, validates and converts all outputs, and adds the action mask and the unwrapped return so far
    to `info`.
    """

    enforces_action_mask = True  # even before any mask is seen, because the first may come late in a run

    def __init__(self, env: Env) -> None:
        gym.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.wrapper_chain = get_wrapper_chain(env)
        # A wrapper that overrides the metadata is assumed to account for its frame skip.
        if env.metadata is env.unwrapped.metadata and (step_rate := compute_step_rate(self.wrapper_chain)):
            self.metadata = env.metadata | {"render_fps": step_rate}
        self.action_adapter = build_action_adapter(env)
        self.observation_adapter = build_observation_adapter(self.wrapper_chain)
        self.action_space, self.observation_space = self.action_adapter.space, self.observation_adapter.space
        self.has_seen_mask = False
        self.life_monitor: LifeMonitor | None = None
        self._rng_seeder = EnvRngSeeder(self.wrapper_chain)
        self._unwrapped_monitor = UnwrappedEnvMonitor(env.unwrapped)
        copy_observations_for_wrappers(self.wrapper_chain)
        self._has_time_limit = any(isinstance(wrapper, gym.wrappers.TimeLimit) for wrapper in self.wrapper_chain)
        self._step_count, self._wrapped_return, self._is_closed = 0, 0.0, False

    def warm_up_env(self, seed: int) -> None:
        """Reset with `seed` and take one step, so that lazy initialization and imports always happen in one order."""
        # Do not reseed RNGs that the environment created: it may have seeded one to sample its layout from.
        self._rng_seeder.seed_lazy_rngs(seed)
        with suppress(NonFiniteError):  # this episode is discarded
            _, info = self._start_episode(seed, None)
            action = self.sample_legal_action(info, np.random.default_rng(seed))
            self.step(action)
            if LIVES_KEY in self._unwrapped_monitor.reset_info and may_terminate_on_life_loss(self.wrapper_chain[:-1]):
                self.life_monitor = LifeMonitor(self.env, self.action_adapter.convert_action(action))
        self._rng_seeder = EnvRngSeeder(self.wrapper_chain)

    def sample_legal_action(self, info: dict[str, Any], rng: np.random.Generator) -> Any:
        """Sample, with `rng`, an action that the mask in `info` allows."""
        return self.action_adapter.sample_legal_action(info, rng)

    def validate_contrast(self) -> None:
        """Raise InvalidEnvError if the observations are images that differ too little to be distinguished as uint8."""
        if isinstance(self.observation_adapter, ImageAdapter):
            self.observation_adapter.validate_contrast()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Seed all of the environment's RNGs from `seed`, if it is set, and reset with `seed` and `options`."""
        if self.life_monitor:
            self.life_monitor.prepare_reset()
        if seed is not None:
            self._rng_seeder.seed_all_rngs(seed)
        return self._start_episode(seed, options)

    def _start_episode(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Array, dict[str, Any]]:
        obs, info = validate_reset_result(self.env.reset(seed=seed, options=options))
        self._step_count, self._wrapped_return, self._unwrapped_monitor.episode_return = 0, 0.0, 0.0
        return self._convert_outputs(obs, info)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Step the environment with `action`, and return its validated and converted outputs."""
        env = self.life_monitor or self.env
        obs, raw_reward, terminated, truncated, info = validate_step_result(
            env.step(self.action_adapter.convert_action(action))
        )
        reward = validate_reward(raw_reward)
        self._step_count += 1
        self._wrapped_return += reward
        if self._step_count >= MAX_EPISODE_STEPS and not (terminated or truncated or self._has_time_limit):
            raise InvalidEnvError(
                f"An episode has reached {MAX_EPISODE_STEPS:,} steps without terminating, and has no time limit. "
                "Set env.max_steps to the maximum episode length."
            )
        obs, info = self._convert_outputs(obs, info)
        return obs, reward, bool(terminated), bool(truncated), info

    def _convert_outputs(self, raw_obs: object, info: dict[str, Any]) -> tuple[Array, dict[str, Any]]:
        """Return the converted `raw_obs`, and a copy of `info` with the unwrapped return and the action mask."""
        obs = self.observation_adapter.convert_observation(raw_obs)
        unwrapped_return = self._unwrapped_monitor.episode_return
        # Search the unwrapped observation too, because a wrapper may have flattened a Dict that has the mask.
        mask = self.action_adapter.get_mask([raw_obs, self._unwrapped_monitor.observation], info)
        # Discard the rewards of any lookahead steps that action_masks() took and rolled back.
        self._unwrapped_monitor.episode_return = unwrapped_return
        info = info | {UNWRAPPED_RETURN_KEY: self._wrapped_return if unwrapped_return is None else unwrapped_return}
        if mask is None:
            return obs, info
        self.has_seen_mask = True
        info[ACTION_MASK_KEY] = mask
        return with_mask(obs, mask), info

    def close(self) -> None:
        """Close the environment only once: training and evaluation share it, and a second close may fail."""
        if not self._is_closed:
            self._is_closed = True
            self.env.close()


class IsolatedEnvAdapter(EnvAdapter):
    """An `EnvAdapter` that swaps in private global RNG states for each call, so that the caller's are unchanged."""

    _rng_states: GlobalRngStates | None = None  # None during the warm-up, which runs under `use_global_seed`

    def warm_up_env(self, seed: int) -> None:
        """Warm up with `seed`, then capture the global RNG states as the private ones."""
        super().warm_up_env(seed)
        self._rng_states = GlobalRngStates()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Reset with `seed` and `options`, using the private RNG states."""
        with self._swap_global_rngs():
            return super().reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Step with `action`, using the private RNG states."""
        with self._swap_global_rngs():
            return super().step(action)

    @contextmanager
    def _swap_global_rngs(self) -> Iterator[None]:
        if self._rng_states is None:
            yield
            return
        with preserve_global_rngs():
            self._rng_states.restore_states()
            yield
            self._rng_states = GlobalRngStates()
