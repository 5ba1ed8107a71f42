"""Makes a lost life terminal for the TD target only, when a user's wrapper terminates the episode on it.

Such a wrapper would exclude the remaining lives from the score. Some also skip the next reset of the unwrapped
environment, which would make an episode depend on the previous one.
"""

from collections.abc import Sequence
from typing import Any

from grouplearn.envs.adapter.hooks import Method, install_hooks
from grouplearn.envs.base import TD_TERMINAL_KEY, Env

LIVES_KEY = "lives"
"""The key of the life count in the `info` of the unwrapped environment, as in ALE's games."""


def may_terminate_on_life_loss(wrappers: Sequence[Env]) -> bool:
    """Return whether any of `wrappers` is `AtariPreprocessing(terminal_on_life_loss=True)`, or is not Gymnasium's."""
    return any(
        getattr(wrapper, "terminal_on_life_loss", False)
        or type(wrapper).__module__.partition(".")[0] not in ("gymnasium", "grouplearn")
        for wrapper in wrappers
    )


class LifeMonitor:
    """Tracks the life count of the environment inside the wrappers of `env`.

    `env` must be in the middle of an episode. `action` is any valid action.
    """

    def __init__(self, env: Env, action: Any) -> None:
        self._env, self._action, self._life_count = env, action, 0
        self._has_lost_life = self._is_game_over = self._should_force_game_over = self._was_reset = False
        install_hooks(env.unwrapped, reset=self._reset_game, step=self._step_game)
        env.reset()
        self._wrappers_skip_resets = not self._was_reset

    def prepare_reset(self) -> None:
        """Force a game over if the wrappers forward a reset to the environment only after one."""
        if self._wrappers_skip_resets and not self._is_game_over:
            self._should_force_game_over = True
            self._env.step(self._action)
            self._should_force_game_over = False

    def step(self, action: Any) -> Any:
        """Step the wrappers with `action`, and replace a termination on a lost life with `TD_TERMINAL_KEY`."""
        self._has_lost_life = False
        obs, reward, terminated, truncated, info = self._env.step(action)
        if terminated and self._has_lost_life and not self._is_game_over:
            terminated, info = False, info | {TD_TERMINAL_KEY: True}
        return obs, reward, terminated, truncated, info

    def _reset_game(self, reset: Method, *args: Any, **kwargs: Any) -> Any:
        obs, info = reset(*args, **kwargs)
        self._life_count, self._is_game_over, self._was_reset = info.get(LIVES_KEY, 0), False, True
        return obs, info

    def _step_game(self, step: Method, *args: Any, **kwargs: Any) -> Any:
        obs, reward, terminated, truncated, info = step(*args, **kwargs)
        previous_count, self._life_count = self._life_count, info.get(LIVES_KEY, self._life_count)
        self._has_lost_life |= self._life_count < previous_count
        self._is_game_over = bool(terminated or self._should_force_game_over)
        return obs, reward, self._is_game_over, truncated, info
