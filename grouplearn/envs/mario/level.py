"""The start state, reward and termination of a level, computed from the game's RAM.

They match gym-super-mario-bros 7.x, which the paper used. Version 9 differs: it rewards only progress beyond the
farthest position so far, and adds rewards for the score, coins and the flag.
"""

from typing import Protocol

from grouplearn.state import Array
from grouplearn.utils.errors import UsageError

LEVEL_NAMES = tuple(f"{world}-{stage}" for world in range(1, 9) for stage in range(1, 5))
# The game numbers a world's areas in order. In these worlds, the cutscene before stage 2 is an area too.
WORLDS_WITH_CUTSCENE = (1, 2, 4, 7)

BUTTON_A, BUTTON_START, BUTTON_RIGHT = 0x01, 0x08, 0x80  # bits of the controller state

# Addresses in the game's RAM.
PLAYER_STATE, PLAYER_MOVEMENT, X_PAGE, X_IN_PAGE, Y_PAGE = 0x0E, 0x1D, 0x6D, 0x86, 0xB5
ENEMY_TYPES = slice(0x16, 0x1B)
AREA_CHANGE_TIMER, GAME_MODE, INTRO_TIMER, CLOCK_DIGITS = 0x6DE, 0x770, 0x7A0, 0x7F8
STAGE, WORLD, AREA = 0x75C, 0x75F, 0x760

DEATH_STATES = (0x06, 0x0B)
SCRIPTED_STATES = (0x00, 0x01, 0x02, 0x03, 0x04, 0x05, 0x07)  # such as entering a level or a pipe
CLIMBING, WORLD_ENDED = 3, 2
LEVEL_END_ENEMY_TYPES = frozenset((0x2D, 0x31))  # Bowser and the flagpole, which the game stores as enemies

MAX_X_DELTA = 5  # a larger change of x is a discontinuity in the position counter, not movement
DEATH_PENALTY, MAX_ABS_REWARD = 25, 15


def parse_level_name(name: str) -> tuple[int, int, int]:
    """Return the game's 0-based world, stage and area indices for the level `name`, or raise a UsageError."""
    if name not in LEVEL_NAMES:
        raise UsageError(f"Unknown env.level '{name}'. A level is WORLD-STAGE, from 1-1 to 8-4, as in env.level=4-1.")
    world, stage = map(int, name.split("-"))
    is_after_cutscene = world in WORLDS_WITH_CUTSCENE and stage > 1
    return world - 1, stage - 1, stage - 1 + is_after_cutscene


class Emulator(Protocol):
    """An NES emulator with the game loaded."""

    ram: memoryview

    def advance_frame(self, buttons: int, will_render: bool = False, /) -> None:
        """Emulate one frame with the bitmask `buttons` pressed.

        `will_render` is a performance hint that the screen of this frame will be requested.
        """

    def render_grayscale(self) -> Array:
        """Return the screen as a grayscale image, which the next call may overwrite."""

    def render_rgb(self) -> Array:
        """Return the screen as an RGB image."""

    def save_state(self) -> None:
        """Save the emulator state for `restore_state`."""

    def restore_state(self) -> None:
        """Restore the state that `save_state` saved."""


class Level:
    """The level `name`, one of LEVEL_NAMES, running on `emulator`."""

    def __init__(self, emulator: Emulator, name: str) -> None:
        self.emulator, self._ram = emulator, emulator.ram
        self._skip_start_screen(parse_level_name(name))
        emulator.save_state()
        self.reset()

    def reset(self) -> None:
        """Restore the state at the start of the level."""
        self.emulator.restore_state()
        self._last_distance, self._last_clock = self.distance, self.clock

    def step_frame(self, buttons: int, will_render: bool = False) -> tuple[int, bool]:
        """Emulate one frame with `buttons` pressed, and return its reward and whether the episode terminated.

        `will_render` is passed to `Emulator.advance_frame`.
        """
        self.emulator.advance_frame(buttons, will_render)
        distance, clock, is_dead = self.distance, self.clock, self.is_dead
        x_delta = distance - self._last_distance
        reward = x_delta if abs(x_delta) <= MAX_X_DELTA else 0
        reward += min(0, clock - self._last_clock)
        if is_dead:
            reward -= DEATH_PENALTY
        self._last_distance, self._last_clock = distance, clock
        terminated = is_dead or self.is_at_flag
        if not terminated:
            self._skip_scripted_scenes()
        return max(-MAX_ABS_REWARD, min(MAX_ABS_REWARD, reward)), terminated

    @property
    def distance(self) -> int:
        """The player's x position in the level, in pixels."""
        return 256 * self._ram[X_PAGE] + self._ram[X_IN_PAGE]

    @property
    def clock(self) -> int:
        """The remaining time on the game's clock."""
        hundreds, tens, ones = self._ram[CLOCK_DIGITS : CLOCK_DIGITS + 3]
        return 100 * hundreds + 10 * tens + ones

    @property
    def is_dead(self) -> bool:
        """Whether the player was killed by an enemy or the clock, or fell below the screen into a pit."""
        return self._ram[PLAYER_STATE] in DEATH_STATES or self._ram[Y_PAGE] > 1

    @property
    def is_at_flag(self) -> bool:
        """Whether the player has reached the end of the level: the flagpole, or the axe in a castle."""
        is_on_flagpole = self._ram[PLAYER_MOVEMENT] == CLIMBING and not LEVEL_END_ENEMY_TYPES.isdisjoint(
            self._ram[ENEMY_TYPES]
        )
        return is_on_flagpole or self._ram[GAME_MODE] == WORLD_ENDED

    def _skip_start_screen(self, level_indices: tuple[int, int, int]) -> None:
        """Press Start repeatedly until the level at `level_indices` has loaded and its clock has ticked once."""
        ram, advance_frame = self._ram, self.emulator.advance_frame
        advance_frame(BUTTON_START)
        advance_frame(0)
        while self.clock == 0:
            advance_frame(BUTTON_START)
            ram[WORLD], ram[STAGE], ram[AREA] = level_indices
            advance_frame(0)
            ram[INTRO_TIMER] = 0
        previous_clock = self.clock
        while self.clock >= previous_clock:
            previous_clock = self.clock
            advance_frame(BUTTON_START)
            advance_frame(0)

    def _skip_scripted_scenes(self) -> None:
        """Fast-forward through scenes in which the game ignores the controller."""
        ram = self._ram
        if 1 < ram[AREA_CHANGE_TIMER] < 255:
            ram[AREA_CHANGE_TIMER] = 1
        while ram[PLAYER_STATE] in SCRIPTED_STATES:
            ram[INTRO_TIMER] = 0
            self.emulator.advance_frame(0)
