"""Atari 2600 games under the protocol of Machado et al. (2018), as implemented in Dopamine."""

from dataclasses import dataclass
from typing import Annotated

import gymnasium as gym
from annotated_types import Interval

from grouplearn.envs.base import Env, EnvFactory
from grouplearn.settings import Fraction, PositiveInt, declare_added_field
from grouplearn.utils.errors import UsageError, build_unknown_name_error
from grouplearn.utils.extras import require_module

# ale-py includes these ROMs, but has no single-player mode for them. Loading one terminates the process.
TWO_PLAYER_ROMS = ("combat", "joust", "maze_craze", "warlords")


def get_rom_name(game: str) -> str:
    """Return the ROM name of `game`, such as space_invaders for SpaceInvaders, or raise a UsageError."""
    require_module("ale_py")
    from ale_py.roms import get_all_rom_ids

    roms = {rom.title().replace("_", ""): rom for rom in get_all_rom_ids()}
    if game not in roms:
        raise build_unknown_name_error("env.game", game, roms)
    if roms[game] in TWO_PLAYER_ROMS:
        raise UsageError(f"env.game={game} needs two players. Choose a single-player game.")
    return roms[game]


@dataclass
class Atari(EnvFactory):
    """An Atari 2600 game. The agent learns from rewards clipped to ±1. Returns and scores use unclipped rewards."""

    game: str
    """The name of the game, as in Gymnasium's ids: Pong, SpaceInvaders."""
    sticky: Fraction = 0.25
    """The sticky action probability: the probability that a frame repeats the previous frame's action."""
    noops: Annotated[int, Interval(ge=0, le=1000)] = 0
    """Each episode starts with a random number of no-op frames, from 1 to this value. 0: none."""
    all_actions: bool = False
    """true: all 18 actions. false: the game's minimal action set."""
    max_steps: PositiveInt = 27_000
    """The maximum episode length, in steps of 4 frames. Reaching it is a truncation."""
    terminal_on_life_loss: bool = declare_added_field(False)
    """Make a lost life terminal for the TD target only. The episode continues, so returns cover all lives."""

    distributions = ("ale-py",)

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create the environment with `render_mode`. `evaluation` has no effect."""
        rom = get_rom_name(self.game)
        from grouplearn.envs.atari.env import AtariEnv

        env = AtariEnv(rom, self.sticky, self.noops, self.all_actions, self.terminal_on_life_loss, render_mode)
        return gym.wrappers.TimeLimit(env, self.max_steps)
