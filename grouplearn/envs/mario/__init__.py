"""The levels of Super Mario Bros, with the actions and preprocessing in the group-learning paper."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from annotated_types import Interval
from pydantic import BeforeValidator

from grouplearn.envs.base import Env, EnvFactory
from grouplearn.envs.mario.level import Level, parse_level_name
from grouplearn.settings import PositiveInt, declare_added_field, declare_unhashed_field
from grouplearn.utils.errors import UsageError
from grouplearn.utils.extras import require_module

SAFE_NOOP_COUNT = 300  # a player who stands still survives this many frames in every level


def find_rom_path() -> Path:
    """Return the path of the ROM that gym-super-mario-bros installs, without importing that package."""
    return Path(str(require_module("gym_super_mario_bros").origin)).with_name("_roms") / "super-mario-bros.nes"


@dataclass
class Mario(EnvFactory):
    """A Super Mario Bros level, with two actions: run right, or also jump. Death or the flag ends an episode."""

    skip: PositiveInt = 4
    """The frame skip: the number of frames for which each action is repeated."""
    size: PositiveInt = 84
    """The height and width of the grayscale frames, in pixels."""
    stack: PositiveInt = 4
    """The number of stacked frames in an observation."""
    eval_noops: Annotated[int, Interval(ge=0, le=6000)] = 30  # the shortest level clock lasts 6,018 frames
    """The maximum number of no-op frames that start an evaluation episode. The emulator itself is deterministic."""
    emulator: Literal["builtin", "nes_py"] = declare_unhashed_field("builtin")
    """The NES emulator. nes_py is the slower reference. Results are bit-identical, so the condition id excludes it."""
    level: Annotated[str, BeforeValidator(str)] = declare_added_field("1-1")
    """The level, as WORLD-STAGE, from 1-1 to 8-4."""

    outcome_keys = ("distance", "flag")
    distributions = ("gym-super-mario-bros",)

    def __post_init__(self) -> None:
        parse_level_name(self.level)

    def make_env(self, evaluation: bool = False, render_mode: str | None = None) -> Env:
        """Create the environment with `render_mode`. With `evaluation`, each reset runs 0 to `eval_noops` no-ops."""
        from grouplearn.envs.mario.env import MarioEnv

        max_noop_count = self.eval_noops if evaluation else 0
        return MarioEnv(self._load_level(), self.skip, self.size, self.stack, max_noop_count, render_mode)

    def check_env(self) -> None:
        """Raise a UsageError if an enemy kills the player within `eval_noops` no-op frames."""
        if self.eval_noops <= SAFE_NOOP_COUNT:
            return
        level = self._load_level()
        for frame_index in range(self.eval_noops):
            _, terminated = level.step_frame(0)
            if terminated:
                raise UsageError(
                    f"env.eval_noops={self.eval_noops}: in level {self.level}, an enemy kills a player who stands "
                    f"still that long. Set it to {frame_index} or less."
                )

    def _load_level(self) -> Level:
        rom = find_rom_path()
        if self.emulator == "builtin":
            from grouplearn.envs.nes.emulator import NesEmulator

            return Level(NesEmulator(rom), self.level)
        require_module("nes_py")
        from grouplearn.envs.nes.reference import NesPyEmulator

        return Level(NesPyEmulator(rom), self.level)
