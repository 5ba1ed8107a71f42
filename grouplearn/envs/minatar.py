"""MinAtar's five games on 10 × 10 grids (Young and Tian 2019)."""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium as gym
import numpy as np
from PIL import ImageColor

from grouplearn.envs.base import Env, EnvFactory
from grouplearn.settings import Fraction, PositiveInt
from grouplearn.state import Array
from grouplearn.utils.extras import require_module

ACTIVE_PIXEL = np.uint8(255)  # the learner scales uint8 values to [0, 1]
CELL_PIXELS = 16


@dataclass
class MinAtar(EnvFactory):
    """A miniature Atari game, with one 10 × 10 channel per object type."""

    game: Literal["asterix", "breakout", "freeway", "seaquest", "space_invaders"]
    """The name of the game."""
    sticky: Fraction = 0.1
    """The sticky action probability: the probability that a step repeats the previous action."""
    all_actions: bool = True
    """true: all 6 actions, as in the authors' results. false: the game's minimal action set."""
    max_steps: PositiveInt = 10_000
    """The maximum episode length, in steps. Reaching it is a truncation."""

    distributions = ("MinAtar",)

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create the environment with `render_mode`. `evaluation` has no effect."""
        require_module("minatar")
        return gym.wrappers.TimeLimit(MinAtarEnv(self.game, self.sticky, self.all_actions, render_mode), self.max_steps)


class MinAtarEnv(gym.Env[Array, int]):
    """Wraps `minatar.Environment`, with channels-first uint8 observations. `MinAtar` documents the arguments."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 10}  # noqa: RUF012

    def __init__(self, game: str, sticky: float, all_actions: bool, render_mode: str | None = None) -> None:
        from minatar import Environment

        self.render_mode = render_mode
        self._game = Environment(game, sticky_action_prob=sticky)
        self._game.seed(0)  # makes the game and its sticky actions share one RNG
        self._actions = list(range(self._game.num_actions())) if all_actions else self._game.minimal_action_set()
        self.observation_space = gym.spaces.Box(0, 255, self._get_observation().shape, np.uint8)
        self.action_space = gym.spaces.Discrete(len(self._actions))  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        """Start an episode, reseeding the game if `seed` is set. `options` is ignored."""
        super().reset(seed=seed)
        if seed is not None:
            self._game.random.seed(seed)  # MinAtar's seed() creates a new RNG, which takes as long as 20 steps
        self._game.last_action = 0  # otherwise the previous episode's last action could be repeated
        self._game.reset()
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Advance the game by one frame. `action` is an index into the action set."""
        reward, terminated = self._game.act(self._actions[action])
        return self._get_observation(), float(reward), terminated, False, {}

    def _get_observation(self) -> Array:
        observation: Array = self._game.state().transpose(2, 0, 1).copy().view(np.uint8)
        observation *= ACTIVE_PIXEL
        return observation

    def render(self) -> Any:
        """Return an RGB image with one color per channel."""
        channels = self._get_observation()
        image = np.zeros((*channels.shape[1:], 3), np.uint8)
        for index, channel in enumerate(channels):
            image[channel == ACTIVE_PIXEL] = ImageColor.getrgb(f"hsv({360 * index // len(channels)}, 60%, 100%)")
        return image.repeat(CELL_PIXELS, 0).repeat(CELL_PIXELS, 1)
