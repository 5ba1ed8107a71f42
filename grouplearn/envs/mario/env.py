"""The Mario level as a Gymnasium environment, with the paper's actions and preprocessing."""

from typing import Any

import gymnasium as gym
import numpy as np

from grouplearn.envs.mario.level import BUTTON_A, BUTTON_RIGHT, Level
from grouplearn.envs.nes.machine import HEIGHT, WIDTH
from grouplearn.envs.resize import AreaResizer
from grouplearn.state import Array

BUTTONS_BY_ACTION = (BUTTON_RIGHT, BUTTON_RIGHT | BUTTON_A)
FRAMES_PER_SECOND = 60  # the frame rate of the NES


class MarioEnv(gym.Env[Array, int]):
    """Runs `level` with frame skipping, resizing and frame stacking.

    `Mario` documents `skip`, `size` and `stack`. `noops` is the maximum number of no-op frames after a reset.
    Observations are stacks of grayscale uint8 frames, oldest first. The learner scales them to [0, 1].
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(
        self, level: Level, skip: int, size: int, stack: int, noops: int, render_mode: str | None = None
    ) -> None:
        self.level, self.stack_size, self.render_mode = level, stack, render_mode
        self.metadata = self.metadata | {"render_fps": FRAMES_PER_SECOND / skip}
        self._frame_skip, self._max_noop_count = skip, noops
        self._resizer = AreaResizer((HEIGHT, WIDTH), (size, size))
        self._frame_stack = np.zeros((stack, size, size), np.uint8)
        self.observation_space = gym.spaces.Box(0, 255, self._frame_stack.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(len(BUTTONS_BY_ACTION))  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Restart the level. `seed` determines the number of no-op frames. `options` is ignored."""
        super().reset(seed=seed)
        self.level.reset()
        for _ in range(self.np_random.integers(self._max_noop_count + 1)):
            self.level.step_frame(0)
        self._frame_stack[:] = self._resizer(self.level.emulator.render_grayscale())
        return self._frame_stack.copy(), self._get_info()

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Repeat `action` for `skip` frames, or until the episode terminates, and sum the rewards."""
        total_reward = 0.0
        for frame in range(1, self._frame_skip + 1):
            reward, terminated = self.level.step_frame(BUTTONS_BY_ACTION[action], will_render=frame == self._frame_skip)
            total_reward += reward
            if terminated:
                break
        self._frame_stack[:-1] = self._frame_stack[1:]
        self._frame_stack[-1] = self._resizer(self.level.emulator.render_grayscale())
        return self._frame_stack.copy(), total_reward, terminated, False, self._get_info()

    def _get_info(self) -> dict[str, Any]:
        return {"distance": self.level.distance, "flag": self.level.is_at_flag}

    def render(self) -> Any:
        """Return the screen as an RGB image."""
        return self.level.emulator.render_rgb()
