"""An Atari game on ale-py's emulator, with the standard preprocessing.

For the same seed and actions, episodes are identical to those of Gymnasium's AtariEnv with AtariPreprocessing and
FrameStackObservation. Gymnasium seeds an episode by reloading the ROM, which takes as long as 200 steps. This class
restores a saved emulator state instead. It therefore samples sticky actions outside the emulator, from the random
sequence that the emulator would use.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from ale_py import Action, ALEInterface, LoggerMode
from ale_py.roms import get_rom_path

from grouplearn.envs.base import TD_TERMINAL_KEY, UNWRAPPED_RETURN_KEY
from grouplearn.envs.resize import AreaResizer
from grouplearn.state import Array

FRAMES_PER_STEP, IMAGE_SIZE, STACK_SIZE = 4, 84, 4


class AtariEnv(gym.Env[Array, int]):
    """The game in `rom`. `Atari` documents the other arguments.

    Observations are stacks of grayscale uint8 frames, oldest first. Only game over terminates an episode.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    stack_size = STACK_SIZE

    def __init__(
        self,
        rom: str,
        sticky: float,
        noops: int,
        all_actions: bool,
        terminal_on_life_loss: bool,
        render_mode: str | None = None,
    ) -> None:
        self.render_mode, self._sticky_probability, self._max_noop_count = render_mode, sticky, noops
        self._terminal_on_life_loss = terminal_on_life_loss
        ALEInterface.setLoggerMode(LoggerMode.Error)
        self._emulator = emulator = ALEInterface()
        emulator.setFloat("repeat_action_probability", 0.0)
        emulator.loadROM(str(get_rom_path(rom)))
        self._initial_state = emulator.cloneState()
        self._actions = emulator.getLegalActionSet() if all_actions else emulator.getMinimalActionSet()
        height, width = emulator.getScreenDims()
        self._last_screen, self._previous_screen = np.zeros((2, height, width), np.uint8)
        self._resizer = AreaResizer((height, width), (IMAGE_SIZE, IMAGE_SIZE))
        self._frame_stack = np.zeros((STACK_SIZE, IMAGE_SIZE, IMAGE_SIZE), np.uint8)
        self._sticky_rng = np.random.RandomState()  # Mersenne Twister, as in the emulator
        self._last_action, self._score = Action.NOOP, 0.0
        self.observation_space = gym.spaces.Box(0, 255, self._frame_stack.shape, np.uint8)
        self.action_space = gym.spaces.Discrete(len(self._actions))  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start a new game. `seed` determines the no-op frames and the sticky actions. `options` is ignored."""
        if seed is not None:
            noops_seed, sticky_seed = np.random.SeedSequence(seed).generate_state(2)
            super().reset(seed=int(noops_seed))
            self._sticky_rng.seed(sticky_seed)
        self._emulator.restoreState(self._initial_state)
        self._emulator.reset_game()
        self._last_action, self._score = Action.NOOP, 0.0
        for _ in range(self.np_random.integers(1, self._max_noop_count + 1) if self._max_noop_count else 0):
            self._step_frame(Action.NOOP)
            if self._emulator.game_over():
                self._emulator.reset_game()
        self._emulator.getScreenGrayscale(self._last_screen)
        self._previous_screen.fill(0)
        self._frame_stack[:] = self._resizer(self._last_screen)
        return self._frame_stack.copy(), {UNWRAPPED_RETURN_KEY: self._score}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Repeat `action` for 4 frames. The reward is clipped to ±1, and `info` has the unclipped return."""
        emulator, reward = self._emulator, 0.0
        life_count = emulator.lives()
        for remaining_frames in reversed(range(FRAMES_PER_STEP)):
            reward += self._step_frame(self._actions[action])
            terminated = emulator.game_over()
            if terminated:
                break
            if remaining_frames < 2:
                emulator.getScreenGrayscale(self._previous_screen if remaining_frames else self._last_screen)
        # Max-pool the last two frames, because many games render an object only on alternate frames.
        np.maximum(self._last_screen, self._previous_screen, out=self._last_screen)
        self._frame_stack[:-1] = self._frame_stack[1:]
        self._frame_stack[-1] = self._resizer(self._last_screen)
        self._score += reward
        info: dict[str, Any] = {UNWRAPPED_RETURN_KEY: self._score}
        if self._terminal_on_life_loss and emulator.lives() < life_count:
            info[TD_TERMINAL_KEY] = True
        return self._frame_stack.copy(), min(max(reward, -1.0), 1.0), terminated, False, info

    def _step_frame(self, action: Action) -> int:
        """Emulate one frame with `action`, or with the previous action if that is sticky, and return the reward."""
        # The emulator draws 32 bits for each of two players. This float also consumes 64 bits, and the first
        # player's 32 decide the comparison.
        if self._sticky_rng.random_sample() >= self._sticky_probability:
            self._last_action = action
        return self._emulator.act(self._last_action)

    def render(self) -> Any:
        """Return the screen as an RGB image."""
        return self._emulator.getScreenRGB()
